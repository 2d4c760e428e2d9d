"""A real vLLM server of two ranks, started from a quantised checkpoint and synced from a trainer's floats."""

import copy
import math
from pathlib import Path

import pytest

import families
import quantized_checkpoints as quantized
import weightsync
from rigs import SPEC, build, save, step
from vllm_servers import answer, logprobs, serve
from weightsync import Driver, Publisher, VLLMServer

FLAGS = "--tensor-parallel-size", "2", "--worker-extension-cls", "vllm_without_amx.Extension"
# By format: the model, and a tier that its quantised weights take.
CASES = {
    "fp8_block": (lambda: build("qwen3_moe", 0, **quantized.EXPERTS), "arranged"),
    "fp8_channel": (lambda: build("qwen3", 0, **quantized.SIZES), "in_place"),
    "int4": (lambda: build("qwen3", 0, **quantized.SIZES), "sliced"),
    "gpt_oss": (lambda: families.build("gpt_oss", 0), "sliced"),
}


@pytest.mark.parametrize("kind", CASES)
def test_a_full_and_a_delta_update_give_the_answers_of_a_fresh_server(kind, tmp_path):
    """The server is its own reference: it starts from the weights that the updates lead back to."""
    make, tier = CASES[kind]
    trainer = make()
    folder = (
        families.publish(trainer, {}, tmp_path / "0") if kind == "gpt_oss" else save(trainer, tmp_path / "0")
    )
    first = copy.deepcopy(trainer.state_dict())
    with (
        weightsync.local(SPEC),
        serve(quantized.quantize(folder, kind), *FLAGS, PYTHONPATH=str(Path(__file__).parents[1])) as url,
    ):
        fresh = logprobs(url, "base"), answer(url)
        assert all(map(math.isfinite, fresh[0]))
        with Publisher(trainer) as publisher:
            driver = Driver(publisher, [VLLMServer(url)])
            step(trainer, 0.01)
            full = driver.sync().updated[url]
            assert logprobs(url, "base") != fresh[0]
            trainer.load_state_dict(first)
            delta = driver.sync().updated[url]
        assert (logprobs(url, "base"), answer(url)) == fresh
    assert [report.mode for report in (*full, *delta)] == ["full", "full", "delta", "delta"]
    assert tier in full[0].tiers
    assert "loader" not in full[0].tiers
