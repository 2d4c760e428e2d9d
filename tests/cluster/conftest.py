import re

import pytest
from jobs import Job

from testbed.cluster import Cluster
from testbed.control_plane import ControlPlane
from testbed.servers import MUTATING_POLICIES


@pytest.fixture(scope="session")
def plane():
    """etcd and the API server alone. Tests share it, so each uses names of its own."""
    with ControlPlane() as plane:
        yield plane


@pytest.fixture(scope="session")
def values():
    """What `cluster` is installed with."""
    return {"clientNamespaces": ["default", "other"], "operator": {"leaseSeconds": 4}}


@pytest.fixture(scope="session")
def cluster(values):
    """Three nodes, the chart and an audit log. Tests share it, so each undoes what it breaks."""
    with Cluster(nodes=3, flags=MUTATING_POLICIES, audit=True) as cluster:
        for namespace in values["clientNamespaces"]:
            cluster.create_namespace(namespace, enforce="restricted")
        cluster.install(values)
        yield cluster
        cluster.kubelet.check()
        logs = cluster.kubelet.logs()
        assert not re.search(r"Sanitizer|runtime error:|terminate called", logs), logs


@pytest.fixture
def job(cluster):
    with Job(cluster) as job:
        yield job


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed:
        for fixture in getattr(item, "funcargs", {}).values():
            if isinstance(fixture, Cluster) and fixture.folder.exists():
                report.sections.append(("The pods' logs", fixture.kubelet.logs(tail=25)))
    return report
