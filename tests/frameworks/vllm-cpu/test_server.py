"""A real vLLM server, driven over HTTP."""

import time

import pytest

import weightsync
from rigs import ADAPTERS, SPEC, UNSERVED_ADAPTERS, answering, build, call, distance, save, step, with_adapter
from vllm_servers import answer, is_paused, logprobs, probe, serve, serve_with_probes, stamp
from weightsync import Driver, Publisher, VLLMServer, cli
from weightsync.frameworks.faults import PAUSE_SECONDS


def share(model, rank):
    """The bytes that one of two ranks holds. Both have the one KV head, and the vocabulary is cut at 512."""

    def own(name, parameter):
        if "embed_tokens" in name or "lm_head" in name:
            return parameter.split(512)[rank].nbytes
        whole = parameter.ndim == 1 or name.endswith(("k_proj.weight", "v_proj.weight", "gate.weight"))
        return parameter.nbytes // (1 if whole else 2)

    return sum(own(*each) for each in model.named_parameters())


# How vLLM repacks a dense model's matrices depends on the CPU. It always rearranges experts.
@pytest.mark.parametrize("kind", ["qwen3", "qwen3_moe"])
def test_answers_become_a_fresh_servers_and_a_failed_engine_stays_paused(kind, tmp_path):
    trainer, flags = build(kind, 1), ("--tensor-parallel-size", "2")
    with weightsync.local(SPEC, nodes=2) as cluster:
        with serve(
            save(build(kind, 0), tmp_path / "old"), *flags, WEIGHTSYNC_SOCKET=cluster.agents[1].socket
        ) as url:
            answers = [answer(url)]
            driver = Driver(Publisher(trainer), [VLLMServer(url)])
            for version, mode in (1, "full"), (2, "delta"):
                step(trainer)
                reports = driver.sync(version).updated[url]
                assert [(report.version, report.mode) for report in reports] == [(version, mode)] * 2
                for rank, report in enumerate(reports):
                    assert "loader" not in report.tiers
                    assert ("arranged" in report.tiers) == (kind == "qwen3_moe")
                    assert sum(tier.bytes for tier in report.tiers.values()) == share(trainer, rank)
                    assert report.wire_bytes <= share(trainer, rank) * 1.01, "with the frames' headers"
                assert call(f"{url}/weight_info") == {"weight_version": str(version)}
                assert call(f"{url}/is_paused") == {"is_paused": False}
                answers.append(answer(url))
            assert len(set(map(tuple, answers))) == 3

            # On the CPU vLLM's own sleep frees nothing, and the hooks around it still run.
            call(f"{url}/sleep?level=2", {})
            with pytest.raises(weightsync.SpecError, match=f"{url} did not reach version 3.*asleep"):
                driver.sync()
            call(f"{url}/wake_up?tags=weights", {})
            assert call(f"{url}/is_paused") == {"is_paused": True}
            assert call(f"{url}/weight_info") == {"weight_version": "2"}
            assert "wake" in driver.sync().updated[url][0].seconds
            assert call(f"{url}/is_paused") == {"is_paused": True}, "its KV cache is still asleep"
            call(f"{url}/wake_up?tags=kv_cache", {})
            assert answer(url) == answers[-1]

            narrower = build(kind, 1, intermediate_size=128, moe_intermediate_size=32)
            with pytest.raises(weightsync.LayoutError, match="started from the same model"):
                Driver(Publisher(narrower), [VLLMServer(url)]).sync()
            driver = Driver(Publisher(trainer), [VLLMServer(url)])
            with answering(lambda: answer(url)) as served:
                for _ in range(3):
                    driver.sync()
            assert set(map(tuple, served)) == {tuple(answers[-1])}

            driver.publisher.close()
            for folder, expected in ("old", answers[0]), (save(trainer, tmp_path / "new"), answers[-1]):
                assert cli.main(["push", str(tmp_path / folder), "--vllm", url]) == 0
                assert answer(url) == expected
        with serve(str(tmp_path / "new"), *flags) as fresh:
            assert answer(fresh) == answers[-1]


ADAPTER_SPEC = SPEC | {"lora": {"mode": "Adapter"}}


