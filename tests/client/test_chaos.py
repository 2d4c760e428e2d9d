"""The judges of `make chaos` and `make soak` can fail."""

import contextlib
import dataclasses
import mmap
import os
import random
import signal
import socket
import struct
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import yaml

import weightsync
from chaos import usage, wire
from chaos.fleet import Fleet
from chaos.judge import Judge, Violation
from chaos.processes import FORK, Child
from chaos.ranks import Order, Outcome, Placement, Rank
from chaos.transport import Transport
from chaos.weights import Layout, Memory, Model
from chaos.wire import Part
from harness import MIB, cluster
from weightsync import Subscriber

MODEL = Model(shrink=16)


@pytest.fixture
def judge():
    judge = Judge(timeout=2)
    for step in range(1, 10):
        judge.offer(step)
    return judge


def returned(call, version, step, number=0, began=0.0):
    report = weightsync.Report(version, step, "delta", "", "memory", 0, 0, None, 0, {})
    return Outcome(Order(call, number), began, began + 1, report)


@pytest.mark.parametrize(
    "layout", [Layout(), Layout(3, skew=5, transposed=True), Layout(2, axis=1)], ids=repr
)
def test_the_comparison_tells_every_step_from_the_next_and_sees_one_bit(layout):
    memory = Memory(MODEL, layout, layout.parts - 1, step=39)
    assert [bool(memory.difference(step)) for step in (38, 39, 40)] == [True, False, True]
    for name, array in memory.arrays.items():
        last = (-1,) * array.ndim
        array[last] ^= 1
        assert f"{name} differs from step 39 in 1 of" in memory.difference(39)
        array[last] ^= 1
    memory.arrays["mlp"].base[-1] = 0
    assert memory.difference(39) == "the padding of mlp was written"


def test_wrong_bytes_that_an_update_reports_as_right_are_a_violation(judge):
    # With no read-back, the agent adds a delta to damaged memory and cannot know.
    with cluster(checker={"verifyEvery": 0}) as c:
        trainer, engine = (Rank(MODEL, Placement(name, c.agents[0].socket)) for name in (None, "r"))

        def call(rank, *order):
            judge.check(rank, "the rank", rank.handle(Order(*order)), 0)

        call(trainer, "join")
        call(engine, "join")
        call(trainer, "publish", 1)
        call(engine, "update")
        engine.memory.arrays["mlp"][3, 4] ^= 0x100
        call(trainer, "publish", 2)
        with pytest.raises(Violation, match=r"version 2 .* mlp differs from step 2 in 1 of .* \[3, 4\]"):
            call(engine, "update")


def test_a_late_return_is_a_violation_even_if_it_is_an_error(judge):
    for outcome in returned("update", 1, 1), Outcome(Order("update"), 0, 1, error="Unavailable: gone"):
        judge.check(0, "r", outcome, judge.deadline("update"))
        with pytest.raises(Violation, match="r was inside update for"):
            judge.check(0, "r", outcome, judge.deadline("update") + 0.1)


def test_a_call_that_never_returns_is_a_violation_unless_its_rank_is_frozen(judge, monkeypatch):
    @dataclasses.dataclass
    class NodeDouble:
        agent: object
        name = namespace = "here"

    monkeypatch.setattr("chaos.fleet.inside", contextlib.nullcontext)
    monkeypatch.setattr("chaos.fleet._OUTSIDE_SECONDS", 0)
    monkeypatch.setattr(judge, "deadline", lambda call: 0.2 if call == "update" else 20)
    monkeypatch.setattr(Subscriber, "update", lambda *arguments: signal.pause())

    def advance(seconds):
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            fleet.advance(0.02, print)

    with cluster() as c, contextlib.closing(Fleet(judge, random.Random(0), print)) as fleet:
        (rank,) = fleet.add("stuck", Layout(), [NodeDouble(c.agents[0])]).ranks
        while not rank.joined:
            fleet.advance(0.02, print)
        rank.freeze()
        advance(0.4)
        assert rank.order.call == "update"
        rank.thaw()
        with pytest.raises(Violation, match=r"stuck-0\[0\] was inside update"):
            advance(20)


