"""What the chart renders and refuses. test_chart_release.py installs it."""

import json
import re
import tarfile

import pytest
import yaml
from rendering import every, one, render

from testbed.errors import CommandError
from testbed.release import CHART
from testbed.tools import ROOT

VALUES = yaml.safe_load((CHART / "values.yaml").read_text())
SCHEMA = json.loads((CHART / "values.schema.json").read_text())


def agent_pod(text):
    return one(text, "DaemonSet")["spec"]["template"]


def accepted(plane, values):
    text = render(plane, values)
    plane.kubectl("create", "--dry-run=server", "--validate=strict", "-f", "-", input=text)
    return text


def leaves(schema, values, prefix=""):
    """The dotted names of the values, having checked that the schema lists the same."""
    assert schema["additionalProperties"] is False, prefix
    assert set(schema["properties"]) - {"global"} == set(values), prefix
    for key, value in values.items():
        if "properties" in schema["properties"][key]:
            yield from leaves(schema["properties"][key], value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def test_lint_passes(plane):
    assert "0 chart(s) failed" in plane.helm("lint", "--strict", CHART)


def test_there_is_one_version_number():
    (version,) = re.findall(r'^version = "(.*)"', (ROOT / "pyproject.toml").read_text(), re.MULTILINE)
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == version
    for page in [ROOT / "docs/kubernetes.md", *(ROOT / "examples").glob("*.yaml")]:
        assert set(re.findall(r"weightsync(?:-examples)?:(\d[\d.]*\d)", page.read_text())) == {version}, page


def test_the_package_carries_the_crds(plane, tmp_path):
    plane.helm("package", CHART, "--destination", tmp_path)
    with tarfile.open(next(tmp_path.glob("*.tgz"))) as package:
        packed = {m.name.split("/")[-1]: package.extractfile(m).read() for m in package if "/crds/" in m.name}
    assert packed
    assert packed == {path.name: path.read_bytes() for path in (CHART / "crds").iterdir()}
    # Flux would drop one.
    assert [path for path in CHART.rglob("*") if path.is_symlink()] == []


def test_the_manual_and_the_schema_list_every_value():
    values = dict(leaves(SCHEMA, VALUES))
    table = (ROOT / "docs/kubernetes.md").read_text().split("\n## Values")[1].split("\n## ")[0]
    documented = {}
    for names, default in re.findall(r"^\| (`.*?) \| (.*?) \|", table, re.MULTILINE):
        for name in re.findall(r"`(.*?)`", names):
            for part in ("agent", "operator") if name.startswith("*") else ("",):
                documented[name.replace("*", part)] = default
    assert set(documented) == set(values)
    for name, default in documented.items():
        if default == "none":
            assert values[name] in ("", [], {}), name
        elif default.startswith("`"):
            assert yaml.safe_load(default.strip("`")) == values[name], name


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"clientNamespace": ["a"]}, "'clientNamespace' not allowed"),
        ({"agent": {"gpu": {"visible": "all"}}}, "'visible' not allowed"),
        ({"agent": {"resources": {"limit": {"memory": "8Gi"}}}}, "'limit' not allowed"),
        ({"clientNamespaces": ["Team_A"]}, "clientNamespaces/0"),
        ({"clientNamespaces": ["a", "a"]}, "clientNamespaces"),
        ({"operator": {"leaseSeconds": 1}}, "operator/leaseSeconds"),
        ({"logLevel": "debug"}, "logLevel"),
        ({"agent": {"port": 80}}, "agent/port"),
        ({"agent": {"port": 7411}}, "agent.port and agent.metricsPort are the same"),
        ({"agent": {"socketDir": "/"}}, "agent/socketDir"),
        ({"agent": {"updateStrategy": {"maxUnavailable": 0}}}, "maxUnavailable"),
        ({"agent": {"podLabels": {"app.kubernetes.io/component": "x"}}}, "agent/podLabels"),
        ({"agent": {"resources": {"limits": {"memory": "64GB"}}}}, "limits/memory"),
        ({"agent": {"resources": {"limits": {"memory": "1Gi"}}}}, "leaves nothing for weights"),
        ({"tls": {"agentSecret": "mine"}}, "set both or neither"),
        ({"tls": {"agentSecret": "mine", "operatorSecret": "mine"}}, "Use two Secrets"),
        (
            {"tls": {"agentSecret": "a", "operatorSecret": "b", "certManager": {"enabled": True}}},
            "its own Secrets",
        ),
        ({"agent": {"pools": {"gpu": {"privileged": True}}}}, "missing property 'nodeLabel'"),
        ({"agent": {"pools": {"gpu": {"nodeLabel": "a", "port": 7000}}}}, "'port' not allowed"),
        (
            {"agent": {"pools": {"a": {"nodeLabel": "gpu", "resources": {"limits": {"memory": "1Gi"}}}}}},
            "pool of gpu",
        ),
        ({"agent": {"pools": {"GPU": {"nodeLabel": "a"}}}}, "GPU"),
    ],
)
def test_bad_values_are_refused(plane, values, message):
    with pytest.raises(CommandError, match=message):
        render(plane, values)


