"""Takes the measurements that some rows need, and no others."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import partial
from statistics import median

from bench import (
    fp8,
    gpu_rig,
    hooks,
    limits,
    network,
    planning,
    recording,
    rig,
    scaling,
    scenarios,
    variants,
)
from bench.checkout import Checkout
from bench.errors import PeerError
from bench.ranks import Call
from bench.variants import Setting, Variant
from bench.workload import Experts, Linears, Llama, Qwen3


class Need(Enum):
    COPY = "One copy"
    IPERF = "iperf3, shaped link"
    IPERF_RAILS = "iperf3, two shaped links at once"
    LONG_LINK = "The long link's round trip and rate"
    SPARSE = "Sparse, shaped link"
    STAGED = "WeightSync Delta, shaped link, engine busy"
    STAGED_TENSORS = "WeightSync Delta, loopback, 30,000 tensors, engine busy"
    FAN_OUT = "WeightSync Full, shaped links, four rollout hosts"
    COLOCATED = "WeightSync Full, one agent"
    REAL_STEPS = "WeightSync Delta, loopback, small model"
    MARKED = "WeightSync Delta with AdamW, loopback, small model"
    FP8 = "WeightSync Delta in block FP8, loopback, engine busy"
    FP8_LINEARS = "WeightSync Delta in block FP8, loopback, quantised weights alone, engine busy"
    FP8_SMALL = "WeightSync Delta in block FP8, loopback, small model, engine busy"
    HOOKS = "AdamW step"
    PLAN = "Planning for a trillion parameters"
    MORE_BYTES = "Ten times the bytes"
    MORE_TENSORS = "Ten times the tensors"
    MORE_REPLICAS = "Ten times the replicas"
    GPU_STALL = "WeightSync Delta on a GPU, a trainer rank's share, engine busy"
    GPU_PAUSE = "WeightSync Delta on a GPU, an engine rank's share, engine busy"
    WAKE = "WeightSync wake from the host copy"
    PINNED_COPY = "A copy from pinned memory"
    FINGERPRINT = "WeightSync update with nothing new"
    DEVICE_COPY = "A copy within the device"
    IPC = "CUDA IPC, buckets kept mapped"
    FRESH_IPC = "CUDA IPC, buckets shared anew"
    DEVICE_FULL = "WeightSync Full on a GPU, one agent"


@dataclass(frozen=True)
class Earlier:
    """The same updates, made by the other checkout in turns with this one's."""

    need: Need | Variant

    @property
    def value(self) -> str:
        return f"{self.need.value}, other build"


@dataclass(frozen=True)
class InBf16:
    """The same updates to an engine in bf16, made in turns with those in block FP8."""

    need: Need

    @property
    def value(self) -> str:
        return self.need.value.replace("block FP8", "bf16")


Wanted = Need | Variant | Earlier | InBf16
_Scenarios = dict[Wanted, Callable[[rig.Rig], scenarios.Series]]
_MORE: dict[Setting, _Scenarios] = {
    Setting(shaped=True): {Need.SPARSE: scenarios.sparse_deltas, Need.STAGED: scenarios.Deltas(staged=True)},
    Setting(): {Need.COLOCATED: scenarios.Fulls(colocated=True)},
    Setting(moe=True): {Need.STAGED_TENSORS: scenarios.Deltas(staged=True)},
}
_ROLLOUT_HOSTS = 4
_GROWING = {
    Need.MORE_BYTES: scaling.more_bytes,
    Need.MORE_TENSORS: scaling.more_tensors,
    Need.MORE_REPLICAS: scaling.more_replicas,
}
_GPU_SERIES: dict[Need, Callable[[gpu_rig.GpuRig, Qwen3, int], scenarios.Series]] = {
    Need.GPU_STALL: gpu_rig.GpuRig.deltas,
    Need.GPU_PAUSE: gpu_rig.GpuRig.deltas,
    Need.IPC: partial(gpu_rig.GpuRig.buckets, kept=True),
    Need.FRESH_IPC: partial(gpu_rig.GpuRig.buckets, kept=False),
    Need.DEVICE_FULL: gpu_rig.GpuRig.fulls,
}
_GPU_CALLS: dict[Need, Callable[[gpu_rig.GpuRig, Qwen3, int], list[Call]]] = {
    Need.PINNED_COPY: partial(gpu_rig.GpuRig.copies, from_host=True),
    Need.WAKE: gpu_rig.GpuRig.wakes,
    Need.DEVICE_COPY: partial(gpu_rig.GpuRig.copies, from_host=False),
    Need.FINGERPRINT: gpu_rig.GpuRig.fingerprints,
}
GPU_NEEDS = (*_GPU_SERIES, *_GPU_CALLS)


