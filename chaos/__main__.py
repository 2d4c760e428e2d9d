"""`make chaos`: a fleet of real processes under seeded faults, with every call judged."""

import argparse
import contextlib
import itertools
import math
import os
import secrets
import shutil
import sys
from pathlib import Path

import weightsync
from bench.errors import BenchError
from chaos.judge import Violation
from chaos.logs import Logs
from chaos.nodes import network
from chaos.run import NODES, PHASES, TAPPED, Run
from chaos.summary import summary
from chaos.transport import Transport
from weightsync.demo.cleanup import exit_on_signals


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m chaos", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--seed", type=int, default=secrets.randbelow(10**6), help="fixes the faults, but not their timing")
    add("--faults", type=int, default=200, help="at least this many")
    add("--updates", type=int, default=1000, help="at least this many that take a replica to a new version")
    add("--gap", type=float, default=1.5, help="mean seconds between faults")
    add("--timeout", type=float, default=2.0, help="spec.transfer.timeout, in seconds")
    add("--phases", type=int, nargs="+", choices=range(1, len(PHASES) + 1), metavar="N", help="only these")
    add(
        "--transport",
        choices=["Auto", "Host", "RDMA"],
        default="Auto",
        help="RDMA is libfabric's tcp provider",
    )
    add("--tls", action="store_true", help="give the agents certificates")
    add("--logs", type=Path, default=Path("build/chaos"), help="gets a folder for each run that fails")
    add("--keep-logs", action="store_true", help="also of a run that passes")
    arguments = parser.parse_args()
    numbers = arguments.faults, arguments.updates, arguments.gap, arguments.timeout
    if not all(0 < number < math.inf for number in numbers):
        parser.error("--faults, --updates, --gap and --timeout must be above 0")
    if os.geteuid() != 0 or not all(map(shutil.which, ["ip", "nft", "setpriv"])):
        parser.error("it needs root, and the packages iproute2, nftables and util-linux")
    return arguments


def _play(run: Run, arguments: argparse.Namespace) -> None:
    phases = [PHASES[number - 1] for number in arguments.phases or range(1, len(PHASES) + 1)]
    share = math.ceil(arguments.faults / len(phases))
    for number, phase in enumerate(itertools.cycle(phases), 1):
        run.enter(phase)
        while run.faults.total() < number * share:
            run.strike(arguments.gap)
        seconds = run.settle()
        faults, updates = run.faults.total(), run.fleet.updates.total()
        print(
            f"{faults:>5} faults {updates:>7,} updates  {PHASES.index(phase) + 1:>2}. {phase}: "
            f"all {len(run.fleet.replicas)} replicas were current {seconds:.1f} s after healing",
            flush=True,
        )
        if number >= len(phases) and faults >= arguments.faults and updates >= arguments.updates:
            break
    if not run.relayed_bytes():
        raise Violation("no rollout node relayed a byte")


def _passes(arguments: argparse.Namespace, logs: Logs) -> bool:
    transport = Transport(arguments.transport, arguments.tls)
    with network(NODES, TAPPED, transport, arguments.seed, logs) as nodes:
        run, violation = Run(nodes, arguments.seed, arguments.timeout, logs.note), None
        with contextlib.closing(run.fleet):
            try:
                _play(run, arguments)
            except (
                Violation,
                weightsync.Error,
            ) as error:  # The second: a sound agent did not start or handle.
                violation = error
                logs.note(f"VIOLATION {error}")
                for node in nodes.nodes:
                    node.save_evidence()
            print(f"\n{summary(run)}\n")
    if violation:
        print(f"FAILED after {logs.seconds:.0f} s, with seed {arguments.seed}: {violation}")
    else:
        print(f"Passed in {logs.seconds:.0f} s.")
    return violation is None


def main() -> int:
    arguments = _arguments()
    print(f"Seed {arguments.seed}.", flush=True)
    logs, passed = Logs(arguments.logs, f"seed-{arguments.seed}"), False
    try:
        with exit_on_signals():
            passed = _passes(arguments, logs)
    finally:
        logs.close(keep=arguments.keep_logs or not passed)
    return 0 if passed else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (BenchError, weightsync.Error, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
