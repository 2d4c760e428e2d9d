"""The families that people train, in a real SGLang server. Not all can generate without its kernels."""

import pytest

import families
import weightsync
from rigs import PROMPT, SPEC, call, step
from sglang_servers import release, serve, with_plugin
from weightsync import Driver, Publisher, SGLangServer, cli

TWO = "--tp-size", "2"
# On a CPU, drafts and gpt-oss need intel_amx. Its kernels are doubles, so those servers cannot generate.
MTP = "--speculative-algorithm", "NEXTN", "--speculative-draft-attention-backend", "intel_amx"
GPT_OSS = "--attention-backend", "intel_amx", "--moe-runner-backend", "triton"
TABLE = "axis_map"  # A constant of Qwen3.5's. SGLang's checker would scramble it, and no loader writes it.


def holdings(url):
    """Digests and addresses, by rank, model and key. Model 1 is the draft."""
    ranks = call(f"{url}/server_info")["internal_states"][0]["holdings"]
    pairs = {f"{rank}:{key}": pair for rank, own in enumerate(ranks) for key, pair in own.items()}
    return [{key: pair[which] for key, pair in pairs.items()} for which in (0, 1)]


def logprobs(url):
    """Of the prompt, and of the tokens that it decodes."""
    sampling = {"max_new_tokens": 8, "temperature": 0, "ignore_eos": True}
    request = {
        "input_ids": PROMPT,
        "sampling_params": sampling,
        "return_logprob": True,
        "logprob_start_len": 0,
    }
    reply = call(f"{url}/generate", request)["meta_info"]
    return reply["input_token_logprobs"][1:], reply["output_token_logprobs"]


def sync_twice(url, trainer):
    with Publisher(trainer) as publisher:
        driver = Driver(publisher, [SGLangServer(url)])
        for mode in "full", "delta":
            step(trainer)
            assert {(report.mode, report.verified) for report in driver.sync().updated[url]} == {
                (mode, "memory")
            }
        awake = holdings(url)
        release(url)
        call(f"{url}/resume_memory_occupation", {})
        assert holdings(url) == awake


@pytest.mark.parametrize(("family", "flags"), [("deepseek_v3", TWO), ("glm4_moe", ()), ("gemma3", ())])
def test_prefill_and_decode_equal_a_fresh_servers(family, flags, tmp_path):
    trainer, mtp = families.build(family, 1), families.mtp_layer(family, 2)
    first = families.publish(families.build(family, 0), mtp, tmp_path / "0")
    paths = with_plugin(first, "holdings_probe")
    with weightsync.local(SPEC), serve(first, *flags, PYTHONPATH=paths) as url:
        before, addresses = logprobs(url), holdings(url)[1]
        sync_twice(url, trainer)
        after, held = logprobs(url), holdings(url)
        assert held[1] == addresses
        assert cli.main(["push", first, "--sglang", url]) == 0  # It has the MTP layer, and no draft runs.
        assert logprobs(url) == before != after
    with serve(families.publish(trainer, mtp, tmp_path / "1"), *flags, PYTHONPATH=paths) as fresh:
        assert logprobs(fresh) == after
        assert holdings(fresh)[0] == held[0]


def assert_holds(url, folder):
    held = holdings(url)[0]
    call(f"{url}/weights_checker", {"action": "reset_tensors", "skip_tensor_list": [TABLE]})
    assert holdings(url)[0] != held
    assert call(f"{url}/update_weights_from_disk", {"model_path": folder, "load_format": "auto"})["success"]
    assert holdings(url)[0] == held


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("deepseek_v3", MTP),
        ("glm4_moe", MTP),
        ("qwen3_5", TWO + MTP),
        ("gpt_oss", TWO + GPT_OSS),
    ],
)
def test_a_family_and_its_draft_hold_what_their_own_loader_gives(family, flags, tmp_path):
    trainer, mtp = families.build(family, 1), families.mtp_layer(family, 2)
    first = families.publish(families.build(family, 0), mtp, tmp_path / "0")
    paths = with_plugin(first, "holdings_probe")
    with weightsync.local(SPEC) as cluster, serve(first, *flags, PYTHONPATH=paths) as url:
        started, addresses = holdings(url)
        sync_twice(url, trainer)
        assert holdings(url)[1] == addresses
        assert all(digest == started[key] for key, digest in holdings(url)[0].items() if TABLE in key)
        assert_holds(url, families.publish(trainer, mtp, tmp_path / "1"))
        if mtp:
            pushed = families.publish(trainer, mtp := families.mtp_layer(family, 3), tmp_path / "2")
            assert cli.main(["push", pushed, "--sglang", url]) == 0
            assert_holds(url, pushed)
        if family == "qwen3_5":
            cluster.configure({"default": families.WITHOUT_TOWER})
            with Publisher(families.step_text_only(trainer, pushed)) as publisher:
                Driver(publisher, [SGLangServer(url)]).sync()
            assert_holds(url, families.publish(trainer, mtp, tmp_path / "3"))
