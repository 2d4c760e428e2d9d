"""The benchmark at a tiny size. Nothing here depends on how long anything takes."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from bench import (
    broadcast,
    fp8,
    markdown,
    network,
    planning,
    programs,
    recording,
    results,
    rig,
    scaling,
    scenarios,
    variants,
)
from bench.errors import BenchError
from bench.measure import InBf16, Measurements, Need
from bench.ranks import Call, EngineRank
from bench.residence import Residence
from bench.rows import ROWS
from bench.workload import Linears, Llama, State, tile
from weightsync import Report


def run_bench(rows, folder):
    path = folder / "bench.json"
    arguments = ["--rows", rows, "--mib", "2", "--repeats", "2", "--check", "--json", path]
    run = subprocess.run(
        [sys.executable, "-m", "bench", *arguments],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert path.exists(), run.stderr
    written = json.loads(path.read_text())
    assert run.returncode == (0 if all(row["milestone_met"] for row in written["rows"].values()) else 1)
    return run, written


@pytest.mark.long
def test_the_command_measures_the_rows_it_is_given(tmp_path):
    run, written = run_bench("S4,S7,S9", tmp_path)

    assert list(written["rows"]) == ["S4", "S7", "S7 AdamW", "S9"]
    assert [len(series["warm"]) for series in written["series"].values()] == [2] * 5
    assert written["rows"]["S7"]["milestone_met"]
    assert written["rows"]["S7 AdamW"]["milestone_met"]
    assert "hooks add" in run.stdout
    assert 0.01 < written["workload"]["changed_shares"][0] < 0.02
    assert "| S4 |" in run.stdout
    assert ">WeightSync Full<" in (tmp_path / "bench.svg").read_text()


@pytest.mark.long
def test_the_command_measures_fp8_beside_bf16(tmp_path):
    """The benchmark compares the codes and scales after each update."""
    _, written = run_bench("Q", tmp_path)

    assert list(written["rows"]) == ["Q1", "Q1 quantised", "Q1 untiled", "Q2", "Q3"]
    assert [len(series["warm"]) for series in written["series"].values()] == [2] * 6
    assert written["rows"]["Q1 quantised"]["median"] < written["rows"]["Q1"]["median"] < 0.7


def test_an_fp8_engine_with_one_wrong_code_or_scale_is_found():
    torch.manual_seed(0)
    engine = fp8.Fp8Rank(1, None, recording.SMALL, torch.randn(1, 1000))
    assert engine.wrong(State(0)) == []
    names = [f"model.layers.0.mlp.down_proj.weight{suffix}" for suffix in ("", "_scale_inv")]
    for name in names:
        engine.shards[name].view(torch.uint8)[-1, -1] ^= 1
    assert engine.wrong(State(0)) == names


@pytest.mark.long
def test_tiled_steps_change_codes_and_scales_as_often_as_the_real_ones():
    states = recording.record(31).weights.bfloat16()

    def shares(tensors):
        def quantized(values):
            for tensor in tensors:
                tile(values, tensor.start, weight := torch.empty(tensor.shape, dtype=torch.bfloat16))
                yield fp8.quantize(weight)

        made = [
            [torch.cat([each.flatten() for each in kind]) for kind in zip(*quantized(s), strict=True)]
            for s in states
        ]
        codes, scales = (torch.stack(kind) for kind in zip(*made, strict=True))
        return [
            float(each.diff(dim=0).count_nonzero() / each[1:].numel())
            for each in (codes.view(torch.uint8), scales)
        ]

    real, tiled = shares(Linears(recording.SMALL).tensors), shares(Linears(Llama.of_size(512)).tensors[:7])
    assert tiled[0] == pytest.approx(real[0], rel=0.05)
    assert real[1] / 2 < tiled[1] < real[1] * 2  # Only a handful of the real scales change.


def test_fp8_figures_are_shares_of_bf16s():
    def series(stall, pause, sent):
        def call(seconds):
            return Call(0, seconds, Report(1, None, "delta", "", "memory", sent, 0, 0, 0, {}))

        update = rig.Update([call(stall), call(1)], [call(pause), call(1)], link_bytes=0)
        return scenarios.Series(cold=update, warm=[update])

    measured = {Need.FP8: series(8, 3, 12), InBf16(Need.FP8): series(5, 4, 100)}
    rows = results.collect(["Q1", "Q2", "Q3"], Measurements(Llama.of_size(1), 1, series=measured), mib=1)[
        "rows"
    ]
    assert [(row["median"], row["milestone_met"]) for row in rows.values()] == [
        (0.12, True),
        (0.75, True),
        (1.6, False),
    ]


@pytest.mark.long
def test_the_peers_leave_the_right_bits(tmp_path):
    """The benchmark compares them after each update."""
    run, written = run_bench("P12", tmp_path)

    methods = [name.rpartition(": ")[2] for name in written["series"]]
    assert methods[:2] == ["Mooncake", "NIXL"]
    assert ("TorchStore" in methods) != ("TorchStore was left out" in run.stdout)


@pytest.mark.long
def test_the_command_measures_fleets(tmp_path):
    """It needs root, for S8's hosts."""
    _, written = run_bench("S8,S10,S11", tmp_path)

    assert [name.split()[0] for name in written["rows"]] == ["S8"] * 2 + ["S10"] * 2 + ["S11"] * 6
    assert list(written["series"]) == [variants.FULL.value, Need.FAN_OUT.value]
    assert [len(series["warm"]) for series in written["series"].values()] == [2, 2]
    assert written["rows"]["S8 egress"]["milestone_met"]
    assert [plan["parameters"] >= 10**12 for plan in written["plans"]] == [True] * 2
    for growth in written["growth"].values():
        assert [len(sample["warm"]) for sample in growth.values()] == [2, 2]
        for sample in growth.values():  # The trainer's store alone is as large as the model.
            assert [peak["agents"] > sample["bytes"] for peak in sample["warm_peak_bytes"]] == [True] * 2


