"""How a namespace gets the socket's claim and a pod its socket, and what neither may do with it."""

import copy
import json
import os

import pytest
from jobs import OPERATOR, as_pod, condition, resource

import weightsync
from harness import weights
from testbed.api import path_of
from testbed.cluster import rank_pod
from testbed.errors import ApiError, CommandError
from testbed.release import CHART, NAMESPACE, RELEASE
from testbed.waiting import until
from weightsync import cli

pytestmark = pytest.mark.sanitized
CLAIM = "weightsync-socket"


def bare(manifest, label=None):
    manifest = copy.deepcopy(manifest)
    del manifest["spec"]["volumes"], manifest["spec"]["containers"][0]["volumeMounts"]
    if label:
        manifest["metadata"]["labels"]["weightsync.io/sync"] = label
    return manifest


def admitted(cluster, manifest):
    path = path_of("Pod", "", manifest["metadata"]["namespace"])
    return cluster.api.request("POST", f"{path}?dryRun=All", manifest)["spec"]


def claim_of(cluster, namespace):
    return next(iter(cluster.api.find("PersistentVolumeClaim", namespace)), {"status": {}})


def volumes_of(cluster, namespace):
    found = cluster.api.find("PersistentVolume")
    return [volume for volume in found if volume["metadata"]["name"] == f"{CLAIM}-{namespace}"]


def await_claim(cluster, namespace):
    until(lambda: claim_of(cluster, namespace)["status"].get("phase") == "Bound", "the claim to be bound")


def test_pods_sync_with_the_label_alone_and_are_named_in_the_status(cluster, job, monkeypatch, capfd):
    job.apply()
    trainer, engine = (
        cluster.run(bare(job.manifest(role, node), job.name))
        for role, node in [("trainer", "node-0"), ("rollout", "node-1")]
    )
    monkeypatch.setenv("WEIGHTSYNC_SYNC", engine.env["WEIGHTSYNC_SYNC"])
    with as_pod(engine):
        job.engine = job.enter_context(weightsync.Subscriber(job.served))
    job.trainer = job.publisher(trainer)
    job.step()
    job.subscriber(engine, weights(0), replica="b", rank=0, world_size=2)
    job.publish()
    until(lambda: (job.status["version"], job.status["replicas"]) == (2, "0/1"), "the replica to be behind")
    assert job.status["lastCheck"]["replica"].startswith(f"default/{engine.name}-")
    assert cluster.kubectl("get", "weightsync", job.name, "--no-headers").split()[1:4] == ["True", "2", "1/1"]

    capfd.readouterr()
    with as_pod(engine):
        cli.main(["status"])
    shown = capfd.readouterr().out
    assert f"ranks in {trainer.name} on node-0" in shown
    assert shown.count(f" {engine.name}  node-1") == 2
    assert "127." not in shown
    job.change(transfer={"timeout": "1s"})
    with pytest.raises(weightsync.Timeout, match=rf"in pod {engine.name} on node-1"):
        job.trainer.wait(2)


def test_the_label_reaches_every_container_and_leaves_what_a_pod_has(cluster):
    explicit = rank_pod("any", "node-0", {}, env={"WEIGHTSYNC_SYNC": "own"})
    labelled = copy.deepcopy(explicit)
    labelled["metadata"]["labels"]["weightsync.io/sync"] = "job"
    assert admitted(cluster, labelled) == admitted(cluster, explicit)
    assert "volumes" not in admitted(cluster, bare(explicit))
    # Under some kubelets, a pod with two volumes of one claim never starts.
    labelled["spec"]["initContainers"] = [{**bare(explicit)["spec"]["containers"][0], "name": "init"}]
    spec = admitted(cluster, labelled)
    assert [volume["name"] for volume in spec["volumes"] if "persistentVolumeClaim" in volume] == ["socket"]
    assert spec["initContainers"][0]["volumeMounts"][0] == spec["containers"][0]["volumeMounts"][0]

    manifest = bare(rank_pod("any", "node-0", {}, env={"RUN": "$(WEIGHTSYNC_SYNC)"}), "007")
    (first,) = manifest["spec"]["containers"]
    first["env"] *= 2
    manifest["spec"]["initContainers"] = [{**first, "name": "init", "env": []}]
    manifest["spec"]["containers"] += [{**first, "name": f"more-{number}"} for number in range(11)]
    spec, written_out = admitted(cluster, manifest), admitted(cluster, explicit)
    names = {"socket": CLAIM, "token": "weightsync-token"}

    def renamed(parts):
        return [part | {"name": names[part["name"]]} for part in parts]

    assert spec["volumes"] == renamed(written_out["volumes"])
    for container in spec["initContainers"] + spec["containers"]:
        assert container["volumeMounts"] == renamed(written_out["containers"][0]["volumeMounts"])
        assert container["env"][0] == {"name": "WEIGHTSYNC_SYNC", "value": "007"}
    assert spec["containers"][-1]["env"][1:] == first["env"]


