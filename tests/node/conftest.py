import contextlib

import pytest

from testbed.errors import CommandError
from testbed.guest import cluster as guest_cluster
from testbed.release import NAMESPACE


@pytest.fixture(scope="session")
def cluster():
    """Two nodes. Only the first has a runtime named nvidia, which is runc. Tests install what they need."""
    with guest_cluster.running([["nvidia"], []], memory_mib=3072) as cluster:
        cluster.create_namespace("default", enforce="restricted")
        yield cluster


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and (cluster := getattr(item, "funcargs", {}).get("cluster")):
        logs = ("logs", "--prefix", "--tail=15", "--ignore-errors", "--selector=!none", "--namespace")
        for command in (
            ("get", "pods,weightsyncs", "--all-namespaces", "--output=wide"),
            ("get", "events", "--all-namespaces", "--field-selector=type=Warning"),
            (*logs, NAMESPACE),
            (*logs, "default"),
        ):
            with contextlib.suppress(CommandError):
                report.sections.append((f"kubectl {' '.join(command)}", cluster.kubectl(*command)))
    return report
