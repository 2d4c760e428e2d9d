"""What keeps scripts/gpu-check from wasting its time on a GPU: tracebacks of hangs, and one self-test."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from gpu_rigs import in_step
from harness import eventually, weights
from weightsync.cluster import agent_binary

WATCH = Path(__file__).parents[2] / "scripts/gpu-watch"
# As the benchmark's ranks are, the child is in a session of its own and writes to a file with no name.
HANGING = """
import subprocess, sys, tempfile
child = "import time\\ndef stuck_child(): print(flush=True); time.sleep(99)\\nstuck_child()"
def stuck_parent():
    options = {"stdout": subprocess.PIPE, "stderr": tempfile.TemporaryFile(), "start_new_session": True}
    started = subprocess.Popen([sys.executable, "-c", child], **options)
    started.stdout.readline()
    print(started.pid, flush=True)
    started.wait()
stuck_parent()
"""


def watch(folder, script, limit, silence):
    command = [sys.executable, WATCH, "--limit", str(limit), "--silence", str(silence), "--"]
    with open(folder / "log", "w") as log:
        # With no gdb on the path, as attaching takes seconds.
        run = subprocess.run(
            [*command, sys.executable, "-c", script], stdout=log, stderr=log, env={"PATH": ""}
        )
    return run.returncode, (folder / "log").read_text()


def test_a_command_that_is_cut_off_leaves_every_traceback_and_no_process(tmp_path):
    code, log = watch(tmp_path, HANGING, limit=2, silence=99)
    assert code == 124
    assert "in stuck_parent" in log
    assert "in stuck_child" in log
    child = Path("/proc", log.split()[0], "cwd")
    eventually(lambda: not os.path.exists(child))


def test_a_silent_command_is_shown_once_and_goes_on(tmp_path):
    code, log = watch(tmp_path, "import time; time.sleep(1.5); exit(3)", limit=99, silence=0.2)
    assert (code, log.count("has printed nothing"), log.count("---- Process")) == (3, 1, 1)


@pytest.mark.parametrize("recorded", ["passed", "failed", "other GPUs", "rubbish"])
def test_an_agent_takes_recorded_self_test_results_for_the_gpus_that_they_list(
    doubles, recorded, tmp_path, monkeypatch
):
    findings = json.loads(
        subprocess.check_output(["env", "CUDA_DOUBLE_DEVICES=0", agent_binary(), "doctor", "--json"])
    )
    (gpu,) = findings["gpus"]
    if recorded != "passed":
        gpu["checks"]["windows"] = "as recorded"
    if recorded == "other GPUs":
        gpu["uuid"] = "GPU-0"
    (path := tmp_path / "results.json").write_text("[" if recorded == "rubbish" else json.dumps(findings))
    monkeypatch.setenv("WEIGHTSYNC_SELF_TEST_RESULTS", str(path))

    with doubles.job(weights(1), weights(0)) as job:
        job.publisher.publish()
        report = job.subscriber.update()
        assert in_step(job)
    assert (report.window, "as recorded" in report.reason) == (
        ("host", True) if recorded == "failed" else ("device", False)
    )
