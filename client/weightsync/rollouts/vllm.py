"""vLLM, behind HTTP or in this process."""

import dataclasses
import os
import socket
from typing import Any

from weightsync import errors
from weightsync.frameworks.faults import EngineFault
from weightsync.frameworks.receiver import Settings
from weightsync.frameworks.vllm_core import HOLD, RECOVER, STATE
from weightsync.report import Report
from weightsync.rollouts.engine import Engine, read_states
from weightsync.rollouts.http import Routes

_PAUSES = ("abort", "wait", "keep")
_FLAGS = (
    """Start vLLM with VLLM_SERVER_DEV_MODE=1 and --weight-transfer-config '{"backend": "weightsync"}'."""
)


def _advice(route: str) -> str:
    return "Start vLLM with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1." if "lora" in route else _FLAGS


class VLLMServer(Engine):
    """`pause` says what happens to running requests: `keep` them, `wait` for them, or `abort` them."""

    def __init__(
        self, url: str, *, pause: str = "keep", timeout: float = 900, api_key: str | None = None
    ) -> None:
        if pause not in _PAUSES:
            raise errors.SpecError(f"pause must be one of {', '.join(_PAUSES)}, not {pause!r}.")
        self._routes, self._pause = Routes(url, timeout, api_key, _advice), pause
        self.name = self._routes.url

    def join(self, settings: Settings) -> None:
        try:
            self._routes.post("/init_weight_transfer_engine", {"init_info": dataclasses.asdict(settings)})
        except errors.Unavailable as error:
            if "not configured" not in str(error):
                raise
            raise errors.SpecError(f"it has no weight-transfer backend. {_FLAGS}") from None

    def pause(self) -> None:
        self._routes.post("/collective_rpc", {"method": HOLD})
        self._routes.post("/pause", mode=self._pause)

    def update(self, version: int, adapter: str | None = None) -> list[Report]:
        post = self._routes.post
        post("/start_weight_update")
        post("/update_weights", {"update_info": {"min_version": version}})
        reports, folder = read_states(post("/collective_rpc", {"method": STATE})["results"], version)
        if adapter is not None:
            self._name_adapter(adapter, folder)
        post("/finish_weight_update", {"weight_version": str(version)})
        return reports

    def flush(self) -> None:
        if not self._routes.post("/reset_prefix_cache", reset_running_requests="true")["success"]:
            raise EngineFault("it could not empty its prefix cache.")

    def resume(self) -> None:
        # Unlike /resume, this leaves an engine paused while any of its memory is asleep.
        self._routes.post("/wake_up", tags="scheduling")

    def recover(self) -> bool:
        self._routes.post("/collective_rpc", {"method": RECOVER})
        return True

    def _name_adapter(self, name: str, folder: str) -> None:
        """The next request reads the folder again. With `load_inplace`, vLLM 0.32 would at every step."""
        folders = {model["id"]: model["root"] for model in self._routes.get("/v1/models")["data"]}
        if folders.get(name) == folder:
            return
        if name in folders:
            self._routes.post("/v1/unload_lora_adapter", {"lora_name": name})
        self._routes.post("/v1/load_lora_adapter", {"lora_name": name, "lora_path": folder})


class VLLMInProcess(Engine):
    """A `vllm.LLM`. It generates only when called, so do not call it after an update that failed."""

    in_process = True

    def __init__(self, llm: Any) -> None:
        self._llm = llm
        self.name = f"vLLM in process {os.getpid()} on {socket.gethostname()}"

    def join(self, settings: Settings) -> None:
        if settings.adapter:
            raise errors.SpecError("adapters are loaded into servers only. Use spec.lora.mode: Merged.")
        self._llm.init_weight_transfer_engine({"init_info": dataclasses.asdict(settings)})

    def pause(self) -> None:
        pass

    def update(self, version: int, adapter: str | None = None) -> list[Report]:
        self._llm.start_weight_update()
        self._llm.update_weights({"update_info": {"min_version": version}})
        reports, _ = read_states(self._llm.collective_rpc(STATE), version)
        self._llm.finish_weight_update(str(reports[0].version))
        return reports

    def flush(self) -> None:
        self._llm.llm_engine.reset_encoder_cache()
        if not self._llm.reset_prefix_cache(reset_connector=True):
            raise EngineFault("it could not empty its prefix cache.")

    def resume(self) -> None:
        pass
