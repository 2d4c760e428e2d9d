"""Each limit at and past its value, against an agent whose memory and CPU time are capped.

Ranks that claim terabytes are bare connections, which describe tensors and hold none.
"""

import contextlib
import resource
import struct

import pytest
import torch

import weightsync
from harness import MIB, same, weights
from weightsync import Publisher, Shard, Subscriber
from weightsync._proto import window_pb2 as pb
from weightsync._rank.connection import Connection
from weightsync.cluster import Agent, configure

MESSAGE_BYTES = 256 * MIB
TEXT_BYTES = 16 * MIB
SHARDS = TENSORS = 1 << 20
CLIENTS = 1024


@contextlib.contextmanager
def capped_agent(memory_mib=512, cpu_seconds=10, stack_kib=1024):
    """Afterwards, the agent must still carry an update in another sync."""
    caps = f'ulimit -d {memory_mib << 10} && ulimit -t {cpu_seconds} && ulimit -s {stack_kib} && exec "$@"'
    with Agent(launcher=["sh", "-c", caps, "sh"], flags=["--threads", "2", "--gpu", "off"]) as agent:
        assert resource.prlimit(agent.pid, resource.RLIMIT_DATA)[1] == memory_mib * MIB
        spec = {"transfer": {"timeout": "60s"}, "rollouts": [{"name": "default", "minReplicas": 0}]}
        configure([agent], {"default": spec, "other": {}})
        with contextlib.ExitStack() as stack:
            yield Ranks(agent.socket, stack)
        engine, place = weights(0, rows=4), {"sync": "other", "socket": agent.socket}
        with Subscriber(engine, **place) as subscriber, Publisher(weights(1, rows=4), **place) as publisher:
            publisher.publish()
            subscriber.update()
        assert same(engine, weights(1, rows=4))


class Ranks:
    def __init__(self, socket, stack):
        self.socket, self._stack = socket, stack

    def connect(self):
        link = self._stack.enter_context(contextlib.closing(Connection(self.socket)))
        link.greet("test", b"")
        return link

    def send(self, body, length=None):
        link = self.connect()
        link._socket.sendall(struct.pack("<I", length or len(body)) + body)
        link.expect("joined")
        return link

    def join(self, shards, **fields):
        return self.send(join_message(shards, **fields))

    def trainer(self, shards, **fields):
        return self.join(shards, role=pb.Join.TRAINER, **fields)


def shard(name="w", shape=(4,), offset=None, extent=None, dtype="uint8"):
    offset, extent = offset or [0] * len(shape), extent or shape
    return {"name": name, "dtype": dtype, "width": 1, "shape": shape, "offset": offset, "extent": extent}


def slices(shape, axis, indices):
    extent = [1 if i == axis else length for i, length in enumerate(shape)]
    return [shard("w", shape, [at * (i == axis) for i in range(len(shape))], extent) for at in indices]


def join_message(shards, **fields):
    join = pb.Join(**{"sync": "default", "world_size": 1, "replica": "r", **fields})
    for view, described in enumerate(shards):
        join.layout.shards.add(**described, view=view)
    return pb.ToAgent(join=join).SerializeToString()


def field(number, body):
    size, length = bytearray(), len(body)
    while length > 127:
        size.append(length & 127 | 128)
        length >>= 7
    return bytes([number << 3 | 2, *size, length]) + body


def call(links, kind):
    """Before the first publish, an update does nothing but plan."""
    for link in links:
        link.set_timeout(60)
        link.send(pb.ToAgent(call=pb.Call(kind=kind, publishes=1)))
    for link in links:
        link.expect("progress")
        link.expect("report")


# For each limit: its value, the join that has a value, and the refusal of one more.
JOINS = {
    "name": (1024, lambda n: join_message([shard("x" * n)]), "name has 1025 bytes; it must have 1 to 1024"),
    "dtype": (64, lambda n: join_message([shard(dtype="x" * n)]), "has 65 bytes; the limit is 64"),
    "axes": (8, lambda n: join_message([shard(shape=[2] * n)]), "w has 9 axes; the limit is 8"),
    "axis": (1 << 31, lambda n: join_message([shard(shape=[n])]), r"\[2147483649\]; the limits are"),
    "tensor": (
        1 << 20,
        lambda n: join_message([shard(shape=[n, 1 << 20], extent=[1, 1])]),
        r"\[1048577, 1048576\]; .* 1.0 TiB in a tensor",
    ),
    "rank": (
        0,
        lambda n: join_message([shard(shape=[1 << 20] * 2), shard("v", [n])]),
        "a rank holds more than 1.0 TiB",
    ),
    "world": (1 << 16, lambda n: join_message([shard()], world_size=n), "at most 65536"),
    "replica": (253, lambda n: join_message([shard()], replica="r" * n), "at most 253 bytes"),
    "text": (TEXT_BYTES, lambda n: padded(n), "16777217 bytes beside its layout; the limit is 16.0 MiB"),
}


