"""A real SGLang server on the CPU, with a double in place of its compiled kernels."""

import sys
import urllib.error
from pathlib import Path

import pytest

import weightsync
from rigs import PROMPT, SPEC, build, call, save, server, step, stream, with_adapter
from weightsync import Driver, Publisher, SGLangServer

OPTIONS = (
    "--device cpu --attention-backend torch_native --skip-tokenizer-init --skip-server-warmup "
    "--max-total-tokens 512 --disable-overlap-schedule"
)
ON_CPU = {
    "PYTHONPATH": str(Path(__file__).with_name("kernels_double")),
    "SGLANG_CPU_OMP_THREADS_BIND": "0|0",
    "SGLANG_CUDA_COREDUMP_BEFORE_CRASH": "0",
    "SGLANG_PYSPY_DUMP_BEFORE_CRASH": "0",
    "SGLANG_NCCL_SO_PATH": "absent.so",
    "SGLANG_USE_CPU_ENGINE": "1",
}


def serve(folder, *flags, **environment):
    command = [sys.executable, "-m", "sglang.launch_server", "--model-path", folder, *OPTIONS.split(), *flags]
    return server(command, Path(f"{folder}.log"), "/model_info", **ON_CPU, **environment)


def assert_holds(url, folder):
    """SGLang's own checker compares what it holds with what its loader gives."""
    for action in "snapshot", "reset_tensors":
        call(f"{url}/weights_checker", {"action": action})
    call(f"{url}/update_weights_from_disk", {"model_path": folder})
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

        # On the CPU a release frees nothing, so SGLang's checker overwrites the weights.
        call(f"{url}/flush_cache?timeout=30", {})  # It waits until the server is idle, as a release needs.
        call(f"{url}/release_memory_occupation", {"tags": ["weights", "kv_cache"]})
        call(f"{url}/weights_checker", {"action": "reset_tensors"})
        with pytest.raises(weightsync.SpecError, match="asleep"):
            SGLangServer(url).update(2)
        for tag in "weights", "kv_cache":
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


def test_an_adapter_is_served_under_its_name_as_if_loaded_from_its_folder(tmp_path):
    base = build("llama", 0)
    folder, trainer = save(base, tmp_path / "base"), with_adapter(base)
    flags = "--enable-lora --lora-backend torch_native --max-lora-rank 8 --lora-target-modules all"
    with weightsync.local(SPEC | {"lora": {"mode": "Adapter"}}), serve(folder, *flags.split()) as url:
        driver = Driver(Publisher(trainer), [SGLangServer(url, pause="abort")], adapter="policy")
        answers = [answer(url)]
        for name in "first", "second":
            step(trainer, 0.2)
            driver.sync()
            answers.append(answer(url, lora_path="policy"))
            call(f"{url}/load_lora_adapter", {"lora_name": name, "lora_path": save(trainer, tmp_path / name)})
            assert answer(url, lora_path=name) == answers[-1]
        assert len(set(map(tuple, answers))) == 3


def test_a_server_without_the_plug_in_is_an_error(tmp_path):
    model = build("llama", 0)
    with (
        weightsync.local(SPEC),
        serve(save(model, tmp_path / "0"), SGLANG_PLUGINS="other") as url,
        pytest.raises(weightsync.SpecError, match="plug-in is not attached"),
    ):
        Driver(Publisher(model), [SGLangServer(url)]).sync()
