"""An operator keeps its term through what a busy API server does to it."""

import time

import pytest
from api_proxy_double import ApiProxyDouble
from jobs import Job, fetch, leader, series

from testbed.release import NAMESPACE
from testbed.waiting import until

pytestmark = pytest.mark.sanitized

WATCHED = ("weightsyncs", "pods", "namespaces", "persistentvolumeclaims")


@pytest.fixture(scope="module")
def proxy(cluster):
    operators = cluster.operators()
    with ApiProxyDouble(cluster) as proxy:
        for operator in operators:
            operator.restart(**proxy.env)
        until(lambda: len(proxy.watches) >= len(WATCHED), "the leader's watches")
        yield proxy
        for operator in operators:
            operator.restart(KUBERNETES_SERVICE_HOST=cluster.host, KUBERNETES_SERVICE_PORT=str(cluster.port))
    leader(cluster)


@pytest.fixture(autouse=True)
def same_term(cluster, proxy):
    def term():
        return cluster.api.get("Lease", "weightsync-operator", NAMESPACE)["spec"]["acquireTime"]

    leader(cluster)
    before = term()
    yield
    assert term() == before


@pytest.mark.parametrize(
    ("form", "words"), [("status", "410: too old"), ("event", "410: too old resource version")]
)
def test_an_expired_watch_is_listed_again(cluster, proxy, job, form, words):
    job.start()
    with Job(cluster) as doomed, Job(cluster) as new:
        doomed.start()
        proxy.deaf = True
        doomed.close()
        new.apply().pod("trainer", "node-2")
        assert new.status == {}
        logged = leader(cluster).logs().count(words)
        proxy.expire(form)
        new.expect("Ready", "False", "NoRolloutPods")
        until(
            lambda: doomed.sync not in fetch(cluster.agent("node-0")), "the vanished resource to be deleted"
        )
        expected = logged + (len(WATCHED) if form == "status" else 1)
        until(lambda: leader(cluster).logs().count(words) >= expected, "each expiry to be logged")
    assert job.step().mode == "delta"
    job.expect_version(2)
    assert leader(cluster).logs().count(words) == expected


def test_a_watch_that_ends_is_resumed_without_a_list(proxy, job):
    start = len(proxy.seen)
    proxy.deaf = False
    proxy.end_watches()
    job.apply().expect("Ready", "False", "NoTrainerPods")
    assert [path for _, _, path, _, _ in proxy.seen[start:] if "limit=" in path] == []


def test_a_429_is_waited_out(proxy, job):
    refused = {"GET": [], "PATCH": []}

    def twice_each(method, path):
        if "/weightsyncs" not in path or len(refused[method]) == 2:
            return False
        refused[method].append(time.monotonic())
        return True

    proxy.throttles = twice_each
    proxy.end_watches()
    until(lambda: refused["GET"], "a watch to be refused")
    job.apply().expect("Ready", "False", "NoTrainerPods")
    for first, second in refused.values():
        assert second - first >= 1


def test_a_rotated_token_is_used_at_once(cluster, proxy, job):
    operator = leader(cluster)
    file = operator.path("/var/run/secrets/kubernetes.io/serviceaccount/token")
    old = file.read_text()
    operator.rotate_tokens()
    assert file.read_text() != old
    job.apply().expect("Ready", "False", "NoTrainerPods")
    used = [token for _, method, path, token, _ in proxy.seen if method == "PATCH" and job.name in path]
    assert set(used) == {f"Bearer {file.read_text()}"}


def test_a_token_that_is_refused_for_a_moment_is_survived(cluster, proxy, job):
    operator = leader(cluster)
    operator.path("/var/run/secrets/kubernetes.io/serviceaccount/token").write_text("expired")
    until(lambda: series(operator, "operator_api_requests_total", code="401"), "a refusal")
    operator.rotate_tokens()
    job.apply().expect("Ready", "False", "NoTrainerPods")