@dataclass
class Measurements:
    model: Llama
    repeats: int
    against: Checkout | None = None
    gpu_shrink: int = 1
    changed_shares: list[float] = field(default_factory=list)
    """Of the model's elements, at each warm step."""
    other_shares: dict[str, float] = field(default_factory=dict)
    """What the steps of each of `variants.LEARNING_RATES` really change."""
    copy_seconds: list[float] = field(default_factory=list)
    iperf_bytes_per_second: list[float] = field(default_factory=list)
    rails_bytes_per_second: list[float] = field(default_factory=list)
    long_link: limits.LongLink | None = None
    recorded_changes: list[int] = field(default_factory=list)
    """How many of the small model's elements each warm step changes."""
    step_seconds: dict[str, list[float]] = field(default_factory=dict)
    step_elements: int = 0
    series: dict[Wanted, scenarios.Series] = field(default_factory=dict)
    plans: list[planning.Plan] = field(default_factory=list)
    growth: dict[Need, scaling.Growth] = field(default_factory=dict)
    gpu: str = ""
    gpu_calls: dict[Need, list[Call]] = field(default_factory=dict)
    """What an engine rank does alone."""
    notes: list[str] = field(default_factory=list)

    @property
    def mib(self) -> int:
        return round(self.model.bytes / 2**20)

    def gpu_model(self, need: Need) -> Qwen3:
        """Both ranks hold the share of the one that is timed: a trainer's 2 GB, or an engine's 8 GB."""
        return Qwen3((8 if need is Need.GPU_STALL else 2) * self.gpu_shrink)

    def seconds(self, need: Wanted) -> list[float]:
        return [update.seconds for update in self.series[need].warm]


def measure(needs: Collection[Wanted], result: Measurements, say: Callable[[str], None]) -> None:
    """Fills in `result`, which says what the workload is."""
    if any(need in GPU_NEEDS for need in needs):
        result.gpu = gpu_rig.require_gpu()
        say("Starting a trainer and an engine on one GPU")
        with gpu_rig.start() as started:
            measure_on_gpu(started, needs, result, say)
    if Need.PLAN in needs:
        say(Need.PLAN.value)
        result.plans = [planning.measure() for _ in range(result.repeats)]
    if set(needs) - {*GPU_NEEDS, Need.PLAN}:
        _measure_host(needs, result, say)


def measure_on_gpu(
    started: gpu_rig.GpuRig, needs: Collection[Wanted], result: Measurements, say: Callable[[str], None]
) -> None:
    for need in (need for need in GPU_NEEDS if need in needs):
        say(need.value)
        if need in _GPU_SERIES:
            result.series[need] = _GPU_SERIES[need](started, result.gpu_model(need), result.repeats)
        else:
            result.gpu_calls[need] = _GPU_CALLS[need](started, result.gpu_model(need), result.repeats)


def _settings(needs: Collection[Wanted]) -> dict[Setting, list[Wanted]]:
    settings = {setting: [need for need in more if need in needs] for setting, more in _MORE.items()}
    for need in needs:
        if isinstance(need, Variant):
            settings.setdefault(need.setting, []).append(need)
    return {setting: wanted for setting, wanted in settings.items() if wanted}


@contextmanager
def _hosts(setting: Setting, needs: Collection[Wanted]) -> Iterator[list[network.Host]]:
    """The trainer's, and then those of the engines."""
    if setting.rails or setting.distant:
        with network.hosts_with_rails() if setting.rails else network.distant_hosts() as hosts:
            yield hosts
    elif setting.shaped:
        with network.hosts(1 + (_ROLLOUT_HOSTS if Need.FAN_OUT in needs else 1)) as hosts:
            yield hosts
    else:
        with network.loopback(isolated=_must_isolate(needs)) as host:
            yield [replace(host, launcher=host.launcher + variants.AVX2_ALONE * setting.avx2)] * 2


def _must_isolate(needs: Collection[Wanted]) -> bool:
    """The peers and libfabric choose for themselves where to listen."""
    return any(isinstance(need, Variant) and (need.method in variants.PEERS or need.rdma) for need in needs)


