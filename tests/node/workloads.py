"""Jobs on real nodes, seen as their users and their nodes' administrators see them."""

import contextlib
import json
import re

import example_logs
import yaml
from jobs import condition

from testbed.errors import CommandError
from testbed.guest.node import PATIENCE
from testbed.release import NAMESPACE
from testbed.tools import ROOT
from testbed.waiting import until

MIB = 1 << 20
# An emulated CPU takes minutes to import torch.
SLOWLY = {"timeout": 3 * PATIENCE, "pause": 3}


def example(name):
    return list(yaml.safe_load_all((ROOT / "examples" / f"{name}.yaml").read_text()))


def with_the_label_alone(bodies):
    """Takes out all that the label stands for."""
    for template in (body["spec"]["template"] for body in bodies if "template" in body.get("spec", {})):
        template["metadata"]["labels"]["weightsync.io/sync"] = bodies[0]["metadata"]["name"]
        spec, (container,) = template["spec"], template["spec"]["containers"]
        for owner, key in (spec, "volumes"), (container, "volumeMounts"), (container, "env"):
            owner[key] = [
                each for each in owner[key] if each["name"] not in ("socket", "token", "WEIGHTSYNC_SYNC")
            ]
        assert not re.search("weightsync-socket|/run/|WEIGHTSYNC", json.dumps(spec))
    return bodies


class Workload(contextlib.AbstractContextManager):
    """A resource, which is the first of `bodies`, and the pods that have the label `job` with its name."""

    def __init__(self, cluster, bodies):
        self.cluster, self.name = cluster, bodies[0]["metadata"]["name"]
        self._manifest = yaml.safe_dump_all(bodies)
        cluster.kubectl("apply", "--warnings-as-errors", "-f", "-", input=self._manifest)

    def __exit__(self, *_):
        self.cluster.kubectl("delete", "--cascade=foreground", "-f", "-", input=self._manifest)

    @property
    def body(self):
        return self.cluster.api.get("WeightSync", self.name)

    @property
    def version(self):
        return self.body.get("status", {}).get("version", 0)

    def pods(self, role=None):
        return self.cluster.api.find("Pod", labels=f"job={self.name}" + (f",role={role}" if role else ""))

    def node(self, role):
        (name,) = {pod["spec"]["nodeName"] for pod in self.pods(role)}
        return next(node for node in self.cluster.nodes if node.name == name)

    def restarts(self):
        return {pod["metadata"]["uid"]: restarts(pod) for pod in self.pods()}

    def logs(self):
        try:
            return self.cluster.kubectl("logs", f"--selector=job={self.name}", "--tail=200")
        except CommandError:
            return ""  # A container has yet to start.

    def run(self, role, *command):
        return self.cluster.kubectl("exec", self.pods(role)[0]["metadata"]["name"], "--", *command)

    def expect(self, kind, status, saying=""):
        def check():
            found = condition(self.body, kind)
            return found.get("status") == status and re.search(saying, found["message"])

        until(check, f"{kind} to be {status}, saying {saying!r}", **SLOWLY)

    def trains_on(self, tolerance=0.02):
        """For an example. Gives the bytes of some updates that come after this call."""
        sizes = example_logs.updates(self.logs, tolerance, after=self.version, **SLOWLY)
        self.expect("Ready", "True")
        return sizes


def restarts(pod):
    return sum(each["restartCount"] for each in pod["status"].get("containerStatuses", []))


class Agent:
    """The one that is on a node now."""

    def __init__(self, cluster, node):
        self._cluster, self._guest = cluster, node.guest
        pods = cluster.api.find("Pod", NAMESPACE, "app.kubernetes.io/component=agent")
        (self.pod,) = (pod for pod in pods if pod["spec"]["nodeName"] == node.name)
        self.name = self.pod["metadata"]["name"]
        self.pid = node.guest.run(["busybox", "pidof", "weightsync-agent"]).strip()

    def proc(self, file):
        return self._guest.run(["cat", f"/proc/{self.pid}/{file}"]).strip()

    def cgroup(self, file):
        path = self.proc("cgroup").removeprefix("0::")
        return self._guest.run(["cat", f"/sys/fs/cgroup{path}/{file}"]).strip()

    def metric(self, name, **labels):
        path = f"/api/v1/namespaces/{NAMESPACE}/pods/{self.name}:7411/proxy/metrics"
        found = re.findall(
            rf"^weightsync_{name}(\{{.*\}})? (\S+)$", self._cluster.kubectl("get", "--raw", path), re.M
        )
        return sum(
            float(value) for own, value in found if all(f'{k}="{v}"' in own for k, v in labels.items())
        )

    def run(self, *command):
        return self._cluster.kubectl("exec", "--namespace", NAMESPACE, self.name, "--", *command)


def oom_kills(node):
    return int(re.search(r"^oom_kill (\d+)", node.guest.run(["cat", "/proc/vmstat"]), re.M)[1])
