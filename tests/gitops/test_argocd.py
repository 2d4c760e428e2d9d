"""The chart under real Argo CD, which renders it with no cluster to look in."""

import shutil

import pytest
import yaml
from installed import injects, lasting
from jobs import Job

from testbed.argocd import ArgoCd
from testbed.release import CHART, NAMESPACE, RELEASE
from testbed.sandbox import run
from testbed.waiting import until

pytestmark = pytest.mark.timeout(1200)
PATH = "charts/weightsync"


def commit(repository):
    env = {"PATH": "/usr/bin:/bin"}
    git = ["git", "-C", repository, "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for arguments in ["init"], ["add", "."], ["commit", "--message=Change the chart"]:
        run([*git, *arguments], env)
    return run([*git, "rev-parse", "HEAD"], env).strip()


def outcomes(status, kind):
    """What the last sync did to each object of that kind."""
    results = status["operationState"]["syncResult"]["resources"]
    return [each.get("status") for each in results if each["kind"] == kind]


def test_it_is_synced_and_a_new_commit_keeps_the_certificates_and_the_agents(cluster, tmp_path):
    argo, chart = ArgoCd(cluster), shutil.copytree(CHART, tmp_path / PATH, symlinks=True)
    revision = commit(tmp_path)
    argo.add(RELEASE, tmp_path, PATH, NAMESPACE)
    argo.wait(RELEASE, revision)
    cluster.wait_for_release()
    until(lambda: injects(cluster), "pods to be injected")

    with Job(cluster) as job:
        job.start()
        before, agents = lasting(cluster), [agent.pid for agent in cluster.agents()]
        values = yaml.safe_load((chart / "values.yaml").read_text())
        values["operator"]["replicas"] = 1
        (chart / "values.yaml").write_text(yaml.safe_dump(values))
        revision = commit(tmp_path)
        argo.refresh(RELEASE)
        assert outcomes(argo.wait(RELEASE, revision), "Job") == ["Synced"]
        until(lambda: len(cluster.operators()) == 1, "the new commit to take effect")

        status = argo.refresh(RELEASE)
        assert status["sync"]["status"] == "Synced"
        assert not status.get("conditions")
        # A sync that healed a difference would be the last one, and would have left out the hook.
        assert outcomes(status, "Job") == ["Synced"]
        assert lasting(cluster) == before
        assert [agent.pid for agent in cluster.agents()] == agents
        job.step()


def test_an_upgrade_from_the_released_chart_keeps_the_certificates_and_the_claim(cluster, released):
    argo, repository = ArgoCd(cluster), released.parents[1]
    revision = commit(repository)
    argo.add(RELEASE, repository, PATH, NAMESPACE)
    argo.wait(RELEASE, revision)
    before = lasting(cluster)

    for folder in released, repository / "crds":
        shutil.rmtree(folder)
    shutil.copytree(CHART, released, symlinks=True)
    revision = commit(repository)
    argo.refresh(RELEASE)
    argo.wait(RELEASE, revision)
    cluster.wait_for_release()
    assert argo.refresh(RELEASE)["sync"]["status"] == "Synced"
    assert lasting(cluster) == before
    until(lambda: injects(cluster), "pods to be injected")
    with Job(cluster) as job:
        job.start()
