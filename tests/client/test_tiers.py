"""Shards that an engine's kernel has rearranged, and slices that it computes with."""

import json

import pytest
import torch

import weightsync
from harness import bits, cluster, nudge, poison, together
from weightsync import LayoutError, Publisher, Shard, Subscriber, cli
from weightsync.shard import Arranged, Loaded, Sliced, Stage

pytestmark = pytest.mark.sanitized
ROWS, COLUMNS = 512, 1024


def trainer_state(seed=0):
    generator = torch.Generator().manual_seed(seed)
    shapes = dict.fromkeys(("plain", "tiled", "a", "b", "c"), (ROWS, COLUMNS)) | {"gain": ()}
    return {name: torch.randn(shape, generator=generator).bfloat16() for name, shape in shapes.items()}


def tiled(matrix):
    """Sixteen rows to a tile, with pairs of columns together."""
    rows, columns = matrix.shape
    return matrix.view(rows // 16, 16, columns // 2, 2).permute(0, 2, 1, 3).contiguous()


class Doubling(Stage):
    """A module that keeps twice the sum of its slices."""

    opened = 0

    def __init__(self, *shapes):
        self.shapes, self.kept = shapes, torch.zeros(shapes[0], dtype=torch.bfloat16)
        self.scratch, self.fault = None, None

    def open(self):
        self.opened += 1
        self.scratch = [torch.empty(shape, dtype=torch.bfloat16) for shape in self.shapes]
        return self.scratch

    def finalise(self):
        if self.fault:
            raise self.fault
        self.kept.copy_(2 * sum(self.scratch))

    def close(self):
        self.scratch = None


class Rank:
    """Holds its share of the rows of everything."""

    def __init__(self, rank=0, ranks=1):
        rows, whole = ROWS // ranks, (ROWS, COLUMNS)
        self.rows, at, box = slice(rank * rows, (rank + 1) * rows), (rank * rows, 0), (rows, COLUMNS)
        self.plain = torch.zeros(box, dtype=torch.bfloat16)
        self.tiles = tiled(self.plain)
        self.first, self.second = Doubling(box, box, ()), Doubling(box)
        meta = torch.empty(box, dtype=torch.bfloat16, device="meta")
        self.shards = [
            Shard("plain", self.plain, at, whole),
            Arranged("tiled", self.tiles.permute(0, 2, 1, 3), at, whole, extent=box, reason="it is tiled"),
            Sliced("a", meta, at, whole, stage=self.first, reason="it is doubled"),
            Sliced("c", meta, at, whole, stage=self.second, reason="it is doubled"),
            Sliced("b", meta, at, whole, stage=self.first),
            Sliced("gain", meta[0, 0], (), (), stage=self.first),
            Loaded("first.kept", self.first.kept, (0, 0), box),
            Loaded("second.kept", self.second.kept, (0, 0), box),
        ]

    def holds(self, state):
        own = {name: tensor[self.rows] if tensor.ndim else tensor for name, tensor in state.items()}
        pairs = [
            (self.plain, own["plain"]),
            (self.tiles, tiled(own["tiled"])),
            (self.first.kept, 2 * (own["a"] + own["b"] + own["gain"])),
            (self.second.kept, 2 * own["c"]),
        ]
        closed = self.first.scratch is self.second.scratch is None
        return closed and all(torch.equal(bits(held), bits(wanted)) for held, wanted in pairs)


def test_each_rank_gets_its_own_share_in_each_tier(capfd):
    state, ranks = trainer_state(), [Rank(0, 2), Rank(1, 2)]
    with cluster(2) as c:
        publisher = Publisher(state, socket=c.agents[0].socket)
        subscribers = [
            Subscriber(each.shards, replica="r", rank=rank, world_size=2, socket=c.agents[1].socket)
            for rank, each in enumerate(ranks)
        ]
        share = ROWS * COLUMNS
        for mode, most in ("full", 5.1 * share), ("delta", 0.5 * share):
            publisher.publish()
            for report in together(*(each.update for each in subscribers)):
                assert (report.mode, report.verified) == (mode, "loader-input")
                assert report.wire_bytes < most
                assert {name: (tier.bytes, tier.reason) for name, tier in report.tiers.items()} == {
                    "in_place": (share, ""),
                    "arranged": (share, "it is tiled"),
                    "sliced": (3 * share + 2, "it is doubled"),
                }
            assert all(each.holds(state) for each in ranks)
            nudge(state, 1)

        cli.main(["status", "--socket", str(c.agents[0].socket), "--json"])
        tiers = json.loads(capfd.readouterr().out)["syncs"][0]["replicas"][0]["tiers"]
        assert tiers["arranged"] == {
            "bytes": 2 * share,
            "share": pytest.approx(0.2, 1e-3),
            "reason": "it is tiled",
        }
        cli.main(["status", "--socket", str(c.agents[0].socket)])
        assert "default sliced 60.0% 3.0 MiB it is doubled" in " ".join(capfd.readouterr().out.split())


def test_an_arranged_shard_is_verified_in_memory_and_repaired():
    state, rank = {"tiled": trainer_state()["tiled"]}, Rank()
    with cluster():
        publisher, subscriber = Publisher(state), Subscriber(rank.shards[1:2])
        publisher.publish()
        assert subscriber.update().verified == "memory"
        rank.tiles[3, 5, 7, 1] += 1
        nudge(state, 1)
        publisher.publish()
        assert subscriber.update().repaired == 1
        assert torch.equal(bits(rank.tiles), bits(tiled(state["tiled"])))


def test_slices_and_whole_tensors_share_an_update():
    state, rank, given = trainer_state() | {"whole": torch.ones(3, 5)}, Rank(), {}
    with cluster():
        publisher, subscriber = Publisher(state), Subscriber(rank.shards, load=given.update)
        publisher.publish()
        assert subscriber.update().tiers["loader"].bytes == 60
        assert rank.holds(state)
        assert list(given) == ["whole"]
        assert torch.equal(given["whole"], state["whole"])


def test_all_tiers_pass_audits_and_wake():
    state, rank = trainer_state(), Rank()
    with cluster(checker={"audit": "Periodic", "auditEvery": 1}):
        publisher, subscriber = Publisher(state), Subscriber(rank.shards)
        for _ in range(2):
            publisher.publish()
            assert subscriber.update().audit.result in ("passed", "unproven")
            assert subscriber.offload().tags["weights"] <= 5 * ROWS * COLUMNS * 2 + 1024
            poison({"plain": rank.plain, "tiles": rank.tiles, "a": rank.first.kept, "b": rank.second.kept})
            subscriber.update()
            assert rank.holds(state)
            nudge(state, 1)


def test_a_stage_that_fails_is_closed_and_done_again():
    state, rank = trainer_state(), Rank()
    with cluster():
        publisher, subscriber = Publisher(state), Subscriber(rank.shards)
        publisher.publish()
        rank.first.fault = MemoryError("no room")
        with pytest.raises(MemoryError, match="no room"):
            subscriber.update()
        assert rank.first.scratch is None
        assert not subscriber.intact
        rank.first.fault = None
        subscriber.update()
        assert rank.holds(state)


def test_a_stage_is_excluded_whole_or_not_at_all():
    state, rank = trainer_state(), Rank()
    with cluster(transfer={"exclude": ["c"]}):
        publisher, subscriber = Publisher(state), Subscriber(rank.shards)
        publisher.publish()
        subscriber.update()
        assert (rank.first.opened, rank.second.opened) == (1, 0)
    with cluster(transfer={"exclude": ["b"]}):
        publisher, subscriber = Publisher(state), Subscriber(rank.shards)
        with pytest.raises(LayoutError, match="computes with b and a together"):
            publisher.publish()


def test_shards_that_do_not_describe_their_memory_are_refused():
    state, rank, whole = trainer_state(), Rank(), (ROWS, COLUMNS)
    with cluster():
        with pytest.raises(LayoutError, match="do not group into"):
            Subscriber([Arranged("tiled", rank.tiles, (0, 0), whole, extent=whole)])
        with pytest.raises(LayoutError, match="overlap in memory"):
            Subscriber([rank.shards[1], Shard("plain", rank.tiles[0, 0], (0, 0), whole)])
        with pytest.raises(LayoutError, match="as only an engine's may be"):
            Publisher(rank.shards)
        publisher, subscriber = Publisher(state), Subscriber(rank.shards)
        publisher.publish()
        rank.second.shapes = [(ROWS, 8)]
        with pytest.raises(weightsync.LayoutError, match=r"A stage opened .* for c"):
            subscriber.update()
