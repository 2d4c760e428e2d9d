"""A real Prometheus that finds the testbed's pods as the chart's PodMonitor says."""

import json
import re
import urllib.parse
import urllib.request
from collections.abc import Sequence
from typing import Any

from testbed.api import Object
from testbed.cluster import Cluster
from testbed.sandbox import free_ports
from testbed.tools import tool
from testbed.waiting import until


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
        flags = ["--config.file=config.json", f"--web.listen-address={self._address}"]
        self._process = self._sandbox.spawn([tool("prometheus"), *flags], folder / "log", {}, folder)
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
    """What the Prometheus Operator, which the testbed lacks, would make of the monitor."""
    (endpoint,) = monitor["spec"]["podMetricsEndpoints"]
    labels = monitor["spec"]["selector"]["matchLabels"]
    wanted = {f"label_{re.sub('[^a-z0-9]', '_', key)}": value for key, value in labels.items()}
    steps = [
        {"action": "keep", "source_labels": [f"__meta_kubernetes_pod_{key}"], "regex": value}
        for key, value in (wanted | {"container_port_name": endpoint["port"]}).items()
    ]
    for step in endpoint["relabelings"]:
        steps.append({re.sub("[A-Z]", r"_\g<0>", key).lower(): value for key, value in step.items()})
    namespaces = {"names": [monitor["metadata"]["namespace"]]}
    discovery = {"role": "pod", "kubeconfig_file": str(cluster.kubeconfig), "namespaces": namespaces}
    return {"job_name": "weightsync", "kubernetes_sd_configs": [discovery], "relabel_configs": steps}
