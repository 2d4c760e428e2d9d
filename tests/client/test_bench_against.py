"""The rows that compare this build with another. Nothing here depends on how long anything takes."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest

import weightsync
from bench import checkout, markdown, results, rig, scenarios
from bench.__main__ import main
from bench.errors import BenchError
from bench.measure import Earlier, Measurements, Need
from bench.ranks import Call
from bench.workload import Llama
from weightsync.cluster import agent_binary


@pytest.fixture
def other(tmp_path):
    """A copy of this client, whose agent notes that it was run."""
    other = checkout.Checkout(tmp_path / "other")
    shutil.copytree(Path(weightsync.__file__).parent, other.client, ignore=shutil.ignore_patterns("bin"))
    other.agent.parent.mkdir()
    other.agent.write_text(f'#!/bin/sh\necho "$1" >>{other.root}/runs\nexec {agent_binary()} "$@"\n')
    other.agent.chmod(0o755)
    return other


@pytest.mark.long
def test_the_other_checkout_runs_the_same_updates(other, tmp_path, monkeypatch, capfd):
    path = tmp_path / "bench.json"
    arguments = ["--rows", "K3", "--mib", "2", "--repeats", "2", "--json", path, "--against", other.root]
    monkeypatch.setattr(sys, "argv", ["bench", *map(str, arguments)])

    assert main() == 0
    seconds = json.loads(path.read_text())["rows"]["K3"]["seconds"]
    assert [len(seconds["this"]), len(seconds["other"])] == [2, 2]
    assert (other.root / "runs").read_text().split() == ["--parent", "configure"]
    assert f"The other, {other.root}, ms" in capfd.readouterr().out


def test_the_launcher_imports_the_other_client_and_any_other_is_refused(other):
    command = [*other.launcher, sys.executable, "-c", "import weightsync as w; print(*w.__path__, end='')"]
    other.require_client(Path(subprocess.check_output(command, text=True)))
    with pytest.raises(BenchError, match="should have imported"):
        other.require_client(checkout.imported_client(None))


def test_the_builds_take_turns():
    class Noting(scenarios.Scenario):
        def joined(self, rig):
            return nullcontext([])

        def update(self, rig, step):
            order.append(f"{rig.name}{step}")
            return order[-1]

    order = []
    series = Noting().in_turns([SimpleNamespace(name=name, recording=range(4)) for name in "ab"])
    assert order == ["a1", "b1", "a2", "b2", "a3", "b3"]
    assert series == [scenarios.Series("a1", ["a2", "a3"]), scenarios.Series("b1", ["b2", "b3"])]


def test_a_share_is_this_builds_time_over_the_others(other):
    def series(stall, pause):
        update = rig.Update([Call(0, stall, None)], [Call(9, 9 + pause, None)], link_bytes=0)
        return scenarios.Series(update, [update])

    both = {}
    for need in Need.STAGED, Need.STAGED_TENSORS:
        both |= {need: series(1, 3), Earlier(need): series(4, 6)}
    measurements = Measurements(Llama.of_size(1), 1, other, series=both)
    collected = results.collect(["K1", "K2", "K6", "K7"], measurements, mib=1)

    assert [(row["median"], row["milestone_met"], row["goal_met"]) for row in collected["rows"].values()] == [
        (0.25, True, True),
        (0.5, True, False),
        (0.25, True, False),
        (0.5, False, False),
    ]
    line = "| K2 | Engine pause for a delta | 3000 (3000 to 3000) | 6000 (6000 to 6000) |"
    assert line in markdown.render(collected)


def test_without_another_build_the_shares_are_left_out(monkeypatch, capfd):
    monkeypatch.setattr(sys, "argv", ["bench", "--rows", "K1,K2"])
    with pytest.raises(SystemExit, match="2"):
        main()
    assert "K1, K2. Pass --against." in capfd.readouterr().err


def test_a_commit_is_built_by_its_own_makefile(tmp_path):
    def commit(recipe):
        (tmp_path / "Makefile").write_text(f"binaries:\n\t{recipe}\n")
        for words in "init -q", "add Makefile", "-c user.name=a -c user.email=a@b commit -qm build":
            environment = {"PATH": os.environ["PATH"]}
            subprocess.run(["git", *words.split()], cwd=tmp_path, env=environment, check=True)

    commit("mkdir -p client/weightsync/bin && echo first >client/weightsync/bin/weightsync-agent")
    commit("false")
    for _ in range(2):
        built = checkout.find("HEAD~", tmp_path)
        assert built.agent.read_text() == "first\n"
    assert built.root.parent == tmp_path / "build/against"
    assert built.root.name.startswith(built.name)
    with pytest.raises(BenchError, match="binaries` ended with code 2"):
        checkout.find("HEAD", tmp_path)
    with pytest.raises(BenchError, match="neither a folder nor a commit"):
        checkout.find("v9", tmp_path)
    with pytest.raises(BenchError, match="Run `make binaries`"):
        checkout.find(str(tmp_path))
