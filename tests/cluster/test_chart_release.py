"""The chart as it is installed, upgraded and uninstalled."""

import itertools
import json
import os

import pytest
from jobs import Job, leader
from rendering import render

from testbed.certificates import Authority
from testbed.cluster import Cluster, rank_pod
from testbed.errors import ApiError
from testbed.release import CHART, NAMESPACE, RELEASE
from testbed.waiting import until

KINDS = "daemonsets,deployments,pods,secrets,serviceaccounts,roles,rolebindings,leases,pvc,pv"


@pytest.fixture(scope="module")
def own_cluster():
    with Cluster(nodes=1) as cluster:
        cluster.kubelet.add_node("node-1", taints=[{"key": "nvidia.com/gpu", "effect": "NoSchedule"}])
        cluster.create_namespace("default", enforce="restricted")
        yield cluster


def certificates(cluster):
    secrets = cluster.api.find("Secret", NAMESPACE, "app.kubernetes.io/name=weightsync")
    return {secret["metadata"]["name"]: secret["data"] for secret in secrets}


def everything(cluster):
    kinds = f"{KINDS},clusterroles,clusterrolebindings,crds,resourcequotas,validatingadmissionpolicies"
    names = cluster.kubectl("get", kinds, "--all-namespaces", "-o", "name").split()
    return {name for name in names if "weightsync" in name}


def test_upgrade_keeps_the_certificates_and_rolls_the_agents_only_if_they_change(own_cluster):
    cluster = own_cluster
    assert "Helm does not upgrade CRDs" not in cluster.install({"operator": {"leaseSeconds": 4}})
    first, agents = certificates(cluster), {agent.pid for agent in cluster.agents()}
    assert len(first) == len(agents) == 2

    with Job(cluster) as job:
        before = job.start().step().version
        crds = cluster.helm("show", "crds", CHART)
        cluster.kubectl("apply", "--server-side", "--force-conflicts", "-f", "-", input=crds)
        values = {"operator": {"leaseSeconds": 4, "replicas": 1}}
        assert "Helm does not upgrade CRDs" in cluster.install(values)
        assert {agent.pid for agent in cluster.agents()} == agents

        cluster.install({**values, "agent": {"resources": {"limits": {"memory": "2Gi"}}}})
        assert len({agent.pid for agent in cluster.agents()} - agents) == 2
        assert all('"memory_limit":"1.0 GiB"' in agent.logs() for agent in cluster.agents())
        assert certificates(cluster) == first
        assert job.step().version > before

    cluster.api.delete("Secret", "weightsync-agent-generated", NAMESPACE)
    cluster.install(values)
    second = certificates(cluster)
    assert len({data["ca.crt"] for data in second.values()}) == 1
    assert all(second[name]["ca.crt"] != first[name]["ca.crt"] for name in first)


def test_each_node_has_one_agent_of_the_first_pool_that_it_matches(own_cluster):
    cluster = own_cluster
    cluster.kubectl("label", "node", "node-1", "gpu=h100", "fabric=yes")
    pools = {
        "a": {"nodeLabel": "gpu", "nodeLabelValues": ["a100"]},
        "b": {"nodeLabel": "gpu"},
        "c": {"nodeLabel": "fabric"},
    }
    terms = [
        {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [f"node-{n}"]}]} for n in (0, 1)
    ]
    affinity = {
        "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
    }
    cluster.install(
        {"agent": {"pools": pools, "affinity": affinity}, "operator": {"leaseSeconds": 4, "replicas": 1}}
    )
    found = [agent.body["metadata"]["labels"].get("weightsync.io/pool") for agent in cluster.agents()]
    assert found == [None, "b"]


def test_uninstall_leaves_only_the_crd_and_the_lease(own_cluster):
    cluster = own_cluster
    cluster.install({"operator": {"leaseSeconds": 4, "replicas": 1}})
    pids = [pod.pid for pod in cluster.agents() + cluster.operators()]
    cluster.helm("uninstall", RELEASE, "--namespace", NAMESPACE)
    left = {
        "customresourcedefinition.apiextensions.k8s.io/weightsyncs.weightsync.io",
        "lease.coordination.k8s.io/weightsync-operator",
    }
    # Well inside the grace period, so the servers must have ended on SIGTERM.
    until(lambda: everything(cluster) == left, "the release's objects to go", timeout=25)
    assert not any(os.path.exists(f"/proc/{pid}") for pid in pids)


