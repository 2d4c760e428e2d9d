"""The testbed itself: the other tests are only as strict as it is."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from testbed import tools
from testbed.cluster import Cluster
from testbed.errors import Unreachable, Unsupported
from testbed.kubelet_double.launch import expand
from testbed.sandbox import Sandbox
from testbed.waiting import until


@pytest.fixture(scope="module")
def bare():
    with Cluster(nodes=1) as cluster:
        yield cluster


def manifest(name, code, *, container=None, **spec):
    container = {"name": "main", "image": "none", "command": ["python", "-uc", code], **(container or {})}
    spec = {"nodeName": "node-0", "restartPolicy": "Never", "containers": [container], **spec}
    return {"kind": "Pod", "metadata": {"name": name}, "spec": spec}


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def test_references_expand_as_in_kubernetes():
    assert expand("$(A) $$(A) $(B) $A $$", {"A": "$(A)!"}) == "$(A)! $(A) $(B) $A $"


def test_the_tools_hold_no_kubelet():
    assert tools.tool("kube-apiserver").exists()
    assert not tools.tool("kubelet").exists()


def test_nothing_outlives_a_killed_owner():
    code = """
from testbed.sandbox import Sandbox
sandbox = Sandbox()
sandbox.spawn(["/bin/sh", "-c", "/bin/sleep 600 & echo $$ $!; wait"], sandbox.folder / "log", {})
print(sandbox.folder, sandbox.address(), flush=True)
input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], cwd=tools.ROOT, text=True, **pipes) as owner:
        folder, address = owner.stdout.readline().split()
        pids = until(lambda: Path(folder, "log").read_text().split(), "the child and the grandchild")
        assert all(map(alive, pids))
        other = Sandbox()
        assert other.address() != address
        other.close()
        owner.kill()
    until(lambda: not any(map(alive, pids)) and not os.path.exists(folder), "the janitor", timeout=10)


def test_a_process_sees_only_its_pods_environment_and_folders(bare, monkeypatch):
    monkeypatch.setenv("NOT_THE_PODS", "1")
    env = [
        {"name": "IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
        {"name": "FILE", "value": "/var/lib/data/$(IP)"},
    ]
    code = "import json, os, sys; open(sys.argv[1], 'w').write(json.dumps(dict(os.environ))); sys.exit(3)"
    mounts = [{"name": "data", "mountPath": "/var/lib/data"}]
    container = {"env": env, "args": ["$(FILE)"], "volumeMounts": mounts}
    volumes = [{"name": "data", "hostPath": {"path": "/srv/data", "type": "DirectoryOrCreate"}}]
    pod = bare.run(manifest("environment", code, container=container, volumes=volumes))
    assert pod.wait() == 3
    seen = json.loads((bare.folder / "nodes/node-0/srv/data" / pod.ip).read_text())
    assert "NOT_THE_PODS" not in seen
    assert Path(seen["WEIGHTSYNC_SOCKET"]).is_relative_to(bare.folder)
    until(lambda: pod.body["status"]["phase"] == "Failed", "the phase")


def test_secrets_and_tokens_are_swapped_in_place(bare):
    bare.api.create({"kind": "Secret", "metadata": {"name": "keys"}, "stringData": {"a": "1", "b": "1"}})
    container = {"command": ["pause"], "volumeMounts": [{"name": "keys", "mountPath": "/keys"}]}
    volumes = [{"name": "keys", "secret": {"secretName": "keys"}}]
    pod = bare.run(manifest("swap", "", container=container, volumes=volumes))
    token = pod.path("/var/run/secrets/kubernetes.io/serviceaccount/token")
    old = token.read_text()
    bare.api.patch("Secret", "keys", {"data": {"b": None}, "stringData": {"a": "2"}})
    pod.rotate_tokens()
    assert os.readlink(pod.path("/keys/a")) == "..data/a"
    assert pod.path("/keys/a").read_text() == "2"
    assert not pod.path("/keys/b").is_symlink()
    assert token.read_text() != old
    review = {"spec": {"token": token.read_text()}}
    user = bare.api.request("POST", "/apis/authentication.k8s.io/v1/tokenreviews", review)["status"]["user"]
    assert user["extra"]["authentication.kubernetes.io/node-name"] == ["node-0"]


def test_a_pods_life_through_probes_gates_restarts_an_outage_and_deletion(bare):
    code = """
import http.server, os, signal, socketserver
signal.signal(signal.SIGTERM, lambda *_: (print("terminated"), os._exit(0)))
socketserver.TCPServer.allow_reuse_address = True
socketserver.TCPServer((os.environ["IP"], 18080), http.server.SimpleHTTPRequestHandler).serve_forever()
"""
    container = {
        "env": [{"name": "IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}],
        "readinessProbe": {"httpGet": {"path": "/ready", "port": 18080}},
        "livenessProbe": {
            "httpGet": {"path": "/", "port": 18080},
            **{"initialDelaySeconds": 1, "periodSeconds": 1, "failureThreshold": 2},
        },
    }
    gates = [{"conditionType": "test/gate"}]
    pod = bare.run(manifest("life", code, container=container, restartPolicy="Always", readinessGates=gates))
    until(lambda: "404" in pod.logs() and pod.condition("ContainersReady") == "False", "a failed probe")
    pod.path("/ready").touch()
    until(lambda: pod.condition("ContainersReady") == "True", "a passed probe")
    assert pod.condition("Ready") == "False"
    gate = {"status": {"conditions": [{"type": "test/gate", "status": "True"}]}}
    bare.api.patch("Pod", "life/status", gate, strategic=True)
    until(lambda: pod.condition("Ready") == "True", "the gate")

    frozen = pod.pid
    pod.signal(signal.SIGSTOP)
    until(lambda: pod.pid not in (frozen, None), "the liveness probe")
    pod.kill(hold=True)
    until(lambda: pod.condition("Ready") == "False", "the pod to be down")
    assert (pod.pid, pod.condition("test/gate")) == (None, "True")
    pod.release()
    until(lambda: pod.condition("Ready") == "True", "the pod to be up")

    pid = pod.pid
    bare.stop_api_server()
    with pytest.raises(Unreachable):
        bare.api.get("Pod", "life")
    bare.start_api_server()
    assert pod.pid == pid
    bare.kubectl("delete", "pod", "life", "--timeout=20s")
    assert "terminated" in pod.logs()
    assert not alive(pid)
    bare.api.create(manifest("unbound", "", nodeName=""))
    until(lambda: bare.api.get("Pod", "unbound")["spec"].get("nodeName"), "the scheduler", timeout=10)


@pytest.mark.parametrize(
    ("name", "container", "spec", "message"),
    [
        ("pid", {}, {"hostPID": True}, "hostPID in a pod"),
        ("probe", {"readinessProbe": {"tcpSocket": {"port": 1}}}, {}, "tcpSocket in a probe"),
        ("path", {"args": ["--state=/var/lib/unmounted"]}, {}, "/var/lib/unmounted is under no volume"),
        ("default", {"command": ["weightsync-agent", "--version"]}, {}, "weightsync-agent needs --socket"),
        ("volume", {}, {"volumes": [{"name": "v", "csi": {"driver": "none"}}]}, "csi volumes"),
    ],
)
def test_what_it_cannot_imitate_fails_the_pod(bare, name, container, spec, message):
    bare.api.create(manifest(name, "", container=container, **spec))
    until(lambda: bare.api.get("Pod", name)["status"]["phase"] == "Failed", "the pod to fail")
    with pytest.raises(Unsupported, match=message):
        bare.kubelet.pod(name)
