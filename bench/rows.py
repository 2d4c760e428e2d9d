"""The rows: how each figure is worked out, and its targets."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import median

from bench import variants
from bench.measure import GPU_NEEDS, Earlier, InBf16, Measurements, Need, Wanted
from bench.planning import Plan
from bench.rig import Update
from bench.scaling import Sample
from bench.scenarios import wire_bytes


@dataclass(frozen=True)
class Figure:
    median: float
    low: float
    high: float

    @staticmethod
    def of(samples: Sequence[float]) -> "Figure":
        return Figure(median(samples), min(samples), max(samples))

    @staticmethod
    def ratio(above: Sequence[float], below: Sequence[float]) -> "Figure":
        """The ratio of the medians. Its spread runs from the worst pairing of samples to the best."""
        return Figure(median(above) / median(below), min(above) / max(below), max(above) / min(below))


@dataclass(frozen=True)
class Row:
    measure: str
    needs: tuple[Wanted, ...]
    figure: Callable[[Measurements], Figure]
    milestone: float | None
    """None for a figure that is only reported."""
    goal: float | None
    """None for a figure that has only a first milestone."""
    times: Callable[[Measurements], tuple[list[float], list[float]]] | None = None
    """For a share of the other checkout's time: this one's seconds, and the other's."""
    parts: Callable[[Measurements], dict[str, list[float]]] | None = None
    """For CPU time: what each group of processes adds to it."""

    def reaches(self, value: float, target: float | None) -> bool:
        higher_is_better = (
            self.goal is not None and self.milestone is not None and self.goal >= self.milestone
        )
        return target is not None and (value >= target if higher_is_better else value <= target)


def _share_of_earlier(
    measure: str,
    need: Need | variants.Variant,
    of: Callable[[Update], float],
    milestone: float,
    goal: float | None,
) -> Row:
    def times(m: Measurements) -> tuple[list[float], list[float]]:
        now, earlier = ([of(update) for update in m.series[each].warm] for each in (need, Earlier(need)))
        return now, earlier

    return Row(
        f"{measure}: share of the other build's time",
        (need, Earlier(need)),
        lambda m: Figure.ratio(*times(m)),
        milestone,
        goal,
        times,
    )


def _share_of_bf16(measure: str, need: Need, of: Callable[[Update], float], milestone: float) -> Row:
    def figure(m: Measurements) -> Figure:
        fp8, bf16 = ([of(update) for update in m.series[each].warm] for each in (need, InBf16(need)))
        return Figure.ratio(fp8, bf16)

    return Row(measure, (need, InBf16(need)), figure, milestone, None)


def _delta_bytes(update: Update) -> int:
    """What the trainer produced or the engine took in, whichever is more."""
    return max(wire_bytes(update.trainers), wire_bytes(update.engines))


def _speed_up(measure: str, baseline: Wanted, product: Wanted, milestone: float, goal: float) -> Row:
    """Both are timed from the first trainer rank entering to the last engine rank returning."""
    return Row(
        measure,
        (baseline, product),
        lambda m: Figure.ratio(m.seconds(baseline), m.seconds(product)),
        milestone,
        goal,
    )


def _workload(number: int, variant: variants.Variant) -> dict[str, Row]:
    def over_peers(m: Measurements) -> Figure:
        ran = [m.seconds(peer) for peer in variant.peers if peer in m.series]
        return Figure.ratio(min(ran, key=median), m.seconds(variant))

    goal = 6 if variant.setting.moe and variant.method is variants.Method.DELTA else 1
    broadcast = variant.rival(variants.Method.BROADCAST)
    return {
        f"W{number}": _speed_up(f"{variant.workload}: speed-up over Broadcast", broadcast, variant, 1, 1),
        f"P{number}": Row("The same: over the fastest peer", (*variant.peers, variant), over_peers, 1, goal),
    }


