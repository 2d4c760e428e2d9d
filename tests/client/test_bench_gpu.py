"""The GPU rows without a GPU: G1 on the driver's double, and G2 on host memory. No time is asserted."""

import json
import sys
from pathlib import Path

import pytest
import torch

from bench import gpu_kernels, gpu_rig, markdown, results
from bench.__main__ import main
from bench.errors import BenchError
from bench.measure import Measurements, Need
from bench.workload import Llama

DOUBLE = Path(__file__).parents[2] / "build/doubles/libcuda_double.so"


@pytest.fixture
def bench(monkeypatch, tmp_path):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["bench", "--json", str(tmp_path / "bench.json"), *arguments])
        return main()

    return run


@pytest.mark.parametrize("row", ["G1", "G2"])
def test_without_a_gpu_there_is_no_figure(row, bench, monkeypatch, tmp_path, capfd):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    assert bench("--rows", row) == 2
    printed = capfd.readouterr()
    assert f"{row} was not measured: there is no GPU" in printed.err
    assert printed.out == ""
    assert not (tmp_path / "bench.json").exists()


def test_the_kernels_are_timed_and_their_bytes_counted(bench, monkeypatch, tmp_path, capfd):
    monkeypatch.setenv("WEIGHTSYNC_CUDA_LIBRARY", str(DOUBLE))
    monkeypatch.setenv("CUDA_DOUBLE_STATS", str(stats := tmp_path / "stats"))
    stats.mkdir()

    assert bench("--rows", "G1", "--mib", "2", "--repeats", "2") == 0
    written = json.loads((tmp_path / "bench.json").read_text())
    passes = written["gpu_kernels"]["passes"]
    assert {name: (each["bytes"] >> 20, len(each["seconds"])) for name, each in passes.items()} == {
        "copy": (4, 2),
        "fingerprint": (2, 2),
        "diff": (4, 2),
        "fingerprint_blocks": (2, 2),
        "diff_blocks": (4, 2),
    }
    fingerprint = written["rows"]["G1 fingerprint"]
    assert fingerprint["high"] == pytest.approx(
        max(passes["copy"]["seconds"]) / min(passes["fingerprint"]["seconds"]) / 2
    )
    assert written["gpu_kernels"]["changed_share"] == pytest.approx(0.015, rel=0.05)
    assert "| G1 diff blocks |" in capfd.readouterr().out
    (counters,) = stats.iterdir()
    assert dict(map(str.split, counters.read_text().splitlines()))["violations"] == "0"


def test_a_wrong_kernel_gets_no_figure(monkeypatch, tmp_path):
    monkeypatch.setenv("WEIGHTSYNC_CUDA_LIBRARY", str(DOUBLE))
    monkeypatch.setenv("CUDA_DOUBLE_FAULTS", str(faults := tmp_path / "faults"))
    faults.write_text("kernel corrupt\n")
    with pytest.raises(BenchError, match="fingerprint is wrong"):
        gpu_kernels.measure(1, 1)


@pytest.fixture(scope="module")
def rig():
    """Larger than the sync's host memory, so that it could not arrive through a store."""
    with gpu_rig.start(Llama.of_size(26), "cpu") as started:
        yield started


def test_the_product_and_both_baselines_deliver_every_update(rig):
    series = {
        Need.IPC: rig.buckets(1, kept=True, bucket_bytes=4 << 20),
        Need.FRESH_IPC: rig.buckets(1, kept=False),
        Need.DEVICE_FULL: rig.fulls(1, window="host"),
    }
    collected = results.collect(["G2", "G2 fresh"], Measurements(rig.model, 1, series=series), mib=26)

    baseline, product = (series[need].warm[0].seconds for need in (Need.IPC, Need.DEVICE_FULL))
    assert collected["rows"]["G2"]["median"] == baseline / product
    assert "| G2 fresh |" in markdown.render(collected)


def test_an_update_through_the_host_window_is_refused(rig):
    with pytest.raises(BenchError, match="used a host window"):
        rig.fulls(1)


def test_an_update_that_leaves_wrong_bits_is_refused(rig, monkeypatch):
    call = rig.workers.call
    # The trainer misses its step.
    monkeypatch.setattr(
        rig.workers, "call", lambda to, method, *rest: method.__name__ == "load" or call(to, method, *rest)
    )
    with pytest.raises(BenchError, match="wrong bits"):
        rig.buckets(1, kept=True)
