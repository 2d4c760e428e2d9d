"""Results as Markdown."""

from collections.abc import Iterable, Iterator, Sequence
from statistics import median
from typing import Any

from bench.measure import Need


def render(results: dict[str, Any]) -> str:
    sections = [
        _targets(results),
        _comparison(results),
        _cpu(results),
        *results["notes"],
        _times(results),
        _rails(results),
        _long_link(results),
        _hooks(results),
        _plan(results),
        _growth(results),
        _stages(results),
        _workload(results),
        _gpu_workload(results),
        _hardware(results),
    ]
    return "\n\n".join(section for section in sections if section)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([f"| {' | '.join(header)} |", "|---" * len(header) + "|", *lines]) if lines else ""


def _targets(results: dict[str, Any]) -> str:
    def met(row: dict[str, Any]) -> str:
        if row["milestone"] is None:
            return ""
        return "goal" if row["goal_met"] else "first milestone" if row["milestone_met"] else "**no**"

    return table(
        ["Row", "Measure", "Median", "Spread", "First milestone", "Goal", "Met"],
        (
            [
                name,
                row["measure"],
                _figure(row["median"]),
                f"{_figure(row['low'])} to {_figure(row['high'])}",
                *("" if target is None else f"{target:g}" for target in (row["milestone"], row["goal"])),
                met(row),
            ]
            for name, row in results["rows"].items()
        ),
    )


def _comparison(results: dict[str, Any]) -> str:
    def cell(seconds: list[float]) -> str:
        return f"{_ms(median(seconds))} ({_ms(min(seconds))} to {_ms(max(seconds))})"

    return table(
        ["Row", "Median (least to most)", "This build, ms", f"The other, {results['against']}, ms"],
        (
            [name, row["measure"].partition(":")[0], cell(seconds["this"]), cell(seconds["other"])]
            for name, row in results["rows"].items()
            if (seconds := row["seconds"])
        ),
    )


def _cpu(results: dict[str, Any]) -> str:
    groups = {"agents": "Agents", "trainer_ranks": "Trainer ranks", "engine_ranks": "Engine ranks"}
    return table(
        ["Row", "CPU seconds for each GB, medians", *groups.values()],
        (
            [name, row["measure"].partition(":")[0], *(f"{median(parts[group]):.3f}" for group in groups)]
            for name, row in results["rows"].items()
            if (parts := row["parts"])
        ),
    )


def _times(results: dict[str, Any]) -> str:
    def line(
        name: str, warm: Sequence[float], cold: float | None = None, sent: float | None = None
    ) -> list[str]:
        return [
            name,
            _ms(median(warm)),
            ", ".join(map(_ms, warm)),
            "" if cold is None else _ms(cold),
            "" if sent is None else f"{sent / 2**20:.2f}",
        ]

    def lines() -> Iterator[list[str]]:
        if results["copy_seconds"]:
            yield line(Need.COPY.value, results["copy_seconds"])
        for need, key in (Need.IPERF, "iperf_bytes_per_second"), (Need.IPERF_RAILS, "rails_bytes_per_second"):
            if rates := results[key]:
                name = f"{need.value}: the model's bytes at {median(rates) * 8 / 1e6:.0f} Mbit/s"
                yield line(name, [results["workload"]["bytes"] / rate for rate in rates])
        for name, series in results["series"].items():
            warm, sent = series["warm"], median(update["link_bytes"] for update in series["warm"])
            if "engine busy" in name:  # Its time from end to end includes the engine's deliberate delay.
                yield line(
                    f"{name}: trainer stall", [update["trainer_seconds"] for update in warm], sent=sent
                )
                yield line(f"{name}: engine pause", [update["engine_seconds"] for update in warm])
            else:
                yield line(name, [update["seconds"] for update in warm], series["cold"]["seconds"], sent)
        for name, calls in results["gpu_calls"].items():
            yield line(name, [call["seconds"] for call in calls])

    return table(
        ["Time", "Median, ms", "Warm repetitions, ms", "Cold first sync, ms", "MiB on the link"], lines()
    )


def _rails(results: dict[str, Any]) -> str:
    updates = (update for series in results["series"].values() for update in series["warm"])
    shares = [sent / update["link_bytes"] for update in updates for sent in update["rail_bytes"]]
    if not shares:
        return ""
    return (
        f"Each of the two links carried {min(shares):.0%} to {max(shares):.0%} of an update's bytes. "
        "The agents' own addresses are on a third."
    )


def _long_link(results: dict[str, Any]) -> str:
    if not (link := results["long_link"]):
        return ""
    shaped, iperf = (link[f"{rate}_bytes_per_second"] * 8 / 1e6 for rate in ("shaped", "iperf"))
    return (
        f"The long link is shaped to {shaped:,.0f} Mbit/s, and its round trip took "
        f"{_ms(link['round_trip_seconds'])} ms. Eight streams of iperf3 settled at {iperf:,.0f} Mbit/s. "
        "T6 is a share of the higher rate."
    )


def _hooks(results: dict[str, Any]) -> str:
    step = results["adamw_step"]
    if not step["seconds"]:
        return ""
    fused, foreach, hooked = (median(step["seconds"][kind]) for kind in ("fused", "foreach", "hooked"))
    added = hooked - fused
    return (
        f"The AdamW detector's hooks add {_ms(added)} ms to a step on {step['elements']:,} parameters, "
        f"on one core: {added / fused:.1f} times torch's fused step ({_ms(fused)} ms), "
        f"and {added / foreach:.1f} times its foreach step ({_ms(foreach)} ms)."
    )


