"""`weightsync demo`, run as a user runs it."""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers

import weightsync
from weightsync import cli
from weightsync.demo import checkpoint, fp8, loop, task
from weightsync.demo.engine import Comparison
from weightsync.demo.placement import place
from weightsync.demo.workers import WorkerError, Workers


class Demo:
    """A run with a temporary folder of its own, which also marks its processes."""

    def __init__(self, temporary, *arguments):
        self.temporary = temporary
        self.process = subprocess.Popen(
            [sys.executable, "-m", "weightsync", "demo", *arguments],
            env={**os.environ, "TMPDIR": str(temporary), "HF_HUB_OFFLINE": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            # A shell's background jobs inherit an ignored SIGINT.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    def read_until(self, text):
        assert any(text in line for line in self.process.stdout), self.process.stderr.read()

    def processes(self):
        found = {}
        for entry in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if f"TMPDIR={self.temporary}".encode() in (entry / "environ").read_bytes().split(b"\0"):
                    found[int(entry.name)] = (entry / "cmdline").read_text()
        return found

    def leftovers(self):
        # torch keeps one cache folder for each user, whatever the program.
        files = [path for path in self.temporary.iterdir() if not path.name.startswith("torchinductor_")]
        return [*self.processes().values(), *files]

    def workers(self):
        while len(found := [pid for pid, line in self.processes().items() if "demo.workers" in line]) < 4:
            assert self.process.poll() is None, self.process.stderr.read()
            time.sleep(0.05)
        return found


@pytest.fixture
def demo(tmp_path_factory):
    runs = []

    def start(*arguments):
        runs.append(Demo(tmp_path_factory.mktemp("t"), *arguments))
        return runs[-1]

    yield start
    for run in runs:
        run.process.kill()
        run.process.communicate()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return checkpoint.write_tiny(tmp_path_factory.mktemp("model"))


def test_tiny_model_trains_syncs_and_matches_a_fresh_load(demo):
    run = demo("--model", "tiny", "--steps", "2")
    output, errors = run.process.communicate()

    assert (run.process.returncode, errors) == (0, "")
    first, *later = [line.split() for line in output.splitlines() if " ms " in line]
    assert (first[0], first[1], first[3]) == ("1", "none", "0")
    assert [(row[0], row[1], row[8]) for row in later] == [("2", "delta", "memory"), ("3", "delta", "memory")]
    for row in later:
        assert 0 < float(row[2].rstrip("%")) < 50
        assert int(row[3].replace(",", "")) > 0
    assert "logits equal the fresh load's exactly" in output
    assert run.leftovers() == []


@pytest.mark.parametrize(
    ("flags", "verdict"),
    [
        ([], "equal the fresh load's exactly"),
        pytest.param(
            ["--lora", "merged", "--audit"], "match those of PEFT's own merge", marks=pytest.mark.long
        ),
        pytest.param(["--colocated", "--audit"], "equal the fresh load's exactly", marks=pytest.mark.long),
    ],
    ids=["plain", "merged", "colocated"],
)
def test_fp8_engines_are_updated_in_place_and_match_a_freshly_quantised_load(demo, folder, flags, verdict):
    run = demo("--model", str(folder), "--steps", "2", "--quantization", "fp8", *flags)
    output, errors = run.process.communicate()

    assert (run.process.returncode, errors) == (0, "")
    assert "14 linear layers in block FP8, and takes 0.4 MiB where bf16 takes 0.8 MiB" in output
    assert output.count("block FP8, 100% in place") == 3
    _, *later = [line.split() for line in output.splitlines() if " ms " in line]
    assert [row[8] for row in later] == ["memory"] * 2
    if "--colocated" not in flags:
        in_bf16 = re.findall(r"the delta in bf16 has ([\d,]+) bytes", output)
        for row, other in zip(later, in_bf16, strict=True):
            assert row[1] == "delta"
            assert 0 < int(row[3].replace(",", "")) < int(other.replace(",", "")) / 2
    assert verdict in output
    assert run.leftovers() == []


@pytest.mark.parametrize("transposed", [False, True], ids=["Linear", "Conv1D"])
def test_an_fp8_layer_computes_with_its_codes_and_scales(transposed):
    torch.manual_seed(0)
    floats = transformers.Conv1D(200, 300) if transposed else torch.nn.Linear(300, 200)
    floats.weight.data *= 2.0 ** torch.randint(-16, 1, floats.weight.shape)  # Some codes are subnormal.
    layer, inputs = fp8.Linear(floats), torch.randn(4, 300)
    scales = layer.weight_scale_inv.repeat_interleave(128, 0).repeat_interleave(128, 1)
    held = layer.weight.float() * scales[: len(layer.weight), : layer.weight.shape[1]]
    torch.testing.assert_close(held, floats.weight, rtol=1 / 16, atol=float(scales.max()) / 1024)
    assert torch.equal(fp8.dequantize(layer.weight, layer.weight_scale_inv), held)
    floats.weight.data = held
    torch.testing.assert_close(layer(inputs), floats(inputs))


def test_fp8_is_refused_where_only_an_adapter_would_be_synced(capfd):
    assert cli.main(["demo", "--quantization", "fp8", "--lora"]) == 2
    assert "use --lora merged" in capfd.readouterr().err


@pytest.mark.parametrize("flags", [[], ["--lora"]])
def test_colocated_engines_free_their_weights_and_wake_to_the_next_version(demo, folder, flags):
    run = demo("--model", str(folder), "--steps", "2", "--colocated", "--audit", *flags)
    output, errors = run.process.communicate()

    assert (run.process.returncode, errors) == (0, "")
    rows = [line.split() for line in output.splitlines() if " ms " in line]
    assert [(row[0], row[8]) for row in rows] == [("1", "memory"), ("2", "memory"), ("3", "memory")]
    assert {row[10] for row in rows} == {"cpu"}
    shares = [float(share) for share in re.findall(r"([\d.]+) times the model", output)]
    assert len(shares) == 2
    assert all(1 <= share <= 1.1 for share in shares)
    assert output.count("audit passed") == 2
    assert "logits equal the fresh load's exactly" in output
    assert run.leftovers() == []


@pytest.mark.parametrize(
    ("flags", "verdict"),
    [
        (["--lora"], "equal the fresh load's exactly"),
        (["--lora", "merged"], "match those of PEFT's own merge"),
    ],
    ids=["adapter", "merged"],
)
@pytest.mark.long
def test_lora_is_audited_trained_and_matches_peft(demo, folder, flags, verdict):
    run = demo("--model", str(folder), "--steps", "2", *flags, "--audit")
    output, errors = run.process.communicate()

    assert (run.process.returncode, errors) == (0, "")
    assert re.findall(r"(engine-\d)'s audit (\w+)", output) == [
        ("engine-0", "passed"),
        ("engine-1", "passed"),
    ]
    _, *later = [line.split() for line in output.splitlines() if " ms " in line]
    assert [(row[0], row[8]) for row in later] == [("2", "memory"), ("3", "memory")]
    assert verdict in output
    assert run.leftovers() == []


def test_a_folder_is_trained_until_ctrl_c(demo, folder):
    before = {path: path.read_bytes() for path in folder.iterdir()}
    run = demo("--model", str(folder), "--steps", "100000")
    run.read_until("delta")
    run.process.send_signal(signal.SIGINT)
    _, errors = run.process.communicate()

    assert (run.process.returncode, errors) == (130, "weightsync: interrupted\n")
    assert run.leftovers() == []
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_a_crashed_worker_ends_the_run(demo, folder):
    run = demo("--model", str(folder), "--steps", "100000")
    os.kill(run.workers()[0], signal.SIGKILL)
    _, errors = run.process.communicate()

    assert run.process.returncode == 1
    assert "was ended by signal 9" in errors
    assert errors.count("\n") == 1
    assert run.leftovers() == []


def test_a_killed_run_leaves_nothing(demo, folder):
    run = demo("--model", str(folder), "--steps", "100000")
    run.workers()
    run.process.kill()

    deadline = time.monotonic() + 120
    while run.leftovers() and time.monotonic() < deadline:
        time.sleep(0.1)
    assert run.leftovers() == []


@pytest.fixture
def hub(monkeypatch):
    """Stands in for the Hugging Face hub, which then holds only what a test puts in it."""
    models = {}

    def download(name, **_):
        if name not in models:
            raise OSError("404 Client Error.\n\nRepository Not Found")
        return str(models[name])

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return models


@pytest.mark.parametrize(
    ("model", "files", "message"),
    [
        ("nobody/nothing", [], "'nobody/nothing' is not a folder and will not download"),
        ("./absent", [], "'./absent' is not a folder"),
        ("config.json", ["config.json"], "'config.json' is not a folder"),
        (".", [], "has no config.json"),
        (".", ["config.json"], "has no *.safetensors"),
    ],
)
def test_a_bad_model_gets_one_line(model, files, message, hub, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    for name in files:
        Path(name).write_text("{}")

    assert cli.main(["demo", "--model", model]) == 1
    (line,) = capfd.readouterr().err.splitlines()
    assert message in line


def test_only_the_default_model_falls_back(hub, folder, tmp_path):
    hub[checkpoint.FALLBACK] = folder
    said = []

    assert checkpoint.find(None, tmp_path, said.append) == folder
    assert any("will not download" in line and checkpoint.FALLBACK in line for line in said)
    with pytest.raises(checkpoint.ModelError):
        checkpoint.find(checkpoint.DEFAULT, tmp_path, said.append)


@pytest.mark.parametrize(("package", "flags"), [("transformers", []), ("peft", ["--lora"])])
def test_a_missing_extra_says_what_to_install(package, flags, monkeypatch, capfd):
    monkeypatch.setitem(sys.modules, package, None)

    assert cli.main(["demo", *flags]) == 1
    (line,) = capfd.readouterr().err.splitlines()
    assert "pip install 'weightsync[demo]'" in line


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        (["--version"], 0, "weightsync "),
        ([], 2, "required: COMMAND"),
        (["demo", "--steps", "0"], 2, "above 0"),
        (["demo", "--steps", "many"], 2, "above 0"),
        (["demo", "--lora", "both"], 2, "invalid choice"),
        (["demo", "--quantization", "int4"], 2, "invalid choice"),
    ],
)
def test_usage(arguments, status, text, capfd):
    with pytest.raises(SystemExit) as raised:
        cli.main(arguments)
    assert raised.value.code == status
    assert text in "".join(capfd.readouterr())


@pytest.mark.parametrize(
    ("comparison", "message"),
    [
        (Comparison(logits=10, unlike_fresh=1, unlike_start=10), "1 of b's 10 logits differ"),
        (Comparison(logits=10, unlike_fresh=0, unlike_start=0), "proves nothing"),
    ],
)
def test_the_final_check_can_fail(comparison, message):
    with pytest.raises(weightsync.CheckError, match=message):
        loop.judge({"a": Comparison(logits=10, unlike_fresh=0, unlike_start=10), "b": comparison})


def test_a_worker_that_raises_or_stalls_is_named():
    with Workers(timeout=120) as workers:
        worker = workers.start("adder", {})
        workers.call([worker], torch.ones, 2)
        with pytest.raises(WorkerError, match="adder failed: RuntimeError: The size of tensor"):
            workers.call([worker], torch.add, torch.ones(3))
    with Workers(timeout=0.1) as workers, pytest.raises(weightsync.Timeout, match="sleeper did not answer"):
        workers.call([workers.start("sleeper", {})], time.sleep, 600)


def test_more_vowels_are_an_advantage():
    assert task.advantages([task.reward("queue"), task.reward("rhythm")]) == pytest.approx([1, -1], abs=1e-4)
    assert task.advantages([task.reward(""), task.reward("")]) == [0, 0]


@pytest.mark.parametrize("gpus", range(1, 6))
def test_gpus_are_used_but_never_shared_by_trainer_ranks(gpus):
    placement = place(gpus)
    devices = {f"cuda:{index}" for index in range(gpus)}

    assert set(placement.engines) <= devices
    assert len(set(placement.trainers) & devices) == (0 if gpus == 1 else 2)
