"""Bad input gets a typed error that names the cause, and the agent goes on serving."""

import contextlib
import os
import random
import socket
import struct
import threading

import pytest
import torch

import weightsync
from harness import cluster, eventually, metric, same, status, weights
from weightsync import Publisher, Subscriber
from weightsync._proto import window_pb2 as pb
from weightsync._rank import connection

pytestmark = pytest.mark.sanitized


def framed(message):
    body = message.SerializeToString()
    return struct.pack("<I", len(body)) + body


def join(**changes):
    shard = {
        "name": "w",
        "dtype": "float32",
        "width": 4,
        "shape": [4],
        "offset": [0],
        "extent": [4],
        **changes,
    }
    layout = pb.Layout(shards=[pb.Shard(**shard)])
    return framed(pb.ToAgent(join=pb.Join(sync="default", world_size=1, layout=layout)))


HELLO = framed(pb.ToAgent(hello=pb.Hello(protocol=connection.PROTOCOL)))


def last_words(path, sent):
    """What the agent says last to a client that sends these bytes and no more."""
    with socket.socket(socket.AF_UNIX) as raw:
        raw.settimeout(20)
        raw.connect(path)
        raw.sendall(sent)
        raw.shutdown(socket.SHUT_WR)
        received = b""
        with contextlib.suppress(ConnectionResetError):
            while chunk := raw.recv(1 << 16):
                received += chunk
    message = pb.ToRank()
    while received:
        end = 4 + struct.unpack_from("<I", received)[0]
        message, received = pb.ToRank.FromString(received[4:end]), received[end:]
    return message.failure


def assert_still_serves(agent):
    eventually(lambda: metric(agent, "host_memory_bytes", tag="window") == 0)
    engine = weights(0, rows=4)
    with Subscriber(engine) as subscriber, Publisher(weights(1, rows=4)) as publisher:
        publisher.publish()
        subscriber.update()
    assert same(engine, weights(1, rows=4))


BROKEN = {
    "truncated after 2 of 4": b"\x05\x00",
    "truncated after 7 of 104": struct.pack("<I", 100) + b"abc",
    "oversized: it has 4.0 GiB, and the limit is 256.0 MiB": b"\xff\xff\xff\xff",
    "malformed": struct.pack("<I", 3) + b"\xff\xff\xff",
    "first message is not a hello": join(),
    "second message is not a join": HELLO + HELLO,
    "out of turn": HELLO + join() + HELLO,
    "a request that it had not been sent": HELLO + join() + framed(pb.ToAgent(ack=pb.Ack(slot=2**32 - 1))),
    "not its role's": HELLO + join() + framed(pb.ToAgent(call=pb.Call(kind=pb.Call.PUBLISH))),
    "not inside its shape [4]": HELLO + join(offset=[2**63 - 1]),
    "extent [-1]": HELLO + join(extent=[-1]),
    "extent [4, 1]": HELLO + join(extent=[4, 1]),
    "the limits are": HELLO + join(shape=[2**31] * 3, offset=[0] * 3, extent=[1] * 3),
    "9 axes": HELLO + join(shape=[1] * 9, offset=[0] * 9, extent=[1] * 9),
    "elements of 3 bytes": HELLO + join(width=3),
    "name has 2000 bytes": HELLO + join(name="x" * 2000),
    "share its memory": HELLO + join(view=1),
}


def test_broken_messages_are_refused_by_cause():
    with cluster() as c:
        for cause, sent in BROKEN.items():
            assert cause in last_words(c.agents[0].socket, sent).message
        assert_still_serves(c.agents[0])