def test_a_pod_without_its_socket_or_its_variable_is_explained(cluster, job, monkeypatch):
    job.apply()
    stray = cluster.run(bare(job.manifest("neither", "node-0"), job.name))
    job.expect("Ready", "False", "NoTrainerPods", f"no selector matches: {stray.name}")
    trainer = job.pod("trainer", "node-0")
    forgotten = cluster.run(bare(job.manifest("rollout", "node-1", gate=True)))
    job.expect("Ready", "False", "NoSocket", f"pod {forgotten.name} lacks the agent's socket")
    assert f"`weightsync.io/sync: {job.name}`" in job.expect_gate(forgotten, "False")["message"]
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", cluster.host)
    monkeypatch.setenv("WEIGHTSYNC_SOCKET", forgotten.env["WEIGHTSYNC_SOCKET"])
    with pytest.raises(weightsync.Unavailable, match=r"lacks the agent's socket.*weightsync\.io/sync"):
        weightsync.Subscriber(job.served, job.name)

    engine = job.pod("rollout", "node-1")
    with as_pod(engine):
        with pytest.raises(weightsync.SpecError):
            weightsync.Subscriber(job.served)
        folder = os.path.dirname(engine.env["WEIGHTSYNC_SOCKET"])
        with pytest.raises(weightsync.Unavailable, match="agent of this pod's node is restarting"):
            weightsync.Subscriber(job.served, job.name, socket=f"{folder}/gone.sock")
    job.expect("Ready", "False", saying="in the label weightsync.io/sync, WEIGHTSYNC_SYNC or")

    job.trainer, job.engine = job.publisher(trainer), job.subscriber(engine)
    job.step()
    job.expect("Ready", "True", saying=f"But pod {forgotten.name} lacks")


def test_a_label_gives_a_namespace_its_claim_and_takes_it_away(cluster, job):
    cluster.create_namespace("team", enforce="restricted")
    cluster.api.create(resource(job.name, "team"))
    job.callback(job.delete, "WeightSync", job.name, "team")
    pod = cluster.api.create(job.manifest("trainer", "", namespace="team"))["metadata"]["name"]

    def ready():
        return condition(cluster.api.get("WeightSync", job.name, "team"), "Ready")

    until(lambda: ready().get("reason") == "NoSocketClaim", "the missing claim to be explained")
    cluster.kubectl(*ready()["message"].split("`")[1].split()[1:])
    assert cluster.kubelet.pod(pod, "team").path("/run/weightsync/agent.sock").is_socket()
    (own,), (charts,) = volumes_of(cluster, "team"), volumes_of(cluster, "other")
    assert own["spec"] | {"claimRef": None} == charts["spec"] | {"claimRef": None}

    cluster.kubectl("label", "namespace", "team", "weightsync.io/client-")
    until(lambda: "deletionTimestamp" in claim_of(cluster, "team")["metadata"], "the claim to be withdrawn")
    cluster.kubectl("label", "namespace", "team", "weightsync.io/client=true")
    until(lambda: "is being deleted" in ready()["message"], "the wait to be explained")
    job.delete("Pod", pod, "team")
    cluster.kubectl("label", "namespace", "team", "weightsync.io/client-")
    until(lambda: not volumes_of(cluster, "team") and not claim_of(cluster, "team")["status"], "both to go")


