"""A real SGLang server on the CPU, with a double in place of its compiled kernels."""

import urllib.error

import pytest

import weightsync
from harness import background
from restartable import Nodes
from rigs import (
    ADAPTERS,
    PROMPT,
    SPEC,
    UNSERVED_ADAPTERS,
    build,
    call,
    distance,
    refusal,
    save,
    step,
    stream,
    with_adapter,
)
from sglang_servers import release, serve, with_plugin
from weightsync import Driver, Publisher, SGLangServer
from weightsync.frameworks.receiver import Settings


def assert_holds(url, folder):
    """SGLang's own checker compares what it holds with what its loader gives."""
    for action in "snapshot", "reset_tensors":
        call(f"{url}/weights_checker", {"action": action})
    call(f"{url}/update_weights_from_disk", {"model_path": folder, "load_format": "auto"})
    assert call(f"{url}/weights_checker", {"action": "compare"})["success"]


def answer(url, **options):
    sampling = {"max_new_tokens": 12, "temperature": 0, "ignore_eos": True}
    return call(f"{url}/generate", {"input_ids": PROMPT, "sampling_params": sampling, **options})[
        "output_ids"
    ]


@pytest.mark.parametrize("kind", ["llama", "qwen3", "qwen3_moe"])
def test_two_ranks_hold_what_their_own_loader_gives(kind, tmp_path):
    trainer, first = build(kind, 1), save(build(kind, 0), tmp_path / "0")
    with (
        weightsync.local(SPEC, nodes=2) as cluster,
        serve(first, "--tp-size", "2", WEIGHTSYNC_SOCKET=cluster.agents[1].socket) as url,
    ):
        driver, answers = Driver(Publisher(trainer), [SGLangServer(url)]), [answer(url)]
        for version, mode in (1, "full"), (2, "delta"):
            step(trainer)
            reports = driver.sync().updated[url]
            assert [(r.version, r.mode, r.verified) for r in reports] == [(version, mode, "memory")] * 2
            assert call(f"{url}/model_info")["weight_version"] == str(version)
            answers.append(answer(url))
            assert_holds(url, saved := save(trainer, tmp_path / str(version)))
            assert answer(url) == answers[-1]
        assert len(set(map(tuple, answers))) == 3

        release(url)
        with pytest.raises(weightsync.SpecError, match="asleep"):
            SGLangServer(url).update(2)
        for tag in "weights", "kv_cache", "cuda_graph":
            call(f"{url}/resume_memory_occupation", {"tags": [tag]})
        assert_holds(url, saved)
        with pytest.raises(urllib.error.HTTPError, match="400"):
            assert_holds(url, first)


def test_a_running_request_holds_no_sync_up_and_the_loader_path_is_right_too(tmp_path):
    trainer, first = build("qwen3", 1), save(build("qwen3", 0), tmp_path / "0")
    # A checkpoint that no longer agrees with the engine sends every update through its loader, as FP8 does.
    with weightsync.local(SPEC), serve(first) as url:
        save(build("qwen3", 2), first)
        driver = Driver(Publisher(trainer), [SGLangServer(url, pause="abort")])
        assert driver.sync().updated[url][0].verified == "loader-input"
        step(trainer)
        sampling = {"max_new_tokens": 240, "ignore_eos": True}
        request = {"input_ids": PROMPT[:4], "sampling_params": sampling, "stream": True}
        with stream(f"{url}/generate", request) as reply:
            reply.readline()
            driver.sync()
            assert b'"abort"' in reply.read()
        assert_holds(url, save(trainer, tmp_path / "2"))


def logprobs(url, **options):
    request = {"input_ids": PROMPT, "sampling_params": {"max_new_tokens": 1}, "return_logprob": True}
    reply = call(f"{url}/generate", request | {"logprob_start_len": 0} | options)
    return [place[0] for place in reply["meta_info"]["input_token_logprobs"][1:]]


def stamp(url):
    return int(call(f"{url}/model_info")["weight_version"])


@pytest.fixture(scope="module")
def with_lora(tmp_path_factory):
    folder = save(build("llama", 0), tmp_path_factory.mktemp("lora") / "base")
    paths = with_plugin(folder, "embedding_probe")
    flags = "--enable-lora --lora-backend torch_native --max-lora-rank 8 --lora-target-modules all"
    with (
        Nodes({"transfer": {"timeout": "3s"}, "lora": {"mode": "Adapter"}}, 2) as nodes,
        serve(folder, *flags.split(), WEIGHTSYNC_SOCKET=nodes.agents[1].socket, PYTHONPATH=paths) as url,
    ):
        yield nodes, url


def drive_adapter(url, trainer):
    return Driver(Publisher(trainer), [SGLangServer(url, pause="abort")], adapter="policy")


