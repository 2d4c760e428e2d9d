"""Installs the chart on a control plane that has nodes."""

import json
from pathlib import Path

from testbed.api import Object
from testbed.control_plane import ControlPlane
from testbed.tools import ROOT

CHART = ROOT / "charts" / "weightsync"
RELEASE = "weightsync"
NAMESPACE = "weightsync-system"


def install(plane: ControlPlane, values: Object | None, chart: Path) -> str:
    """Installs or upgrades with exactly these values, and returns the notes at once."""
    plane.create_namespace(NAMESPACE, enforce="privileged")
    return plane.helm(
        *("upgrade", "--install", RELEASE, chart, "--namespace", NAMESPACE, "--reset-values"),
        *("--values", "-"),
        input=json.dumps(values or {}),
    )


def rolled_out(plane: ControlPlane) -> bool:
    """Whether every agent and operator is of the latest values, and ready."""

    def settled(body: Object, *counts: str, wanted: int) -> bool:
        current = body["status"].get("observedGeneration") == body["metadata"]["generation"]
        return current and all(body["status"].get(count, 0) == wanted for count in counts)

    pools, deployments = (plane.api.find(kind, NAMESPACE) for kind in ("DaemonSet", "Deployment"))
    agents_ready = all(
        settled(
            pool, "updatedNumberScheduled", "numberReady", wanted=pool["status"]["desiredNumberScheduled"]
        )
        for pool in pools
    )
    operators_ready = all(
        settled(each, "replicas", "updatedReplicas", "readyReplicas", wanted=each["spec"]["replicas"])
        for each in deployments
    )
    return bool(pools and deployments) and agents_ready and operators_ready
