"""Mistakes that would look healthy, and how `weightsync status` and the reports show them."""

import pytest
import torch
from torch import nn

import weightsync
from harness import cluster, eventually, nudge, same, together, weights
from weightsync import Publisher, Subscriber
from weightsync.cluster import Agent, configure

pytestmark = pytest.mark.sanitized


@pytest.fixture
def look(command):
    def look(*agents):
        """The exit code, and the problems as one text."""
        where = ["--agents", ",".join(agent.address for agent in agents)] if agents else []
        code, found, _ = command("status", "--json", *where)
        return code, "\n".join(found["problems"] + found["syncs"][0]["problems"])

    return look


def test_agents_that_were_configured_apart_are_a_problem(look):
    with Agent() as old, Agent() as new:
        for agent in old, new:
            configure([agent], {"default": {}})
        code, problems = look(old, new)
        assert (code, "2 coordinators" in problems, new.address in problems) == (1, True, True)
        configure([old, new], {"default": {}})
        assert look(old, new) == (0, "")

        configure([old], {"default": {"transfer": {"timeout": "9s"}}})
        code, problems = look(old, new)
        assert (code, "different specs" in problems) == (1, True)


def test_each_exclusion_is_shown_with_what_it_matches(command):
    def model(**more):
        built = nn.ModuleDict({"body": nn.Linear(2, 2), "head": nn.Linear(2, 2), **more})
        built.body.register_buffer("inv_freq", torch.ones(2))
        built.head.bias.requires_grad = False
        return built

    def rows():
        return [" ".join(line.split()) for line in command("status")[1].split("EXCLUDED")[1].splitlines()[1:]]

    with cluster(transfer={"exclude": ["*.inv_freq", "*.inv_frek", "draft.*", "head.*"]}) as c:
        assert rows()[0] == "*.inv_freq ? - ? -"
        with Subscriber(model(draft=nn.Linear(2, 2))), Publisher(model()) as publisher:
            publisher.publish()
            assert rows() == [
                "head.* 2 tensors 1 2 tensors head.weight",
                "*.inv_frek nothing - nothing -",
                "*.inv_freq 1 tensor - 1 tensor body.inv_freq",
                "draft.* nothing - 2 tensors draft.weight",
            ]
            c.configure({"default": {"transfer": {"exclude": ["d*"]}}})
            assert rows() == ["d* nothing - 2 tensors draft.weight"]
        assert command("status", "--json")[1]["syncs"][0]["exclude"] == [
            {
                "glob": "d*",
                "trainer": {"tensors": 0, "trained": 0, "examples": []},
                "replicas": {"tensors": 2, "trained": 2, "examples": ["draft.weight", "draft.bias"]},
            }
        ]


def test_a_detector_with_no_optimizer_is_a_problem_once_it_lasts(look):
    trained = weights(1, rows=4)
    with (
        cluster(transfer={"detector": "AdamW"}),
        Publisher(trained, optimizer=[]) as publisher,
        Subscriber(weights(0, rows=4)) as engine,
    ):
        codes = []
        for version in range(4):
            nudge(trained, version)
            publisher.publish()
            engine.update()
            codes.append(look()[0])
        assert codes == [0, 0, 0, 1]
        assert "optimizer" in look()[1]


def test_copies_that_differ_are_listed_and_leave_the_sync_healthy(look):
    copies = [{"mean": torch.full((4,), float(rank))} for rank in range(2)]
    with cluster(), Subscriber({"mean": torch.zeros(4)}) as engine:
        ranks = [Publisher(copy, rank=rank, world_size=2) for rank, copy in enumerate(copies)]
        together(*(rank.publish for rank in ranks))
        engine.update()
        code, problems = look()
        assert (code, "copy of mean differs" in problems) == (0, True)
        copies[1]["mean"].zero_()
        together(*(rank.publish for rank in ranks))
        assert look() == (0, "")


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_a_replica_that_an_update_left_with_a_fatal_error_is_shown_with_what_to_run(look, error):
    trained, served, errors = weights(1, rows=4), weights(0, rows=4), []

    def fail(*_):
        if errors:
            raise errors.pop()

    with (
        cluster(),
        Publisher(trained) as publisher,
        Subscriber(served, replica="a", after_update=fail) as engine,
    ):
        publisher.publish()
        engine.update()
        nudge(trained, 0)
        publisher.publish()
        assert look() == (0, "")
        errors.append(error())
        with pytest.raises(error):
            engine.update()
        # An interrupted rank hangs up, and its replica shows as gone until it has joined again.
        verdict = "has lost its version" if error is KeyboardInterrupt else "has failed"
        eventually(lambda: f"default/a {verdict}" in look()[1])
        code, problems = look()
        assert (code, "half-written" in problems, "Call update again" in problems) == (1, True, True)
        engine.update()
        assert (look(), same(served, trained)) == ((0, ""), True)


def test_a_version_that_cannot_be_saved_is_reported_until_it_can(tmp_path, look):
    flags = ["--state-dir", str(tmp_path)]
    with Agent(flags=flags) as agent:
        configure([agent], {"default": {"rollouts": [{"minReplicas": 0}]}})
        (blocker := tmp_path / "state.json.new").mkdir()  # Root writes in a folder of any mode.
        with Publisher(weights(1, rows=1), socket=agent.socket) as publisher:
            for _ in range(2):
                assert "Version numbers may be used again" in publisher.publish().reason
            code, problems = look(agent)
            assert (code, "cannot write" in problems) == (1, True)
            blocker.rmdir()
            last = publisher.publish()
            assert "Version numbers" not in last.reason
            assert look(agent) == (0, "")
    with (
        Agent(listen=agent.address, flags=flags) as agent,
        Publisher(weights(1, rows=1), socket=agent.socket) as publisher,
    ):
        assert publisher.publish().version > last.version


def test_a_second_agent_on_one_state_folder_is_refused(tmp_path, capfd):
    flags = ["--state-dir", str(tmp_path)]
    with Agent(flags=flags), pytest.raises(weightsync.Unavailable, match="did not start"):
        Agent(flags=flags)
    assert f"another agent is using {tmp_path}" in capfd.readouterr().err
