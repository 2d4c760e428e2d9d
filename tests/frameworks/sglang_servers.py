"""A real SGLang server on the CPU, with a double in place of its compiled kernels."""

import sys
from pathlib import Path

from rigs import call, server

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


def serve(folder, *flags, **environment):
    command = [sys.executable, "-m", "sglang.launch_server", "--model-path", folder, *OPTIONS.split(), *flags]
    return server(command, Path(f"{folder}.log"), "/model_info", **ON_CPU | environment)


def with_plugin(folder, module):
    """The PYTHONPATH under which SGLang loads one of the tests' own plug-ins."""
    (metadata := Path(folder, "probe-1.dist-info")).mkdir()
    (metadata / "METADATA").write_text("Name: probe\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(f"[sglang.srt.plugins]\nprobe = {module}:register\n")
    return f"{ON_CPU['PYTHONPATH']}:{folder}:{Path(__file__).parent}"


def release(url):
    """On the CPU a release frees nothing, so SGLang's checker overwrites the weights."""
    call(f"{url}/flush_cache?timeout=30", {})  # It waits until the server is idle, as a release needs.
    call(f"{url}/release_memory_occupation", {})
    call(f"{url}/weights_checker", {"action": "reset_tensors"})