def _over_peer(
    measure: str, product: variants.Variant, peer: variants.Method, milestone: float, goal: float
) -> Row:
    """Mooncake and NIXL both run, so that the results show the other beside the one that counts."""
    rivals = map(product.rival, (variants.Method.MOONCAKE, variants.Method.NIXL))
    return replace(
        _speed_up(measure, product.rival(peer), product, milestone, goal), needs=(*rivals, product)
    )


def _share_of_link(
    measure: str,
    full: variants.Variant,
    link: Need,
    rates: Callable[[Measurements], Sequence[float]],
    milestone: float,
    goal: float,
) -> Row:
    """Only the model's own bytes count as carried: framing and resends do not."""

    def figure(m: Measurements) -> Figure:
        return Figure.ratio([m.model.bytes / seconds for seconds in m.seconds(full)], rates(m))

    return Row(measure, (full, link), figure, milestone, goal)


def _long_link_rate(m: Measurements) -> list[float]:
    """The higher, so that a delaying tool that holds iperf3 back does not flatter the share."""
    assert m.long_link is not None
    return [max(m.long_link.shaped_bytes_per_second, m.long_link.iperf_bytes_per_second)]


def _cpu(transport: str, full: variants.Variant) -> Row:
    def parts(m: Measurements) -> dict[str, list[float]]:
        used = [update.cpu_seconds for update in m.series[full].warm]
        return {name: [each[name] * 1e9 / m.model.bytes for each in used] for name in used[0]}

    def figure(m: Measurements) -> Figure:
        return Figure.of([sum(update) for update in zip(*parts(m).values(), strict=True)])

    return Row(
        f"Full, loopback, {transport}: CPU seconds for each GB", (full,), figure, None, None, parts=parts
    )


def _stall(m: Measurements) -> Figure:
    """The slowest rank's `publish` call."""
    return Figure.ratio([update.stall for update in m.series[Need.STAGED].warm], m.copy_seconds)


def _pause(m: Measurements) -> Figure:
    """The slowest rank's `update` call, verification included, once the delta is on its node."""
    return Figure.ratio([update.pause for update in m.series[Need.STAGED].warm], m.copy_seconds)


def _colocated(m: Measurements) -> Figure:
    """From the first trainer rank entering to the last engine rank returning, verification included."""
    return Figure.ratio(m.seconds(Need.COLOCATED), m.copy_seconds)


def _bytes_per_change(need: Need, m: Measurements) -> Figure:
    """Untiled steps. Only elements that really changed count, so a needless mark raises the figure."""
    steps = zip(m.series[need].warm, m.recorded_changes, strict=True)
    return Figure.of([_delta_bytes(update) / changed for update, changed in steps])


def _fan_out(measure: str, of: Callable[[Update], float]) -> Row:
    def figure(m: Measurements) -> Figure:
        four, one = ([of(update) for update in m.series[need].warm] for need in (Need.FAN_OUT, variants.FULL))
        return Figure.ratio(four, one)

    return Row(measure, (variants.FULL, Need.FAN_OUT), figure, 1.4, 1.1)


def _plan(measure: str, of: Callable[[Plan], float], milestone: float, goal: float) -> Row:
    return Row(measure, (Need.PLAN,), lambda m: Figure.of([of(plan) for plan in m.plans]), milestone, goal)


def _growth(name: str, need: Need) -> dict[str, Row]:
    """The ranks' memory is left out: its constant part, in torch and Python, would flatter the ratio."""

    def row(measure: str, of: Callable[[Sample], Sequence[float]]) -> Row:
        return Row(
            measure,
            (need,),
            lambda m: Figure.ratio(of(m.growth[need].large), of(m.growth[need].base)),
            13,
            11,
        )

    return {
        f"S11 {name} time": row(
            f"{need.value}: growth in a delta update's time", lambda s: [u.seconds for u in s.series.warm]
        ),
        f"S11 {name} memory": row(
            "The same: growth in the agents' peak memory", lambda s: [peak.agents for peak in s.warm_peaks]
        ),
    }


def _milliseconds(
    measure: str, need: Need, of: Callable[[Update], float], milestone: float, goal: float
) -> Row:
    return Row(
        measure, (need,), lambda m: Figure.of([1e3 * of(u) for u in m.series[need].warm]), milestone, goal
    )


