"""A resource and Helm values of release 0.1.0 still open whole."""

import shutil

import pytest
import torch
import yaml
from rendering import one, render

import weightsync
from testbed.api import path_of
from testbed.release import CHART
from testbed.tools import ROOT
from testbed.waiting import until

RELEASED = ROOT / "tests/released"
STORED = yaml.safe_load((RELEASED / "resource.yaml").read_text())


def test_the_crd_keeps_every_field_of_a_stored_resource(cluster, job):
    cluster.api.create({"kind": "WeightSync", "metadata": {"name": job.name}, "spec": STORED["spec"]})
    job.callback(job.delete, "WeightSync", job.name)
    assert job.body["spec"] == STORED["spec"]
    until(lambda: job.status, "the operator's status")
    # As a dry run, since the operator would write its own over it.
    path = path_of("WeightSync", f"{job.name}/status") + "?dryRun=All&fieldValidation=Strict"
    patch = [{"op": "replace", "path": "/status", "value": STORED["status"]}]
    assert (
        cluster.api.request("PATCH", path, patch, "application/json-patch+json")["status"] == STORED["status"]
    )


def test_a_stored_resource_keeps_the_old_default_until_it_is_patched(cluster, job):
    job.start(checker=STORED["spec"]["checker"] | {"audit": "Never"})
    job.trained["small"][0] = torch.nan
    assert job.trainer.publish().version == job.engine.update().version
    assert job.served["small"][0].isnan()

    patch = '{"spec":{"checker":{"rejectNonFinite":null}}}'
    cluster.kubectl("patch", "weightsync", job.name, "--type=merge", "-p", patch)
    assert "rejectNonFinite" not in job.body["spec"]["checker"]
    until(lambda: job.status["observedGeneration"] == 2, "the new spec to be observed")
    job.trained["big"][0, 0] = torch.nan
    with pytest.raises(weightsync.CheckError, match="NaN"):
        job.trainer.publish()


def test_the_old_values_give_what_the_defaults_do(plane, tmp_path):
    """`helm upgrade --reuse-values` puts them in the place of the chart's own."""
    chart = tmp_path / "weightsync"
    shutil.copytree(CHART, chart)
    shutil.copyfile(RELEASED / "values.yaml", chart / "values.yaml")
    old, new = plane.helm("template", "weightsync", chart), render(plane, {})
    for kind in "DaemonSet", "Deployment":
        assert one(old, kind) == one(new, kind)
