"""Where the CPU time of one update goes, on loopback: `perf record` on every rank and agent."""

import argparse
import re
import signal
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import groupby
from statistics import median

import weightsync
from bench import markdown, network, perf, recording, results, rig, scenarios
from bench.ranks import Timed
from bench.workload import Experts, Llama, Model
from weightsync.commands.options import positive
from weightsync.demo.cleanup import exit_on_signals, scratch_folder


class Role(Enum):
    TRAINER = "Trainer ranks"
    ENGINE = "Engine ranks"
    AGENT = "Agents"


class Kind(Enum):
    LIBRARY = "The rank library"
    PYTHON = "Python and torch"
    KERNELS = "Kernels and codec"
    XXHASH = "xxHash"
    COPIES = "Copies and fills in libc"
    TRANSPORT = "The transport and asio"
    OPENSSL = "OpenSSL"
    GRPC = "gRPC and protobuf"
    REST = "The rest"
    LINUX_COPIES = "Linux: copies to and from user space"
    LINUX_TCP = "Linux: TCP and sockets"
    LINUX = "Linux: the rest"


@dataclass(frozen=True)
class Workload:
    title: str
    scenario: scenarios.Scenario
    many_tensors: bool = False

    def model(self, mib: int) -> Model:
        return Experts.of_size(mib) if self.many_tensors else Llama.of_size(mib)


WORKLOADS = {
    "delta": Workload("Delta", scenarios.Deltas()),
    "full": Workload("Full", scenarios.Fulls()),
    "tls": Workload("Full, TLS", scenarios.Fulls(tls=True)),
    "colocated": Workload("Full, one agent", scenarios.Fulls(colocated=True)),
    "tensors": Workload("Delta, 30,000 tensors", scenarios.Deltas(), many_tensors=True),
    "full-tensors": Workload("Full, 30,000 tensors", scenarios.Fulls(), many_tensors=True),
}

_COPY = re.compile(r"^_*mem(cpy|move|set)")
_LINUX_COPY = re.compile(r"rep_movs|copy_user|copy_(to|from)_(user|iter)|copy_page_(to|from)_iter")
_LINUX_TCP = re.compile(
    r"(^|_)(tcp|bbr|cubictcp|inet|ip|ipv4|skb|skbmem|sk|sock|net|netif|napi|loopback|nf|sendmsg|recvmsg)(_|$)"
    r"|dev_(queue|hard_start)_xmit|process_backlog"
)
_OPENSSL_FILE = re.compile(r"lib(ssl|crypto)\.")
_XXHASH = re.compile(r"^_*XXH|^libxxhash")
_TRANSPORT_SYMBOL = re.compile(r"weightsync::transport::|asio::")
_GRPC_FILE = re.compile(r"lib(grpc|gpr|protobuf|upb)|_message\.abi3")
_GRPC_SYMBOL = re.compile(r"grpc|protobuf|weightsync::pb::")
_KERNEL_FILE = re.compile(r"lib(hwy|zstd)")
# The kernels are in Highway's namespaces. The codec has none of its own, so its functions are named.
_KERNEL_SYMBOL = re.compile(
    r"::N_[A-Z0-9_]+::|::(executor|cast|Edits)::|^_*(hwy|ZSTD|HUF|FSE|HIST)"
    r"|::((En|De)code(Sparse|Whole)|(Put|Take|Append)(List|Gaps|Differences|Prefixes|Plane|Values)"
    r"|(Seal|Check)Frame|Patch)\b"
)
_SYMBOL_WIDTH = 100


def kind_of(role: Role, sample: perf.Sample) -> Kind:
    """A sample has no stack, so a copy or an allocation in libc is not counted to its caller."""
    if sample.in_linux:
        if _LINUX_COPY.search(sample.symbol):
            return Kind.LINUX_COPIES
        return Kind.LINUX_TCP if _LINUX_TCP.search(sample.symbol) else Kind.LINUX
    if sample.file.startswith("libweightsync_rank"):
        return Kind.LIBRARY
    if _COPY.search(sample.symbol):
        return Kind.COPIES
    if _GRPC_FILE.search(sample.file):
        return Kind.GRPC
    if role is not Role.AGENT:
        return Kind.PYTHON
    if _OPENSSL_FILE.search(sample.file):
        return Kind.OPENSSL
    if _XXHASH.search(sample.symbol) or _XXHASH.search(sample.file):
        return Kind.XXHASH
    if _TRANSPORT_SYMBOL.search(sample.symbol):
        return Kind.TRANSPORT
    if _KERNEL_FILE.search(sample.file) or _KERNEL_SYMBOL.search(sample.symbol):
        return Kind.KERNELS
    return Kind.GRPC if _GRPC_SYMBOL.search(sample.symbol) else Kind.REST


