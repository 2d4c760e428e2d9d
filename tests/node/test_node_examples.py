"""The examples as they are written. The first starts under the released chart."""

import subprocess

import yaml
from workloads import Workload, example

from testbed.release import CHART, NAMESPACE, RELEASE
from testbed.tools import ROOT

RELEASED_COMMIT = "363f3b8"


def stored(cluster):
    kinds = {"Secret": NAMESPACE, "PersistentVolume": None, "PersistentVolumeClaim": "default"}
    bodies = [
        body
        for kind, namespace in kinds.items()
        for body in cluster.api.find(kind, namespace, "app.kubernetes.io/name=weightsync")
    ]
    return {
        body["metadata"]["name"]: (body["metadata"]["uid"], body.get("data"), body.get("spec"))
        for body in bodies + cluster.api.find("WeightSync")
    }


def test_an_upgrade_from_the_released_chart_keeps_resources_and_certificates(cluster, tmp_path):
    """The image is today's throughout: a job cannot outlast a change of protocol."""
    cluster.helm("uninstall", RELEASE, "--namespace", NAMESPACE, "--ignore-not-found", "--wait")
    cluster.kubectl("delete", "crd", "weightsyncs.weightsync.io", "--ignore-not-found")
    files = subprocess.check_output(["git", "archive", RELEASED_COMMIT, "charts", "crds"], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", tmp_path], input=files, check=True)
    released = tmp_path / "charts" / "weightsync"
    values = yaml.safe_load((released / "values.yaml").read_text())
    cluster.install(values, released)

    with Workload(cluster, example("disaggregated")) as job:
        job.trains_on()
        before, pods = stored(cluster), job.restarts()
        assert len(before) == 5
        # Helm alone, which leaves the old CRD.
        cluster.install(values)
        job.trains_on()
        crds = cluster.helm("show", "crds", CHART)
        cluster.kubectl("apply", "--server-side", "--force-conflicts", "-f", "-", input=crds)
        job.trains_on()
        assert stored(cluster) == before
        assert job.restarts() == pods
        assert job.body["status"]["readyReplicas"] == "2/2"


def test_colocated_and_lora(cluster):
    cluster.install()
    with Workload(cluster, example("colocated")) as colocated, Workload(cluster, example("lora")) as lora:
        colocated.trains_on()
        lora.trains_on(tolerance=1e-4)
