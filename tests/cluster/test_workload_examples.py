"""The RayJob, JobSet and LeaderWorkerSet examples, without their CRDs, and the values for GPU clusters."""

import ast
import json

import pytest
import yaml
from rendering import render
from spec_cases import CRD

from testbed.cluster import CHART
from testbed.tools import ROOT

LABEL = "weightsync.io/sync"
# The role of each pod template, in the file's order. Ray's head has none.
ROLES = {
    "jobset": ["trainer", "rollout"],
    "leaderworkerset": ["rollout", "rollout", "trainer"],
    "rayjob": [None, "trainer", "rollout"],
}


def load(name):
    text = (ROOT / "examples" / f"{name}.yaml").read_text()
    return {body["kind"]: body for body in yaml.safe_load_all(text)}


def pod_templates(value):
    if isinstance(value, dict) and "containers" in value.get("spec", {}):
        yield value
    elif isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from pod_templates(child)


def command(template):
    return template["spec"]["containers"][0]["command"]


def test_the_api_server_accepts_the_resources_and_every_pod(plane):
    namespace = "workload-examples"
    plane.create_namespace(namespace, enforce="baseline")
    plane.kubectl("apply", "--server-side", "-f", CRD)
    plane.kubectl("wait", "--for=condition=Established", "-f", CRD)
    items = []
    for name in ROLES:
        objects = load(name)
        items += [objects[kind] for kind in ("WeightSync", "ConfigMap", "Job") if kind in objects]
        for number, template in enumerate(pod_templates(objects)):
            metadata = template.get("metadata", {}) | {"name": f"{name}-{number}"}
            items.append({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]})
    options = "--dry-run=server", "--validate=strict", "--warnings-as-errors", "--namespace", namespace
    output = plane.kubectl("create", *options, "-f", "-", input="\n".join(map(json.dumps, items)))
    assert output.count("created") == len(items)


@pytest.mark.parametrize("name", ROLES)
def test_pods_with_ranks_have_the_label_and_one_role(name):
    objects = load(name)
    sync = objects["WeightSync"]
    sides = {"trainer": sync["spec"]["trainer"], "rollout": sync["spec"]["rollouts"][0]}
    for template, role in zip(pod_templates(objects), ROLES[name], strict=True):
        labels = template.get("metadata", {}).get("labels", {})
        selected = [
            key for key, side in sides.items() if side["selector"]["matchLabels"].items() <= labels.items()
        ]
        assert selected == ([role] if role else [])
        assert labels.get(LABEL) == (sync["metadata"]["name"] if role else None)
        assert "readinessGates" not in template["spec"]


def test_the_jobsets_trainer_names_its_first_pod_and_every_engine():
    objects = load("jobset")
    name = objects["JobSet"]["metadata"]["name"]
    trainer, rollout = objects["JobSet"]["spec"]["replicatedJobs"]
    job = trainer["template"]["spec"]
    arguments = command(job["template"])
    assert f"--master-addr={name}-{trainer['name']}-0-0.{name}" in arguments
    assert f"--nnodes={job['completions']}" in arguments
    urls = [f"http://{name}-{rollout['name']}-{i}-0.{name}:8000" for i in range(rollout["replicas"])]
    assert [argument for argument in arguments if argument.startswith("http:")] == urls


def test_the_leaderworkersets_trainer_names_every_leader():
    objects = load("leaderworkerset")
    name, replicas = (
        objects["LeaderWorkerSet"]["metadata"]["name"],
        objects["LeaderWorkerSet"]["spec"]["replicas"],
    )
    arguments = command(objects["Job"]["spec"]["template"])
    urls = [f"http://{name}-{i}.{name}:8000" for i in range(replicas)]
    assert [argument for argument in arguments if argument.startswith("http:")] == urls


def test_all_three_train_alike():
    """So running one against vLLM, as tests/frameworks does, also covers the RayJob's training."""
    programs = [program for name in ROLES for program in load(name)["ConfigMap"]["data"].values()]
    definitions = (node for program in programs for node in ast.parse(program).body)
    functions = [ast.dump(node) for node in definitions if getattr(node, "name", None) == "train"]
    assert functions == functions[:1] * len(ROLES)


@pytest.mark.parametrize("name", ["gke", "eks-efa", "gpu-operator"])
def test_a_clusters_values_keep_gpu_settings_off_other_nodes_and_claim_no_device(plane, name):
    plane.create_namespace("cluster-values")
    options = "--namespace", "cluster-values", "--values", CHART / f"values-{name}.yaml"
    rendered = yaml.safe_load_all(render(plane, {}, *options))
    agents = {body["metadata"]["name"]: body for body in rendered if body and body["kind"] == "DaemonSet"}
    text = "\n".join(map(json.dumps, agents.values()))
    plane.kubectl("create", "--dry-run=server", "--validate=strict", "-f", "-", input=text)
    assert len(agents) > 1
    for agent, body in agents.items():
        pod = body["spec"]["template"]["spec"]
        (container,) = pod["containers"]
        variables = {variable["name"] for variable in container["env"]}
        sees_gpus = container["securityContext"].get("privileged") or "NVIDIA_VISIBLE_DEVICES" in variables
        assert sees_gpus == (agent != "weightsync-agent")
        assert sees_gpus or "runtimeClassName" not in pod
        assert container["resources"].get("limits", {}).keys() <= {"cpu", "memory"}
