"""The driver, with real agents. `tests/frameworks/` runs it on real servers."""

import os
import signal
import threading
import time

import pytest
import torch

import weightsync
from engine_doubles import EngineDouble, server_double
from harness import background, cluster, eventually, metric, nudge, part, same, weights
from ranks import Group
from restartable import Nodes
from weightsync import Driver, Publisher, SGLangServer, VLLMServer

STEPS = ["join", "pause", "update", "flush", "resume"]


def fail():
    raise RuntimeError("out of luck")


def test_the_pause_starts_only_when_the_changes_are_on_the_node():
    trainer = weights(1)
    with cluster(3) as c:
        node, thawed = c.agents[2], threading.Event()
        engine = EngineDouble("one", weights(0), node)
        driver = Driver(Publisher(trainer, socket=c.agents[0].socket), [engine])
        driver.sync()
        at_pause = []

        def thaw():
            thawed.set()
            os.kill(node.pid, signal.SIGCONT)

        def received():
            return thawed.is_set() and metric(node, "transfer_bytes_total", direction="received")

        engine.hooks["pause"] = lambda: at_pause.append(received())
        nudge(trainer, 1)
        os.kill(node.pid, signal.SIGSTOP)
        threading.Timer(0.7, thaw).start()
        delivery = driver.sync(step=7)
        assert at_pause == [received()]
        (report,) = delivery.updated["one"]
        assert (report.version, report.mode, delivery.failed) == (2, "delta", {})
        assert engine.steps == STEPS * 2
        assert same(engine.state, trainer)


@pytest.mark.parametrize("nodes", [1, 2])
@pytest.mark.parametrize(
    "spec",
    [{"transfer": {"mode": "Full"}}, {"hostMemory": {"limit": "64Mi"}}],
    ids=["full", "no_room_for_a_store"],
)
def test_what_cannot_be_prefetched_is_fetched_in_the_pause_with_no_wait(spec, nodes):
    trainer = weights(1, rows=20_000)
    with cluster(nodes, timeout="60s", **spec) as c:
        engine = EngineDouble("one", weights(0, rows=20_000), c.agents[-1])
        driver = Driver(Publisher(trainer), [engine])
        deadline = time.monotonic() + 50
        for version in 1, 2, 3:
            trainer["big"].neg_()
            assert driver.sync().updated["one"][0].version == version
            assert same(engine.state, trainer)
        assert time.monotonic() < deadline


@pytest.mark.parametrize("step", ["join", "pause", "update", "flush"])
def test_an_engine_that_fails_is_left_to_recover_and_the_others_are_resumed(step):
    trainer = weights(1)
    with cluster():
        good, bad = EngineDouble("good", weights(0)), EngineDouble("bad", weights(0), **{step: fail})
        publisher = Publisher(trainer)
        delivery = Driver(publisher, [bad, good], tolerate=1).sync()
        assert (list(delivery.updated), list(delivery.failed)) == (["good"], ["bad"])
        assert good.steps == STEPS
        assert bad.steps == STEPS[: STEPS.index(step) + 1] + ["recover"] * (step != "join")

        driver = Driver(publisher, [bad, good])
        with pytest.raises(weightsync.Unavailable, match=r"engine bad did not .*RuntimeError: out of luck"):
            driver.sync()
        assert "resume" not in bad.steps
        assert good.steps.count("pause") == good.steps.count("resume")

        bad.hooks.clear()
        nudge(trainer, 1)
        driver.sync()
        assert bad.steps[-5:] == STEPS
        assert same(bad.state, trainer)


def test_an_engine_of_another_job_is_not_taken_for_updated():
    with cluster() as theirs, cluster(rollouts=[{"minReplicas": 0}]):
        stray = EngineDouble("stray", weights(0), theirs.agents[0])
        Driver(Publisher(weights(1), socket=theirs.agents[0].socket), [stray]).sync(step=70)
        with pytest.raises(weightsync.Unavailable, match=r"of step 70\. Is its agent one of this sync's"):
            Driver(Publisher(weights(2)), [stray]).sync(step=1)
        assert stray.steps[-2:] == ["update", "recover"]


def restart_once(nodes, node):
    """A hook that kills that agent, which is back a moment later."""
    pending = [node]

    def hook():
        if pending:
            nodes.kill(pending.pop())
            background(nodes.start, node, after=0.3)

    return hook


def test_a_sync_goes_on_through_the_restart_of_any_agent():
    trainer = weights(1)
    with Nodes({"transfer": {"timeout": "20s"}}, 3) as nodes:
        engine = EngineDouble("one", weights(0), nodes.agents[2])
        driver = Driver(Publisher(trainer, socket=nodes.agents[1].socket), [engine])
        driver.sync(0)
        start = time.monotonic()
        for step, (node, when) in enumerate([(n, when) for n in range(3) for when in ("join", "pause")], 1):
            nudge(trainer, step)
            engine.hooks = {when: restart_once(nodes, node)}
            delivery = driver.sync(step)
            assert (delivery.updated["one"][0].step, engine.steps[-1]) == (step, "resume")
            assert same(engine.state, trainer)
            eventually(lambda: all(agent.close.alive for agent in nodes.agents))
        assert time.monotonic() - start < 20, "no try waits out the timeout"


def test_an_agent_that_stays_away_ends_the_sync_and_the_engine_generates():
    with Nodes({"transfer": {"timeout": "1s"}}, 2) as nodes:
        engine = EngineDouble("one", weights(0), nodes.agents[1])
        driver = Driver(Publisher(weights(1)), [engine])
        driver.sync()
        nodes.kill(1)
        with pytest.raises((weightsync.Unavailable, weightsync.Timeout)):
            driver.sync()
        assert engine.steps.count("pause") == engine.steps.count("recover") + 1
        assert same(engine.state, weights(1))


