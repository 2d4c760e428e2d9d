"""A run's results as plain data, which is what the JSON file holds."""

import os
import platform
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from bench import recording
from bench.measure import Measurements, Need
from bench.ranks import Call
from bench.rig import Update, threads_per_rank
from bench.rows import ROWS, Row
from bench.scaling import Sample
from bench.scenarios import Series, reports, wire_bytes

MIB = 512
REPEATS = 5
"""The workload for which the targets are set."""


def collect(rows: Sequence[str], measurements: Measurements, mib: int) -> dict[str, Any]:
    repeats = measurements.repeats
    notes = list(measurements.notes)
    if mib != MIB or repeats < REPEATS:
        notes.append(
            f"The targets are set for {MIB} MiB and {REPEATS} or more repetitions, and this run differs."
        )
    if measurements.gpu_shrink != 1:
        notes.append("The G rows' targets are set for the whole of Qwen3-8B, and this run shrinks it.")
    return {
        "rows": {name: _row(ROWS[name], measurements) for name in rows},
        "notes": notes,
        "against": measurements.against and measurements.against.name,
        "workload": {
            "bytes": measurements.model.bytes,
            "tensors": len(measurements.model.tensors),
            "repeats": repeats,
            "learning_rate": recording.LEARNING_RATE,
            "recorded_elements": recording.SMALL.elements,
            "changed_shares": measurements.changed_shares,
            "other_shares": measurements.other_shares,
        },
        "copy_seconds": measurements.copy_seconds,
        "iperf_bytes_per_second": measurements.iperf_bytes_per_second,
        "rails_bytes_per_second": measurements.rails_bytes_per_second,
        "long_link": measurements.long_link and asdict(measurements.long_link),
        "adamw_step": {"elements": measurements.step_elements, "seconds": measurements.step_seconds},
        "series": {need.value: _series(series) for need, series in measurements.series.items()},
        "plans": [asdict(plan) for plan in measurements.plans],
        "growth": {
            need.value: {"base": _sample(growth.base), "large": _sample(growth.large)}
            for need, growth in measurements.growth.items()
        },
        "gpu_calls": {
            need.value: [{"seconds": call.seconds, "stages": _stages([call])} for call in calls]
            for need, calls in measurements.gpu_calls.items()
        },
        "gpu_bytes": {
            "trainer": measurements.gpu_model(Need.GPU_STALL).bytes,
            "engine": measurements.gpu_model(Need.GPU_PAUSE).bytes,
        },
        "hardware": _hardware() | {"gpu": measurements.gpu},
    }


def _row(row: Row, measurements: Measurements) -> dict[str, Any]:
    figure = row.figure(measurements)
    return {
        "measure": row.measure,
        **asdict(figure),
        "milestone": row.milestone,
        "goal": row.goal,
        "milestone_met": row.milestone is None or row.reaches(figure.median, row.milestone),
        "goal_met": row.reaches(figure.median, row.goal),
        "seconds": row.times and dict(zip(("this", "other"), row.times(measurements), strict=True)),
        "parts": row.parts and row.parts(measurements),
    }


def _sample(sample: Sample) -> dict[str, Any]:
    return {
        "bytes": sample.case.model.bytes,
        "tensors": sample.case.model.count,
        "replicas": sample.case.replicas,
        "join_seconds": sample.join_seconds,
        "cold_peak_bytes": asdict(sample.cold_peak),
        "warm_peak_bytes": [asdict(peak) for peak in sample.warm_peaks],
        **_series(sample.series),
    }


def _series(series: Series) -> dict[str, Any]:
    return {"cold": _update(series.cold), "warm": [_update(update) for update in series.warm]}


def _update(update: Update) -> dict[str, Any]:
    return {
        "seconds": update.seconds,
        "trainer_seconds": update.stall,
        "engine_seconds": update.pause,
        "link_bytes": update.link_bytes,
        "rail_bytes": list(update.rail_bytes),
        "wire_bytes": wire_bytes(update.trainers) if reports(update.trainers) else None,
        "stages": {"publish": _stages(update.trainers), "update": _stages(update.engines)},
    }


def _stages(calls: list[Call]) -> dict[str, float]:
    """The slowest rank's."""
    report = max(calls, key=lambda call: call.seconds).report
    return {} if report is None else dict(report.seconds)


def _hardware() -> dict[str, Any]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return {
        "cpu": next(names, platform.machine()),
        "cpus": len(os.sched_getaffinity(0)),
        "simd": torch.backends.cpu.get_cpu_capability(),
        "memory_gib": round(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30),
        "kernel": platform.release(),
        "torch": str(torch.__version__),
        "threads_per_rank": threads_per_rank(),
    }