@pytest.mark.parametrize(
    ("limit", "headroom", "expected"),
    [("64Gi", "1Gi", 63 << 30), ("1.5Ti", "512Mi", (3 << 39) - (1 << 29)), (8 * 10**9, "2G", 6 * 10**9)],
)
def test_the_agent_keeps_within_its_containers_memory(plane, limit, headroom, expected):
    values = {"agent": {"resources": {"limits": {"memory": limit}}, "memoryHeadroom": headroom}}
    assert f"--memory-limit={expected}" in agent_pod(accepted(plane, values))["spec"]["containers"][0]["args"]


def test_gpu_values(plane):
    annotations = {"nvidia.cdi.k8s.io/container.agent": "management.nvidia.com/gpu=all"}
    agent = {"runtimeClassName": "nvidia", "podAnnotations": annotations, "privileged": True}
    pod = agent_pod(accepted(plane, {"agent": {**agent, "gpu": {"visibleDevices": "all"}}}))
    (container,) = pod["spec"]["containers"]
    assert pod["metadata"]["annotations"] == annotations
    assert pod["spec"]["runtimeClassName"] == "nvidia"
    assert container["securityContext"]["privileged"]
    assert {"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"} in container["env"]
    assert {"name": "NVIDIA_DRIVER_CAPABILITIES", "value": "compute,utility"} in container["env"]


def test_rdma_values(plane):
    rdma = {"resources": {"rdma/hca": 1}, "networks": ["rail-0", "rail-1"], "lockMemory": True}
    pod = agent_pod(accepted(plane, {"agent": {"rdma": rdma, "resources": {"limits": {"memory": "8Gi"}}}}))
    (container,) = pod["spec"]["containers"]
    assert pod["metadata"]["annotations"] == {"k8s.v1.cni.cncf.io/networks": "rail-0,rail-1"}
    assert container["resources"]["limits"] == {"memory": "8Gi", "rdma/hca": 1}
    assert container["securityContext"]["capabilities"] == {"drop": ["ALL"], "add": ["IPC_LOCK"]}


