"""Runs TorchStore's job, whose ranks must be Monarch's processes and not the rig's."""

import contextlib
import json
import os
import signal
import subprocess
from pathlib import Path

import torch

from bench.errors import PeerError
from bench.ranks import Call
from bench.rig import TIMEOUT_SECONDS, Rig, Update, rank_environment
from bench.scenarios import Series, states
from weightsync.demo.cleanup import scratch_folder

_ROOT = Path(__file__).parents[2]
_ENVIRONMENT = _ROOT / "build/torchstore"
_PYTHON = _ENVIRONMENT / "bin/python"
_START_SECONDS = 60
_TRIES = 3


def fulls(rig: Rig) -> Series:
    """On the trainer's host alone, where Monarch uses Unix sockets. Monarch sometimes hangs as it starts."""
    if not _PYTHON.exists():
        raise PeerError(f"{_PYTHON} is missing. `make bench` installs it.")
    for _ in range(_TRIES - 1):
        with contextlib.suppress(PeerError):
            return _run(rig)
    return _run(rig)


def _run(rig: Rig) -> Series:
    host = rig.hosts[0]
    environment = os.environ | rank_environment(host)
    environment |= {"PYTHONPATH": str(_ROOT), "TORCHSTORE_RDMA_ENABLED": "0"}
    libraries = environment.get("LD_LIBRARY_PATH"), str(_ENVIRONMENT / "driver")
    environment["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, libraries))
    with scratch_folder() as folder, open(folder / "log", "w") as log:
        torch.save((rig.model, rig.recording, states(rig, negate=True)), folder / "job.pt")
        command = [*host.launcher, str(_PYTHON), "-m", "bench.peers.torchstore_job", str(folder)]
        with subprocess.Popen(
            command, env=environment, stdout=log, stderr=log, start_new_session=True
        ) as job:
            try:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    job.wait(_START_SECONDS)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    job.wait(TIMEOUT_SECONDS if (folder / "started").exists() else 0)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(job.pid, signal.SIGKILL)
        if not (folder / "calls.json").exists():
            last = (folder / "log").read_text(errors="replace")[-1000:]
            raise PeerError(f"it did not finish. Its last output: {last}")
        cold, *warm = (
            Update(_calls(trainers), _calls(engines), 0)
            for trainers, engines in json.loads((folder / "calls.json").read_text())
        )
    return Series(cold, warm)


def _calls(times: list[list[float]]) -> list[Call]:
    return [Call(entered, returned, None) for entered, returned in times]
