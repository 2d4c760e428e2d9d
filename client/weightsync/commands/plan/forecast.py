"""What would cross each link, and what each node's ledger would hold. docs/memory.md has the rules."""

from collections import Counter, defaultdict
from typing import Any

from weightsync.commands.plan.traffic import Flow, Job, Sums, Traffic

# Frames are kept in arenas, whose ends are granted and not used.
_FRAME_ROOM = 1.05
_DECODED_ROOM = 1.15
# At worst, the last arena is nearly empty.
_LAST_ARENA_SHARE = 1 / 16
_LARGEST_ARENA_BYTES = 16 << 20
_MOST_DECODED_VERSIONS = 4
# The transport's: for each stream that a node sends, for each that a rank receives, and in the rank's hands.
_BUFFERS_TO_SEND, _BUFFERS_TO_RECEIVE, _BUFFERS_IN_RANK = 5, 2, 5
_TAGS = "window", "store", "staging", "checker", "plan"
_TAG_OF_KEEP = {"STORE": "store", "BUFFER": "staging"}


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

    def links(self) -> list[dict[str, Any]]:
        """The bytes of a joining fleet's first version, and of each later one."""
        first: Counter[tuple[str, str]] = Counter()
        later: Counter[tuple[str, str]] = Counter()
        moving, frozen = self._traffic.moving, self._traffic.frozen
        relays: dict[int, str] = {}
        for node, lanes in self._lanes.items():
            for lane in lanes:
                for source, flow, fixed in zip(
                    self._sources, moving.flows[lane], frozen.flows[lane], strict=True
                ):
                    if source != node:
                        link = relays.get(lane, source), node
                        first[link] += flow.bytes + fixed.bytes
                        later[link] += flow.later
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
            caches = Counter(staging=self._most_staging(node), transport=self._most_buffers(node))
            results.append(
                {
                    "name": node,
                    "trainer_ranks": self._trainers[node],
                    "engine_ranks": self._lanes.get(node, Counter()).total(),
                    "peak_bytes": peak.total(),
                    "later_bytes": later.total(),
                    "most_bytes": (first | later | caches).total(),
                    "tags": {tag: peak[tag] for tag in _TAGS},
                }
            )
        return results

    def _deltas(self, source: int) -> int:
        """Of one version, on a trainer's node."""
        flows = self._traffic.moving.flows if self._traffic.sends_deltas else []
        return sum(of_lane[source].later for of_lane in flows)

    def _decoded(self, node: str) -> int:
        """One version's changes, as the node's engine ranks have them ready before their pause."""
        decoded = sum(
            ranks * flow.decoded
            for lane, ranks in self._lanes[node].items()
            for flow in self._traffic.moving.flows[lane]
        )
        return round(decoded * _DECODED_ROOM)

    def _remote(self, node: str, *kinds: Sums) -> list[Flow]:
        """What the node takes from other nodes, once for each lane."""
        return [
            flow
            for sums in kinds
            for lane in self._lanes[node]
            for source, flow in zip(self._sources, sums.flows[lane], strict=True)
            if source != node
        ]

    def _memory(self, node: str, first: bool) -> Counter[str]:
        ranks = self._trainers[node] + self._lanes.get(node, Counter()).total()
        tags = Counter(window=ranks * self._traffic.sizes.window)
        if node in self._trainers:
            tags += self._as_source(node, first)
        if node in self._lanes:
            tags += self._as_receiver(node, first)
        return tags

    def _as_source(self, node: str, first: bool) -> Counter[str]:
        traffic, sizes, number = self._traffic, self._traffic.sizes, self._sources.index(node)
        decision = traffic.first if first else traffic.later
        # Engines on a trainer's node use its store as their host copy.
        for_engines = self._job.keeps_host_copy and node in self._lanes
        tags = Counter(staging=0 if first else self._deltas(number))
        for sums, keep in (traffic.moving, decision.keep), (traffic.frozen, decision.keep_frozen):
            if for_engines or keep in _TAG_OF_KEEP:
                tags["store" if for_engines else _TAG_OF_KEEP[keep]] += sums.held[number]
            pieces = sum(of_lane[number].pieces for of_lane in sums.flows)
            tags["plan"] += sums.blocks[number] * sizes.block + pieces * sizes.source_piece
            # The first node stands for the one that coordinates.
            tags["plan"] += sums.shards * sizes.shard if number == 0 else 0
        return tags

    def _as_receiver(self, node: str, first: bool) -> Counter[str]:
        job, traffic, sizes = self._job, self._traffic, self._traffic.sizes
        decision = traffic.first if first else traffic.later
        remote = self._remote(node, traffic.moving, traffic.frozen)
        share = sum(flow.bytes for flow in remote)
        tags: Counter[str] = Counter()
        if job.keeps_host_copy:
            tags.update(store=share, plan=sum(flow.pieces for flow in remote) * sizes.copied_piece)
        for lane, ranks in self._lanes[node].items():
            moving, frozen = traffic.moving.flows[lane], traffic.frozen.flows[lane]
            pieces = sum(flow.pieces for flow in moving + frozen)
            tags["plan"] += pieces * (sizes.listed_piece + ranks * sizes.rank_piece)
            audited = {"none": [], "adapter": moving, "all": moving + frozen}[decision.audit]
            tags["checker"] += ranks * sum(flow.bytes for flow in audited)

        # A subscription brings a version before the pause, unless it can only be read from the trainer.
        prefetches = not first and (traffic.sends_deltas or decision.keep != "LIVE")
        if prefetches:
            frames = sum(flow.later for flow in self._remote(node, traffic.moving))
            tags["staging"] += round(frames * _FRAME_ROOM) + self._decoded(node)
        if job.replicas > 1 and (not prefetches or decision.audit != "none"):
            tags["staging"] += min(sizes.relay_window, round(share * _FRAME_ROOM))
        return tags

    def _most_buffers(self, node: str) -> int:
        """They are taken only from spare room, and only for whole pieces that cross the network."""
        own = self._lanes.get(node, Counter())
        others = {lane for other, lanes in self._lanes.items() if other != node for lane in lanes}
        streams = len(others if node in self._trainers else others & set(own))
        sources = len(set(self._sources) - {node})
        receiving = own.total() * (sources * _BUFFERS_TO_RECEIVE + _BUFFERS_IN_RANK) if sources else 0
        return (streams * _BUFFERS_TO_SEND + receiving) * self._traffic.sizes.buffer

    def _most_staging(self, node: str) -> int:
        """With room to spare, and every replica slow and in the middle of a different version."""
        traffic, most = self._traffic, 0.0
        if node in self._trainers:
            number = self._sources.index(node)
            part = traffic.moving.held[number]
            # A copy for each replica's version and one for the last commit, beside the newest version.
            copies = self._job.replicas + 1 + (traffic.later.keep != "STORE")
            most += copies * part + traffic.frozen.held[number]
            if traffic.sends_deltas:
                most += max(part * traffic.delta_share, self._deltas(number))
        if node in self._lanes:
            prefetched = self._remote(node, traffic.moving)
            relayed = self._remote(node, traffic.moving, traffic.frozen) if self._job.replicas > 1 else []
            for cached in (sum(flow.bytes for flow in flows) for flows in (prefetched, relayed)):
                most += cached * _FRAME_ROOM + min(cached * _LAST_ARENA_SHARE, _LARGEST_ARENA_BYTES)
            most += _MOST_DECODED_VERSIONS * self._decoded(node)
        return round(most)
