"""The agent as a process: how it starts, what it serves, and what it leaves behind."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import pytest

import weightsync
from bundle import outside_libraries
from harness import cluster, eventually, metric, nudge, same, scrape, weights
from weightsync import Publisher, Subscriber
from weightsync.cluster import Agent, agent_binary, configure

pytestmark = pytest.mark.sanitized
ROOT = Path(__file__).parents[2]
CGROUP_METRICS = "memory_limit_bytes", "memory_used_bytes", "oom_kills_total"


def running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def probe(agent, route):
    try:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        return opener.open(agent.metrics_url.replace("/metrics", route)).status
    except urllib.error.HTTPError as error:
        return error.code


def run_agent(*arguments, text=""):
    return subprocess.run(
        [agent_binary(), *arguments], input=text, capture_output=True, text=True, timeout=30, check=False
    )


def test_local_leaves_nothing_behind(monkeypatch):
    monkeypatch.setenv("WEIGHTSYNC_SOCKET", "/before")
    monkeypatch.delenv("WEIGHTSYNC_SYNC", raising=False)
    with cluster(2) as c:
        ranks = Subscriber(weights(0), socket=c.agents[1].socket), Publisher(weights(1))
        ranks[1].publish()
        ranks[0].update()
    assert not any(running(agent.pid) or Path(agent.socket).parent.exists() for agent in c.agents)
    assert (os.environ["WEIGHTSYNC_SOCKET"], os.environ.get("WEIGHTSYNC_SYNC")) == ("/before", None)
    with pytest.raises(weightsync.Unavailable, match="no agent answers"):
        ranks[0].update()


DOOMED = """
import json, time, torch, weightsync
with weightsync.local(nodes=2) as cluster:
    subscriber = weightsync.Subscriber({"w": torch.zeros(9)}, socket=cluster.agents[1].socket)
    weightsync.Publisher({"w": torch.ones(9)}).publish()
    print(json.dumps([(agent.pid, agent.socket) for agent in cluster.agents]), flush=True)
    subscriber.update(min_version=2)
