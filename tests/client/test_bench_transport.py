"""The T rows: their arithmetic, their checks, and the links that they are measured on."""

import json
import subprocess
import sys
import time

import pytest

from bench import checkout, cpu, limits, markdown, network, results, rig, scenarios, variants
from bench.errors import BenchError
from bench.measure import Measurements
from bench.ranks import Call
from bench.rows import ROWS
from bench.variants import Method, Variant
from bench.workload import Llama

MODEL = Llama.of_size(1)
NAMES = [name for name in ROWS if name.startswith("T")]


def series(seconds):
    update = rig.Update([Call(0, 1, None)], [Call(0, seconds, None)], link_bytes=0)
    return scenarios.Series(update, [update])


def test_the_rows_run_two_peers_on_both_models_and_no_other_rival():
    ran = {need for name in NAMES for need in ROWS[name].needs if isinstance(need, Variant)}
    rivals = {
        (each.method, each.setting.moe) for each in ran if each.method not in (Method.FULL, Method.DELTA)
    }
    assert rivals == {(method, moe) for method in (Method.MOONCAKE, Method.NIXL) for moe in (False, True)}


def test_each_figure_has_its_own_baseline():
    many = variants.Setting(moe=True)
    seconds = {
        variants.FULL_LOOPBACK: 10,
        variants.FULL_TLS: 18,
        Variant(Method.DELTA): 5,
        Variant(Method.MOONCAKE): 12,
        Variant(Method.NIXL): 1,
        Variant(Method.FULL, many): 20,
        Variant(Method.MOONCAKE, many): 1,
        Variant(Method.NIXL, many): 40,
        variants.FULL_RAILS: 2,
        variants.FULL_DISTANT: 4,
    }
    measurements = Measurements(
        MODEL,
        repeats=1,
        series={variant: series(each) for variant, each in seconds.items()},
        rails_bytes_per_second=[MODEL.bytes / 1.9],
        long_link=limits.LongLink(MODEL.bytes / 3, MODEL.bytes / 4, round_trip_seconds=0.0505),
    )
    collected = results.collect(NAMES[:6], measurements, mib=1)

    assert [(row["median"], row["milestone_met"], row["goal_met"]) for row in collected["rows"].values()] == [
        (1.2, True, False),
        (1.8, True, False),
        (2.4, True, True),
        (2, False, False),
        (pytest.approx(0.95), True, True),
        (pytest.approx(0.75), False, False),
    ]
    assert "its round trip took 50.5 ms" in markdown.render(collected)


def test_cpu_time_runs_from_the_first_entry_to_the_last_return():
    def call(entered, returned):
        """For each GB, the groups use 1, 2 and 3 seconds of CPU time in a second."""
        rates = {"agents": 1, "trainer_ranks": 2, "engine_ranks": 3}
        used = (
            {name: rate * at * MODEL.bytes / 1e9 for name, rate in rates.items()}
            for at in (entered, returned)
        )
        return Call(entered, returned, None, *used)

    update = rig.Update([call(6, 9), call(5, 6)], [call(1, 6), call(2, 7)], link_bytes=0)
    measurements = Measurements(MODEL, 1, series={variants.FULL_TLS: scenarios.Series(update, [update])})
    text = markdown.render(results.collect(["T7 TLS"], measurements, mib=1))

    assert "CPU seconds for each GB | 12.00 | 12.00 to 12.00 |  |  |  |" in text
    assert "| T7 TLS | Full, loopback, TCP with TLS | 2.000 | 4.000 | 6.000 |" in text


def test_cpu_time_counts_a_thread_that_has_ended_and_no_sleep():
    script = """
import threading, time
def spin():
    while time.thread_time() < 0.05: pass
while True:
    print(flush=True); input(); thread = threading.Thread(target=spin); thread.start(); thread.join()
"""
    with subprocess.Popen(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
    ) as child:
        child.stdout.readline()
        time.sleep(0.1)
        before = cpu.seconds(child.pid)
        child.stdin.write(b"\n")
        child.stdout.readline()
        time.sleep(0.2)
        used = cpu.seconds(child.pid) - before
        child.kill()

    assert 0.05 <= used < 0.15


@pytest.mark.parametrize(("host", "rdma"), [(100, 0), (1, 100), (0, 99)])
def test_bytes_that_went_another_way_are_refused(host, rdma):
    def scraped(**counts):
        line = 'weightsync_transfer_bytes_total{{direction="received",transport="{}"}} {}\n'
        return "".join(line.format(*each) for each in counts.items())

    scenarios.require_transport(scraped(host=0, rdma=100), "RDMA", 100)
    with pytest.raises(BenchError, match="should have gone by RDMA"):
        scenarios.require_transport(scraped(host=host, rdma=rdma), "RDMA", 100)


def test_a_link_that_carries_less_than_a_third_is_refused():
    scenarios.require_every_rail(rig.Update([], [], 300, [100, 199]))
    with pytest.raises(BenchError, match="link 2 carried 99 of 300 bytes"):
        scenarios.require_every_rail(rig.Update([], [], 300, [200, 99]))


def test_a_link_without_the_delay_is_refused():
    with pytest.raises(BenchError, match="should take 50 or more"):
        limits.long_link(network.LOOPBACK)


@pytest.mark.long
def test_the_command_measures_the_links_and_the_cpu_time(tmp_path):
    """It needs root, and libfabric."""
    path = tmp_path / "bench.json"
    arguments = ["--rows", "T5,T6,T7", "--mib", "32", "--repeats", "1", "--json", path]
    subprocess.run([sys.executable, "-m", "bench", *arguments], cwd=checkout.ROOT, check=True)
    written = json.loads(path.read_text())

    assert list(written["rows"]) == NAMES[4:]
    assert [0 < written["rows"][name]["median"] < 1.1 for name in ("T5", "T6")] == [True] * 2
    assert len(written["series"][variants.FULL_RAILS.value]["warm"][0]["rail_bytes"]) == 2
    for name in NAMES[6:]:
        assert [seconds > 0 for (seconds,) in written["rows"][name]["parts"].values()] == [True] * 3
