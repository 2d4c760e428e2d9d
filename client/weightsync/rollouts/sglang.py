"""SGLang behind HTTP."""

import base64
import contextlib
import dataclasses
import json
from typing import Any

from weightsync import errors
from weightsync.frameworks.receiver import Settings
from weightsync.frameworks.sglang_front import NAME
from weightsync.report import Report
from weightsync.rollouts.engine import Engine, read_states
from weightsync.rollouts.http import Routes

_PAUSES = ("retract", "abort")
_INSTALL = (
    "Install weightsync where SGLang runs, leave it in SGLANG_PLUGINS, and look for it in SGLang's log."
)


class SGLangServer(Engine):
    """`pause` says what happens to running requests: `retract` them to the queue, or `abort` them."""

    def __init__(
        self, url: str, *, pause: str = "retract", timeout: float = 900, api_key: str | None = None
    ) -> None:
        if pause not in _PAUSES:
            raise errors.SpecError(f"pause must be one of {', '.join(_PAUSES)}, not {pause!r}.")
        self._routes = Routes(
            url, timeout, api_key, lambda _: "Give the URL of an SGLang server, not of its router."
        )
        self._pause = pause
        self.name = self._routes.url

    def join(self, settings: Settings) -> None:
        if settings.adapter and self._pause != "abort":
            raise errors.SpecError(
                'SGLang unloads an adapter only once no request uses it. Pass pause="abort".'
            )
        # Unless paused, SGLang finishes every request before it takes an order.
        if self._state().get("joined") != dataclasses.asdict(settings):
            self._order({"join": dataclasses.asdict(settings)})

    def pause(self) -> None:
        self._routes.post("/pause_generation", {"mode": self._pause, "rid": NAME})

    def update(self, version: int, adapter: str | None = None) -> list[Report]:
        reports, folder = read_states(self._order({"min_version": version}, rid=NAME), version)
        if adapter is not None:
            with contextlib.suppress(errors.Unavailable):  # If it is still there, loading fails.
                self._routes.post("/unload_lora_adapter", {"lora_name": adapter})
            self._routes.post("/load_lora_adapter", {"lora_name": adapter, "lora_path": folder})
        self._routes.post(
            "/update_weight_version", {"new_version": str(version), "abort_all_requests": False}
        )
        return reports

    def flush(self) -> None:
        self._routes.post("/flush_cache")

    def resume(self) -> None:
        self._routes.post("/continue_generation")

    def recover(self) -> bool:
        state = self._state()
        version = state.get("report") and state["report"]["version"]
        # A version that is written and not stamped may lack its adapter. The server itself finishes that.
        stamped = not version or self._routes.get("/model_info")["weight_version"] == str(version)
        if not (state.get("intact") and stamped):
            return False
        self.flush()
        self.resume()
        return True

    def _state(self) -> dict[str, Any]:
        """Also checks that the plug-in is there. Without it, an order could end SGLang's scheduler."""
        state: dict[str, Any] | None = self._routes.get("/server_info")["internal_states"][0].get(NAME)
        if state is None:
            raise errors.SpecError(f"its plug-in is not attached. {_INSTALL}")
        if state["unfit"]:
            raise errors.SpecError(state["unfit"])
        return state

    def _order(self, order: dict[str, Any], **fields: str) -> Any:
        payload = base64.b64encode(json.dumps(order).encode()).decode()
        body = {"serialized_named_tensors": [payload], "load_format": NAME, "flush_cache": False, **fields}
        message = self._routes.post("/update_weights_from_tensor", body)["message"]
        # SGLang joins the messages of its schedulers.
        return json.JSONDecoder().raw_decode(message)[0][NAME]