"""


def test_local_leaves_nothing_behind_when_its_whole_process_group_is_killed():
    with subprocess.Popen(
        [sys.executable, "-c", DOOMED], stdout=subprocess.PIPE, start_new_session=True
    ) as owner:
        agents = json.loads(owner.stdout.readline())
        assert all(running(pid) and Path(path).exists() for pid, path in agents)
        os.killpg(owner.pid, signal.SIGKILL)
    eventually(lambda: not any(running(pid) or Path(path).parent.exists() for pid, path in agents))


def test_a_refused_spec_leaves_nothing_behind(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("t")
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    with pytest.raises(weightsync.SpecError):
        weightsync.local({"nonsense": 1}, nodes=2)
    assert list(folder.iterdir()) == []


def test_a_temporary_folder_too_long_for_a_socket(tmp_path, monkeypatch):
    (folder := tmp_path / ("x" * 120)).mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    with cluster(), Subscriber(weights(0, rows=1)) as subscriber:
        assert subscriber.update().version == 0


def test_the_environment_sets_defaults_and_arguments_override_it(monkeypatch):
    state = weights(0, rows=1)
    with cluster() as c, monkeypatch.context() as patch:
        c.configure({name: {"rollouts": [{"name": "a"}, {"name": "b"}]} for name in ("default", "job")})
        patch.setenv("WEIGHTSYNC_SYNC", "job")
        patch.setenv("WEIGHTSYNC_GROUP", "b")
        with Subscriber(state) as implied, Subscriber(state, "default", group="a") as given:
            assert [(each.sync, each.group) for each in (implied, given)] == [("job", "b"), ("default", "a")]


def test_probes():
    with Agent() as agent:
        assert [probe(agent, route) for route in ("/healthz", "/readyz", "/other")] == [200, 503, 404]
        with pytest.raises(weightsync.Unavailable, match="not been configured"):
            Publisher(weights(1, rows=1), socket=agent.socket)
        configure([agent], {})
        assert probe(agent, "/readyz") == 200


@pytest.mark.parametrize(
    ("value", "stays"),
    [("3", False), ("0,1", False), ("GPU-8f6c", False), ("", True), ("-1", True), ("MIG-8f6c", True)],
)
def test_an_embedded_agent_sees_every_gpu_unless_all_are_hidden(monkeypatch, value, stays):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", value)
    with weightsync.local() as c:
        variables = Path(f"/proc/{c.agents[0].pid}/environ").read_text().split("\0")
    found = [each.partition("=")[2] for each in variables if each.startswith("CUDA_VISIBLE_DEVICES=")]
    assert found == ([value] if stays else [])
    assert os.environ["CUDA_VISIBLE_DEVICES"] == value


def test_listeners_default_to_loopback():
    assert len(re.findall(r"-listen TEXT\S*127\.0\.0\.1:\d+", run_agent("--help").stdout)) == 2


def test_the_reference_lists_exactly_the_metrics_and_flags_that_there_are(doubles):
    reference, metrics = ((ROOT / "docs" / page).read_text() for page in ("reference.md", "monitoring.md"))
    with cluster() as c, Subscriber(doubles.put(weights(0, rows=1))) as subscriber:
        Publisher(weights(1, rows=1)).publish()
        subscriber.update()
        served = set(re.findall(r"^# TYPE (\w+)", scrape(c.agents[0]), re.MULTILINE))
    served.add("weightsync_certificate_expiry_timestamp_seconds")  # test_admission.py reads it.
    served |= {f"weightsync_cgroup_{name}" for name in CGROUP_METRICS}  # test_memory.py reads them.
    assert served == set(re.findall(r"^\| `(weightsync_(?!operator)\w+)`", metrics, re.MULTILINE))
    flags = set(re.findall(r"^  (--[a-z-]+) ", run_agent("--help").stdout, re.MULTILINE)) - {"--version"}
    assert flags == set(re.findall(r"^\| `(--[a-z-]+)`", reference, re.MULTILINE))


def test_an_installed_agent_carries_its_libraries_and_their_licences(tmp_path):
    subprocess.run(["cmake", "--install", ROOT / "build", "--prefix", tmp_path / "a"], check=True)
    package = (tmp_path / "a").rename(tmp_path / "moved") / "weightsync"
    agent = package / "bin/weightsync-agent"
    assert outside_libraries(agent) == []
    assert subprocess.check_output([agent, "--version"], text=True).strip() == weightsync.__version__
    assert any("grpc" in path.name for path in (package / "lib/licenses").iterdir())


def test_names_stay_text_in_labels():
    name = 'a"} 1\n\\é'
    with cluster() as c:
        c.configure({name: {}})
        with Subscriber(weights(0, rows=1), name, replica=name):
            escaped = 'a\\"} 1\\n\\\\é'
            assert metric(c.agents[0], "replica_ready", sync=escaped, replica=escaped) == 0


def test_a_restarted_agent_keeps_its_configuration_and_its_versions_rise(tmp_path_factory):
    folder = tmp_path_factory.mktemp("r")
    flags = ["--state-dir", str(folder / "state")]
    trainer, engine = weights(1), weights(0)
    with Agent(folder, flags=flags) as first:
        configure([first], {"default": {"transfer": {"timeout": "20s"}}})
        publisher, subscriber = (
            Publisher(trainer, socket=first.socket),
            Subscriber(engine, socket=first.socket),
        )
        publisher.publish()
        subscriber.update()
        os.kill(first.pid, signal.SIGKILL)
    with Agent(folder, listen=first.address, flags=flags):
        kept = subscriber.update()  # Only the trainer can say what the newest weights are.
        assert (kept.version, kept.mode) == (1, "none")
        version = publisher.publish().version
        report = subscriber.update()
        assert report.version == version > 1
        assert report.wire_bytes == 0
        nudge(trainer, 0)
        publisher.publish()
        assert subscriber.update().mode == "delta"
        assert same(engine, trainer)


def test_a_changed_spec_takes_effect_between_versions():
    trainer, engine = weights(1), weights(0)
    with cluster(2) as c:
        publisher, subscriber = Publisher(trainer), Subscriber(engine, socket=c.agents[1].socket)
        modes = []
        for step, mode in enumerate(["Delta", "Delta", "Full", "Delta", "Delta"]):
            c.configure({"default": {"transfer": {"mode": mode}}})
            nudge(trainer, step)
            publisher.publish()
            modes.append(subscriber.update().mode)
            assert same(engine, trainer)
        assert modes == ["full", "delta", "full", "full", "delta"]


def test_configure_refuses_an_older_generation_and_a_bad_file(tmp_path):
    with Agent() as agent:
        command = ["configure", "--agents", agent.address]
        assert run_agent(*command, "--generation", "5", text='\ufeff{"a": {}}\r\n').returncode == 0
        for arguments, text, cause in [
            (["--generation", "4"], "{}", "4 is older than the agent's, 5"),
            ([], '{"a": {}, "a": {}}', 'repeats the key "a"'),
            ([], '{"a": ', "not valid JSON"),
            ([], "[" * 100_000, "nested more than 32"),
            ([], "[]", "object of specs"),
            (["-f", str(tmp_path / "absent")], "", "cannot read"),
            (["-f", str(tmp_path)], "", "cannot read"),
        ]:
            result = run_agent(*command, *arguments, text=text)
            assert (result.returncode, cause in result.stderr) == (2, True), result.stderr
        assert metric(agent, "version", sync="a") == 0
    result = run_agent(*command, text="{}")
    assert (result.returncode, agent.address in result.stderr) == (1, True)


def test_an_agent_that_cannot_start_says_why(tmp_path_factory):
    folder = tmp_path_factory.mktemp("s")
    (folder / "file").write_text("kept")
    (folder / "state.json").write_text('{"format": 9}')
    with Agent() as live, socket.create_server(("127.0.0.1", 0)) as taken:
        busy = f"127.0.0.1:{taken.getsockname()[1]}"
        for changes, cause in [
            ({"--socket": live.socket}, "another process is serving"),
            ({"--socket": str(folder / "file")}, "Address already in use"),
            ({"--listen": live.address}, "(--listen)"),
            ({"--metrics-listen": busy}, "(--metrics-listen)"),
            ({"--listen": "7410"}, "host:port"),
            ({"--listen": "0.0.0.0:0"}, "Pass --tls-dir"),
            ({"--socket-mode": "0686"}, "not an octal mode"),
            ({"--node-name": "n", "--service-account-dir": str(folder)}, "--node-name: "),
            ({"--simd": "AVX9"}, '"AVX9" is not among this CPU'),
            ({"--link-rate": "400Gbit"}, "--link-rate: "),
            ({"--memory-limit": "64GB"}, "not a positive quantity"),
            ({"--state-dir": str(folder)}, "has format 9"),
        ]:
            flags = {
                "--socket": str(folder / "s"),
                "--listen": "127.0.0.1:0",
                "--metrics-listen": "127.0.0.1:0",
                **changes,
            }
            result = run_agent(*(word for pair in flags.items() for word in pair))
            assert (result.returncode in (1, 2), cause in result.stderr) == (True, True), result.stderr
        assert Path(live.socket).exists()
    assert (folder / "file").read_text() == "kept"


UNREFERENCED = """
import gc, os, torch, weightsync
weightsync.local()
gc.collect()
print(weightsync.Subscriber({"w": torch.zeros(1)}).update().version, os.environ["WEIGHTSYNC_SOCKET"])
"""


def test_a_cluster_that_nobody_holds_lasts_until_the_process_ends():
    version, path = subprocess.check_output([sys.executable, "-c", UNREFERENCED], text=True).split()
    assert version == "0"
    assert not Path(path).parent.exists()
