"""The chart's dashboard, alerts and PodMonitor, with a real Prometheus and promtool."""

import contextlib
import json
import math
import re
import urllib.parse
from pathlib import Path

import pytest
import yaml
from jobs import as_pod, fetch, leader
from rendering import one, render

import weightsync
from harness import MIB, bits, write_cgroup_fixture
from testbed.errors import CommandError
from testbed.prometheus import Prometheus, program
from testbed.release import CHART, NAMESPACE
from testbed.sandbox import run
from testbed.tools import ROOT
from testbed.waiting import until
from weightsync import cli
from weightsync.cluster import Agent, configure

ALL = {"monitoring": {"podMonitor": {"enabled": True}, "alerts": {"enabled": True}}}
(GROUP,) = yaml.safe_load((CHART / "files/alerts.yaml").read_text())["groups"]


def alerts(plane, **values):
    text = render(plane, {"monitoring": {"alerts": {"enabled": True, **values}}})
    return {rule["alert"]: rule for rule in one(text, "PrometheusRule")["spec"]["groups"][0]["rules"]}


def test_each_alert_fires_and_clears(cluster, tmp_path):
    tests = yaml.safe_load((Path(__file__).parent / "alert_tests.yaml").read_text())
    assert [test["name"] for test in tests["tests"]] == [rule["alert"] for rule in GROUP["rules"]]
    (tmp_path / "rules.json").write_text(json.dumps(one(render(cluster, ALL), "PrometheusRule")["spec"]))
    (tmp_path / "tests.json").write_text(json.dumps(tests | {"rule_files": ["rules.json"]}))
    assert "SUCCESS" in run([program("promtool"), "test", "rules", tmp_path / "tests.json"])


def test_each_alert_links_to_what_to_do(cluster):
    headings = re.findall(r"^## (WeightSync\w+)$", (ROOT / "docs/alerts.md").read_text(), re.MULTILINE)
    rules = alerts(cluster, runbookUrl="https://wiki.example/a?b=c d")
    assert list(rules) == headings
    for name, rule in rules.items():
        assert rule["annotations"]["runbook_url"] == f"https://wiki.example/a?b=c d#{name.lower()}"


def test_alerts_can_be_changed_and_left_out(cluster):
    change = {"for": "1h", "labels": {"team": "rl"}}
    rules = alerts(cluster, disabled=["WeightSyncOomKill"], overrides={"WeightSyncStalled": change})
    assert len(rules) == len(GROUP["rules"]) - 1
    stalled = rules["WeightSyncStalled"]
    assert (stalled["for"], stalled["labels"]) == ("1h", {"severity": "critical", "team": "rl"})
    for values in {"disabled": ["Stalled"]}, {"overrides": {"Stalled": change}}:
        with pytest.raises(CommandError, match=r'names "Stalled", and the alerts are .*WeightSyncStalled'):
            alerts(cluster, **values)


def test_prometheus_scrapes_a_run_and_every_query_has_data(cluster, job, tmp_path, capfd):
    text = render(cluster, ALL, "--namespace", NAMESPACE)
    dashboard = json.loads(
        cluster.api.get("ConfigMap", "weightsync-dashboard", NAMESPACE)["data"]["weightsync.json"]
    )
    # The machine may have no memory cgroup, so one more agent reads a folder of plain files.
    write_cgroup_fixture(tmp_path, 2, limit=1024 * MIB, used=100 * MIB)
    with Agent(flags=["--cgroup-dir", str(tmp_path)]) as extra:
        configure([extra], {job.sync: {}})
        job.start(checker={"onFailure": "Halt"})
        monitor, rules = one(text, "PodMonitor"), one(text, "PrometheusRule")
        with contextlib.closing(
            Prometheus(cluster, monitor, rules, [urllib.parse.urlsplit(extra.metrics_url).netloc])
        ) as prometheus:
            pods = [*cluster.agents(), *cluster.operators()]
            until(lambda: prometheus.query("sum(up)") == [({}, len(pods) + 1)], "every target to be scraped")
            found = prometheus.query(f'weightsync_version{{sync="{job.sync}", job="weightsync"}}')
            assert sorted(labels["instance"] for labels, _ in found) == ["node-0", "node-1"]

            job.step()
            bits(job.served["big"])[0, 0] += 1
            with pytest.raises(weightsync.CheckError):
                job.engine.update()
            firing = 'ALERTS{alertname="WeightSyncCheckFailed", alertstate="firing"}'
            assert [labels["sync"] for labels, _ in until(lambda: prometheus.query(firing), "the alert")] == [
                job.sync
            ]
            job.change(checker={"onFailure": "Repair"})
            job.step()
            bits(job.served["big"])[0, 0] += 1
            assert job.engine.update().repaired == 1
            job.publish()

            def values(expression):
                for name, value in ("$sync", job.sync), ("$__rate_interval", "5m"), ("$__range", "5m"):
                    expression = expression.replace(name, value)
                return [
                    (labels, value) for labels, value in prometheus.query(expression) if math.isfinite(value)
                ]

            panels = {
                panel["title"]: [target["expr"] for target in panel["targets"]]
                for panel in dashboard["panels"]
            }
            behind = panels["Which replica is behind, and why"][1]
            row = {"group": "default", "replica": "a", "pods": job.engine_pod.name, "nodes": "node-1"}
            until(lambda: values(behind) == [(row | {"state": "idle"}, 1)], "the lag")
            for title, queries in panels.items():
                for query in queries:
                    until(lambda query=query: values(query), f"data in {title}: {query}", timeout=5)
            assert values(panels["Share changed"][0])[0][1] == pytest.approx(0.02, rel=0.05)
            assert values(panels["Version"][0]) == [({}, 4)]
            (variable,) = (each for each in dashboard["templating"]["list"] if each["name"] == "sync")
            source, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
            assert job.sync in prometheus.get(f"label/{label}/values", **{"match[]": source})

            (group,) = prometheus.get("rules")["groups"]
            assert {rule["health"] for rule in group["rules"]} == {"ok"}
            named = {name for rule in GROUP["rules"] for name in re.findall(r"weightsync_\w+", rule["expr"])}
            assert named <= set(prometheus.get("label/__name__/values"))

    for pod in cluster.agent("node-0"), cluster.agent("node-1"), leader(cluster):
        assert run([program("promtool"), "check", "metrics"], input=fetch(pod)) == ""
        assert all(json.loads(line)["level"] for line in pod.logs().splitlines() if '"metrics":' not in line)
    capfd.readouterr()
    with as_pod(job.engine_pod):
        assert cli.main(["status", "--sync", job.name, "--json"]) == 0
        (sync,) = json.loads(capfd.readouterr().out)["syncs"]
        assert (sync["name"], len(sync["nodes"]), sync["replicas"][0]["state"]) == (job.sync, 2, "idle")
        assert cli.main(["status", "--sync", f"other/{job.name}"]) == 2
