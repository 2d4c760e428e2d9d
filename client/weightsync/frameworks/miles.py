"""Miles' hook: `--custom-megatron-init-path weightsync.frameworks.miles.init`."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from weightsync import errors, layouts
from weightsync.frameworks import patching, releases
from weightsync.layouts import mcore_bridge
from weightsync.publisher import Publisher
from weightsync.rollouts import Driver, SGLangServer

_BACKEND = "miles.backends.megatron_utils"


def init(args: Any) -> None:
    """Puts `Updater` in the place of the classes that Miles' actor chooses from."""
    releases.check("miles")
    if not args.colocate and args.update_weight_transfer_mode != "broadcast":
        raise errors.SpecError("WeightSync takes the place of --update-weight-transfer-mode. Leave that out.")
    actor = importlib.import_module(f"{_BACKEND}.actor")
    for name in "UpdateWeightFromTensor", "UpdateWeightFromDistributed":
        patching.need("miles", actor, name)
        setattr(actor, name, Updater)


class Updater:
    def __init__(
        self,
        args: Any,
        model: Sequence[torch.nn.Module],
        weights_getter: Callable[[], Mapping[str, torch.Tensor]],
        *,
        is_lora: bool = False,
        **_: Any,
    ) -> None:
        if is_lora:
            raise errors.SpecError(
                "Megatron's LoRA layers are not mapped, so Miles must sync this run itself."
            )
        self.weight_version = 0
        self._args, self._model, self._backup = args, model, weights_getter
        self._actor = importlib.import_module(f"{_BACKEND}.actor")
        config = patching.need("miles", self._actor, "load_hf_config")(args.hf_checkpoint)
        source = layouts.megatron(
            model,
            config,
            converter=mcore_bridge.find(config) if args.megatron_to_hf_mode == "bridge" else None,
            checkpoint=args.hf_checkpoint,
            process_group=self._actor.get_gloo_group(),
            read=self._host_copies,
        )
        self._publisher = Publisher(source)
        self._driver: Driver | None = None
        self._metrics: dict[str, float] = {}

    def _host_copies(self) -> dict[int, torch.Tensor]:
        """Colocated, the trainer is asleep by the time of an update, and Miles keeps these."""
        copies = self._backup()
        named = patching.need("miles", self._actor, "named_params_and_buffers")(
            self._args, self._model, convert_to_global_name=self._args.megatron_to_hf_mode == "raw"
        )
        return {id(tensor): copies[name] for name, tensor in named} if copies and self._args.colocate else {}

    def connect_rollout_engines(self, rollout_engines: Sequence[Any], *_: Any, **__: Any) -> None:
        places = self._actor.ray.get([engine.get_topology_info.remote() for engine in rollout_engines])
        pause = self._args.pause_generation_mode
        engines = [SGLangServer(place["url"], pause=pause) for place in places if place["node_rank"] == 0]
        self._driver = Driver(self._publisher, engines, process_group=self._actor.get_gloo_group())

    def is_rollout_engines_fresh(self) -> bool:
        return self._driver is not None

    def mark_engine_connection_stale(self) -> None:
        self._driver = None

    def update_weights(self) -> None:
        assert self._driver is not None
        report = self._driver.sync().published
        self.weight_version = report.version
        self._metrics = {"perf/weightsync_publish_time": report.seconds["total"]}

    def pop_metrics(self) -> dict[str, float]:
        metrics, self._metrics = self._metrics, {}
        return metrics
