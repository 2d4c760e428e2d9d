"""`weightsync push`: a checkpoint takes the trainer's place for one version."""

import argparse
import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable

import torch

from weightsync import errors
from weightsync._proto import window_pb2 as pb
from weightsync._rank import arguments
from weightsync._rank.binding import Binding
from weightsync._rank.names.tables import is_table
from weightsync._rank.quantized.declaration import declare_held
from weightsync._rank.quantized.rules import Rules
from weightsync._rank.timeline import TimelinePath
from weightsync._rank.trainer_hooks import TrainerHooks
from weightsync._rank.views import Views
from weightsync.commands.checkpoint import Tensors, read_config, spelt_shards
from weightsync.commands.output import counted, duration, plain, print_json, progress, size
from weightsync.commands.saved_adapter import CONFIG, SavedAdapter, read_folder
from weightsync.commands.status.overview import Status, ask_node, find_misfit
from weightsync.frameworks.receiver import Settings
from weightsync.publisher import Publisher
from weightsync.report import Report
from weightsync.rollouts import Driver, Engine, SGLangServer, VLLMServer
from weightsync.shard import Shard


class _Pusher(Publisher):
    def __init__(
        self,
        shards: list[Shard],
        saved: SavedAdapter | None,
        sync: str,
        socket: str,
        given: argparse.Namespace,
        declare: Callable[[Views], pb.Layout],
    ) -> None:
        self._saved, self._timeline, self._declared = saved, given.timeline, declare
        # With no optimizer's marks, the AdamW detector sends the pieces that differ.
        super().__init__(
            shards, sync, optimizer=[], scale_rule=given.scale_rule, rank=0, world_size=1, socket=socket
        )

    def publish(
        self, step: int | None = None, *, will_serve: bool = False, timeline: TimelinePath = None
    ) -> Report:
        return super().publish(step, will_serve=will_serve, timeline=self._timeline)

    def _declare(self, views: Views) -> pb.Layout:
        return self._declared(views)

    def _make_hooks(self, binding: Binding) -> TrainerHooks:
        if self._saved is None:  # A whole checkpoint has nothing left to merge.
            return TrainerHooks(binding, self.optimizer, merge=lambda _: {})
        return TrainerHooks(binding, self.optimizer, self._saved.describe, self._saved.merge)


def push(given: argparse.Namespace) -> None:
    socket, name = (
        arguments.socket_path(given.socket),
        arguments.sync_name(given.sync or arguments.DEFAULT_SYNC),
    )
    Rules(given.scale_rule)  # Refuses a rule that does not exist, before any server is asked to join.
    key = os.environ.get("WEIGHTSYNC_ENGINE_API_KEY")
    engines: list[Engine] = [VLLMServer(url, api_key=key) for url in given.vllm]
    # SGLang cannot load an adapter while it keeps requests.
    pause = "retract" if given.adapter_name is None else "abort"
    engines += [SGLangServer(url, pause=pause, api_key=key) for url in given.sglang]
    if given.no_wait and engines:
        raise errors.SpecError(
            "--no-wait cannot go with --vllm or --sglang, which push has to pause and resume."
        )
    with progress(lambda: f"reading the headers of {given.folder}"):
        saved, tensors = read_folder(given.folder, given.base, given.prefix)

    def ask_status() -> Status:
        sync: Status = ask_node(socket, name)["syncs"][0]
        return sync

    before = ask_status()
    _check_sync(before, saved, given, driven=bool(engines))
    if saved is not None:
        if before["lora"] == "Merged":
            saved.check_mergeable(tensors)
        tensors = _as_parameters(tensors, trained=False) | _as_parameters(saved.tensors, trained=True)

    shards = [Shard(key, tensor, [0] * tensor.ndim, tensor.shape) for key, tensor in tensors.items()]
    config = read_config(given.folder if saved is None else saved.base_path).get("quantization_config")
    declare = functools.partial(declare_held, config)

    def try_shards() -> str | None:
        return find_misfit(
            socket, name, Binding(shards, writable=False, alone=True, declare=declare).layout()
        )

    with progress(lambda: "matching its tensors with the engines'"):
        for engine in engines:
            engine.join(Settings(str(name), given.group, given.adapter_name is not None))
        # Merely to join with the wrong tensors would fail the engines that are waiting for a version.
        misfit = try_shards()
        # It takes seconds to import transformers, so the files' own names are tried first. A table would
        # be passed over if only its name differed, and a loader takes an adapter under any names.
        tables = any(is_table(key, tensor.ndim) for key, tensor in tensors.items())
        adapted = saved.modules if saved is not None and before["lora"] == "Adapter" else set()
        if misfit or tables or adapted or not (engines or before["replicas"]):
            if saved is None:
                shards = spelt_shards(given.folder, tensors)
            else:
                shards = spelt_shards(saved.base_path, tensors, saved.tensors, adapted)
            misfit = try_shards()
        if misfit:
            raise errors.SpecError(
                f"{given.folder} does not fit, and nothing was published. With it as the trainer: {misfit}"
            )

    with _Pusher(shards, saved, name, socket, given, declare) as pusher, progress(lambda: _doing(ask_status)):
        if engines:
            driver = Driver(pusher, engines, group=given.group, adapter=given.adapter_name)
            report = driver.sync(given.step).published
        else:
            report = pusher.publish(given.step, will_serve=not given.no_wait)
        if not engines and not given.no_wait:
            with contextlib.suppress(errors.Timeout):  # The status says who is late, and why.
                pusher.wait(report.version)
    after = ask_status()
    _print(report, tensors, after["replicas"], given.json)
    # Replicas that are not driven from here may belong to someone else's driver.
    if not given.no_wait and not engines:
        _check_delivered(report.version, before, after)