def _plan(results: dict[str, Any]) -> str:
    if not results["plans"]:
        return ""
    plan = results["plans"][0]
    ends = {
        "Out of a trainer node": plan["most_sent_bytes"],
        "Into a rollout node": plan["most_received_bytes"],
    }
    projection = table(
        ["Busiest link, full update", "GB", "Projected at 400 Gbit/s, s", "At 8 x 400 Gbit/s, s"],
        (
            [end, f"{size / 1e9:.1f}", f"{size / 50e9:.2f}", f"{size / 400e9:.2f}"]
            for end, size in ends.items()
        ),
    )
    summary = "S10's plan has {pieces:,} pieces, for {parameters:,} parameters in {tensors:,} tensors."
    return f"{summary.format(**plan)}\n\n{projection}"


def _growth(results: dict[str, Any]) -> str:
    def figures(sample: dict[str, Any]) -> dict[str, float]:
        def warm_mib(of: str) -> float:
            return float(median(peak[of] for peak in sample["warm_peak_bytes"]) / 2**20)

        return {
            "Model, MiB": sample["bytes"] / 2**20,
            "Tensors": sample["tensors"],
            "Replicas": sample["replicas"],
            "Joining, ms": sample["join_seconds"] * 1e3,
            "Cold first sync, ms": sample["cold"]["seconds"] * 1e3,
            "Delta, median, ms": median(update["seconds"] for update in sample["warm"]) * 1e3,
            "Agents' peak in the cold sync, MiB": sample["cold_peak_bytes"]["agents"] / 2**20,
            "Agents' peak in a delta, median, MiB": warm_mib("agents"),
            "Ranks' peak in a delta, median, MiB": warm_mib("ranks"),
        }

    def cell(base: float, large: float) -> str:
        return f"{base:,.0f}" if base == large else f"{base:,.0f} to {large:,.0f} ({large / base:.1f}x)"

    pairs = [(figures(growth["base"]), figures(growth["large"])) for growth in results["growth"].values()]
    names = dict.fromkeys(name for base, _ in pairs for name in base)
    return table(
        ["S11", *results["growth"]],
        ([name, *(cell(base[name], large[name]) for base, large in pairs)] for name in names),
    )


def _stages(results: dict[str, Any]) -> str:
    grown = {
        f"{name}: {size}": sample
        for name, growth in results["growth"].items()
        for size, sample in growth.items()
    }

    calls = {
        (name, call): [update["stages"][call] for update in series["warm"]]
        for name, series in (results["series"] | grown).items()
        for call in ("publish", "update")
    } | {(name, "update"): [call["stages"] for call in made] for name, made in results["gpu_calls"].items()}

    def lines() -> Iterator[list[str]]:
        for (name, call), samples in calls.items():
            if stages := dict.fromkeys(stage for sample in samples for stage in sample):
                medians = (f"{stage} {_ms(median(s.get(stage, 0) for s in samples))}" for stage in stages)
                yield [name, f"`{call}`", ", ".join(medians)]

    text = table(["Scenario", "Call", "The slowest rank's stages: medians, ms"], lines())
    note = "Unless the engine is busy, it is inside `update` while `publish` runs, so `wait` includes that."
    return f"{text}\n\n{note}" if text else ""


def _workload(results: dict[str, Any]) -> str:
    workload = results["workload"]
    if not workload["changed_shares"] or not results["series"]:
        return ""
    return (
        f"Workload: {workload['bytes'] / 2**20:.0f} MiB of bf16 in {workload['tensors']} tensors, "
        "from two FSDP2 ranks to two tensor-parallel ranks. "
        f"A step changes {median(workload['changed_shares']):.2%} of the elements "
        f"(AdamW at {workload['learning_rate']:g}, recorded on {workload['recorded_elements']:,} "
        "parameters and tiled). "
        "A cold sync fills an empty engine, except that Sparse starts from equal weights. "
        "The engine's bits were checked after every update, outside the timing."
    )


def _gpu_workload(results: dict[str, Any]) -> str:
    if not results["hardware"]["gpu"]:
        return ""
    trainer, engine = (results["gpu_bytes"][side] / 1e9 for side in ("trainer", "engine"))
    return (
        f"The G rows' workload: Qwen3-8B's tensors, with {trainer:.2f} GB of bf16 for G2 and {engine:.2f} GB "
        "for the others, from one process with fp32 weights to another on the same GPU. "
        "A delta changes 1.5% of the elements. The calls are the plug-ins': `publish(will_serve=True)`, "
        "`wait(staged=True)`, and `update` inside `serving()`. "
        "WeightSync verifies each update within its time, and CUDA IPC verifies nothing. "
        "The engine's bits were checked after every update, outside the timing."
    )


def _hardware(results: dict[str, Any]) -> str:
    hardware = results["hardware"]
    gpu = f" GPU: {hardware['gpu']}." if hardware["gpu"] else ""
    return (
        "Hardware: {cpus} CPUs of {cpu} ({simd}), {memory_gib} GiB, Linux {kernel}, torch {torch}, "
        "torch threads per rank: {threads_per_rank}.".format(**hardware)
        + gpu
    )


def _figure(value: float) -> str:
    return f"{value:.3f}" if value < 0.2 else f"{value:.2f}"


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:.1f}" if seconds < 0.1 else f"{seconds * 1e3:.0f}"
