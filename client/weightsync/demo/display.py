"""What the demo prints: lines that stay, and on a terminal one line of progress under them."""

import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import weightsync
from weightsync.demo.engine import Sizes
from weightsync.report import CheckReport

Timed = tuple[weightsync.Report, float]

_ROW = "{:>7}  {:<5}  {:>7}  {:>10}  {:>13}  {:>12}  {:<8}  {:>6}  {:<8}"
HEADER = _ROW.format(
    "version", "mode", "changed", "bytes", "trainer stall", "engine pause", "verified", "reward", "executor"
)


class Display:
    def __init__(self) -> None:
        self._start = time.monotonic()

    def say(self, text: str) -> None:
        print(f"[{time.monotonic() - self._start:3.0f} s] {text}", flush=True)

    @contextmanager
    def doing(self, text: str) -> Iterator[None]:
        """Shows `text` while the block runs."""
        self._replace_line(f"{text} ...")
        try:
            yield
        finally:
            self._replace_line("")

    def _replace_line(self, text: str) -> None:
        if sys.stdout.isatty():
            print(f"\r\x1b[K{text}", end="", flush=True)


def row(published: Sequence[Timed], updated: Sequence[Timed], reward: float) -> str:
    """One version, from each trainer rank's and each engine's report. Bytes are what one engine took in."""
    ranks, engines = [report for report, _ in published], [report for report, _ in updated]
    changed = [report.changed for report in ranks if report.changed is not None]
    known = len(changed) == len(ranks)
    line = _ROW.format(
        engines[0].version,
        "/".join(sorted({report.mode for report in engines})),
        f"{sum(changed) / sum(report.elements for report in ranks):.2%}" if known else "-",
        f"{max(report.wire_bytes for report in engines):,}",
        f"{max(seconds for _, seconds in published) * 1e3:.0f} ms",
        f"{max(seconds for _, seconds in updated) * 1e3:.0f} ms",
        "/".join(sorted({report.verified for report in engines})),
        f"{reward:.3f}",
        "/".join(sorted({report.executor for report in ranks + engines})),
    )
    notes = sorted({report.reason for report in engines if report.reason})
    if not notes and all(report.mode == "none" for report in engines):
        notes = [f"already held; {sum(report.wire_bytes for report in ranks):,} bytes if sent whole"]
    return "  ".join([line, *notes]).rstrip()


def quantized(sizes: Sizes) -> str:
    return (
        f"Each engine holds {sizes.quantized_layers} linear layers in block FP8, "
        f"and takes {sizes.bytes / 2**20:,.1f} MiB where bf16 takes {sizes.bytes_in_bf16 / 2**20:,.1f} MiB"
    )


def fp8_update(own: weightsync.Report, in_bf16: weightsync.Report | None) -> str:
    """One engine's tiers, and its bytes beside those of an engine in bf16."""
    tiers = ", ".join(f"{tier.share:.0%} {name.replace('_', ' ')}" for name, tier in own.tiers.items())
    line = f"{'':7}  block FP8, {tiers}"
    if in_bf16 is not None and own.mode == in_bf16.mode == "delta":
        times = in_bf16.wire_bytes / own.wire_bytes
        line += f"; the delta in bf16 has {in_bf16.wire_bytes:,} bytes, {times:.1f} times as many"
    return line


def host_memory(held: Mapping[str, int], models: Sequence[int]) -> str:
    """`held` is by tag, and `models` has the bytes that each engine freed."""
    weights = sum(size for tag, size in held.items() if tag not in ("window", "plan"))
    return (
        f"{'':7}  the engines gave up {sum(models) / 2**20:,.1f} MiB; "
        f"the agent holds {weights / 2**20:,.1f} MiB, {weights / max(models):.2f} times the model, "
        f"and {held.get('window', 0) / 2**20:,.0f} MiB of windows"
    )


def audit(engine: str, check: CheckReport) -> str:
    return (
        f"{'':7}  {engine}'s audit {check.result}: {check.tensors:,} tensors ({check.bytes:,} bytes) "
        f"scrambled, synced and compared; {len(check.skipped):,} skipped"
    )
