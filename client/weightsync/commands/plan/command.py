"""Reads the job from the arguments, and prints the forecast."""

import argparse
import json
from collections import Counter
from typing import Any

import torch

from weightsync.commands.checkpoint import Tensors, read_count
from weightsync.commands.output import counted, print_json, progress, size
from weightsync.commands.plan.contents import Content, contents_of, in_dtype
from weightsync.commands.plan.forecast import Forecast
from weightsync.commands.plan.screen import render
from weightsync.commands.plan.splits import Side, Splitter
from weightsync.commands.plan.traffic import Job, add_up
from weightsync.commands.resource_files.resources import read_resources, spec_json
from weightsync.commands.saved_adapter import CONFIG, read_folder
from weightsync.errors import BudgetError, SpecError

_MOST_ROUTES = 4_000_000
_MODES = {"delta": ("Delta", "Snapshot"), "adamw": ("Delta", "AdamW"), "full": ("Full", "Snapshot")}


def plan(given: argparse.Namespace) -> None:
    spec = _read_spec(given)
    sides = _sides(given)
    with progress(lambda: f"reading the headers of {given.folder}"):
        saved, model = read_folder(given.folder, given.base, given.prefix)
    checkpoint, dtype = (
        saved.base_path if saved else given.folder,
        given.dtype and getattr(torch, given.dtype),
    )
    base = contents_of(checkpoint, _without_aliases(model), dtype, given.quantization)
    lora = _field(spec, "lora", "mode", default="None" if saved is None else "Adapter")
    if saved is None and lora == "Adapter":
        raise SpecError(f"the sync has lora.mode Adapter, and {given.folder} has no {CONFIG}.")
    kinds: dict[str, list[Content]] = {"moving": base, "frozen": []}
    if saved is not None and lora != "Merged":
        trained = list(in_dtype(saved.tensors, dtype))
        rest = [each for each in base if each.name not in saved.tensors]
        kinds = (
            {"moving": trained, "frozen": rest}
            if lora == "Adapter"
            else {"moving": rest + trained, "frozen": []}
        )

    tensors = kinds["moving"] + kinds["frozen"]
    splitter = Splitter({each.name for each in tensors}, read_count(checkpoint, "num_key_value_heads"))
    for side in sides:
        splitter.check(side)
    job = _job(given, spec, sides[0])
    planned: list[int] = []
    with progress(lambda: f"planned {sum(planned):,} of {counted(len(tensors), 'tensor')}"):
        traffic = add_up(kinds, spec, sides, job, splitter, planned.append)

    if not sum(planned):
        raise SpecError("spec.transfer.exclude leaves no tensor to sync.")
    forecast = Forecast(job, traffic)
    result = {
        "tensors": sum(planned),
        "bytes": sum(traffic.moving.held) + sum(traffic.frozen.held),
        "pieces": sum(flow.pieces for sums in traffic[:2] for rank in sums.flows for flow in rank),
        "formats": Counter(each.format for each in tensors if each.format and not each.output),
        "mode": _field(spec, "transfer", "mode", default="Delta"),
        "detector": _field(spec, "transfer", "detector", default="Snapshot"),
        "lora": lora,
        "replicas": job.replicas,
        "limit_bytes": traffic.memory_limit,
        "relay_window_bytes": traffic.sizes.relay_window,
        "nodes": forecast.nodes(),
        "links": forecast.links(),
    }
    if given.json:
        print_json(result)
    else:
        print(render(result, job.changed, {each.encoding for each in kinds["moving"]}))
    fullest = max(result["nodes"], key=lambda node: node["peak_bytes"])
    if traffic.memory_limit is not None and fullest["peak_bytes"] > traffic.memory_limit:
        raise BudgetError(
            f"{fullest['name']} would hold {size(fullest['peak_bytes'])}, and hostMemory.limit is "
            f"{size(traffic.memory_limit)}. The sync would fall back to slower ways."
        )


def _read_spec(given: argparse.Namespace) -> Any:
    spec: Any = {}
    if given.sync is not None and given.filename is None:
        raise SpecError("--sync names a resource in the file that -f gives.")
    if given.filename is not None:
        resources = read_resources([given.filename])
        name = given.sync or next(iter(resources.specs))
        if name not in resources.specs or (given.sync is None and len(resources.specs) > 1):
            raise SpecError(
                f"{given.filename} has the syncs {', '.join(resources.specs)}. Name one with --sync."
            )
        spec = json.loads(spec_json(resources.specs[name], resources.places[name])) or {}
    if given.mode is not None and isinstance(spec, dict):
        mode, detector = _MODES[given.mode]
        spec["transfer"] = _field(spec, "transfer", default={}) | {"mode": mode, "detector": detector}
    return spec


def _field(spec: Any, *path: str, default: Any) -> Any:
    """The agent refuses a spec that has another type there."""
    for key in path:
        spec = spec.get(key) if isinstance(spec, dict) else None
    return spec if isinstance(spec, type(default)) else default


def _sides(given: argparse.Namespace) -> tuple[Side, Side]:
    tp, pp, ep = given.trainer_tp, given.trainer_pp, given.trainer_ep
    fsdp = (tp, pp, ep) == (None, None, None)
    tp, pp, ep = tp or 1, pp or 1, ep or 1
    trainer = Side("trainer", given.trainer_ranks or pp * max(tp, ep), tp, pp, ep, fsdp=fsdp)
    tp, pp, ep = given.engine_tp, given.engine_pp, given.engine_ep
    engine = Side("engine", pp * max(tp, ep), tp, pp, ep, cuts_experts=True)
    routes = -(-trainer.ranks // given.ranks_per_node) * engine.ranks * given.replicas
    if routes > _MOST_ROUTES:
        raise SpecError(
            f"the trainer's nodes times all engine ranks make {routes:,}, and the limit is "
            f"{_MOST_ROUTES:,}. Plan for fewer replicas: past the second, each adds the same."
        )
    return trainer, engine


def _without_aliases(model: Tensors) -> Tensors:
    """A tied head is sent with its embedding."""
    firsts = {id(tensor): name for name, tensor in reversed(model.items())}
    return {name: tensor for name, tensor in model.items() if firsts[id(tensor)] == name}


def _job(given: argparse.Namespace, spec: Any, trainer: Side) -> Job:
    keep = {_field(group, "keepBase", default="Auto") for group in _field(spec, "rollouts", default=[])} or {
        "Auto"
    }
    return Job(
        trainer_ranks=trainer.ranks,
        replicas=given.replicas,
        ranks_per_node=given.ranks_per_node,
        colocated=given.colocated,
        waiting=given.waiting,
        changed=given.changed / 100,
        keeps_host_copy="Always" in keep or ("Auto" in keep and given.offload),
    )
