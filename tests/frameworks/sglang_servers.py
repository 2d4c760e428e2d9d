"""A real SGLang server on the CPU, with a double in place of its compiled kernels."""

import sys
from pathlib import Path

from rigs import PROMPT, call, server

OPTIONS = (
    "--device cpu --attention-backend torch_native --skip-tokenizer-init --skip-server-warmup "
    "--max-total-tokens 512 --disable-overlap-schedule"
)
ON_CPU = {
    "PYTHONPATH": str(Path(__file__).parent / "sglang" / "kernels_double"),
    "SGLANG_CPU_OMP_THREADS_BIND": "0|0",
    "SGLANG_CUDA_COREDUMP_BEFORE_CRASH": "0",
    "SGLANG_PYSPY_DUMP_BEFORE_CRASH": "0",
    "SGLANG_NCCL_SO_PATH": "absent.so",
    "SGLANG_USE_CPU_ENGINE": "1",
}
# On a CPU, drafts and gpt-oss need intel_amx. Its kernels are doubles, so those servers cannot generate.
MTP = "--speculative-algorithm", "NEXTN", "--speculative-draft-attention-backend", "intel_amx"
TABLE = "axis_map"  # A constant of Qwen3.5's. SGLang's checker would scramble it, and no loader writes it.


def serve(folder, *flags, python=sys.executable, **environment):
    command = [python, "-m", "sglang.launch_server", "--model-path", folder, *OPTIONS.split(), *flags]
    return server(command, Path(f"{folder}.log"), "/model_info", **ON_CPU | environment)


def with_plugin(folder, *modules):
    """The PYTHONPATH under which SGLang loads some of the tests' own plug-ins."""
    (metadata := Path(folder, "probe-1.dist-info")).mkdir()
    (metadata / "METADATA").write_text("Name: probe\nVersion: 1\n")
    entries = "".join(f"{module} = {module}:register\n" for module in modules)
    (metadata / "entry_points.txt").write_text(f"[sglang.srt.plugins]\n{entries}")
    return f"{ON_CPU['PYTHONPATH']}:{folder}:{Path(__file__).parent}"


def holdings(url):
    """Digests and addresses, by rank, model and key. Model 1 is the draft."""
    ranks = call(f"{url}/server_info")["internal_states"][0]["holdings"]
    pairs = {f"{rank}:{key}": pair for rank, own in enumerate(ranks) for key, pair in own.items()}
    return [{key: pair[which] for key, pair in pairs.items()} for which in (0, 1)]


def assert_holds(url, folder):
    held = holdings(url)[0]
    call(f"{url}/weights_checker", {"action": "reset_tensors", "skip_tensor_list": [TABLE]})
    assert holdings(url)[0] != held
    assert call(f"{url}/update_weights_from_disk", {"model_path": folder, "load_format": "auto"})["success"]
    assert holdings(url)[0] == held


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


def release(url, **request):
    """On the CPU a release frees nothing, so SGLang's checker overwrites the weights."""
    call(f"{url}/flush_cache?timeout=30", {})  # It waits until the server is idle, as a release needs.
    call(f"{url}/release_memory_occupation", request)
    call(f"{url}/weights_checker", {"action": "reset_tensors"})
