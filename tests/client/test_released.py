"""What release 0.1.0 saved still opens whole. tests/cluster/test_released_objects.py has the rest."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import weightsync
from harness import cluster, part, same
from weightsync import Publisher, Subscriber
from weightsync.cluster import Agent, configure

pytestmark = pytest.mark.sanitized
RELEASED = Path(__file__).parents[1] / "released"


def restarted(folder, name):
    """An agent on that state, which is moved to an address that is free. Also gives the state."""
    with Agent() as probe:
        address = probe.address
    text = (RELEASED / name).read_text()
    text = text.replace(json.loads(text)["node"], address)
    (folder / "state.json").write_text(text)
    return Agent(listen=address, flags=["--state-dir", str(folder)]), json.loads(text)


@pytest.mark.parametrize("name", ["state.json", "pod-state.json"])
def test_an_agent_saves_again_all_that_it_read(tmp_path, name):
    agent, released = restarted(tmp_path, name)
    with agent:
        (tmp_path / "state.json").unlink()
        configure([agent], {}, ["--merge", "--generation", str(released["generation"])])
    assert json.loads((tmp_path / "state.json").read_text()) == released


def test_saved_syncs_go_on_and_take_the_new_default_only_where_they_have_none(tmp_path):
    agent, _ = restarted(tmp_path, "state.json")
    trained, served = {"w": torch.ones(4), "cache.k": torch.ones(1)}, {"w": torch.zeros(4)}
    with agent:
        where = {"socket": agent.socket}
        with Publisher(trained, **where) as publisher, Subscriber(served, **where) as subscriber:
            assert publisher.publish().version == subscriber.update().version == 102
            trained["w"][0] = torch.nan
            with pytest.raises(weightsync.CheckError, match="NaN"):
                publisher.publish()
        del trained["cache.k"]
        with Publisher(trained, "other", **where) as publisher, Subscriber(served, "other", **where) as other:
            assert publisher.publish().version == other.update().version == 1
        assert same(served, trained)


def test_apply_reads_a_resource_as_it_was_stored(command):
    with Agent() as agent:
        assert command("apply", "-f", RELEASED / "resource.yaml", "--agents", agent.address)[:2] == (
            0,
            "released created\n",
        )


def test_a_saved_snapshot_holds_what_one_saved_today_does(tmp_path):
    whole = {
        "w": torch.arange(24.0).reshape(6, 4).bfloat16(),
        "count": torch.tensor(7),
        "phase": torch.arange(4.0).to(torch.complex64),
    }
    with cluster(), Subscriber(part(whole, 1, 2), replica="r", rank=1, world_size=2) as subscriber:
        subscriber.checker.snapshot()
        subscriber.checker.save(tmp_path / "today")
    expected = {"w[3:6, 0:4]": whole["w"][3:], "count": whole["count"], "phase[2:4]": whole["phase"][2:]}
    for path in RELEASED / "snapshot.safetensors", tmp_path / "today":
        torch.testing.assert_close(load_file(path), expected, rtol=0, atol=0)