def start_driver(state, sockets):
    rank = torch.distributed.get_rank()
    state["trainer"], state["engine"] = weights(1), EngineDouble("one", weights(0))
    os.environ["WEIGHTSYNC_SOCKET"] = sockets[rank]
    state["driver"] = Driver(Publisher(part(state["trainer"], rank, 2)), [state["engine"]])
    state["driver"].sync()


def sync_again(state):
    nudge(state["trainer"], 1)
    delivery = state["driver"].sync()
    return delivery.published.version, same(state["engine"].state, state["trainer"])


def test_all_ranks_try_again_when_the_agent_of_one_restarts(ranks):
    with Nodes({"transfer": {"timeout": "20s"}}, 2) as nodes:
        ranks.run(start_driver, [agent.socket for agent in nodes.agents])
        restart_once(nodes, 1)()
        assert ranks.run(sync_again) == [(2, True), (2, False)]


@pytest.fixture(scope="module")
def ranks():
    with Group(2) as group:
        yield group


def drive(state, socket):
    rank = torch.distributed.get_rank()
    trainer, engine = weights(1), EngineDouble("one", weights(0))
    os.environ["WEIGHTSYNC_SOCKET"] = socket
    with Publisher(part(trainer, rank, 2)) as publisher:
        driver = Driver(publisher, [engine])
        (report,) = driver.sync().updated["one"]
        engine.hooks["update"] = fail
        with pytest.raises(weightsync.Unavailable, match="out of luck"):
            driver.sync()
    return report.version, same(engine.state, trainer), len(engine.steps)


def test_rank_0_drives_and_every_rank_learns_the_outcome(ranks):
    with cluster() as c:
        assert ranks.run(drive, c.agents[0].socket) == [(1, True, 9), (1, False, 0)]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda p: Driver(p, ["http://engine:8000"]), "Wrap a URL"),
        (lambda p: Driver(p, [VLLMServer("http://a"), SGLangServer("http://a/")]), "listed twice"),
        (lambda p: Driver(p, [], tolerate=-1), "tolerate"),
        (lambda _: VLLMServer("engine:8000"), "URL must be like"),
        (lambda _: VLLMServer("http://[engine"), "URL must be like"),
        (lambda _: VLLMServer("http://engine:8000/v1/"), "http://engine:8000, without /v1"),
        (lambda _: VLLMServer("http://engine:port"), "URL must be like"),
        (lambda _: VLLMServer("http://engine/?key=1"), "URL must be like"),
        (lambda _: VLLMServer("http://me:secret@engine"), "no user or password"),
        (lambda _: VLLMServer("http://a", api_key="key\r\nHost: b"), "api_key"),
        (lambda _: VLLMServer("http://a", timeout=float("nan")), "timeout"),
        (lambda _: VLLMServer("http://a", pause="retract"), "abort, wait, keep"),
        (lambda _: SGLangServer("http://a", pause="keep"), "retract, abort"),
    ],
)
def test_bad_arguments_are_named(make, message, publisher):
    with pytest.raises(weightsync.SpecError, match=message):
        make(publisher)


@pytest.fixture(scope="module")
def publisher():
    with (
        cluster(rollouts=[{"minReplicas": 0}]) as c,
        Publisher(weights(1), socket=c.agents[0].socket) as publisher,
    ):
        yield publisher


@pytest.mark.parametrize(
    ("reply", "error", "message"),
    [
        ((404, {"detail": "Not Found"}), weightsync.Unavailable, "404: Not Found.*VLLM_SERVER_DEV_MODE=1"),
        ((500, {"error": {"message": "failed: LayoutError: no w"}}), weightsync.LayoutError, "join: no w"),
        ((502, b"\xff<html>"), weightsync.Unavailable, "502: .<html>"),
        ((307, b""), weightsync.Unavailable, "307"),
    ],
)
def test_a_servers_refusal_is_passed_on_and_the_key_goes_nowhere_else(reply, error, message, publisher):
    with server_double(lambda _: reply) as (url, requests), pytest.raises(error, match=message):
        Driver(publisher, [VLLMServer(url, api_key="key")]).sync()
    assert requests == [("/init_weight_transfer_engine", "Bearer key")]


def test_a_silent_or_absent_server_is_an_error(publisher):
    release = threading.Event()
    with server_double(lambda _: release.wait() and (200, {})) as (url, _):
        with pytest.raises(weightsync.Timeout, match=r"within 0\.2 s"):
            Driver(publisher, [VLLMServer(url, timeout=0.2)]).sync()
        release.set()
    with pytest.raises(weightsync.Unavailable, match="refused"):
        Driver(publisher, [VLLMServer(url)]).sync()


def test_a_server_that_says_yes_and_reports_nothing_is_not_resumed(publisher):
    with (
        server_double(lambda _: (200, {"results": [{}]})) as (url, requests),
        pytest.raises(weightsync.Unavailable, match="did not report version"),
    ):
        Driver(publisher, [VLLMServer(url)]).sync()
    assert not [path for path, _ in requests if "wake_up" in path]


def test_no_order_goes_to_an_sglang_that_lacks_the_plug_in(publisher):
    with (
        server_double(lambda _: (200, {"internal_states": [{}]})) as (url, requests),
        pytest.raises(weightsync.SpecError, match="plug-in is not attached"),
    ):
        Driver(publisher, [SGLangServer(url)]).sync()
    assert requests == [("/server_info", None)]
