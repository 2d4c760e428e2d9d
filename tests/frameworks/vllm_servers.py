"""A real vLLM server on the CPU."""

import sys
from pathlib import Path

from rigs import PROMPT, call, server

OPTIONS = "--enforce-eager --max-model-len 256 --max-num-seqs 8 --kv-cache-memory-bytes 67108864"


def serve(folder, *flags, python=sys.executable, **environment):
    command = [
        python,
        "-m",
        "vllm.entrypoints.openai.api_server",
        "--model",
        folder,
        "--served-model-name",
        "base",
    ]
    command += [*OPTIONS.split(), "--weight-transfer-config", '{"backend": "weightsync"}', *flags]
    if not Path(folder, "tokenizer.json").exists():
        command.append("--skip-tokenizer-init")
    log = Path(f"{folder}.log")
    return server(
        command,
        log,
        VLLM_SERVER_DEV_MODE="1",
        VLLM_CPU_OMP_THREADS_BIND="nobind",
        OMP_NUM_THREADS="1",
        **environment,
    )


def serve_with_probes(folder, *flags, **environment):
    flags += "--worker-extension-cls", "vllm_probes.Probes"
    return serve(
        folder, *flags, PYTHONPATH=str(Path(__file__).parent), VLLM_CPU_SGL_KERNEL="0", **environment
    )


def probe(url, method):
    return call(f"{url}/collective_rpc", {"method": method})["results"][0]


def is_paused(url):
    return call(f"{url}/is_paused")["is_paused"]


def stamp(url):
    return int(call(f"{url}/weight_info")["weight_version"])


def logprobs(url, model):
    request = {"model": model, "prompt": PROMPT, "max_tokens": 1, "prompt_logprobs": 0}
    places = call(f"{url}/v1/completions", request)["choices"][0]["prompt_logprobs"][1:]
    return [place[str(token)]["logprob"] for place, token in zip(places, PROMPT[1:], strict=True)]


def answer(url, model="base", timeout=120):
    request = {"model": model, "prompt": PROMPT, "max_tokens": 12, "temperature": 0, "return_token_ids": True}
    return call(f"{url}/v1/completions", request | {"ignore_eos": True}, timeout)["choices"][0]["token_ids"]