def padded(size):
    """A join of this size, with no layout."""
    return join_message([], strategy="x" * (2 * size - len(join_message([], strategy="x" * size))))


def test_a_join_is_taken_at_each_limit_and_refused_past_it():
    with capped_agent() as ranks:
        for limit, message, refusal in JOINS.values():
            ranks.send(message(limit)).close()
            with pytest.raises(weightsync.Error, match=refusal):
                ranks.send(message(limit + 1))


def test_weights_cross_at_the_limits_and_the_client_refuses_more():
    def state(seed, name=1024, axes=8):
        return {"x" * name: torch.randn([2] * axes, generator=torch.Generator().manual_seed(seed))}

    with capped_agent() as ranks:
        engine = state(0)
        with (
            Subscriber(engine, socket=ranks.socket) as sink,
            Publisher(state(1), socket=ranks.socket) as source,
        ):
            source.publish()
            sink.update()
        assert same(engine, state(1))
        for target, refusal in [
            (state(0, name=1025), "1025 bytes"),
            (state(0, axes=9), "9 axes"),
            ([Shard("w", torch.zeros(1), [0], [1 << 62])], "the limits are 2147483648 elements on an axis"),
        ]:
            with pytest.raises(weightsync.LayoutError, match=refusal):
                Subscriber(target, socket=ranks.socket)


def test_what_would_swell_when_parsed_is_refused_first():
    def in_layout(body):
        return field(2, field(8, body))

    many = 20_000_000
    with capped_agent() as ranks:
        for body, refusal in [
            (in_layout(field(1, b"") * (SHARDS + 1)), "1048577 shards; the limit is 1048576"),
            (in_layout(field(1, b"") * many), "20000000 shards"),
            (in_layout(field(1, field(4, b"\x01" * 2 * many))), "values, which is the limit"),
            (in_layout(b"\x78\x00" * many), "unknown fields, which is the limit"),
            (in_layout(b"\x08\x00" * many), "unknown fields, which is the limit"),
            (in_layout(b"\x7b\x7c" * many), "malformed"),
            (field(4, field(6, field(2, field(3, b"") * many))), "listed names"),
        ]:
            with pytest.raises(weightsync.Error, match=refusal):
                ranks.send(body)
        with pytest.raises(
            weightsync.Unavailable, match=f"oversized: .*{MESSAGE_BYTES + 1} and {MESSAGE_BYTES}"
        ):
            ranks.send(b"", length=MESSAGE_BYTES + 1)
        with pytest.raises(weightsync.LayoutError, match=r"^w has 1000000 axes; the limit is 8\.$"):
            ranks.join([shard(extent=[1] * 1_000_000)])


def test_a_terabyte_is_planned_without_listing_its_pieces():
    whole = [shard(shape=[1 << 20] * 2)]
    with capped_agent(memory_mib=256) as ranks:
        ranks.trainer(whole)
        call([ranks.join(whole, rank=rank, world_size=8) for rank in range(8)], pb.Call.UPDATE)


def test_pieces_on_a_rank():
    shape = (2048, 4096)
    columns = slices(shape, 1, range(4096))
    with capped_agent(memory_mib=256) as ranks:
        ranks.trainer(slices(shape, 0, range(2048)))
        call([ranks.join(columns)], pb.Call.UPDATE)
        with pytest.raises(weightsync.LayoutError, match=r"more than 8388608 pieces on rank 0.* at w\."):
            call([ranks.join([*columns, shard("w", shape, extent=[1, 1])], replica="more")], pb.Call.UPDATE)


def test_billions_of_pieces_are_refused_without_counting_them():
    shape = (50_000, 50_000)
    with capped_agent(memory_mib=256) as ranks:
        ranks.trainer(slices(shape, 0, range(50_000)))
        with pytest.raises(weightsync.LayoutError, match="more than 8388608 pieces"):
            call([ranks.join(slices(shape, 1, range(50_000)))], pb.Call.UPDATE)