def _measure_link(
    setting: Setting,
    link: network.Link,
    needs: Collection[Wanted],
    result: Measurements,
    say: Callable[[str], None],
) -> None:
    if setting == variants.FULL.setting and Need.IPERF in needs:
        say(Need.IPERF.value)
        result.iperf_bytes_per_second = [limits.iperf_bytes_per_second(link) for _ in range(result.repeats)]
    if setting.rails and Need.IPERF_RAILS in needs:
        say(Need.IPERF_RAILS.value)
        result.rails_bytes_per_second = [limits.rails_bytes_per_second(link) for _ in range(result.repeats)]
    if setting.distant and Need.LONG_LINK in needs:
        say(Need.LONG_LINK.value)
        result.long_link = limits.long_link(link)


def _measure_host(needs: Collection[Wanted], result: Measurements, say: Callable[[str], None]) -> None:
    model, repeats = result.model, result.repeats
    settings = _settings(needs)
    if any(setting.shaped for setting in settings) or _must_isolate(needs):
        iperf = {Need.IPERF, Need.IPERF_RAILS, Need.LONG_LINK} & set(needs)
        network.require_shaping(*(["iperf3"] if iperf else []))

    say("Recording AdamW steps")
    recorded = recording.record(scenarios.EXTRA_STATES + repeats)
    states = recorded.weights
    steps = range(scenarios.EXTRA_STATES, len(states))
    result.changed_shares = [recording.changed(states, s, model.elements) / model.elements for s in steps]
    result.recorded_changes = [recording.changed(states, s, recording.SMALL.elements) for s in steps]
    others = {}
    for share in {need.share for need in needs if isinstance(need, Variant)} & set(variants.LEARNING_RATES):
        others[share] = recording.record(len(states), variants.LEARNING_RATES[share]).weights
        changes = median(recording.changed(others[share], s, model.elements) for s in steps)
        result.other_shares[share] = changes / model.elements

    def run(rigs: list[rig.Rig], table: _Scenarios, wanted: Iterable[Wanted]) -> None:
        """The second of `rigs`, if there is one, is the other checkout's."""
        for need in wanted:
            say(need.value)
            scenario = need.scenario if isinstance(need, Variant) else table[need]
            if isinstance(need, Need | Variant) and Earlier(need) in needs:
                assert isinstance(scenario, scenarios.Scenario)
                result.series[need], result.series[Earlier(need)] = scenario.in_turns(rigs)
            elif isinstance(need, Variant):
                with rigs[0].replaying(others.get(need.share, states)) as replaying:
                    try:
                        result.series[need] = scenario(replaying)
                    except PeerError as error:
                        result.notes.append(f"{need.method.value} was left out: {error}")
            else:
                result.series[need] = scenario(rigs[0])

    if Need.COPY in needs:
        say(Need.COPY.value)
        result.copy_seconds = limits.copy_seconds(model.elements, repeats)
    for setting, wanted in settings.items():
        with _hosts(setting, needs) as (trainer, engine, *more):
            link = network.Link(trainer, engine)
            _measure_link(setting, link, needs, result, say)
            say("Starting a trainer and an engine")
            sized = Experts.of_size(result.mib) if setting.moe else model
            compared = any(isinstance(need, Earlier) and need.need in wanted for need in needs)
            with ExitStack() as stack:
                rigs = [
                    stack.enter_context(rig.start(link, sized, states, checkout))
                    for checkout in ([None, result.against] if compared else [None])
                ]
                run(rigs, _MORE.get(setting, {}), wanted)
                if more:
                    say(Need.FAN_OUT.value)
                    result.series[Need.FAN_OUT] = scenarios.Fulls()(rigs[0].widened(more))
    small: _Scenarios = {
        Need.REAL_STEPS: scenarios.Deltas(),
        Need.MARKED: partial(scenarios.marked_deltas, run=recorded),
    }
    if wanted := [need for need in small if need in needs]:
        with rig.start(network.LOOPBACK, recording.SMALL, states) as started:
            run([started], small, wanted)
    quantized = {Need.FP8: model, Need.FP8_LINEARS: Linears(model), Need.FP8_SMALL: recording.SMALL}
    for need in (need for need in quantized if need in needs):
        say(need.value)
        result.series[need], result.series[InBf16(need)] = fp8.compare(quantized[need], states)
    if Need.HOOKS in needs:
        say(Need.HOOKS.value)
        stepped = min(model, hooks.LARGEST, key=lambda size: size.elements)
        result.step_seconds, result.step_elements = hooks.step_seconds(stepped, repeats), stepped.elements
    for need, cases in _GROWING.items():
        if need in needs:
            say(need.value)
            result.growth[need] = scaling.compare(cases(result.mib), states)
