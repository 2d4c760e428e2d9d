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


def answer(url, model="base", timeout=120):
    request = {"model": model, "prompt": PROMPT, "max_tokens": 12, "temperature": 0, "return_token_ids": True}
    return call(f"{url}/v1/completions", request | {"ignore_eos": True}, timeout)["choices"][0]["token_ids"]