def test_own_certificates_on_the_hosts_network(own_cluster, tmp_path):
    cluster, authority = own_cluster, Authority(tmp_path)
    cluster.create_namespace(NAMESPACE)
    for name, usages in ("agent", "serverAuth,clientAuth"), ("operator", "clientAuth"):
        folder = authority.issue(tmp_path / name, f"DNS:weightsync-{name}", usages=usages)
        cluster.kubectl("create", "secret", "generic", f"my-{name}", f"--from-file={folder}", "-n", NAMESPACE)
    cluster.install(
        {
            "tls": {"agentSecret": "my-agent", "operatorSecret": "my-operator"},
            "agent": {"hostNetwork": True, "port": 17410, "metricsPort": 17411},
            "operator": {"leaseSeconds": 4, "replicas": 1},
        }
    )
    assert certificates(cluster) == {}
    assert all(agent.ip == agent.body["status"]["hostIP"] for agent in cluster.agents())
    # After a reinstall, the operator first waits out the old Lease.
    leader(cluster)
    with Job(cluster) as job:
        job.start()


def test_rendered_with_no_cluster_it_is_the_same_each_time_and_keeps_its_certificates(own_cluster):
    """As Argo CD renders it. tests/gitops has the real one."""
    cluster = own_cluster
    cluster.helm("uninstall", RELEASE, "--namespace", NAMESPACE, "--ignore-not-found")
    cluster.create_namespace(NAMESPACE, enforce="privileged")
    values = {"operator": {"leaseSeconds": 4, "replicas": 1}}
    text = render(cluster, values, "--namespace", NAMESPACE)
    assert text == render(cluster, values, "--namespace", NAMESPACE)

    def apply():
        cluster.kubectl("delete", "jobs", "--all", "--namespace", NAMESPACE)
        cluster.kubectl("apply", "-f", "-", input=text)
        cluster.kubectl("wait", "--for=condition=Complete", "jobs", "--all", "--namespace", NAMESPACE)
        return certificates(cluster)

    first = apply()
    cluster.wait_for_release()
    assert len(first) == 2
    assert apply() == first
    cluster.api.delete("Secret", "weightsync-agent-generated", NAMESPACE)
    (authority,) = {data["ca.crt"] for data in apply().values()}
    assert authority != first["weightsync-agent-generated"]["ca.crt"]


def rights(cluster, account, namespace):
    review = {
        "apiVersion": "authorization.k8s.io/v1",
        "kind": "SelfSubjectRulesReview",
        "spec": {"namespace": namespace},
    }
    user = f"--as=system:serviceaccount:{NAMESPACE}:{account}"
    reply = cluster.kubectl("create", user, "--validate=false", "-ojson", "-f", "-", input=json.dumps(review))
    return {
        " ".join(right).strip()
        for rule in json.loads(reply)["status"]["resourceRules"]
        for right in itertools.product(rule["verbs"], rule["resources"], rule.get("resourceNames", [""]))
    }


def test_the_servers_have_no_rights_beyond_their_needs(cluster):
    def granted(account, namespace):
        return rights(cluster, account, namespace) - rights(cluster, "default", namespace)

    everywhere = {"list weightsyncs", "watch weightsyncs", "patch weightsyncs/status", "create events"}
    everywhere |= {"list pods", "watch pods", "patch pods/status", "list namespaces", "watch namespaces"}
    everywhere |= {f"{verb} persistentvolumes" for verb in ("get", "create", "patch", "delete")}
    everywhere |= {f"{verb} persistentvolumeclaims weightsync-socket" for verb in ("list", "watch", "delete")}
    everywhere |= {"create persistentvolumeclaims"}
    lease = {"create leases", "get leases weightsync-operator", "update leases weightsync-operator"}
    assert granted("weightsync-agent", NAMESPACE) == {"create tokenreviews"}
    assert granted("weightsync-operator", "default") == everywhere
    assert granted("weightsync-operator", NAMESPACE) == everywhere | lease


def test_a_restricted_pod_reaches_the_socket_by_the_claim_and_not_by_a_host_path(cluster):
    manifest = rank_pod("by-claim", "node-1", {}, namespace="other")
    pod = cluster.run(manifest)
    socket = pod.path("/run/weightsync/agent.sock")
    assert socket.samefile(cluster.agent("node-1").path("/run/weightsync/agent.sock"))
    assert socket.stat().st_mode & 0o777 == 0o666
    cluster.api.delete("Pod", pod.name, "other")

    manifest["metadata"]["name"] = "by-host-path"
    manifest["spec"]["volumes"][0] = {"name": "socket", "hostPath": {"path": "/run/weightsync"}}
    with pytest.raises(ApiError, match=r"violates PodSecurity.*hostPath"):
        cluster.api.create(manifest)
