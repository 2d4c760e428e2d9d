"""A real Prometheus that finds the testbed's pods as the chart's PodMonitor says."""

import json
import re
import shutil
import urllib.parse
import urllib.request
from collections.abc import Sequence
from typing import Any

from testbed.api import Object
from testbed.cluster import Cluster
from testbed.errors import Error
from testbed.sandbox import free_ports
from testbed.tools import ROOT
from testbed.waiting import until


def program(name: str) -> str:
    """`prometheus` or `promtool`."""
    if found := shutil.which(name, path=ROOT / "build/prometheus/usr/bin") or shutil.which(name):
        return found
    raise Error(f"Cannot find {name}. Run scripts/install-prometheus.")


class Prometheus:
    """It scrapes and evaluates every second. `others` are more addresses to scrape."""

    def __init__(self, cluster: Cluster, monitor: Object, rules: Object, others: Sequence[str] = ()) -> None:
        self._sandbox = cluster.sandbox
        host = self._sandbox.address()
        self._address = f"{host}:{free_ports(host, 1)[0]}"
        folder = cluster.folder / f"prometheus-{host}"
        folder.mkdir()
        jobs = [_job(cluster, monitor), {"job_name": "others", "static_configs": [{"targets": list(others)}]}]
        intervals = {"scrape_interval": "1s", "evaluation_interval": "1s"}
        (folder / "rules.json").write_text(json.dumps(rules["spec"]))
        (folder / "config.json").write_text(
            json.dumps({"global": intervals, "rule_files": ["rules.json"], "scrape_configs": jobs})
        )
        flags = [
            "--config.file=config.json",
            "--storage.tsdb.path=data",
            f"--web.listen-address={self._address}",
        ]
        self._process = self._sandbox.spawn([program("prometheus"), *flags], folder / "log", {}, folder)
        until(self._ready, "Prometheus to start")

    def get(self, route: str, **parameters: str) -> Any:
        url = f"http://{self._address}/api/v1/{route}?{urllib.parse.urlencode(parameters)}"
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=10) as response:
            return json.load(response)["data"]

    def query(self, expression: str) -> list[tuple[dict[str, str], float]]:
        return [
            (each["metric"], float(each["value"][1]))
            for each in self.get("query", query=expression)["result"]
        ]

    def close(self) -> None:
        self._sandbox.reap(self._process)

    def _ready(self) -> bool:
        try:
            return bool(self.query("vector(1)"))
        except OSError:
            return False


def _job(cluster: Cluster, monitor: Object) -> Object:
    """A double of the Prometheus Operator, and of the discovery of pods, which Debian's build leaves out."""
    (endpoint,) = monitor["spec"]["podMetricsEndpoints"]
    targets = []
    for pod in cluster.api.find("Pod", monitor["metadata"]["namespace"]):
        labels, (container,) = pod["metadata"]["labels"], pod["spec"]["containers"]
        if monitor["spec"]["selector"]["matchLabels"].items() <= labels.items():
            (port,) = (
                port["containerPort"] for port in container["ports"] if port["name"] == endpoint["port"]
            )
            found = {f"label_{re.sub('[^a-z0-9]', '_', key)}": value for key, value in labels.items()}
            found["node_name"] = pod["spec"]["nodeName"]
            meta = {f"__meta_kubernetes_pod_{key}": value for key, value in found.items()}
            targets.append({"targets": [f"{pod['status']['podIP']}:{port}"], "labels": meta})
    steps = [
        {re.sub("[A-Z]", r"_\g<0>", key).lower(): value for key, value in step.items()}
        for step in endpoint["relabelings"]
    ]
    return {"job_name": "weightsync", "static_configs": targets, "relabel_configs": steps}
