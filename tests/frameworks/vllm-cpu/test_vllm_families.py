"""The families that people train, in a real vLLM server. Decoding has weights of its own under MLA."""

import base64
import io

import PIL.Image
import pytest

import families
import weightsync
from rigs import PROMPT, SPEC, call, step
from vllm_servers import probe, serve, serve_with_probes
from weightsync import Driver, Publisher, VLLMServer, cli

MTP = "--speculative-config", '{"method": "mtp", "num_speculative_tokens": 1}'


def logprobs(url):
    """Of the prompt, and of the tokens that it decodes."""
    request = {"model": "base", "prompt": PROMPT, "max_tokens": 8, "temperature": 0, "ignore_eos": True}
    request |= {"prompt_logprobs": 0, "logprobs": 0, "return_tokens_as_token_ids": True}
    (reply,) = call(f"{url}/v1/completions", request)["choices"]
    places = zip(reply["prompt_logprobs"][1:], PROMPT[1:], strict=True)
    return [place[str(token)]["logprob"] for place, token in places], reply["logprobs"]["token_logprobs"]


def logprobs_after_an_image(url):
    PIL.Image.radial_gradient("L").convert("RGB").save(file := io.BytesIO(), "PNG")
    image = {"url": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"}
    request = {"model": "base", "max_tokens": 8, "temperature": 0, "ignore_eos": True, "logprobs": True}
    request["messages"] = [{"role": "user", "content": [{"type": "image_url", "image_url": image}]}]
    (reply,) = call(f"{url}/v1/chat/completions", request)["choices"]
    return [place["logprob"] for place in reply["logprobs"]["content"]]


def sync_twice(url, trainer):
    with Publisher(trainer) as publisher:
        driver = Driver(publisher, [VLLMServer(url)])
        for mode in "full", "delta":
            step(trainer)
            reports = driver.sync().updated[url]
            assert {report.mode for report in reports} == {mode}


def sync_text_only(url, folder, cluster):
    with Publisher(families.text_only(folder)) as publisher:
        driver = Driver(publisher, [VLLMServer(url)])
        with pytest.raises(weightsync.LayoutError, match=r"add model\.visual\.\* to spec"):
            driver.sync()
        cluster.configure({"default": families.WITHOUT_TOWER})
        driver.sync()


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_5", "gpt_oss", "gemma3"])
def test_prefill_and_decode_equal_a_fresh_servers(family, tmp_path):
    trainer, mtp = families.build(family, 1), families.mtp_layer(family, 2)
    first = families.publish(families.build(family, 0), mtp, tmp_path / "0")
    asks = [logprobs, logprobs_after_an_image] if hasattr(trainer.config, "vision_config") else [logprobs]
    with weightsync.local(SPEC) as cluster, serve(first) as url:
        before = [ask(url) for ask in asks]
        sync_twice(url, trainer)
        after, trained = [ask(url) for ask in asks], families.publish(trainer, mtp, tmp_path / "1")
        assert cli.main(["push", first, "--vllm", url]) == 0  # It has any MTP layer, and no draft runs.
        for ask, old, new in zip(asks, before, after, strict=True):
            assert ask(url) == old != new
        if family == "qwen3_5":
            sync_text_only(url, trained, cluster)
            assert logprobs(url) == after[0]
            assert logprobs_after_an_image(url) not in (before[1], after[1])
    with serve(trained) as fresh:
        assert [ask(fresh) for ask in asks] == after


def test_an_mtp_layer_is_kept_or_updated(tmp_path):
    trainer, mtp = families.build("glm4_moe", 1), families.mtp_layer("glm4_moe", 2)
    first = families.publish(families.build("glm4_moe", 0), mtp, tmp_path / "0")
    with weightsync.local(SPEC), serve_with_probes(first, *MTP) as url:
        draft = probe(url, "digest_of_draft")
        sync_twice(url, trainer)
        assert probe(url, "digest_of_draft") == draft
        after = logprobs(url)
        pushed = families.publish(trainer, families.mtp_layer("glm4_moe", 3), tmp_path / "1")
        assert cli.main(["push", pushed, "--vllm", url]) == 0
        updated = logprobs(url), probe(url, "digest_of_draft")
    with serve_with_probes(pushed, *MTP) as fresh:
        assert (logprobs(fresh), probe(fresh, "digest_of_draft")) == updated
        assert logprobs(fresh)[0] == after[0]
        assert updated[1] != draft
