"""The RL loop, which directs the workers and holds no weights itself."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import torch

import weightsync
from weightsync.demo import checkpoint, display, lora, memory, task
from weightsync.demo.cleanup import scratch_folder
from weightsync.demo.engine import MERGED_TOLERANCE, Comparison, Engine
from weightsync.demo.placement import place
from weightsync.demo.trainer import Trainer, learning_rate
from weightsync.demo.workers import Worker, Workers

_TIMEOUT_SECONDS = 900
_BF16 = "bf16"
"""The sync of the engine that FP8 ones are compared with. In theirs, it would add to the stall."""


class _Job(NamedTuple):
    trainers: list[Worker]
    engines: list[Worker]
    in_bf16: list[Worker]
    """An engine that only takes updates, or none."""


def run(
    model: str | None,
    steps: int,
    mode: str | None = None,
    audit: bool = False,
    colocated: bool = False,
    quantized: bool = False,
) -> None:
    """`mode` is "adapter" or "merged", to train with LoRA. If `quantized`, the engines hold block FP8."""
    if quantized and mode == "adapter":
        raise weightsync.SpecError(
            "--lora adapter syncs only the adapter, which is never quantised. With --quantization, use "
            "--lora merged."
        )
    spec = {
        "rollouts": [{"name": "default", "minReplicas": 2}],
        "lora": {"mode": (mode or "none").capitalize()},
        "checker": {"audit": "Startup" if audit else "Never"},
    }
    screen = display.Display()
    with scratch_folder() as scratch:
        folder = checkpoint.find(model, scratch, screen.say)
        with (
            weightsync.local(spec, nodes=1 if colocated else 2) as cluster,
            Workers(_TIMEOUT_SECONDS) as workers,
        ):
            sockets = [agent.socket for agent in cluster.agents]
            # Colocated engines wake from the agent's copy, and a second one would hide what that costs.
            if compared := quantized and not colocated:
                cluster.configure({"default": spec, _BF16: {"lora": spec["lora"]}})
            job = _start(workers, folder, sockets, scratch, mode, quantized, compared, screen)
            trainers, engines, _ = job

            if quantized:
                screen.say(display.quantized(workers.call(engines, Engine.sizes)[0]))
            if compared:
                screen.say("A third engine takes the same versions in bf16, only to compare the bytes")
            if mode:
                how = "which alone is synced" if mode == "adapter" else "which is merged as it is synced"
                screen.say(f"Every linear layer has a LoRA adapter of rank {lora.RANK}, {how}")
            rate = learning_rate(mode is not None)
            screen.say(f"Training at a learning rate of {rate:g}; the reward is the share of vowels")
            print(f"\n{display.HEADER}", flush=True)
            for step in range(steps + 1):
                groups = _roll_out(workers, job, step, colocated, quantized, screen)
                if colocated:
                    if step < steps:
                        freed = workers.call(engines, Engine.offload)
                        print(
                            display.host_memory(memory.held(cluster.agents[0].metrics_url), freed), flush=True
                        )
                    workers.call(trainers, Trainer.wake)
                if step < steps:
                    with screen.doing(f"Step {step + 1} of {steps}: training"):
                        for trainer, group in zip(trainers, groups, strict=True):
                            trainer.post(Trainer.learn, group)
                        workers.collect(trainers)
            print()

            loading = "loading and quantising" if quantized else "loading"
            screen.say(f"Saving the trainer's weights, and {loading} them afresh beside each engine")
            workers.call(trainers, Trainer.save, scratch / "trained")
            comparisons = workers.call(engines, Engine.compare, scratch / "trained")
    judge({engine.name: result for engine, result in zip(engines, comparisons, strict=True)})
    agreement = "equal the fresh load's exactly"
    if mode == "merged":
        agreement = (
            f"match those of PEFT's own merge, within {MERGED_TOLERANCE:.0%} of training's largest change"
        )
    screen.say(
        f"OK: each engine's {comparisons[0].logits:,} logits {agreement}, "
        f"and {comparisons[0].unlike_start:,} of them differ from the starting weights'"
    )


def judge(comparisons: Mapping[str, Comparison]) -> None:
    for name, result in comparisons.items():
        if result.unlike_fresh:
            raise weightsync.CheckError(
                f"{result.unlike_fresh:,} of {name}'s {result.logits:,} logits differ from those of a fresh "
                "load of the trainer's weights."
            )
        if not result.unlike_start:
            raise weightsync.CheckError(
                f"training left {name}'s logits as they were, so the check proves nothing. Use more --steps."
            )


def _start(
    workers: Workers,
    folder: Path,
    sockets: Sequence[str],
    scratch: Path,
    mode: str | None,
    quantized: bool,
    compared: bool,
    screen: display.Display,
) -> _Job:
    colocated = len(sockets) == 1
    placement = place(torch.cuda.device_count() if torch.cuda.is_available() else 0, colocated)
    screen.say(
        f"Starting two FSDP2 ranks (fp32, {' and '.join(placement.trainers)}) on one agent, "
        f"and two engines ({'block FP8' if quantized else 'bf16'}, {' and '.join(placement.engines)}) "
        f"on {'the same' if colocated else 'another'}"
    )
    trainers, engines, in_bf16 = [], [], []
    syncs = ["default", _BF16] if compared else ["default"]
    for rank, device in enumerate(placement.trainers):
        trainers.append(workers.start(f"trainer-{rank}", _environment(device)))
        trainers[-1].post(
            Trainer, folder, device, sockets[0], rank, 2, scratch / "rendezvous", mode is not None, syncs
        )
    for index, device in enumerate(placement.engines):
        engines.append(workers.start(f"engine-{index}", _environment(device)))
        engines[-1].post(Engine, folder, device, sockets[-1], engines[-1].name, index, mode, quantized)
    if compared:
        in_bf16.append(workers.start("engine-bf16", _environment("cpu")))
        in_bf16[0].post(Engine, folder, "cpu", sockets[-1], in_bf16[0].name, 0, mode, False, _BF16)
    with screen.doing("Loading the model"):
        workers.collect(trainers + engines + in_bf16)
    return _Job(trainers, engines, in_bf16)


def _environment(device: str) -> dict[str, str]:
    return {
        # The two sides take turns, so each process may have half of the CPUs.
        "OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // 2)),
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        **({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}),
    }


def _roll_out(
    workers: Workers, job: _Job, step: int, colocated: bool, quantized: bool, screen: display.Display
) -> list[task.Group]:
    """Syncs the weights of `step` into the engines, samples from them, and prints the version's row."""
    trainers, engines, _ = job
    in_bf16 = None
    with screen.doing("Syncing"):
        published = workers.call(trainers, Trainer.publish, step)
        if colocated:
            workers.call(trainers, Trainer.offload)
        updated = workers.call(engines, Engine.update, published[0][0].version)
        if job.in_bf16:
            version = workers.call(trainers, Trainer.publish, step, _BF16)[0][0].version
            ((in_bf16, _),) = workers.call(job.in_bf16, Engine.update, version)
    with screen.doing("Generating"):
        for index, engine in enumerate(engines, start=step * len(engines)):
            engine.post(Engine.generate, task.PROMPTS[index % len(task.PROMPTS)])
        groups: list[task.Group] = workers.collect(engines)
    print(display.row(published, updated, fmean(r for group in groups for r in group.rewards)), flush=True)
    if quantized:
        print(display.fp8_update(updated[0][0], in_bf16), flush=True)
    for engine, (report, _) in zip(engines, updated, strict=True):
        if report.audit is not None:
            print(display.audit(engine.name, report.audit), flush=True)
    return groups
