"""Takes the measurements that some rows need, and no others."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import partial

from bench import gpu_kernels, gpu_rig, hooks, limits, network, planning, recording, rig, scaling, scenarios
from bench.workload import Llama


class Need(Enum):
    COPY = "One copy"
    IPERF = "iperf3, shaped link"
    BROADCAST = "Broadcast, shaped link"
    SPARSE = "Sparse, shaped link"
    DELTA = "WeightSync Delta, shaped link"
    STAGED = "WeightSync Delta, shaped link, engine busy"
    FULL = "WeightSync Full, shaped link"
    FAN_OUT = "WeightSync Full, shaped links, four rollout hosts"
    BROADCAST_LOOPBACK = "Broadcast, loopback"
    FULL_LOOPBACK = "WeightSync Full, loopback"
    COLOCATED = "WeightSync Full, one agent"
    REAL_STEPS = "WeightSync Delta, loopback, small model"
    MARKED = "WeightSync Delta with AdamW, loopback, small model"
    HOOKS = "AdamW step"
    PLAN = "Planning for a trillion parameters"
    MORE_BYTES = "Ten times the bytes"
    MORE_TENSORS = "Ten times the tensors"
    MORE_REPLICAS = "Ten times the replicas"
    GPU_KERNELS = "The kernels on a GPU"
    IPC = "CUDA IPC, buckets kept mapped"
    FRESH_IPC = "CUDA IPC, buckets shared anew"
    DEVICE_FULL = "WeightSync Full, device windows"


_Scenarios = dict[Need, Callable[[rig.Rig], scenarios.Series]]
_SHAPED: _Scenarios = {
    Need.BROADCAST: scenarios.broadcasts,
    Need.SPARSE: scenarios.sparse_deltas,
    Need.DELTA: scenarios.deltas,
    Need.STAGED: scenarios.staged_deltas,
    Need.FULL: scenarios.fulls,
}
_LOOPBACK: _Scenarios = {
    Need.BROADCAST_LOOPBACK: scenarios.broadcasts,
    Need.FULL_LOOPBACK: scenarios.fulls,
    Need.COLOCATED: partial(scenarios.fulls, colocated=True),
}
_ROLLOUT_HOSTS = 4
_GROWING = {
    Need.MORE_BYTES: scaling.more_bytes,
    Need.MORE_TENSORS: scaling.more_tensors,
    Need.MORE_REPLICAS: scaling.more_replicas,
}
_ONE_GPU: dict[Need, Callable[[gpu_rig.GpuRig, int], scenarios.Series]] = {
    Need.IPC: partial(gpu_rig.GpuRig.buckets, kept=True),
    Need.FRESH_IPC: partial(gpu_rig.GpuRig.buckets, kept=False),
    Need.DEVICE_FULL: gpu_rig.GpuRig.fulls,
}
GPU_NEEDS = {Need.GPU_KERNELS, *_ONE_GPU}


@dataclass
class Measurements:
    model: Llama
    repeats: int
    changed_shares: list[float] = field(default_factory=list)
    """Of the model's elements, at each warm step."""
    copy_seconds: list[float] = field(default_factory=list)
    iperf_bytes_per_second: list[float] = field(default_factory=list)
    recorded_changes: list[int] = field(default_factory=list)
    """How many of the small model's elements each warm step changes."""
    step_seconds: dict[str, list[float]] = field(default_factory=dict)
    step_elements: int = 0
    series: dict[Need, scenarios.Series] = field(default_factory=dict)
    plans: list[planning.Plan] = field(default_factory=list)
    growth: dict[Need, scaling.Growth] = field(default_factory=dict)
    gpu: str = ""
    kernels: gpu_kernels.Kernels | None = None

    @property
    def mib(self) -> int:
        return round(self.model.bytes / 2**20)

    def seconds(self, need: Need) -> list[float]:
        return [update.seconds for update in self.series[need].warm]


def measure(needs: Collection[Need], model: Llama, repeats: int, say: Callable[[str], None]) -> Measurements:
    result = Measurements(model, repeats)
    _measure_gpu(needs, result, say)
    if Need.PLAN in needs:
        say(Need.PLAN.value)
        result.plans = [planning.measure() for _ in range(repeats)]
    if set(needs) - GPU_NEEDS - {Need.PLAN}:
        _measure_host(needs, result, say)
    return result


def _measure_gpu(needs: Collection[Need], result: Measurements, say: Callable[[str], None]) -> None:
    if Need.GPU_KERNELS in needs:
        say(Need.GPU_KERNELS.value)
        result.kernels = gpu_kernels.measure(result.mib, result.repeats)
        result.gpu = result.kernels.gpu
    if wanted := [need for need in _ONE_GPU if need in needs]:
        result.gpu = gpu_rig.require_gpu()
        say("Starting a trainer and an engine on one GPU")
        with gpu_rig.start(result.model) as started:
            for need in wanted:
                say(need.value)
                result.series[need] = _ONE_GPU[need](started, result.repeats)


def _measure_host(needs: Collection[Need], result: Measurements, say: Callable[[str], None]) -> None:
    model, repeats = result.model, result.repeats
    shaped = any(need in _SHAPED or need in (Need.IPERF, Need.FAN_OUT) for need in needs)
    if shaped:
        network.require_shaping(*(["iperf3"] if Need.IPERF in needs else []))

    say("Recording AdamW steps")
    recorded = recording.record(scenarios.EXTRA_STATES + repeats)
    states = recorded.weights
    steps = range(scenarios.EXTRA_STATES, len(states))
    result.changed_shares = [recording.changed(states, s, model.elements) / model.elements for s in steps]
    result.recorded_changes = [recording.changed(states, s, recording.SMALL.elements) for s in steps]

    def run(table: _Scenarios, link: network.Link, size: Llama, more: Sequence[network.Host] = ()) -> None:
        if (wanted := [need for need in table if need in needs]) or more:
            say("Starting a trainer and an engine")
            with rig.start(link, size, states) as started:
                for need in wanted:
                    say(need.value)
                    result.series[need] = table[need](started)
                if more:
                    say("Starting more engines")
                    widened = started.widened(more)
                    say(Need.FAN_OUT.value)
                    result.series[Need.FAN_OUT] = scenarios.fulls(widened)

    if Need.COPY in needs:
        say(Need.COPY.value)
        result.copy_seconds = limits.copy_seconds(model.elements, repeats)
    if shaped:
        with network.hosts(1 + (_ROLLOUT_HOSTS if Need.FAN_OUT in needs else 1)) as (trainer, engine, *more):
            link = network.Link(trainer, engine)
            if Need.IPERF in needs:
                say(Need.IPERF.value)
                result.iperf_bytes_per_second = [limits.iperf_bytes_per_second(link) for _ in range(repeats)]
            run(_SHAPED, link, model, more)
    run(_LOOPBACK, network.LOOPBACK, model)
    small: _Scenarios = {
        Need.REAL_STEPS: scenarios.deltas,
        Need.MARKED: partial(scenarios.marked_deltas, run=recorded),
    }
    run(small, network.LOOPBACK, recording.SMALL)
    if Need.HOOKS in needs:
        say(Need.HOOKS.value)
        stepped = min(model, hooks.LARGEST, key=lambda size: size.elements)
        result.step_seconds, result.step_elements = hooks.step_seconds(stepped, repeats), stepped.elements
    for need, cases in _GROWING.items():
        if need in needs:
            say(need.value)
            result.growth[need] = scaling.compare(cases(result.mib), states)