@pytest.mark.parametrize(
    ("outcome", "complaint"),
    [
        (returned("update", 4, 4), "had version 5 before"),
        (returned("update", 5, 5, number=6), "min_version was 6"),
        (returned("update", 5, 6), "that version was step 5 before"),
        (returned("update", 6, 77), "no trainer published"),
        (returned("publish", 5, 5, number=5, began=2), "version 5 had been reported before"),
        (returned("publish", 6, 6, number=7), "it published step 7"),
        (Outcome(Order("update"), 2, 3, error="KeyError", foreign=True), r"no weightsync\.Error"),
        (Outcome(Order("update"), 2, 3, error="Timeout: it took long."), "did not name who was awaited"),
        (Outcome(Order("publish"), 2, 3, error="Unavailable: no", difference="mlp differs"), "mlp differs"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_broken_promise_is_a_violation(judge, outcome, complaint):
    judge.check(0, "r", returned("update", 5, 5), 1)
    with pytest.raises(Violation, match=complaint):
        judge.check(0, "r", outcome, 1)


def test_ranks_that_disagree_and_the_wrong_trainer_winning_are_violations(judge):
    assert judge.check_round("r", [returned("update", 5, 5)] * 2) == 5
    with pytest.raises(Violation, match=r"versions \[5, 6\]"):
        judge.check_round("r", [returned("update", 5, 5), returned("update", 6, 6)])
    judge.check_superseded("t", returned("publish", 5, 5, began=1), since=2)
    with pytest.raises(Violation, match="after it was superseded"):
        judge.check_superseded("t", returned("publish", 5, 5, began=3), since=2)
    ousted = Outcome(Order("publish"), 3, 4, error="Superseded: rank 0 of the trainer was superseded")
    judge.check_superseded("t", ousted, since=2)
    with pytest.raises(Violation, match="no live process has taken the place of t"):
        judge.check_superseded("t", ousted, since=None)


def test_the_proxy_flips_one_bit_of_a_frame_and_nothing_around_it():
    frame = b"WSYN\x02\x00\x00\x02" + bytes(32) + (10).to_bytes(4, "little") * 2 + bytes(20)
    sent, chance, places = np.frombuffer(bytes(30) + frame + bytes(30), np.uint8), random.Random(0), set()
    for _ in range(1000):
        data = bytearray(sent)
        assert wire.damage(data, chance)
        (bit,) = np.flatnonzero(np.unpackbits(sent ^ np.frombuffer(data, np.uint8)))
        places.add(bit // 8 - 30)
    assert places == set(range(len(frame)))
    assert not wire.damage(bytearray(100), chance)


MESSAGE = struct.pack("<I", 3) + b"abc"
SLICE, RECORD = struct.pack("<QII", 7, 9, 2), b"\x17\x03\x03\x00\x02"


@pytest.mark.parametrize(
    ("preamble", "answer", "part"),
    [
        (b"WSYB\x00D", MESSAGE + (SLICE + b"ab") * 2 + SLICE[:5], Part.SLICE),
        (b"WSYB\x01D", (RECORD + b"ab") * 2, Part.SLICE_RECORD),
        (b"WSYB\x01Q", (RECORD + b"ab") * 2, Part.MESSAGE_RECORD),
        (b"WSYB\x00Q", MESSAGE + SLICE + b"ab", None),
        (b"PRI * HTTP/2.0", MESSAGE + SLICE + b"ab", None),
    ],
    ids=["slices", "slices in TLS", "messages in TLS", "messages", "gRPC"],
)
def test_the_relay_offers_only_slices_and_tls_records_for_damage(preamble, answer, part):
    (caller, near), (far, callee), offered = socket.socketpair(), socket.socketpair(), []

    def tamper(part, data):
        offered.append((part, bytes(data)))
        data[:] = data.upper()

    with caller, near, far, callee:
        relaying = threading.Thread(target=wire.relay, args=[near, far, tamper])
        relaying.start()
        caller.sendall(preamble)
        assert callee.recv(len(preamble), socket.MSG_WAITALL) == preamble
        callee.sendall(answer)
        callee.shutdown(socket.SHUT_WR)
        received = caller.recv(1000, socket.MSG_WAITALL)
        relaying.join()

    assert offered == ([(part, b"ab")] * 2 if part else [])
    for header in (SLICE, RECORD) if part else ():
        answer = answer.replace(header + b"ab", header + b"AB")
    assert received == answer


@pytest.mark.parametrize(
    ("transport", "moved", "fallbacks", "passed", "complaint"),
    [
        (Transport("Auto", False), {"host": 1}, {"damaged_frame": 1}, [Part.SLICE], None),
        (Transport("Host", True), {"host": 1}, {}, [Part.SLICE_RECORD, Part.MESSAGE_RECORD], None),
        (Transport("RDMA", True), {"rdma": 1}, {"damaged_frame": 1}, [Part.FABRIC], None),
        (Transport("Auto", False), {}, {}, [Part.SLICE], "should have gone by TCP"),
        (
            Transport("RDMA", False),
            {"rdma": 9, "host": 1},
            {},
            [Part.FABRIC],
            "should have gone by libfabric",
        ),
        (Transport("Auto", False), {"host": 1}, {}, [], "only slices, but saw none"),
        (Transport("Host", True), {"host": 1}, {}, [Part.SLICE_RECORD, Part.SLICE], "only TLS records"),
        (Transport("Host", True), {"host": 1}, {"damaged_frame": 1}, [Part.SLICE_RECORD], "TLS should end"),
    ],
)
def test_weights_that_went_another_way_are_a_violation(transport, moved, fallbacks, passed, complaint):
    with pytest.raises(Violation, match=complaint) if complaint else contextlib.nullcontext():
        transport.check(moved, fallbacks, passed)


def touched_memory():
    memory = mmap.mmap(-1, MIB)
    memory.write(bytes(MIB))
    return memory


def idle_thread():
    threading.Thread(target=threading.Event().wait, daemon=True).start()


@pytest.mark.parametrize(
    ("acquire", "unit"),
    [
        (lambda: None, None),
        (touched_memory, "kibibytes"),
        (lambda: os.dup(0), "descriptors"),
        (idle_thread, "threads"),
    ],
    ids=["nothing", "memory", "descriptors", "threads"],
)
def test_a_process_that_leaks_is_not_flat(acquire, unit):
    ours, theirs = FORK.Pipe()

    def leak():
        kept = []
        while theirs.recv():
            theirs.send(kept.append(acquire()))

    child, samples = Child(leak), []
    try:
        for _ in range(usage.LEAST_SAMPLES):
            ours.send(True)
            ours.recv()
            samples.append(usage.measure(child.pid))
    finally:
        child.kill()
    with pytest.raises(Violation, match=unit) if unit else contextlib.nullcontext():
        usage.check_flat("it", samples)


def test_a_warm_up_and_a_peak_are_flat_and_a_slow_rise_is_not():
    def series(kibibytes):
        return [usage.Usage(each, 9, 9) for each in kibibytes]

    usage.check_flat("it", series([100, 5000, *[9000] * 9, 50000]))
    with pytest.raises(Violation, match="it grew from 9,600 to 10,800 kibibytes"):
        usage.check_flat("it", series(range(9000, 11400, 200)))


def test_each_mutation_still_finds_its_rule():
    root = Path(__file__).parents[2]
    mutations = yaml.safe_load((root / "tests/simulation/mutations.yaml").read_text())
    found = {name: (root / each["file"]).read_text().count(each["old"]) for name, each in mutations.items()}
    assert found == dict.fromkeys(mutations, 1)
