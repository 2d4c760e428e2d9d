"""What would cross each link, and what each node's ledger would hold. docs/memory.md has the rules."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

from weightsync.commands.plan.traffic import Flow, Sums, Traffic

# As measured for bf16 after an AdamW step at a small learning rate: docs/performance.md, S7, less headers.
_BYTES_PER_CHANGE = {"Snapshot": 1.2, "AdamW": 2.6}
_FRAME_BYTES = 48
# Frames are kept in arenas, whose ends are granted and not used.
_FRAME_ROOM = 1.05
_DECODED_ROOM = 1.15
_POSITION_BYTES = 4


@dataclass(frozen=True)
class Job:
    trainer_ranks: int
    replicas: int
    ranks_per_node: int
    colocated: bool
    waiting: bool
    changed: float
    mode: str
    detector: str
    keeps_base: bool
    audit: str
    """What an audit copies: `none`, `adapter` or `all`."""
    periodic: bool


class Forecast:
    def __init__(self, job: Job, traffic: Traffic) -> None:
        self._job, self._traffic = job, traffic
        prefixes = ("node", "node") if job.colocated else ("trainer", "rollout")
        self._sources = [f"{prefixes[0]}-{number}" for number in range(len(traffic.moving.held))]
        self._trainers = Counter(
            self._sources[rank // job.ranks_per_node] for rank in range(job.trainer_ranks)
        )
        # A lane is one rank's number, in every replica. For each node: how many ranks of each lane it has.
        self._lanes: dict[str, Counter[int]] = defaultdict(Counter)
        size = len(traffic.moving.flows)
        for place in range(job.replicas * size):
            self._lanes[f"{prefixes[1]}-{place // job.ranks_per_node}"][place % size] += 1
        # Rounds on one node share their copy, and bases share theirs, only if the version is staged.
        alone = all(self._replicas_on(number, size) == 1 for number in range(len(self._lanes)))
        self._streams = job.waiting and alone and not (job.keeps_base and job.replicas > 1)

    def links(self) -> list[dict[str, Any]]:
        """The bytes of a joining fleet's first version, and of each later one."""
        first: Counter[tuple[str, str]] = Counter()
        later: Counter[tuple[str, str]] = Counter()
        moving, frozen = self._traffic.moving, self._traffic.frozen
        relays: dict[int, str] = {}
        for node, lanes in self._lanes.items():
            for lane in lanes:
                for source, flow, base in zip(
                    self._sources, moving.flows[lane], frozen.flows[lane], strict=True
                ):
                    if source != node:
                        link = relays.get(lane, source), node
                        first[link] += flow.bytes + base.bytes
                        later[link] += self._later(flow)
                relays[lane] = node
        return [
            {"from": source, "to": node, "first_bytes": total, "later_bytes": later[source, node]}
            for (source, node), total in first.items()
            if total
        ]

    def nodes(self) -> list[dict[str, Any]]:
        results = []
        for node in dict.fromkeys([*self._sources, *self._lanes]):
            first, later = self._memory(node, first=True), self._memory(node, first=False)
            peak = max(first, later, key=Counter.total)
            results.append(
                {
                    "name": node,
                    "trainer_ranks": self._trainers[node],
                    "engine_ranks": self._lanes.get(node, Counter()).total(),
                    "peak_bytes": peak.total(),
                    "later_bytes": later.total(),
                    "tags": {tag: peak[tag] for tag in ("window", "store", "staging", "checker")},
                }
            )
        return results

    def _replicas_on(self, node: int, size: int) -> int:
        job = self._job
        last = min((node + 1) * job.ranks_per_node, job.replicas * size) - 1
        return last // size - node * job.ranks_per_node // size + 1

    def _later(self, flow: Flow) -> int:
        job = self._job
        if job.mode == "Full" or job.changed > 0.5:
            return flow.bytes
        # Past 16 bits, the low bits of a change are noise, and do not compress.
        noise = max(0, flow.bytes - 2 * flow.elements) * job.changed
        changes = flow.elements * job.changed * _BYTES_PER_CHANGE[job.detector] + noise
        return min(flow.bytes, round(changes) + flow.pieces * _FRAME_BYTES)

    def _memory(self, node: str, first: bool) -> Counter[str]:
        lanes = self._lanes.get(node, Counter())
        tags = Counter(window=(self._trainers[node] + lanes.total()) * self._traffic.window_bytes)
        if node in self._trainers:
            tags += self._as_source(
                self._sources.index(node), first, kept=self._job.keeps_base and bool(lanes)
            )
        for lane, ranks in lanes.items():
            tags += self._as_receiver(node, lane, ranks, first)
        return tags

    def _as_source(self, number: int, first: bool, kept: bool) -> Counter[str]:
        job, moving, frozen = self._job, self._traffic.moving, self._traffic.frozen
        tags: Counter[str] = Counter()
        if kept or (job.mode, job.detector) == ("Delta", "Snapshot"):
            tags["store"] += moving.held[number]
        elif (first or job.mode == "Full" or job.periodic) and not self._streams:
            tags["staging"] += moving.held[number]
        if kept:
            tags["store"] += frozen.held[number]
        elif (first or (job.periodic and job.audit == "all")) and not self._streams:
            tags["staging"] += frozen.held[number]
        if not first and job.mode == "Delta" and job.changed <= 0.5:
            tags["staging"] += sum(self._later(flows[number]) for flows in moving.flows)
        return tags

    def _as_receiver(self, node: str, lane: int, ranks: int, first: bool) -> Counter[str]:
        job, moving, frozen = self._job, self._traffic.moving, self._traffic.frozen

        def remote(sums: Sums) -> list[Flow]:
            return [
                flow for source, flow in zip(self._sources, sums.flows[lane], strict=True) if source != node
            ]

        share = sum(flow.bytes for flow in remote(moving) + remote(frozen))
        tags = Counter(store=share if job.keeps_base else 0)
        audits = job.audit != "none" and (first or job.periodic)
        if audits:
            flows = moving.flows[lane] + (frozen.flows[lane] if job.audit == "all" else [])
            tags["checker"] = ranks * sum(flow.bytes for flow in flows)
        if first or audits:
            tags["staging"] = share if job.replicas > 1 else 0
        if not first and not (job.mode == "Full" and self._streams and job.replicas == 1):
            tags["staging"] = max(tags["staging"], sum(map(self._later, remote(moving))))
        tags["staging"] = round(tags["staging"] * _FRAME_ROOM)
        if not first and job.mode == "Delta" and job.changed <= 0.5:
            decoded = sum(_POSITION_BYTES * flow.elements + flow.bytes for flow in moving.flows[lane])
            tags["staging"] += round(ranks * job.changed * decoded * _DECODED_ROOM)
        return tags
