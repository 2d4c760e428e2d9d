"""Without TLS an agent is its owner's. These tests need root, to start processes as another user."""

import contextlib
import json
import os
import shutil
import stat
import subprocess
import tempfile
import urllib.error
from pathlib import Path
from types import SimpleNamespace

import pytest

import weightsync
from harness import cluster, eventually, nudge, same, scrape, weights
from weightsync import Publisher, Subscriber
from weightsync.cluster import Agent, agent_binary, configure

STRANGER = 54321
SYNCS = {"default": {"transfer": {"timeout": "1s"}}}


class Stranger(contextlib.ExitStack):
    """Another user, with a copy of the agent where they can run it."""

    def __init__(self):
        super().__init__()
        self.home = Path(self.enter_context(tempfile.TemporaryDirectory()))
        os.chown(self.home, STRANGER, -1)
        self._binary = shutil.copy(agent_binary(), self.home)

    def configure(self, *agents):
        command = [self._binary, "configure", "--agents", ",".join(agent.address for agent in agents)]
        return subprocess.run(command, input=json.dumps(SYNCS), capture_output=True, text=True, user=STRANGER)

    def agent(self, *flags, listen="127.0.0.1:0"):
        path = str(self.home / "agent.sock")
        command = [
            self._binary,
            "--socket",
            path,
            "--listen",
            listen,
            "--metrics-listen",
            "127.0.0.1:0",
            *flags,
        ]
        process = self.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, user=STRANGER))
        self.callback(process.kill)
        started = json.loads(process.stdout.readline())
        return SimpleNamespace(
            socket=path, address=started["address"], metrics_url=started["metrics"], launcher=[]
        )


@pytest.fixture
def stranger():
    with Stranger() as stranger:
        yield stranger


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.0.2", "localhost", "[::1]"])
def test_the_owner_is_let_in_and_no_other_user(stranger, host):
    trained, served = weights(1, rows=4), weights(0, rows=4)
    with Agent(listen=f"{host}:0") as first, Agent(listen=f"{host}:0") as second:
        refused = stranger.configure(first)
        assert refused.returncode == 1
        assert f"only its owner, user {os.geteuid()}, may" in refused.stderr
        assert f"the caller is user {STRANGER}" in refused.stderr
        configure([first, second], {"default": {}})
        with (
            Publisher(trained, socket=first.socket) as publisher,
            Subscriber(served, socket=second.socket) as engine,
        ):
            assert publisher.publish().version == engine.update().version
        assert same(served, trained)


def test_root_is_no_owner(stranger, command):
    theirs = stranger.agent()
    code, output, _ = command("status", "--agents", theirs.address)
    assert (code, f"only its owner, user {STRANGER}" in output) == (1, True)
    with pytest.raises(urllib.error.HTTPError, match="403"):
        scrape(theirs)
    probe = SimpleNamespace(metrics_url=theirs.metrics_url.replace("metrics", "healthz"))
    assert scrape(probe) == "ok\n"


def test_another_users_agent_cannot_join_a_sync(stranger):
    theirs = stranger.agent("--plaintext")
    with cluster(timeout="1s") as c:
        configure([c.agents[0], theirs], SYNCS)
        with pytest.raises(weightsync.Unavailable, match="may join a sync, and the caller is user 54321"):
            Subscriber(weights(0, rows=1), socket=theirs.socket)


def test_another_users_agent_reads_nothing_even_where_the_coordinator_admits_it(stranger):
    theirs, served = stranger.agent("--plaintext"), weights(0, rows=4)
    with Agent(flags=["--plaintext"]) as coordinator, Agent() as ours:
        configure([coordinator, ours, theirs], SYNCS)
        with (
            Publisher(weights(1, rows=4), socket=ours.socket) as publisher,
            Subscriber(served, socket=theirs.socket) as engine,
        ):
            publisher.publish()
            with pytest.raises(weightsync.Error, match="only its owner"):
                engine.update()
    assert same(served, weights(0, rows=4))


def test_whoever_takes_a_dead_agents_port_is_not_called():
    trained, served = weights(1, rows=4), weights(0, rows=4)
    with cluster(2, timeout="1s") as c:
        coordinator, node = c.agents
        publisher, engine = Publisher(trained, socket=node.socket), Subscriber(served, socket=node.socket)
        publisher.publish()
        coordinator.close()
        with Stranger() as squatter:
            configure([squatter.agent("--plaintext", listen=coordinator.address)], SYNCS)
            eventually(lambda: f"belongs to user {STRANGER}" in refusal(publisher))
        with Agent(listen=coordinator.address) as back:
            configure([back, node], {"default": {}})
            nudge(trained, 0)
            eventually(lambda: not refusal(publisher))
            engine.update()
            assert same(served, trained)


def refusal(publisher):
    try:
        publisher.publish()
    except weightsync.Error as error:
        return str(error)
    return ""


def test_plaintext_lets_everyone_in(stranger):
    theirs, trained, served = stranger.agent("--plaintext"), weights(1, rows=4), weights(0, rows=4)
    with Agent(flags=["--plaintext"]) as ours:
        assert stranger.configure(ours, theirs).returncode == 0
        with (
            Publisher(trained, socket=ours.socket) as publisher,
            Subscriber(served, socket=theirs.socket) as engine,
        ):
            assert publisher.publish().version == engine.update().version
    assert same(served, trained)
    assert "weightsync_version" in scrape(theirs)


@pytest.mark.parametrize(("flags", "mode"), [([], 0o600), (["--socket-mode", "0666"], 0o666)])
def test_a_lax_umask_opens_nothing(tmp_path_factory, flags, mode):
    folder = tmp_path_factory.mktemp("u")
    lax = ["sh", "-c", 'umask 000 && exec "$@"', "sh"]
    with Agent(folder / "run", launcher=lax, flags=["--state-dir", str(folder / "state"), *flags]) as agent:
        configure([agent], SYNCS)
        modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in folder.rglob("*")}
    assert modes == {"run": 0o755, "agent.sock": mode, "state": 0o700, "state.json": 0o600}


def test_a_state_file_of_another_user_configures_nothing(tmp_path, capfd):
    flags = ["--state-dir", str(tmp_path)]
    with Agent(flags=flags) as agent:
        configure([agent], SYNCS)
    os.chown(tmp_path / "state.json", STRANGER, -1)
    with pytest.raises(weightsync.Unavailable, match="did not start"):
        Agent(flags=flags)
    assert f"state.json belongs to user {STRANGER}" in capfd.readouterr().err


def test_saving_follows_no_link(tmp_path):
    (tmp_path / "kept").write_text("kept")
    (tmp_path / "state.json.new").symlink_to(tmp_path / "kept")
    with Agent(flags=["--state-dir", str(tmp_path)]) as agent:
        configure([agent], SYNCS)
    assert (tmp_path / "kept").read_text() == "kept"
    assert "default" in json.loads((tmp_path / "state.json").read_text())["syncs"]