def _check_delivered(version: int, before: Status, after: Status) -> None:
    now = {(each["group"], each["name"]): each for each in after["replicas"]}
    faults = [
        f"{each['group']}/{each['name']} has gone"
        for each in before["replicas"]
        if (each["group"], each["name"]) not in now
    ]
    faults += [
        f"{each['group']}/{each['name']} is {each['state']}: {each['detail']}"
        for each in now.values()
        if each["version"] < version and each["state"] != "offloaded"
    ]
    if faults:
        raise errors.Unavailable(
            f"version {version} is published, and not every replica is known to have it: "
            f"{'; '.join(faults[:3])}"
        )


def _as_parameters(tensors: Tensors, *, trained: bool) -> Tensors:
    """Parameters that need no gradient are the frozen base."""
    return {
        name: torch.nn.Parameter(tensor, trained) if tensor.is_floating_point() or not trained else tensor
        for name, tensor in tensors.items()
    }


def _check_sync(sync: Status, saved: SavedAdapter | None, given: argparse.Namespace, driven: bool) -> None:
    if sync["version"] is None:
        raise errors.Unavailable(sync["problems"][0])
    if sync["trainer"]["ranks"] and not given.replace_trainer:
        raise errors.SpecError(
            f"sync {sync['name']!r} has a trainer on {sync['trainer']['nodes'][0]}, which push would put "
            "out of it for good. Stop the trainer, or pass --replace-trainer."
        )
    if saved is None and sync["lora"] == "Adapter":
        raise errors.SpecError(f"the sync has lora.mode Adapter, and {given.folder} has no {CONFIG}.")
    if saved is not None and sync["lora"] == "None":
        raise errors.SpecError(f"{given.folder} is an adapter. Give the sync lora.mode Adapter or Merged.")
    if driven and (sync["lora"] == "Adapter") != (given.adapter_name is not None):
        raise errors.SpecError("--adapter-name is needed under lora.mode Adapter, and only there.")
    if not driven and not sync["replicas"] and not given.no_wait:
        raise errors.Unavailable(
            f"no replica has joined sync {sync['name']!r}. Start the engines, or name servers with --vllm "
            "or --sglang."
        )


def _doing(ask_status: Callable[[], Status]) -> str:
    with contextlib.suppress(errors.Error):
        sync = ask_status()
        if sync["trainer"]["publishing_seconds"] is not None:
            return f"publishing: {sync['trainer']['detail']}"
        current = sum(replica["state"] == "current" for replica in sync["replicas"])
        return f"{current} of {counted(len(sync['replicas']), 'replica')} at version {sync['version']}"
    return "waiting for the agent"


def _print(report: Report, tensors: Tensors, replicas: list[Status], as_json: bool) -> None:
    total = sum(tensor.nbytes for tensor in tensors.values())
    if as_json:
        read = {"tensors": len(tensors), "bytes": total}
        print_json({**dataclasses.asdict(report), "checkpoint": read, "replicas": replicas})
        return
    print(
        f"Published {counted(len(tensors), 'tensor')} ({size(total)}) as version {report.version}: "
        f"{report.mode}, {size(report.wire_bytes)}, in {duration(report.seconds['total'])}."
    )
    if report.reason:
        print(f"Reason: {plain(report.reason)}")
    updated = sum(each["version"] >= report.version for each in replicas)
    print(f"{updated} of {counted(len(replicas), 'replica')} updated.")