@dataclass(frozen=True)
class Profile:
    """In milliseconds for one update."""

    elapsed: float
    kinds: Mapping[tuple[Role, Kind], float]
    symbols: Mapping[tuple[Role, str], float]


def summarize(
    samples: Iterable[perf.Sample], roles: Mapping[int, Role], updates: Sequence[rig.Update]
) -> Profile:
    """Loading a step and checking the engine's bits lie between the updates, and are left out."""
    spans = [(start := min(call.entered for call in u.trainers), start + u.seconds) for u in updates]
    kinds: Counter[tuple[Role, Kind]] = Counter()
    symbols: Counter[tuple[Role, str]] = Counter()
    for sample in samples:
        if (role := roles.get(sample.pid)) and any(start <= sample.time <= end for start, end in spans):
            kinds[role, kind_of(role, sample)] += sample.nanoseconds
            symbols[role, f"`{sample.symbol[:_SYMBOL_WIDTH]}` in {sample.file}"] += sample.nanoseconds
    scale = 1e6 * len(updates)
    return Profile(
        1e3 * median(update.seconds for update in updates),
        {key: nanoseconds / scale for key, nanoseconds in kinds.items()},
        {key: nanoseconds / scale for key, nanoseconds in symbols.most_common()},
    )


def measure(started: rig.Rig, scenario: scenarios.Scenario) -> Profile:
    with scratch_folder() as folder:
        with scenario.joined(started) as agents:
            roles = {agent.pid: Role.AGENT for agent in agents}
            for role, ranks in (Role.TRAINER, started.trainers), (Role.ENGINE, started.engines):
                roles |= dict.fromkeys(started.workers.call(ranks, Timed.pid), role)
            cold, *warm = range(1, len(started.recording))
            scenario.update(started, cold)
            with perf.recording(folder / "perf.data"):
                updates = [scenario.update(started, step) for step in warm]
        return summarize(perf.samples(folder / "perf.data"), roles, updates)


def render(profiles: Mapping[str, Profile], symbols: int) -> str:
    def lines() -> Iterator[list[str]]:
        for role in Role:
            for kind in Kind:
                times = [profile.kinds.get((role, kind)) for profile in profiles.values()]
                if any(times):
                    yield [role.value, kind.value, *(f"{ms:,.0f}" if ms else "" for ms in times)]
        yield ["**All**", "", *(f"**{sum(each.kinds.values()):,.0f}**" for each in profiles.values())]
        yield ["Elapsed", "", *(f"{each.elapsed:,.0f}" for each in profiles.values())]

    def top(profile: Profile) -> Iterator[list[str]]:
        for role in Role:
            own = [
                [role.value, f"{ms:.1f}", name]
                for (whose, name), ms in profile.symbols.items()
                if whose is role
            ]
            yield from own[:symbols]

    tables = [markdown.table(["CPU ms for one update", "Work", *profiles], lines())]
    tables += [markdown.table([title, "CPU ms", "Symbol"], top(each)) for title, each in profiles.items()]
    return "\n\n".join(filter(None, tables))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.profile", description=__doc__)
    parser.add_argument(
        "--workloads",
        type=_workloads,
        default=list(WORKLOADS.values()),
        help=f"any of {','.join(WORKLOADS)} (default: all)",
    )
    parser.add_argument("--mib", type=positive, default=results.MIB, help="model size (default: %(default)s)")
    parser.add_argument(
        "--repeats", type=positive, default=results.REPEATS, help="updates sampled (default: %(default)s)"
    )
    parser.add_argument(
        "--symbols", type=positive, default=0, metavar="N", help="list each role's top N symbols"
    )
    arguments = parser.parse_args()
    profiles = {}
    try:
        with exit_on_signals():
            perf.require()
            states = recording.record(scenarios.EXTRA_STATES + arguments.repeats).weights
            for model, workloads in groupby(arguments.workloads, lambda each: each.model(arguments.mib)):
                with rig.start(network.LOOPBACK, model, states) as started:
                    for workload in workloads:
                        print(workload.title, file=sys.stderr)
                        profiles[workload.title] = measure(started, workload.scenario)
    except (weightsync.Error, OSError) as error:
        print(f"bench.profile: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    print(render(profiles, arguments.symbols))
    return 0


def _workloads(text: str) -> list[Workload]:
    names = text.split(",")
    if unknown := set(names) - set(WORKLOADS):
        raise argparse.ArgumentTypeError(
            f"there is no workload {min(unknown)!r}. Choose from {', '.join(WORKLOADS)}."
        )
    return [workload for name, workload in WORKLOADS.items() if name in names]


if __name__ == "__main__":
    sys.exit(main())
