"""A resource and its pods, with ranks that run in the test's process under those pods' tokens."""

import contextlib
import itertools
import os
import re
import time
import urllib.request
from unittest import mock

import weightsync
from harness import nudge, same, weights
from testbed.cluster import rank_pod
from testbed.errors import ApiError
from testbed.release import NAMESPACE
from testbed.waiting import until

OPERATOR = f"system:serviceaccount:{NAMESPACE}:weightsync-operator"
GATE = "weightsync.io/current"
_numbers = itertools.count()


def selector(job, role):
    return {"matchLabels": {"job": job, "role": role}}


def resource(name, namespace="default", groups=({},), **spec):
    rollouts = [{"selector": selector(name, group.get("name", "rollout")), **group} for group in groups]
    spec["transfer"] = {"timeout": "20s", **spec.get("transfer", {})}
    spec["trainer"] = {"selector": selector(name, "trainer"), **spec.get("trainer", {})}
    metadata = {"name": name, "namespace": namespace}
    return {"kind": "WeightSync", "metadata": metadata, "spec": {"rollouts": rollouts, **spec}}


def condition(body, kind):
    return next((each for each in body.get("status", {}).get("conditions", []) if each["type"] == kind), {})


def fetch(pod, route="/metrics"):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{pod.ip}:7411{route}", timeout=10) as response:
        return response.read().decode()


def series(pod, name, **labels):
    """The values of the matching series of an agent or an operator; none if it does not answer."""
    try:
        text = fetch(pod)
    except OSError:
        return []
    return [
        float(value)
        for found, own, value in re.findall(r"^(\w+)(\{.*\})? (\S+)$", text, re.MULTILINE)
        if found == f"weightsync_{name}" and all(f'{key}="{want}"' in own for key, want in labels.items())
    ]


def leader(cluster, but=None):
    def find():
        pods = [pod for pod in cluster.operators() if pod is not but]
        return next((pod for pod in pods if series(pod, "operator_objects")), None)

    return until(find, "an operator to lead")


def writes(cluster):
    """The operators' writes so far, the Lease's aside."""
    return [
        event
        for event in cluster.requests(OPERATOR)
        if event["verb"] not in ("get", "list", "watch") and event["objectRef"]["resource"] != "leases"
    ]


def settled_writes(cluster):
    """How many there are once they have stopped. The status follows the agents by about a second."""

    def settled():
        count = len(writes(cluster))
        time.sleep(1.5)
        return count == len(writes(cluster)) and count

    return until(settled, "the operator's last writes")


def as_pod(pod, token_file=None):
    environment = {name: pod.env[name] for name in ("WEIGHTSYNC_SOCKET", "WEIGHTSYNC_TOKEN_FILE")}
    if token_file is not None:
        environment["WEIGHTSYNC_TOKEN_FILE"] = str(token_file)
    return mock.patch.dict(os.environ, environment)


class Job(contextlib.ExitStack):
    """Deletes all that it made when it is closed."""

    def __init__(self, cluster, name=None):
        super().__init__()
        self.cluster = cluster
        self.name = name or f"job-{next(_numbers)}"
        self.sync = f"default/{self.name}"
        self.trained, self.served = weights(1), weights(0)

    def apply(self, **spec):
        self.cluster.api.create(resource(self.name, **spec))
        self.callback(self.delete, "WeightSync", self.name)
        return self

    def change(self, **spec):
        generation = self.cluster.api.patch("WeightSync", self.name, {"spec": spec})["metadata"]["generation"]
        until(lambda: self.status.get("observedGeneration") == generation, "the new spec to be observed")

    def delete(self, kind, name, namespace="default"):
        with contextlib.suppress(ApiError):
            self.cluster.api.delete(kind, name, namespace, gracePeriodSeconds=0)

    def manifest(self, role, node, namespace="default", gate=False):
        name = f"{role}-{next(_numbers)}"
        self.callback(self.delete, "Pod", name, namespace)
        return rank_pod(name, node, {"job": self.name, "role": role}, namespace=namespace, gate=gate)

    def pod(self, role, node, **options):
        return self.cluster.run(self.manifest(role, node, **options))

    def publisher(self, pod, state=None, **options):
        with as_pod(pod):
            return self.enter_context(weightsync.Publisher(state or self.trained, self.name, **options))

    def subscriber(self, pod, state=None, **options):
        with as_pod(pod):
            return self.enter_context(weightsync.Subscriber(state or self.served, self.name, **options))

    def start(self, trainer="node-0", rollout="node-1", **spec):
        """Applies it, and takes one trainer and one engine to Ready."""
        self.apply(**spec)
        self.trainer_pod, self.engine_pod = (
            self.pod("trainer", trainer),
            self.pod("rollout", rollout, gate=True),
        )
        self.trainer, self.engine = (
            self.publisher(self.trainer_pod),
            self.subscriber(self.engine_pod, replica="a"),
        )
        self.step()
        self.expect("Ready", "True")
        self.expect_gate(self.engine_pod, "True")
        return self

    def publish(self):
        nudge(self.trained, next(_numbers))
        return self.trainer.publish()

    def step(self):
        """Trains, publishes and updates, and compares the bytes."""
        version = self.publish().version
        report = self.engine.update()
        assert (report.version, report.verified) == (version, "memory")
        assert same(self.served, self.trained)
        return report

    @property
    def body(self):
        return self.cluster.api.get("WeightSync", self.name)

    @property
    def status(self):
        return self.body.get("status", {})

    def expect_version(self, version):
        until(
            lambda: (self.status.get("version"), self.status.get("replicas")) == (version, "1/1"),
            "the version",
        )

    def expect(self, kind, status, reason=None, saying=""):
        return _expect(lambda: condition(self.body, kind), status, reason, saying)

    def expect_gate(self, pod, status, reason=None):
        return _expect(lambda: condition(self.cluster.api.get("Pod", pod.name), GATE), status, reason)

    def events(self):
        found = [event for event in self.cluster.api.find("Event") if event["regarding"]["name"] == self.name]
        return sorted(found, key=lambda event: event["eventTime"])

    def expect_event(self, reason):
        return until(
            lambda: next((e for e in self.events() if e["reason"] == reason), None), f"a {reason} Event"
        )


def _expect(read, status, reason, saying=""):
    def check():
        found = read()
        fits = found.get("status") == status and reason in (None, found.get("reason"))
        return found if fits and saying in found.get("message", "") else None

    try:
        return until(check, "a condition", timeout=40)
    except TimeoutError:
        raise AssertionError(f"wanted {status} {reason} {saying!r}, and found {read()}") from None
