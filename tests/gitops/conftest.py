import subprocess
import sys

import pytest

from testbed import argocd
from testbed.cluster import Cluster
from testbed.guest.network import Network
from testbed.release import NAMESPACE
from testbed.sandbox import Sandbox, run
from testbed.servers import MUTATING_POLICIES
from testbed.tools import ROOT

RELEASED_COMMIT = "363f3b8"


@pytest.fixture(scope="session")
def isolated():
    """Installs the programs, and then leaves the tests a network that reaches nothing."""
    for arguments in [], [argocd.PREFIX, *argocd.PACKAGES]:
        subprocess.run([sys.executable, "-m", "testbed.tools", *arguments], cwd=ROOT, check=True)
    sandbox = Sandbox()
    try:
        with Network(sandbox).entered():
            yield
    finally:
        sandbox.close()


@pytest.fixture
def cluster(isolated):
    """Two nodes, and no chart yet."""
    with Cluster(flags=MUTATING_POLICIES) as cluster:
        cluster.create_namespace("default", enforce="restricted")
        cluster.create_namespace(NAMESPACE, enforce="privileged")
        yield cluster


@pytest.fixture
def released(tmp_path):
    """The released chart, in a folder that also has the target of its link to the CRD."""
    archive, folder = tmp_path / "released.tar", tmp_path / "released"
    folder.mkdir()
    run(["git", "-C", ROOT, "archive", "--output", archive, RELEASED_COMMIT, "charts", "crds"])
    run(["tar", "-xf", archive, "-C", folder])
    return folder / "charts" / "weightsync"