def test_many_overlapping_shards_are_planned_unless_they_cross():
    count = 20_000
    shape = (count, count)
    sliding = [shard("w", shape, [0, at], [count, min(1000, count - at)]) for at in range(count)]
    crossing = slices(shape, 0, range(count)) + slices(shape, 1, range(count))
    with capped_agent(memory_mib=256) as ranks:
        ranks.trainer(sliding)
        call([ranks.join(slices(shape, 1, range(count)))], pb.Call.UPDATE)
        with pytest.raises(weightsync.LayoutError, match="has shards of w that cross one another too often"):
            call([ranks.join(crossing, replica="crossing")], pb.Call.UPDATE)
        with pytest.raises(weightsync.LayoutError, match="the trainer's shards of w cross one another"):
            call([ranks.trainer(crossing)], pb.Call.PUBLISH)


def test_a_trainer_whose_plan_fits_no_message_cannot_publish():
    with capped_agent(memory_mib=256) as ranks:
        links = [
            ranks.trainer([shard(f"w{rank}", [1 << 20] * 2)], rank=rank, world_size=7) for rank in range(7)
        ]
        with pytest.raises(
            weightsync.LayoutError, match=r"would take 3\d\d.\d MiB, and the limit is 256.0 MiB"
        ):
            call(links, pb.Call.PUBLISH)


def test_a_layout_that_overfills_the_trainers_plan_disturbs_no_other_replica():
    shape = (4096, 4096)
    trainer = torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    engine = {"w": torch.zeros_like(trainer)}
    rows = [Shard("w", trainer[at : at + 1], (at, 0), shape) for at in range(4096)]
    with capped_agent(memory_mib=256) as ranks:
        greedy = [
            ranks.join(slices(shape, 1, range(rank, 4096, 4)), rank=rank, world_size=4) for rank in range(4)
        ]
        with Subscriber(engine, socket=ranks.socket) as sink, Publisher(rows, socket=ranks.socket) as source:
            for _ in range(2):
                trainer += 1
                source.publish()
                sink.update()
                assert torch.equal(engine["w"], trainer)
            with pytest.raises(
                weightsync.LayoutError, match=r'layout of replica "default/r", .* limit is 256'
            ):
                call(greedy, pb.Call.UPDATE)


def hang_up(links):
    for link in links:
        link.leave()


def test_clients():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2 * CLIENTS), hard))
    with capped_agent(memory_mib=2048) as ranks:
        links = [ranks.connect() for _ in range(CLIENTS)]
        with pytest.raises(weightsync.Unavailable, match="already has 1024 clients, which is its limit"):
            ranks.connect()
        hang_up(links)


def test_a_client_that_the_system_has_no_thread_for_is_refused():
    links = []
    with capped_agent(memory_mib=4096, stack_kib=64 << 10) as ranks:
        with pytest.raises(weightsync.Unavailable, match="cannot start a thread for another client"):
            links.extend(ranks.connect() for _ in range(64))
        hang_up(links)


@pytest.mark.long
def test_shards_and_tensors():
    most = [shard(f"t{number}") for number in range(SHARDS)]
    with capped_agent(memory_mib=4096, cpu_seconds=40) as ranks:
        ranks.trainer(most, world_size=2)
        engine = ranks.join([shard("t0")])
        ranks.trainer([shard("t0")], rank=1, world_size=2)
        with pytest.raises(weightsync.LayoutError, match=f"no place for the trainer's .* {TENSORS - 6} more"):
            call([engine], pb.Call.UPDATE)
        ranks.trainer([shard("another")], rank=1, world_size=2)
        with pytest.raises(weightsync.LayoutError, match="more than 1048576 tensors, which is the limit"):
            call([engine], pb.Call.UPDATE)


@pytest.mark.long
def test_the_largest_message_reaches_the_coordinator():
    shards = [shard(f"{number:01024}") for number in range(MESSAGE_BYTES // 1060)]
    spare = MESSAGE_BYTES - len(join_message(shards, strategy="x" * MIB))
    body = join_message(shards, strategy="x" * (MIB + spare))
    assert len(body) == MESSAGE_BYTES
    with capped_agent(memory_mib=4096, cpu_seconds=40) as ranks:
        ranks.send(body)