@pytest.fixture(scope="module")
def loopback():
    """Large enough that the baselines need several buckets, and that the recording is tiled."""
    with rig.start(
        network.LOOPBACK, Llama.of_size(72), recording.record(scenarios.EXTRA_STATES + 1).weights
    ) as started:
        yield started


@pytest.mark.parametrize(
    "scenario", [scenarios.broadcasts, scenarios.sparse_deltas, scenarios.Deltas(staged=True)]
)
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
        series={variants.BROADCAST: series(30)}
        | dict.fromkeys([variants.DELTA, Need.STAGED, variants.FULL], series(1)),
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


def test_fleet_figures_leave_out_the_cold_sync_and_wait_for_the_last_replica():
    def series(*ends, sent=0):
        def update(scale):
            return rig.Update([Call(0, 1, None)], [Call(0, end * scale, None) for end in ends], sent * scale)

        return scenarios.Series(cold=update(max(ends)), warm=[update(1)])

    def peak(mib):
        return scaling.Peak(agents=mib * 2**20, ranks=2**20)

    base, large = scaling.more_replicas(8)
    measurements = Measurements(
        Llama.of_size(1),
        repeats=1,
        series={variants.FULL: series(5, sent=100), Need.FAN_OUT: series(5, 6, 5, 5, sent=400)},
        plans=[
            planning.Plan(seconds, 3 * 2**30, 4000, 30, 10**12, 10**11, 2 * 10**11) for seconds in (1, 9, 1.5)
        ],
        growth={
            Need.MORE_REPLICAS: scaling.Growth(
                scaling.Sample(base, 1, series(2, 1), peak(2), [peak(1)]),
                scaling.Sample(large, 3, series(1, 24), peak(100), [peak(14)]),
            )
        },
    )
    rows = ["S8 time", "S8 egress", "S10 time", "S10 memory", "S11 replicas time", "S11 replicas memory"]
    collected = results.collect(rows, measurements, mib=1)

    assert [(row["median"], row["milestone_met"], row["goal_met"]) for row in collected["rows"].values()] == [
        (1.2, True, False),
        (4, False, False),
        (1.5, True, True),
        (3, False, False),
        (12, True, False),
        (14, False, False),
    ]
    text = markdown.render(collected)
    assert "| Cold first sync, ms | 4,000 to 576,000 (144.0x) |" in text
    assert "| Delta, median, ms | 2,000 to 24,000 (12.0x) |" in text
    assert "| Agents' peak in the cold sync, MiB | 2 to 100 (50.0x) |" in text
    assert "4,000 pieces" in text
    assert "| Into a rollout node | 200.0 | 4.00 | 0.50 |" in text


@pytest.mark.parametrize(
    ("cases", "ratios"),
    [
        (scaling.more_bytes, [10, 1, 1]),
        (scaling.more_tensors, [10, 10, 1]),
        (scaling.more_replicas, [1, 1, 10]),
    ],
)
def test_the_large_case_is_ten_times_the_base(cases, ratios):
    base, large = ((case.model.bytes, len(case.model.tensors), case.replicas) for case in cases(512))
    assert base[0] == 64 * 2**20
    assert [after / before for before, after in zip(base, large, strict=True)] == ratios


def test_a_peak_counts_memory_that_was_freed_until_it_is_reset():
    script = "while True: size = int(input()); b'x' * size; print(flush=True)"
    with subprocess.Popen(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
    ) as child:

        def touch_and_free(mib):
            child.stdin.write(b"%d\n" % (mib * 2**20))
            child.stdout.readline()

        touch_and_free(128)
        residence = Residence([child.pid])
        touch_and_free(64)
        peak = residence.peak_bytes()
        residence.reset()
        after = residence.peak_bytes()
        child.kill()

    assert (peak / 2**20, after / 2**20) == pytest.approx((64, 0), abs=4)


@pytest.mark.long
def test_the_plans_peak_is_not_that_of_the_process_that_starts_it():
    ballast = b"x" * 2**28
    found = programs.run("plan", "--layers", 8, "--experts", 128, row="S10", target="bench")
    assert 0 < found["peak_bytes"] < len(ballast)


def test_a_program_that_is_missing_or_fails_gives_no_figure(monkeypatch, tmp_path):
    monkeypatch.setattr(programs, "FOLDER", tmp_path)
    with pytest.raises(BenchError, match="plan is missing"):
        planning.measure()
    (tmp_path / "plan").symlink_to(shutil.which("false"))
    with pytest.raises(BenchError, match="S10 was not measured: plan ended with code 1"):
        planning.measure()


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
