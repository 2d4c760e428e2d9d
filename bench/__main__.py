"""Measures WeightSync beside its baselines. Exits with 2 if it cannot."""

import argparse
import json
import signal
import sys
import time
from pathlib import Path

import weightsync
from bench import checkout, markdown, results
from bench.measure import Measurements, measure
from bench.rows import COMPARING_ROWS, HOST_ROWS, ROWS
from bench.workload import Llama
from weightsync.commands.options import positive
from weightsync.demo.cleanup import exit_on_signals


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument(
        "--rows",
        type=_rows,
        default=HOST_ROWS,
        help="such as S1,S5 or K (default: all but G, which need a GPU)",
    )
    parser.add_argument(
        "--against",
        metavar="CHECKOUT",
        help="the K rows' other build: a built checkout, or a commit to build under build/against",
    )
    parser.add_argument("--mib", type=positive, default=results.MIB, help="model size (default: %(default)s)")
    parser.add_argument(
        "--gpu-shrink", type=positive, default=1, metavar="N", help="the G rows use an Nth of Qwen3-8B's rows"
    )
    parser.add_argument(
        "--repeats", type=positive, default=results.REPEATS, help="warm repetitions (default: %(default)s)"
    )
    parser.add_argument(
        "--json",
        type=Path,
        default=Path("build/bench.json"),
        help="the chart goes beside it (default: %(default)s)",
    )
    parser.add_argument("--check", action="store_true", help="exit with 1 if a first milestone is missed")
    arguments = parser.parse_args()
    left_out = [] if arguments.against else [name for name in arguments.rows if name in COMPARING_ROWS]
    note = f"Left out, for want of another build to compare with: {', '.join(left_out)}. Pass --against."
    if not (rows := [name for name in arguments.rows if name not in left_out]):
        parser.error(note)
    start = time.monotonic()

    def say(text: str) -> None:
        print(f"[{time.monotonic() - start:3.0f} s] {text}", file=sys.stderr)

    try:
        with exit_on_signals():
            against = checkout.find(arguments.against) if arguments.against else None
            needs = dict.fromkeys(need for name in rows for need in ROWS[name].needs)
            measurements = Measurements(
                Llama.of_size(arguments.mib), arguments.repeats, against, arguments.gpu_shrink
            )
            measure(needs, measurements, say)
        measurements.notes += [note] if left_out else []
        collected = results.collect(rows, measurements, arguments.mib)
        print(markdown.render(collected), flush=True)
        arguments.json.parent.mkdir(parents=True, exist_ok=True)
        arguments.json.write_text(json.dumps(collected, indent=2) + "\n")
        if set(rows) & set(HOST_ROWS):
            from bench import chart  # The GPU bundle has no matplotlib.

            if chart.draw(collected, picture := arguments.json.with_suffix(".svg")):
                say(f"Wrote {picture}")
    except (weightsync.Error, OSError) as error:
        print(f"bench: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT

    missed = [name for name, row in collected["rows"].items() if not row["milestone_met"]]
    say(f"Wrote {arguments.json}" + (f". First milestone missed: {', '.join(missed)}" if missed else ""))
    return 1 if missed and arguments.check else 0


def _rows(text: str) -> list[str]:
    """A number alone, such as S7, stands for all the rows that have it, and so does a letter."""
    spellings = {row: {row.upper(), row.split()[0], row[0]} for row in ROWS}
    names = [name.strip().upper() for name in text.split(",")]
    for name in names:
        if not any(name in known for known in spellings.values()):
            raise argparse.ArgumentTypeError(f"there is no row {name!r}. Choose from {', '.join(ROWS)}.")
    return [row for row, known in spellings.items() if known.intersection(names)]


if __name__ == "__main__":
    sys.exit(main())
