"""An agent's metrics, which say how bytes really went."""

import re
import urllib.request
from collections import Counter

from bench.network import Host, inside
from weightsync.cluster import Agent

_SCRAPE_SECONDS = 20


def scrape(agent: Agent, host: Host) -> str:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with inside(host.namespace), opener.open(agent.metrics_url, timeout=_SCRAPE_SECONDS) as response:
        return str(response.read().decode())


def counted(text: str, metric: str, label: str) -> Counter[str]:
    """A counter by one of its labels, without the values that have counted nothing."""
    series, counts = rf'^weightsync_{metric}\{{.*\b{label}="(\w+)".*\}} (\S+)$', Counter[str]()
    for value, count in re.findall(series, text, re.MULTILINE):
        counts[value] += int(float(count))
    return +counts