def test_too_many_shards_are_refused_before_they_are_parsed():
    def field(number, body):
        size, length = bytearray(), len(body)
        while length > 127:
            size.append(length & 127 | 128)
            length >>= 7
        return bytes([number << 3 | 2, *size, length]) + body

    body = field(2, field(8, field(1, b"") * 8_000_000))  # Parsed, it would take a gigabyte.
    with cluster() as c:
        failure = last_words(c.agents[0].socket, HELLO + struct.pack("<I", len(body)) + body)
        assert (failure.kind, "8000000 shards" in failure.message) == (pb.Failure.LAYOUT, True)
        assert status(c.agents[0], "VmHWM") < 500_000
        assert_still_serves(c.agents[0])


def test_damaged_conversations_never_hurt_the_agent():
    generator = random.Random(0)
    good = HELLO + join() + framed(pb.ToAgent(call=pb.Call(kind=pb.Call.UPDATE)))
    with cluster() as c:
        for _ in range(300):
            sent = bytearray(good)
            for _ in range(generator.randint(1, 3)):
                sent[generator.randrange(len(HELLO), len(sent))] = generator.randrange(256)
            last_words(c.agents[0].socket, bytes(sent))
        assert_still_serves(c.agents[0])


def test_a_rank_cannot_shrink_its_window_under_the_agent():
    with cluster() as c:
        link = connection.Connection(c.agents[0].socket)
        _, descriptor = link.join(pb.ToAgent.FromString(join()[4:]).join, "test")
        with pytest.raises(PermissionError):
            os.ftruncate(descriptor, 0)
        link.close()


@contextlib.contextmanager
def scripted_agent_double(folder, reply):
    """Not an agent: it answers a hello with fixed bytes."""
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(folder / "s"))
        listener.listen()

        def answer():
            with listener.accept()[0] as client:
                client.recv(1024)
                client.sendall(reply)

        thread = threading.Thread(target=answer)
        thread.start()
        yield folder / "s"
        thread.join()


def test_an_agent_refuses_another_protocol_and_names_both(monkeypatch):
    with cluster() as c:
        with monkeypatch.context() as patch:
            patch.setattr(connection, "PROTOCOL", 1)
            with pytest.raises(
                weightsync.Unavailable, match=r"client .* speaks protocol 1, .* agent .* speaks protocol 8"
            ):
                Publisher(weights(1))
        assert_still_serves(c.agents[0])


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (
            framed(pb.ToRank(welcome=pb.Welcome(protocol=9, release="9.0"))),
            r"protocol 8, .*'9.0'\) speaks protocol 9",
        ),
        (struct.pack("<I", 50) + b"abc", "truncated"),
        (b"HTTP/1.1 400 Bad Request", "oversized"),
        (struct.pack("<I", 2) + b"\xff\xff", "malformed"),
        (framed(pb.ToRank(report=pb.Report())), "not a WeightSync agent"),
        (b"", "closed the connection"),
    ],
    ids=["m7", "truncated", "oversized", "malformed", "other", "silent"],
)
def test_the_client_refuses_a_broken_agent(tmp_path_factory, reply, cause):
    with (
        scripted_agent_double(tmp_path_factory.mktemp("a"), reply) as path,
        pytest.raises(weightsync.Unavailable, match=cause),
    ):
        Subscriber(weights(0, rows=4), socket=path)


@pytest.mark.parametrize("name", ["absent.sock", "x" * 200])
def test_an_absent_agent(tmp_path, name):
    with pytest.raises(weightsync.Unavailable, match=f"no agent answers at .*{name}"):
        Publisher(weights(1, rows=4), socket=tmp_path / name)


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ({"transfer": {"mod": "Full"}}, 'spec.transfer has no field "mod". Did you mean mode'),
        ({"transfer": {"mode": "delta"}}, 'spec.transfer.mode must be one of Delta, Full, not "delta"'),
        ({"trainer": {"backend": "verl", "expertParallel": 2}}, "FSDP2 only.*backend: miles"),
        ({"transfer": {"transport": "Beam"}}, "spec.transfer.transport"),
        ({"transfer": {"timeout": float("nan")}}, "cannot be written as JSON"),
        ({"transfer": {"exclude": {"a"}}}, "may hold only mappings"),
        ("Full", "spec must be an object"),
    ],
)
def test_an_invalid_spec(spec, cause):
    with pytest.raises(weightsync.SpecError, match=cause):
        weightsync.local(spec)


