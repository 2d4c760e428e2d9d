"""The families that people train, in a real SGLang server. Not all can generate without its kernels."""

import pytest

import families
import weightsync
from rigs import SPEC, call, step
from sglang_servers import MTP, TABLE, assert_holds, holdings, logprobs, release, serve, with_plugin
from weightsync import Driver, Publisher, SGLangServer, cli

TWO = "--tp-size", "2"
GPT_OSS = "--attention-backend", "intel_amx", "--moe-runner-backend", "triton"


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
