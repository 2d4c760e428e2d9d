"""The benchmark at a tiny size, on loopback. Nothing here depends on how long anything takes."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from bench import broadcast, markdown, network, recording, results, rig, scenarios
from bench.errors import BenchError
from bench.measure import Measurements, Need
from bench.ranks import Call, EngineRank
from bench.rows import ROWS
from bench.workload import Llama, State, tile


@pytest.mark.long
def test_the_command_measures_the_rows_it_is_given(tmp_path):
    path = tmp_path / "bench.json"
    run = subprocess.run(
        [
            sys.executable,
            "-m",
            "bench",
            "--rows",
            "S4,S7,S9",
            "--mib",
            "2",
            "--repeats",
            "2",
            "--check",
            "--json",
            path,
        ],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert path.exists(), run.stderr
    written = json.loads(path.read_text())

    assert list(written["rows"]) == ["S4", "S7", "S7 AdamW", "S9"]
    assert run.returncode == (0 if all(row["milestone_met"] for row in written["rows"].values()) else 1)
    assert [len(series["warm"]) for series in written["series"].values()] == [2] * 5
    assert written["rows"]["S7"]["milestone_met"]
    assert written["rows"]["S7 AdamW"]["milestone_met"]
    assert "hooks add" in run.stdout
    assert 0.01 < written["workload"]["changed_shares"][0] < 0.02
    assert "| S4 |" in run.stdout
    assert "peers were not run" in run.stdout


@pytest.fixture(scope="module")
def loopback():
    """Large enough that the baselines need several buckets, and that the recording is tiled."""
    with rig.start(
        network.LOOPBACK, Llama.of_size(72), recording.record(scenarios.EXTRA_STATES + 1).weights
    ) as started:
        yield started


@pytest.mark.parametrize("scenario", [scenarios.broadcasts, scenarios.sparse_deltas, scenarios.staged_deltas])
def test_every_method_delivers_the_last_state(loopback, scenario):
    scenario(loopback)

    def wrong(step):
        return loopback.workers.call(loopback.engines, EngineRank.wrong, State(step))

    assert wrong(2) == [[], []]
    assert all(wrong(1))


def test_an_update_that_leaves_wrong_bits_is_refused(loopback, monkeypatch):
    loopback.load(State(0), None)
    call = loopback.workers.call
    # The trainer misses its step, and so sends the state before the one that is expected.
    monkeypatch.setattr(
        loopback.workers,
        "call",
        lambda to, method, *rest: method.__name__ == "load" or call(to, method, *rest),
    )
    with loopback.using(broadcast.Sender, broadcast.Receiver), pytest.raises(BenchError, match="wrong bits"):
        loopback.update(State(1))


def test_figures_are_taken_from_the_slowest_ranks():
    def series(scale):
        trainers = [Call(1 * scale, 2 * scale, None), Call(0, 3 * scale, None)]
        engines = [Call(4 * scale, 10 * scale, None), Call(4 * scale, 5 * scale, None)]
        update = rig.Update(trainers, engines, link_bytes=0)
        return scenarios.Series(cold=update, warm=[update])

    model = Llama.of_size(1)
    measurements = Measurements(
        model,
        repeats=1,
        changed_shares=[0.015],
        copy_seconds=[0.5, 1, 4],
        iperf_bytes_per_second=[model.bytes / 9],
        series={Need.BROADCAST: series(30)} | dict.fromkeys([Need.DELTA, Need.STAGED, Need.FULL], series(1)),
    )
    collected = results.collect(["S1", "S3", "S5", "S6"], measurements, mib=1)

    assert [(row["median"], row["milestone_met"], row["goal_met"]) for row in collected["rows"].values()] == [
        (30, True, True),
        (pytest.approx(0.9), True, False),
        (3, True, True),
        (6, False, False),
    ]
    assert f"| S6 | {ROWS['S6'].measure} | 6.00 | 1.50 to 12.00 | 4 | 2 | **no** |" in markdown.render(
        collected
    )


@pytest.mark.parametrize("mib", [1, 100, 512])
def test_the_model_has_the_size_asked_for(mib):
    assert Llama.of_size(mib).bytes == pytest.approx(mib * 2**20, rel=0.001)


def test_the_listed_tensors_are_the_models_parameters():
    model = Llama.of_size(4)
    with torch.device("meta"):
        built = [(name, tuple(parameter.shape)) for name, parameter in model.build().named_parameters()]
    assert [(tensor.name, tensor.shape) for tensor in model.tensors] == built


def test_tiling_wraps():
    out = torch.empty(2, 4)
    tile(torch.tensor([0.0, 1, 2]), 5, out)
    assert out.tolist() == [[2, 0, 1, 2], [0, 1, 2, 0]]


@pytest.mark.parametrize(
    ("user", "missing", "message"),
    [(1000, None, "need root"), (0, "tc", "Install iproute2"), (0, "iperf3", "iperf3")],
)
def test_what_the_shaped_link_lacks_is_named(user, missing, message, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: user)
    monkeypatch.setattr(shutil, "which", lambda tool: None if tool == missing else tool)
    with pytest.raises(BenchError, match=message):
        network.require_shaping("iperf3")
