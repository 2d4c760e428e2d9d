"""The GPU rows' own code, on CPU tensors. No time is asserted."""

import sys
from dataclasses import replace

import pytest
import torch

from bench import gpu_rig, markdown, results
from bench.__main__ import main
from bench.errors import BenchError
from bench.measure import GPU_NEEDS, Measurements, Need, measure_on_gpu
from bench.rows import HOST_ROWS, ROWS
from bench.workload import Llama, Qwen3

SHRINK = 512
SMALL = Qwen3(8 * SHRINK)


def test_without_a_gpu_there_is_no_figure(monkeypatch, tmp_path, capfd):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(sys, "argv", ["bench", "--json", str(tmp_path / "bench.json"), "--rows", "G"])

    assert main() == 2
    printed = capfd.readouterr()
    assert "not measured: there is no GPU" in printed.err
    assert printed.out == ""
    assert not (tmp_path / "bench.json").exists()


def test_the_ranks_hold_their_shares_of_qwen3():
    measurements = Measurements(Llama.of_size(1), 1)
    assert Qwen3(1).elements == 8_190_735_360
    assert [measurements.gpu_model(need).bytes // 10**9 for need in (Need.GPU_STALL, Need.GPU_PAUSE)] == [
        2,
        8,
    ]


@pytest.fixture(scope="module")
def rig():
    with gpu_rig.start("cpu") as started:
        yield started


def test_every_row_is_measured(rig):
    m = Measurements(Llama.of_size(1), repeats=1, gpu_shrink=SHRINK, gpu="none")
    measure_on_gpu(rig, GPU_NEEDS, m, print)
    collected = results.collect([name for name in ROWS if name not in HOST_ROWS], m, mib=1)

    update = {need: series.warm[0] for need, series in m.series.items()}
    alone = {need: call.seconds for need, (call,) in m.gpu_calls.items()}
    assert {name: row["median"] for name, row in collected["rows"].items()} == pytest.approx(
        {
            "G1": 1e3 * update[Need.GPU_PAUSE].pause,
            "G2": 1e3 * update[Need.GPU_STALL].stall,
            "G3": alone[Need.PINNED_COPY] / alone[Need.WAKE],
            "G4": alone[Need.DEVICE_COPY] / 2 / alone[Need.FINGERPRINT],
            "G5": update[Need.IPC].seconds / update[Need.DEVICE_FULL].seconds,
            "G5 fresh": update[Need.FRESH_IPC].seconds / update[Need.DEVICE_FULL].seconds,
        }
    )
    for need in Need.GPU_PAUSE, Need.DEVICE_FULL:  # As with the plug-ins, the engine is busy during publish.
        assert update[need].trainers[0].returned < update[need].engines[0].entered
    assert f"| {Need.WAKE.value} | `update` |" in markdown.render(collected)


def test_the_baseline_delivers_through_several_buckets(rig):
    """The rig compares the engine's bits after each update."""
    assert len(rig.buckets(SMALL, 1, kept=True, bucket_bytes=1 << 20).warm) == 1


@pytest.mark.parametrize(
    ("expected", "message"),
    [({"executor": "cuda"}, "the cpu executor"), ({"window": "device"}, "a host window")],
)
def test_a_fallback_gives_no_figure(rig, expected, message):
    with pytest.raises(BenchError, match=f"used {message}"):
        replace(rig, **expected).fulls(SMALL, 1)


def test_an_update_that_leaves_wrong_bits_is_refused(rig, monkeypatch):
    call = rig.workers.call
    # The trainer misses its step.
    monkeypatch.setattr(
        rig.workers, "call", lambda to, method, *rest: method.__name__ == "load" or call(to, method, *rest)
    )
    with pytest.raises(BenchError, match="wrong bits"):
        rig.buckets(SMALL, 1, kept=True)