def test_an_invalid_spec_leaves_a_running_sync_as_it_was():
    with cluster() as c:
        with pytest.raises(weightsync.SpecError, match=r'sync "b": spec\.checker\.verifyEvery'):
            c.configure({"a": {}, "b": {"checker": {"verifyEvery": -1}}})
        assert_still_serves(c.agents[0])


def test_invalid_arguments():
    state = weights(0, rows=4)
    with cluster():
        for keywords, cause in [
            ({"sync": "x" * 318}, "318 bytes; the limit is 317"),
            ({"sync": "other"}, 'no sync "other"; it has "default"'),
            ({"group": "actors"}, 'no group "actors"'),
            ({"rank": 2, "world_size": 2, "replica": "r"}, "rank must be from 0 to 1, not 2"),
            ({"rank": "0"}, "rank must be a whole number"),
            ({"world_size": 0}, "world_size must be from 1"),
            ({"world_size": 2}, "needs a name"),
            ({"replica": 3}, "replica must be text"),
            ({"replica": "\ud800"}, "replica must be text"),
            ({"replica": "r" * 300}, "at most 253 bytes"),
            ({"after_update": "flush"}, "after_update must be a function"),
            ({"load": "weights"}, "load must be a function"),
        ]:
            with pytest.raises(weightsync.SpecError, match=cause):
                Subscriber(state, **keywords)
        with Subscriber(state) as subscriber, Publisher(state) as publisher:
            with pytest.raises(weightsync.SpecError, match="min_version must be from 0"):
                subscriber.update(-1)
            with pytest.raises(weightsync.SpecError, match="step must be a whole number"):
                publisher.publish(1.5)
            assert publisher.publish(torch.tensor(3)).step == 3
        with pytest.raises(weightsync.Unavailable, match="closed"):
            subscriber.update()


def test_a_mismatched_joiner_is_refused_before_a_write_and_disturbs_nobody():
    trainer, good, bad = weights(1), weights(0), weights(0, rows=601)
    with cluster():
        publisher, subscriber = Publisher(trainer), Subscriber(good)
        misfit = Subscriber(bad, replica="misfit", before_update=pytest.fail)
        publisher.publish()
        with pytest.raises(
            weightsync.LayoutError, match=r"misfit.* big the shape \[601, 2048\], .*\[600, 2048\]"
        ):
            misfit.update()
        subscriber.update()
        publisher.wait(1)
    assert same(bad, weights(0, rows=601))
    assert same(good, trainer)


def test_a_call_from_inside_a_call_is_refused():
    with cluster():
        subscriber = Subscriber(weights(0, rows=4), after_update=lambda: subscriber.update())
        Publisher(weights(1, rows=4)).publish()
        with pytest.raises(weightsync.Unavailable, match="already inside a call"):
            subscriber.update()


def test_an_async_hook_is_refused_and_not_skipped():
    async def pause():
        pass

    engine = weights(0, rows=4)
    with cluster():
        with pytest.raises(weightsync.SpecError, match="not async"):
            Subscriber(engine, before_update=pause)
        subscriber = Subscriber(engine, before_update=lambda: pause())
        Publisher(weights(1, rows=4)).publish()
        with pytest.raises(weightsync.SpecError, match="returned a coroutine"):
            subscriber.update()
    assert same(engine, weights(0, rows=4))


def test_a_trainer_that_is_not_what_the_spec_declares():
    with (
        cluster(trainer={"strategy": "fsdp2"}),
        pytest.raises(weightsync.SpecError, match="gave a plain module"),
    ):
        Publisher(torch.nn.Linear(2, 2))
    with cluster(trainer={"strategy": "ddp"}), Publisher(torch.nn.Linear(2, 2)) as publisher:
        assert publisher.rank == 0
