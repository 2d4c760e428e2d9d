import functools
import json
import os
import re

import pytest
import torch

from gpu_rigs import GpuDoubles, real_gpus
from weightsync import cli

SANITIZER = r"Sanitizer|runtime error:|terminate called|double: violation"


@pytest.fixture(autouse=True)
def no_sanitizer_report(capfd):
    """An agent's sanitizer may speak only as the agent exits, when every call has already returned."""
    yield
    stderr = capfd.readouterr().err
    assert not re.search(SANITIZER, stderr), stderr


@pytest.fixture
def command(capfd):
    """Runs `weightsync`. Gives its exit code, its output, which is parsed under --json, and its errors."""

    def run(*arguments):
        before = capfd.readouterr().err
        try:
            code = cli.main(list(map(str, arguments)))
        except SystemExit as stop:
            code = stop.code
        output, errors = capfd.readouterr()
        assert not re.search(SANITIZER, before + errors), before + errors
        return code, json.loads(output) if "--json" in arguments and output else output, errors

    return run


@pytest.fixture
def replace_copy(monkeypatch):
    """The test's ranks use the portable executor. Its copies go through the function that this is given."""
    monkeypatch.setenv("WEIGHTSYNC_EXECUTOR", "torch")
    return functools.partial(monkeypatch.setattr, torch.Tensor, "copy_")


@pytest.fixture
def doubles(monkeypatch):
    return GpuDoubles(monkeypatch)


@pytest.fixture(params=["doubles", pytest.param("real", marks=pytest.mark.gpu)])
def gpus(request):
    return real_gpus() if request.param == "real" else request.getfixturevalue("doubles")


@pytest.fixture(autouse=True)
def everything_on_doubles(monkeypatch):
    """With this setting, every test's ranks get device windows. Tests that expect no GPU then fail."""
    if os.environ.get("WEIGHTSYNC_TEST_DOUBLES"):
        GpuDoubles(monkeypatch, everything=True)
