"""The examples, run as they are written, in a namespace that enforces Pod Security `restricted`."""

import re
import shlex
import subprocess
import sys
from contextlib import contextmanager

import example_logs
import yaml

from testbed.cluster import Cluster, rank_pod
from testbed.sandbox import run
from testbed.tools import ROOT, tool
from testbed.waiting import until


@contextmanager
def running(cluster, name):
    file = ROOT / "examples" / f"{name}.yaml"
    cluster.kubectl("apply", "--warnings-as-errors", "-f", file)
    try:
        cluster.kubectl("wait", "--for=condition=Ready", f"weightsync/{name}", "--timeout=3m")
        yield cluster.kubelet.pods("default", {"job": name})
    finally:
        cluster.kubectl("delete", "-f", file)


def updates(pods, tolerance):
    return example_logs.updates(lambda: "\n".join(pod.logs() for pod in pods), tolerance)


def test_the_demo_runs_the_disaggregated_example():
    output = subprocess.run(
        [sys.executable, "-m", "testbed.demo"], cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True
    ).stdout
    nodes = re.findall(
        r"^default +disaggregated-(trainer|rollout)\S* +1/1 .* (node-\d)", output, re.MULTILINE
    )
    assert sorted(role for role, _ in nodes) == ["rollout", "rollout", "trainer"]
    assert len({node for _, node in nodes}) == len(set(nodes)) == 2
    versions = [int(number) for number in re.findall(r"^disaggregated +True +(\d+) ", output, re.MULTILINE)]
    assert len(set(versions)) >= 3
    assert versions == sorted(versions)
    losses = [float(loss) for loss in re.findall(r"loss=([\d.]+) bytes=\d+ verified=memory", output)]
    assert len(set(losses)) >= 3
    assert 'release "weightsync" uninstalled' in output


def test_getting_started_on_kubernetes():
    section = (ROOT / "docs/getting-started.md").read_text().split("\n## On Kubernetes")[1]
    script = "".join(re.findall(r"```sh\n(.*?)```", section, re.DOTALL))
    (example,) = re.findall(r"```yaml\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    with Cluster(nodes=2) as cluster:
        variables = cluster.env | {"PATH": f"{tool('helm').parent}:/usr/bin:/bin"}
        output = run(["bash", "-ec", f"cd {shlex.quote(str(ROOT))}\n{script}"], variables)
        assert "grpo created" in cluster.kubectl("create", "--validate=strict", "-f", "-", input=example)
    assert re.search(r"^disaggregated +True ", output, re.MULTILINE)
    assert 'release "weightsync" uninstalled' in output


def test_colocated(cluster):
    with running(cluster, "colocated") as pods:
        assert len(pods) == 1
        updates(pods, tolerance=0.02)


def test_lora_sends_only_the_adapter(cluster):
    layers, targets, rank, hidden = 2, 2, 4, 128
    adapter_bytes = layers * targets * 2 * rank * hidden * 4
    with running(cluster, "lora") as pods:
        assert max(updates(pods, tolerance=1e-4)) < 1.1 * adapter_bytes
        (engine,) = cluster.kubelet.pods("default", {"job": "lora", "role": "rollout"})
        until(lambda: engine.condition("Ready") == "True", "the engine's readiness gate")


def mounted(spec):
    sources = {volume["name"]: volume | {"name": None} for volume in spec["volumes"]}
    mounts = [mount for mount in spec["containers"][0]["volumeMounts"] if "weightsync" in mount["mountPath"]]
    assert len(mounts) == 2
    return {mount["mountPath"]: (mount["readOnly"], sources[mount["name"]]) for mount in mounts}


def test_the_manuals_pods_join_as_the_tested_ones_do(cluster):
    section = (ROOT / "docs/kubernetes.md").read_text().split("\n## Joining pods")[1]
    labelled, spec = (
        yaml.safe_load(cluster.kubectl("create", "--dry-run=server", "-oyaml", "-f-", input=text))["spec"]
        for text in re.findall(r"```yaml\n(.*?)```", section, re.DOTALL)[:2]
    )
    tested = rank_pod("any", "node-0", {}, gate=True)
    tested = cluster.api.request("POST", "/api/v1/namespaces/default/pods?dryRun=All", tested)["spec"]
    assert spec["readinessGates"] == tested["readinessGates"]
    assert mounted(spec) == mounted(labelled) == mounted(tested)
    assert labelled["containers"][0]["env"] == spec["containers"][0]["env"]
