"""Ctrl-C, forks, and errors inside `serving`: each leaves the object usable, or says why not."""

import gc
import itertools
import os
import subprocess
import sys
import threading

import pytest
import torch

import weightsync
from harness import cluster, eventually, nudge, poison, retry, same, weights
from interrupts import Interrupt
from restartable import Nodes
from weightsync import Publisher, Subscriber


@pytest.mark.parametrize("stride", [7, pytest.param(1, marks=pytest.mark.long)])
@pytest.mark.parametrize("name", ["publish", "serving", "publish while serving", "update", "load", "offload"])
def test_an_interrupt_at_any_point_leaves_the_object_usable(name, stride):
    trainer, engine = weights(1, rows=4), weights(0, rows=4)

    def load(pairs):
        for key, tensor in pairs:
            engine[key].copy_(tensor)

    def serve(inside=lambda: None):
        with publisher.serving():
            inside()

    with (
        cluster(timeout="2s"),
        Publisher(trainer) as publisher,
        Subscriber(engine, load=load if name == "load" else None) as subscriber,
    ):
        call = {
            "publish": publisher.publish,
            "serving": serve,
            "publish while serving": lambda: serve(publisher.publish),
            "offload": subscriber.offload,
        }.get(name, subscriber.update)
        publisher.publish(), subscriber.update()
        for nth in itertools.count(0, 1 if name == "serving" else stride):
            nudge(trainer, nth)
            publisher.publish()
            interrupt = Interrupt(nth)
            try:
                interrupt.during(call)
                if name == "offload":
                    poison(engine)
            except KeyboardInterrupt:
                pass
            version = retry(publisher.publish).version
            assert retry(subscriber.update).version == version, interrupt.place
            assert same(engine, trainer), interrupt.place
            assert gc.isenabled(), interrupt.place
            if interrupt.place is None:
                break
        assert nth > 50
    eventually(lambda: all(thread.name != "weightsync-serving" for thread in threading.enumerate()))


def test_serving_goes_on_after_its_coordinator_restarts():
    spec = {"transfer": {"mode": "Full", "timeout": "3s"}, "rollouts": [{"minReplicas": 0}]}
    trainer, engine = weights(1), weights(0)
    with (
        Nodes(spec, 2) as nodes,
        Publisher(trainer, socket=nodes.agents[1].socket) as publisher,
        Subscriber(weights(2), socket=nodes.agents[1].socket) as early,
        publisher.serving(),
    ):
        nodes.kill(0), nodes.start(0)
        version = retry(publisher.publish).version
        retry(early.update)
        with Subscriber(engine) as joiner:
            assert joiner.update(version).version == version
    assert same(engine, trainer)


def test_serving_goes_on_after_a_copy_fails_and_raises_that_at_its_end(replace_copy):
    trainer, engine, copy = weights(1), weights(0), torch.Tensor.copy_
    failures = [MemoryError("for once")]

    def fail_once(*arguments, **options):
        if failures and threading.current_thread().name == "weightsync-serving":
            raise failures.pop()
        return copy(*arguments, **options)

    def serve_a_joiner():
        with publisher.serving(), Subscriber(engine) as joiner:
            retry(joiner.update)

    replace_copy(fail_once)
    with (
        cluster(timeout="2s", transfer={"mode": "Full"}),
        Publisher(trainer) as publisher,
        Subscriber(weights(2)) as first,
    ):
        publisher.publish(), first.update()
        with pytest.raises(MemoryError, match="for once"):
            serve_a_joiner()
    assert same(engine, trainer)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_is_told_that_the_rank_is_not_its_own_and_harms_nothing():
    trainer, engine = weights(1, rows=4), weights(0, rows=4)
    with cluster(), Publisher(trainer) as publisher, Subscriber(engine) as subscriber, publisher.serving():
        publisher.publish()
        if not (child := os.fork()):
            told = 0
            try:
                for call in (
                    publisher.publish,
                    subscriber.update,
                    subscriber.offload,
                    subscriber.checker.reset,
                ):
                    with pytest.raises(weightsync.Unavailable, match="forked"):
                        call()
                    told += 1
                publisher.close(), subscriber.close()
            finally:
                os._exit(told)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 4
        subscriber.update(publisher.publish().version)
    assert same(engine, trainer)


def test_ranks_that_are_left_open_exit_in_silence():
    program = """
import sys, torch, weightsync
cluster = weightsync.local()
sys.kept = ranks = weightsync.Publisher({"w": torch.ones(4)}), weightsync.Subscriber({"w": torch.zeros(4)})
ranks[0].publish(), ranks[1].update()
sys.modules["weightsync._rank.connection"].os = None  # as the interpreter does while it exits
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")
