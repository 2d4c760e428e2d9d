"""The other suites use Helm 4, which applies on the server. Helm 3 patches from the client."""

import pytest
from installed import injects, lasting
from jobs import Job

from testbed.argocd import BIN
from testbed.release import CHART, NAMESPACE, RELEASE
from testbed.sandbox import run
from testbed.waiting import until


@pytest.mark.timeout(900)
def test_install_upgrade_roll_back_and_uninstall(cluster, released):
    def helm(*arguments):
        return run([BIN / "helm", *arguments, "--namespace", NAMESPACE, "--wait"], cluster.env)

    def uninstall():
        helm("uninstall", RELEASE)
        kinds = "all,secrets,pv,pvc,clusterroles,validatingadmissionpolicies,mutatingadmissionpolicies"
        listing = ("get", kinds, "--all-namespaces", "-l", "app.kubernetes.io/name=weightsync", "-o", "name")
        until(lambda: not cluster.kubectl(*listing), "the release's objects to go", pause=1)

    helm("install", RELEASE, CHART)
    until(lambda: injects(cluster), "pods to be injected")
    uninstall()

    helm("install", RELEASE, released)
    before = lasting(cluster)
    helm("upgrade", RELEASE, CHART)
    cluster.wait_for_release()
    with Job(cluster) as job:
        job.start()
        assert lasting(cluster) == before
        helm("rollback", RELEASE, "1")
        cluster.wait_for_release()
        assert lasting(cluster) == before
        until(lambda: not injects(cluster), "the policy to go")
        job.step()
    uninstall()
