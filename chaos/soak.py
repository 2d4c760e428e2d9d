"""`make soak`: thousands of versions with replicas coming and going, in which no process may grow."""

import argparse
import contextlib
import math
import secrets
import sys
import time
from collections import defaultdict
from pathlib import Path

import weightsync
from chaos import usage
from chaos.churn import NODES, PERIOD, Churn
from chaos.judge import Violation
from chaos.logs import Logs
from chaos.usage import Usage
from weightsync.demo.cleanup import exit_on_signals

_SAMPLES = 10
# An agent gives its free heap back every 5 s, and a closed client's thread ends within half a second.
_REST_SECONDS = 5.5


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m chaos.soak", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--seed", type=int, default=secrets.randbelow(10**6), help="fixes who comes and goes")
    add("--updates", type=int, default=5000, help="at least this many for each replica that stays")
    add("--logs", type=Path, default=Path("build/chaos"), help="gets a folder for each run that fails")
    add("--keep-logs", action="store_true", help="also of a run that passes")
    arguments = parser.parse_args()
    if arguments.updates < _SAMPLES * PERIOD:
        parser.error(f"--updates must be {_SAMPLES * PERIOD} at least, to show a trend")
    return arguments


def _table(samples: dict[str, list[Usage]]) -> str:
    lines = [f"{'2nd quarter to 4th':<24}{'KiB':>20}{'Descriptors':>14}{'Threads':>14}"]
    for name, series in samples.items():
        cells = [f"{early:,} to {late:,}" for early, late in zip(*usage.floors(series), strict=True)]
        lines.append(f"{name:<24}{cells[0]:>20}{cells[1]:>14}{cells[2]:>14}")
    return "\n".join(lines)


def _soak(arguments: argparse.Namespace, logs: Logs) -> None:
    with logs.as_stderr("agents.log"):
        cluster = weightsync.local(nodes=NODES)
    samples: dict[str, list[Usage]] = defaultdict(list)
    with cluster, contextlib.closing(Churn(cluster, arguments.seed, logs.note)) as churn:
        for _ in range(_SAMPLES):
            for _ in range(math.ceil(arguments.updates / PERIOD / _SAMPLES)):
                churn.run_period()
            time.sleep(_REST_SECONDS)
            for name, pid in churn.lasting().items():
                samples[name].append(usage.measure(pid))
                logs.note(f"USAGE {name}: {samples[name][-1]} {usage.thread_names(pid)}")
            print(f"{len(churn.judge.steps):>7,} versions after {logs.seconds:.0f} s", flush=True)
    events = ", ".join(f"{name} {count:,}" for name, count in sorted(churn.events.items()))
    print(f"\n{_table(samples)}\n\n{len(churn.judge.steps):,} versions. Replicas: {events}.")
    print(f"{churn.judge.compared:,} updates of single ranks were compared, which is all that returned.\n")
    for name, series in samples.items():
        usage.check_flat(name, series)


def main() -> int:
    arguments = _arguments()
    print(f"Seed {arguments.seed}.", flush=True)
    logs, passed = Logs(arguments.logs, f"soak-{arguments.seed}"), False
    try:
        with exit_on_signals():
            _soak(arguments, logs)
        print(f"Passed in {logs.seconds:.0f} s.")
        passed = True
    except Violation as violation:
        print(f"FAILED after {logs.seconds:.0f} s, with seed {arguments.seed}: {violation}")
    finally:
        logs.close(keep=arguments.keep_logs or not passed)
    return 0 if passed else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (weightsync.Error, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