def test_an_adapter_is_served_under_its_name_as_if_loaded_from_its_folder(with_lora, tmp_path):
    url, trainer = with_lora[1], with_adapter(build("llama", 0))
    driver, answers = drive_adapter(url, trainer), [answer(url)]
    for name in "first", "second":
        step(trainer, 0.2)
        driver.sync()
        answers.append(answer(url, lora_path="policy"))
        call(f"{url}/load_lora_adapter", {"lora_name": name, "lora_path": save(trainer, tmp_path / name)})
        assert answer(url, lora_path=name) == answers[-1]
    assert len(set(map(tuple, answers))) == 3


def test_an_update_empties_the_cache_of_embeddings(with_lora):
    def cached():
        return call(f"{url}/server_info")["internal_states"][0]["embeddings"]

    answer(url := with_lora[1])
    assert cached() == 1
    drive_adapter(url, with_adapter(build("llama", 0))).sync()
    assert cached() == 0


@pytest.mark.parametrize("options", ADAPTERS, ids=lambda options: next(iter(options)))
def test_an_adapters_options_are_honoured(options, with_lora):
    url, trainer = with_lora[1], with_adapter(build("llama", 0), **options)
    step(trainer, 0.2)
    drive_adapter(url, trainer).sync()
    assert distance(trainer, logprobs(url, lora_path="policy")) < 0.1 < distance(trainer, logprobs(url)) / 3


def test_an_adapter_that_could_not_be_served_is_refused(with_lora):
    for options, cause in [*UNSERVED_ADAPTERS, ({"rank_pattern": {"v_proj": 16}}, "max-lora-rank")]:
        with pytest.raises(weightsync.LayoutError, match=cause):
            drive_adapter(with_lora[1], with_adapter(build("llama", 0), **options)).sync()


def test_a_server_finishes_for_a_trainer_that_falls_silent_in_the_pause(with_lora):
    url, trainer = with_lora[1], with_adapter(build("llama", 0), lora_alpha=8)
    (driver := drive_adapter(url, trainer)).sync()
    step(trainer, 0.2)
    version, (engine,) = driver.publisher.publish().version, driver.engines
    engine.pause()
    engine._order({"min_version": version})
    assert distance(trainer, logprobs(url, lora_path="policy")) < 0.1  # It waits for the end of the pause.
    assert stamp(url) == version
    with pytest.raises(weightsync.Unavailable, match="ended its pause"):
        engine.update(version)


def test_a_failed_update_release_or_resume_is_the_callers_error_and_the_server_lives(with_lora):
    (nodes, url), trainer = with_lora, with_adapter(build("llama", 0), lora_alpha=8)
    (driver := drive_adapter(url, trainer)).sync()
    before = answer(url, lora_path="policy")
    nodes.kill(1)
    with pytest.raises((weightsync.Unavailable, weightsync.Timeout)):
        driver.sync()
    assert answer(url, lora_path="policy") == before
    call(f"{url}/flush_cache?timeout=30", {})
    assert "no agent answers" in refusal(f"{url}/release_memory_occupation", {})
    assert answer(url, lora_path="policy") == before

    nodes.start(1)
    driver.sync()
    release(url)
    nodes.kill(1)
    assert "no agent answers" in refusal(f"{url}/resume_memory_occupation", {})
    waiting = background(answer, url)
    nodes.start(1)
    step(trainer, 0.2)
    version = driver.publisher.publish(will_serve=True).version
    assert not waiting.done()
    with driver.publisher.serving():
        call(f"{url}/resume_memory_occupation", {})
    assert waiting.result() == answer(url)
    assert stamp(url) == version
    assert distance(trainer, logprobs(url, lora_path="policy")) < 0.1


def test_a_server_on_dummy_weights_that_was_released_before_it_joined_is_synced(tmp_path):
    trainer, first = build("qwen3_moe", 1), save(build("qwen3_moe", 0), tmp_path / "0")
    flags = "--load-format dummy --tp-size 2 --ep-size 2 --ep-num-redundant-experts 2"
    with weightsync.local(SPEC), serve(first, *flags.split()) as url:
        release(url)
        SGLangServer(url).join(Settings())
        assert "discarded before it joined" in refusal(f"{url}/resume_memory_occupation", {})
        assert Driver(Publisher(trainer), [SGLangServer(url)]).sync().updated[url][0].verified == "memory"
        assert_holds(url, save(trainer, tmp_path / "1"))


def test_experts_that_move_are_refused(tmp_path):
    model = build("qwen3_moe", 0)
    with (
        weightsync.local(SPEC),
        serve(save(model, tmp_path / "0"), "--tp-size", "2", "--ep-size", "2", "--enable-eplb") as url,
        pytest.raises(weightsync.LayoutError, match="--enable-eplb"),
    ):
        Driver(Publisher(model), [SGLangServer(url)]).sync()


def test_a_server_without_the_plug_in_is_an_error(tmp_path):
    model = build("llama", 0)
    with (
        weightsync.local(SPEC),
        serve(save(model, tmp_path / "0"), SGLANG_PLUGINS="other") as url,
        pytest.raises(weightsync.SpecError, match="plug-in is not attached"),
    ):
        Driver(Publisher(model), [SGLangServer(url)]).sync()