def _share_of_copy(measure: str, need: Need, copy: Need, passes: int, milestone: float, goal: float) -> Row:
    """Both cover the engine's bytes, which the copy takes `passes` times through what limits it."""

    def figure(m: Measurements) -> Figure:
        return Figure.ratio(
            [call.seconds / passes for call in m.gpu_calls[copy]],
            [call.seconds for call in m.gpu_calls[need]],
        )

    return Row(measure, (copy, need), figure, milestone, goal)


ROWS = {
    "S1": _speed_up(
        "Delta, publish to verified, shaped link: speed-up over Broadcast",
        variants.BROADCAST,
        variants.DELTA,
        15,
        28,
    ),
    "S2": _speed_up(
        "The same: speed-up over Sparse, which verifies nothing", Need.SPARSE, variants.DELTA, 2, 3.5
    ),
    "S3": _share_of_link(
        "Full, shaped link: share of iperf3",
        variants.FULL,
        Need.IPERF,
        lambda m: m.iperf_bytes_per_second,
        0.85,
        0.95,
    ),
    "S4": _speed_up(
        "Full, loopback: speed-up over Broadcast",
        variants.BROADCAST_LOOPBACK,
        variants.FULL_LOOPBACK,
        1.5,
        2.5,
    ),
    "S5": Row("Trainer stall for a delta, in copies", (Need.STAGED, Need.COPY), _stall, 5, 3),
    "S6": Row("Engine pause for a delta, in copies", (Need.STAGED, Need.COPY), _pause, 4, 2),
    "S7": Row(
        "Bytes per changed element, Snapshot",
        (Need.REAL_STEPS,),
        partial(_bytes_per_change, Need.REAL_STEPS),
        1.6,
        1.25,
    ),
    "S7 AdamW": Row(
        "Bytes per changed element, AdamW",
        (Need.MARKED, Need.HOOKS),
        partial(_bytes_per_change, Need.MARKED),
        3.5,
        2.6,
    ),
    "S8 time": _fan_out("Full to four rollout hosts: time against one host", lambda update: update.seconds),
    "S8 egress": _fan_out("The same: the trainer's egress", lambda update: update.link_bytes),
    "S9": Row("Colocated full update, streamed, in copies", (Need.COLOCATED, Need.COPY), _colocated, 5, 3),
    "S10 time": _plan(
        "Plan for a 1T-parameter MoE, 256 ranks to 128: seconds", lambda plan: plan.seconds, 10, 2
    ),
    "S10 memory": _plan("The same: peak memory, GiB", lambda plan: plan.peak_bytes / 2**30, 2, 0.5),
    **_growth("bytes", Need.MORE_BYTES),
    **_growth("tensors", Need.MORE_TENSORS),
    **_growth("replicas", Need.MORE_REPLICAS),
    **{name: row for each in enumerate(variants.WORKLOADS, 1) for name, row in _workload(*each).items()},
    "K1": _share_of_earlier("Trainer stall for a delta", Need.STAGED, lambda u: u.stall, 0.8, 0.63),
    "K2": _share_of_earlier("Engine pause for a delta", Need.STAGED, lambda u: u.pause, 0.58, 0.4),
    "K3": _share_of_earlier("Full within one node", Need.COLOCATED, lambda u: u.seconds, 0.67, 0.46),
    # The goal is 38 times Broadcast, where the build that the targets refer to reached 21.
    "K4": _share_of_earlier("Delta at 1 Gbit/s", variants.DELTA, lambda u: u.seconds, 0.7, 0.55),
    "K5": _speed_up("Delta at 1 Gbit/s: speed-up over Sparse", Need.SPARSE, variants.DELTA, 2.4, 3.1),
    # Their goal is for the whole update, and is P17's.
    "K6": _share_of_earlier(
        "Trainer stall, 30,000 tensors", Need.STAGED_TENSORS, lambda u: u.stall, 0.4, None
    ),
    "K7": _share_of_earlier(
        "Engine pause, 30,000 tensors", Need.STAGED_TENSORS, lambda u: u.pause, 0.25, None
    ),
    "Q1": _share_of_bf16(
        "Block-FP8 delta of the whole model, whose embedding and head stay bf16: share of bf16's bytes",
        Need.FP8,
        _delta_bytes,
        1 / 8,
    ),
    "Q1 quantised": _share_of_bf16(
        "The same, for the quantised weights alone, on both sides", Need.FP8_LINEARS, _delta_bytes, 1 / 8
    ),
    "Q1 untiled": _share_of_bf16(
        "The same, for the whole of the small model, untiled", Need.FP8_SMALL, _delta_bytes, 1 / 8
    ),
    "Q2": _share_of_bf16("Engine pause for a block-FP8 delta, against bf16", Need.FP8, lambda u: u.pause, 1),
    "Q3": _share_of_bf16(
        "Trainer stall for a block-FP8 delta, against bf16", Need.FP8, lambda u: u.stall, 1.5
    ),
    "T1": _over_peer(
        "Full, loopback: speed-up over Mooncake", variants.FULL_LOOPBACK, variants.Method.MOONCAKE, 1, 1.35
    ),
    "T2": Row(
        "The same with TLS: time against without",
        (variants.FULL_LOOPBACK, variants.FULL_TLS),
        lambda m: Figure.ratio(m.seconds(variants.FULL_TLS), m.seconds(variants.FULL_LOOPBACK)),
        2,
        1.6,
    ),
    "T3": _over_peer(
        "Delta, loopback: speed-up over Mooncake",
        variants.Variant(variants.Method.DELTA),
        variants.Method.MOONCAKE,
        1.5,
        2,
    ),
    "T4": _over_peer(
        "Full, loopback, 30,000 tensors: speed-up over NIXL",
        variants.Variant(variants.Method.FULL, variants.Setting(moe=True)),
        variants.Method.NIXL,
        2.5,
        5,
    ),
    "T5": _share_of_link(
        "Full, two shaped links: share of iperf3 on both",
        variants.FULL_RAILS,
        Need.IPERF_RAILS,
        lambda m: m.rails_bytes_per_second,
        0.9,
        0.9,
    ),
    "T6": _share_of_link(
        "Full, 50 ms round trip: share of the link",
        variants.FULL_DISTANT,
        Need.LONG_LINK,
        _long_link_rate,
        0.8,
        0.8,
    ),
    "T7 TCP": _cpu("TCP", variants.FULL_LOOPBACK),
    "T7 TLS": _cpu("TCP with TLS", variants.FULL_TLS),
    "T7 libfabric": _cpu("libfabric's tcp provider", variants.FULL_LIBFABRIC),
    "G1": _milliseconds("Engine pause for a delta, ms", Need.GPU_PAUSE, lambda u: u.pause, 100, 25),
    "G2": _milliseconds("Trainer stall for a delta, ms", Need.GPU_STALL, lambda u: u.stall, 200, 80),
    "G3": _share_of_copy(
        "Wake from the host copy: share of a pinned copy's rate", Need.WAKE, Need.PINNED_COPY, 1, 0.6, 0.9
    ),
    # A copy both reads and writes the device's memory, and a fingerprint only reads it.
    "G4": _share_of_copy(
        "Fingerprint in place: share of device bandwidth", Need.FINGERPRINT, Need.DEVICE_COPY, 2, 0.5, 0.8
    ),
    "G5": _speed_up("Colocated full update: speed-up over CUDA IPC", Need.IPC, Need.DEVICE_FULL, 1, 1.5),
    "G5 fresh": _speed_up(
        "The same, if each update shares its buckets anew", Need.FRESH_IPC, Need.DEVICE_FULL, 1, 1.5
    ),
}
COMPARING_ROWS = [name for name, row in ROWS.items() if row.times]
HOST_ROWS = [name for name, row in ROWS.items() if set(row.needs).isdisjoint(GPU_NEEDS)]