def test_placement_values_reach_both_components(plane):
    term = {"matchExpressions": [{"key": "pool", "operator": "Exists"}]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
    placement = {
        "priorityClassName": "system-cluster-critical",
        "nodeSelector": {"pool": "1"},
        "affinity": {"nodeAffinity": required},
        "tolerations": [{"operator": "Exists"}],
    }
    shared = {**placement, "podLabels": {"team": "true"}, "podAnnotations": {"note": "a: b"}}
    variable = {"name": "NCCL_DEBUG", "value": "WARN"}
    values = {
        "image": {"repository": "team/weightsync", "tag": "7"},
        "imagePullSecrets": [{"name": "pull"}],
        "agent": {**shared, "updateStrategy": {"type": "OnDelete"}, "env": [variable]},
        "operator": shared,
    }
    text = accepted(plane, values)
    assert one(text, "DaemonSet")["spec"]["updateStrategy"] == {"type": "OnDelete"}
    assert variable in agent_pod(text)["spec"]["containers"][0]["env"]
    for pod in agent_pod(text), one(text, "Deployment")["spec"]["template"]:
        assert {key: pod["spec"][key] for key in placement} == placement
        assert pod["spec"]["imagePullSecrets"] == [{"name": "pull"}]
        assert pod["spec"]["containers"][0]["image"] == "team/weightsync:7"
        assert pod["metadata"]["labels"]["team"] == "true"
        assert pod["metadata"]["annotations"] == {"note": "a: b"}


def test_the_gpu_memory_limit_reaches_the_agent(plane):
    text = render(plane, {"agent": {"gpu": {"memoryLimit": "0.5Gi"}}})
    container = agent_pod(text)["spec"]["containers"][0]
    assert f"--device-memory-limit={512 << 20}" in container["args"]
    with pytest.raises(CommandError, match="at least 64Mi"):
        render(plane, {"agent": {"gpu": {"memoryLimit": "63Mi"}}})


def test_a_namespace_that_looks_like_a_number_stays_text(plane):
    text = render(plane, {"clientNamespaces": ["123"]}, "--namespace", "456")
    assert one(text, "PersistentVolumeClaim")["metadata"]["namespace"] == "123"
    assert one(text, "PersistentVolume")["spec"]["claimRef"]["namespace"] == "123"
    assert not re.search(r"namespace: (123|456)", text)


def test_restricted_admits_the_operator_and_not_the_agent(plane):
    plane.create_namespace("chart-restricted", enforce="restricted")
    text = render(plane, {})

    def create(kind):
        spec = {**one(text, kind)["spec"]["template"]["spec"], "serviceAccountName": "default"}
        pod = {
            "kind": "Pod",
            "metadata": {"name": kind.lower(), "namespace": "chart-restricted"},
            "spec": spec,
        }
        return plane.kubectl("create", "-f", "-", input=json.dumps({"apiVersion": "v1", **pod}))

    assert "created" in create("Deployment")
    with pytest.raises(CommandError, match=r"violates PodSecurity.*hostPath"):
        create("DaemonSet")


@pytest.mark.parametrize("values", [{}, {"trustedFabric": True}])
def test_the_fabric_is_trusted_only_if_the_values_say_so(plane, values):
    (container,) = agent_pod(render(plane, {"agent": values}))["spec"]["containers"]
    assert ("--trusted-fabric" in container["args"]) == bool(values)


def test_the_interfaces_for_weights_reach_the_agent_as_text(plane):
    values = {"agent": {"interfaces": ["net1", "ib*"], "tcpConnections": 8}}
    (container,) = agent_pod(render(plane, values))["spec"]["containers"]
    assert {"--interfaces=net1,ib*", "--tcp-connections=8"} <= set(container["args"])


def test_by_default_the_agent_is_critical_and_keeps_within_what_the_node_allocates(plane):
    text = accepted(plane, {})
    spec = agent_pod(text)["spec"]
    (scope,) = one(text, "ResourceQuota")["spec"]["scopeSelector"]["matchExpressions"]
    assert [spec["priorityClassName"]] == scope["values"] == ["system-node-critical"]
    assert "--node-allocatable=$(NODE_ALLOCATABLE)" in spec["containers"][0]["args"]
    # With a limit, the downward API would give that in place of the node's.
    assert "ALLOCATABLE" not in render(plane, {"agent": {"resources": {"limits": {"memory": "8Gi"}}}})


def test_volumes_and_selinux_options_reach_the_agent(plane):
    volume, mount = {"name": "driver", "hostPath": {"path": "/a"}}, {"name": "driver", "mountPath": "/b"}
    agent = {"volumes": [volume], "volumeMounts": [mount], "seLinuxOptions": {"type": "spc_t"}}
    spec = agent_pod(accepted(plane, {"agent": agent}))["spec"]
    assert (spec["volumes"][-1], spec["containers"][0]["volumeMounts"][-1]) == (volume, mount)
    assert spec["securityContext"]["seLinuxOptions"] == {"type": "spc_t"}


def test_a_pool_changes_only_its_own_agents(plane):
    pool = {"nodeLabel": "gpu", "hostNetwork": False, "gpu": {"visibleDevices": "all"}}
    pool["env"] = [{"name": "CHOSEN", "value": "by the pool"}]
    agent = {"hostNetwork": True, "gpu": {"memoryLimit": "2Gi"}}
    agent["env"] = [{"name": "SHARED", "value": "1"}, {"name": "CHOSEN", "value": "by the rest"}]
    text = accepted(plane, {"agent": agent | {"pools": {"gpu": pool}}})
    inside, outside = (json.dumps(each["spec"]) for each in every(text, "DaemonSet"))
    for word, wanted in {
        "NVIDIA_VISIBLE_DEVICES": (True, False),
        "hostNetwork": (False, True),
        "SHARED": (True, True),
        "by the pool": (True, False),
        "by the rest": (False, True),
        f"--device-memory-limit={2 << 30}": (True, True),
    }.items():
        assert (word in inside, word in outside) == wanted, word


@pytest.mark.parametrize("platform", ["gke", "eks-efa", "gpu-operator"])
def test_a_platforms_values_leave_the_other_nodes_agents_alone(plane, platform):
    text = accepted(plane, yaml.safe_load((CHART / f"values-{platform}.yaml").read_text()))
    *pools, rest = (each["spec"]["template"]["spec"] for each in every(text, "DaemonSet"))
    assert pools
    assert not re.search('nvidia_|runtimeClass|efa": ', json.dumps(rest | {"affinity": None}), re.IGNORECASE)


def test_pods_are_injected_only_where_the_cluster_can(plane):
    def versions(values, *served):
        options = [f"--api-versions=admissionregistration.k8s.io/{v}/MutatingAdmissionPolicy" for v in served]
        policies = every(render(plane, values, *options), "MutatingAdmissionPolicy")
        return [policy["apiVersion"].partition("/")[2] for policy in policies]

    assert versions({}) == versions({"injectPods": False}, "v1") == []
    assert versions({}, "v1beta1") == ["v1beta1"]
    assert versions({}, "v1beta1", "v1") == ["v1"]


def test_cert_manager_is_asked_for_what_the_servers_mount(plane):
    text = render(plane, {"tls": {"certManager": {"enabled": True}}})
    assert every(text, "Secret") == every(text, "Job") == []
    asked = {each["spec"]["secretName"]: each["spec"] for each in every(text, "Certificate")}
    issuers = {each["metadata"]["name"]: each["spec"] for each in every(text, "Issuer")}
    for kind, name, usages in [
        ("DaemonSet", "weightsync-agent", {"server auth", "client auth"}),
        ("Deployment", "weightsync-operator", {"client auth"}),
    ]:
        (secret,) = (
            v["secret"] for v in one(text, kind)["spec"]["template"]["spec"]["volumes"] if "secret" in v
        )
        certificate = asked[secret["secretName"]]
        assert certificate["dnsNames"] == [name]
        assert set(certificate["usages"]) - {"digital signature"} == usages
        assert asked[issuers[certificate["issuerRef"]["name"]]["ca"]["secretName"]]["isCA"]