@pytest.fixture(scope="module")
def with_lora(tmp_path_factory):
    folder = save(build("llama", 0), tmp_path_factory.mktemp("lora") / "base")
    with (
        weightsync.local(ADAPTER_SPEC) as cluster,
        serve_with_probes(folder, "--enable-lora", VLLM_ALLOW_RUNTIME_LORA_UPDATING="1") as url,
    ):
        yield cluster, folder, url


def sync_adapter(url, trainer):
    with Publisher(trainer) as publisher:
        return Driver(publisher, [VLLMServer(url)], adapter="policy").sync()


def test_an_adapter_is_served_under_its_name_as_if_loaded_from_its_folder(with_lora, tmp_path):
    (_, folder, url), trainer = with_lora, with_adapter(build("llama", 0))
    driver, answers = Driver(Publisher(trainer), [VLLMServer(url)], adapter="policy"), [answer(url)]
    for version in 1, 2:
        step(trainer, 0.2)
        driver.sync()
        answers.append(answer(url, "policy"))
        saved = {"lora_name": f"saved{version}", "lora_path": save(trainer, tmp_path / f"saved{version}")}
        call(f"{url}/v1/load_lora_adapter", saved)
        assert answer(url, saved["lora_name"]) == answers[-1]
    assert len(set(map(tuple, answers))) == 3
    assert answer(url) == answers[0]

    with pytest.raises(weightsync.LayoutError, match=r"max_lora_rank.*Sync again"):
        sync_adapter(url, with_adapter(build("llama", 0), rank=32))
    VLLMServer(url).pause()
    time.sleep(PAUSE_SECONDS + 1)
    assert (is_paused(url), stamp(url)) == (True, 2), "a half-written engine does not resume by itself"
    push = ["push", str(tmp_path / "saved1"), "--base", folder, "--vllm", url, "--adapter-name", "policy"]
    assert cli.main(push) == 0
    assert answer(url, "policy") == answers[1]


@pytest.mark.parametrize("scope", ["Adapter", "All"])
def test_with_an_adapter_a_server_sleeps_wakes_and_is_audited(scope, with_lora):
    (cluster, _, url), trainer = with_lora, with_adapter(build("llama", 0), lora_alpha=8)
    checker = {"audit": "Periodic", "auditEvery": 1, "scope": scope}
    cluster.configure({"default": ADAPTER_SPEC | {"checker": checker}})
    with Publisher(trainer) as publisher:
        driver = Driver(publisher, [VLLMServer(url)], adapter="policy")
        for driven in None, True, False:
            step(trainer, 0.2)
            if driven is not None:
                call(f"{url}/sleep?level=2", {})
                probe(url, "discard_weights")
                call(f"{url}/wake_up?tags=weights", {})
            if driven is False:
                version = publisher.publish().version
            else:
                (report,) = driver.sync().updated[url]
                version = report.version
                assert report.audit.result == ("passed" if scope == "All" else "skipped")
            with publisher.serving():
                call(f"{url}/wake_up", {})
            assert stamp(url) == version
            assert distance(trainer, logprobs(url, "policy")) < 0.1
    cluster.configure({"default": ADAPTER_SPEC})


def test_an_adapter_for_a_layer_that_the_model_lacks_is_refused(with_lora):
    cluster, _, url = with_lora
    model = build("llama", 0)
    model.other = build("llama", 0, num_hidden_layers=1).model.layers
    unsynced = {"exclude": ["other.*_proj.weight", "other.*norm.weight"]}
    cluster.configure({"default": ADAPTER_SPEC | {"transfer": SPEC["transfer"] | unsynced}})
    with pytest.raises(weightsync.LayoutError, match=r"has no other\.0, so it would not apply"):
        sync_adapter(url, with_adapter(model))
    cluster.configure({"default": ADAPTER_SPEC})


def test_an_adapters_options_are_honoured_or_refused(with_lora):
    url = with_lora[2]
    for options, cause in UNSERVED_ADAPTERS:
        with pytest.raises(weightsync.LayoutError, match=cause):
            sync_adapter(url, with_adapter(build("llama", 0), **options))
    for options in ADAPTERS:
        step(trainer := with_adapter(build("llama", 0), **options), 0.2)
        sync_adapter(url, trainer)
        assert (
            distance(trainer, logprobs(url, "policy")) < 0.1 < distance(trainer, logprobs(url, "base")) / 3
        ), options