def test_a_namespace_that_moves_from_the_list_to_the_label_keeps_its_claim(cluster, values):
    cluster.create_namespace("moved", enforce="restricted")
    cluster.install(values | {"clientNamespaces": [*values["clientNamespaces"], "moved"]})
    before = claim_of(cluster, "moved")["metadata"]["uid"]
    cluster.kubectl("label", "namespace", "moved", "weightsync.io/client=true")
    cluster.install(values)
    assert claim_of(cluster, "moved")["metadata"]["uid"] == before


def test_a_claim_that_is_made_again_is_bound_again(cluster):
    """As with its namespace, which the controller takes many seconds to delete."""
    old = claim_of(cluster, "other")["metadata"]["uid"]
    cluster.kubectl("delete", "pvc", CLAIM, "--namespace=other", "--wait=false")
    until(lambda: claim_of(cluster, "other").get("metadata", {}).get("uid", old) != old, "a new claim")
    await_claim(cluster, "other")


def test_a_volume_that_is_deleted_with_its_claim_is_replaced_and_outlasts_an_upgrade(cluster):
    def identities():
        bodies = [claim_of(cluster, "other"), *volumes_of(cluster, "other")]
        return {body["metadata"]["uid"] for body in bodies if "deletionTimestamp" not in body["metadata"]}

    old = identities()
    cluster.kubectl("delete", f"pv/{CLAIM}-other", f"pvc/{CLAIM}", "--namespace=other", "--timeout=60s")
    await_claim(cluster, "other")
    new = identities()
    assert len(new - old) == 2
    cluster.helm("upgrade", RELEASE, CHART, "--namespace", NAMESPACE, "--reuse-values")
    assert identities() == new


def writable(spec):
    del spec["volumes"][0]["persistentVolumeClaim"]["readOnly"]


def by_sub_path(spec):
    spec["containers"][0]["volumeMounts"][0]["subPath"] = "agent.sock"


def by_ephemeral_claim(spec):
    wanted = {"accessModes": ["ReadOnlyMany"], "resources": {"requests": {"storage": "1Mi"}}}
    spec["volumes"][0] = {"name": "socket", "ephemeral": {"volumeClaimTemplate": {"spec": wanted}}}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (writable, "may only be read"),
        (by_sub_path, "no subPath"),
        (by_ephemeral_claim, "would take the name"),
    ],
)
def test_no_pod_may_write_in_the_sockets_folder(cluster, change, cause):
    manifest = rank_pod("weightsync", "node-0", {})
    assert admitted(cluster, manifest)
    change(manifest["spec"])
    with pytest.raises(ApiError, match=cause):
        admitted(cluster, manifest)


def test_the_operator_may_make_no_other_volume(cluster):
    def create(name, path):
        (volume,) = volumes_of(cluster, "other")
        spec = volume["spec"] | {"hostPath": {"path": path}, "claimRef": {"name": CLAIM, "namespace": "a"}}
        body = {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": name}, "spec": spec}
        return cluster.kubectl(
            "create", f"--as={OPERATOR}", "--dry-run=server", "-f-", input=json.dumps(body)
        )

    assert "created" in create(f"{CLAIM}-a", "/run/weightsync")
    for name, path in (f"{CLAIM}-a", "/"), ("data", "/run/weightsync"):
        with pytest.raises(CommandError, match="only the socket's volumes"):
            create(name, path)


def test_a_namespaces_editor_can_create_a_resource_and_its_viewer_cannot(cluster):
    body = json.dumps({"apiVersion": "weightsync.io/v1alpha1", **resource("edited", "other")})
    for role in "admin", "edit", "view":
        cluster.kubectl(
            "create", "rolebinding", role, f"--clusterrole={role}", f"--user=an-{role}", "-nother"
        )
        cluster.kubectl("get", "weightsyncs", f"--as=an-{role}", "-nother")
    for role in "admin", "edit":
        assert "created" in cluster.kubectl(
            "create", f"--as=an-{role}", "--dry-run=server", "-f-", input=body
        )
    with pytest.raises(CommandError, match="forbidden"):
        cluster.kubectl("create", "--as=an-view", "-f-", input=body)
