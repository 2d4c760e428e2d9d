"""The chart as Flux packs it. conda-forge lacks its controllers, so their library, Helm 4, installs it."""

from installed import injects
from jobs import Job

from testbed.argocd import BIN
from testbed.release import CHART
from testbed.sandbox import run
from testbed.waiting import until


def test_its_artifact_installs_with_the_crd(cluster, tmp_path):
    artifact, chart = tmp_path / "artifact.tgz", tmp_path / "chart"
    chart.mkdir()
    run([BIN / "flux", "build", "artifact", "--path", CHART, "--output", artifact], cluster.env)
    run(["tar", "-xzf", artifact, "-C", chart])
    cluster.install(chart=chart)
    cluster.kubectl("get", "crd", "weightsyncs.weightsync.io")
    until(lambda: injects(cluster), "pods to be injected")
    with Job(cluster) as job:
        job.start()
