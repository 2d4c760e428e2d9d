"""Has SGLang prepare quantised weights as it would on a GPU. Only the kernels that it calls are doubles.

Its own path for a CPU needs AMX, and compiled kernels. As a plug-in, this also lets a server run block FP8.
"""

import contextlib
import functools
import sys
import types
from unittest import mock

import torch

QUANTIZATION = "sglang.srt.layers.quantization"
SCHEMES = f"{QUANTIZATION}.compressed_tensors.schemes.compressed_tensors"
CAPABILITIES = {"ampere": (8, 0), "hopper": (9, 0), "blackwell": (10, 0)}


def marlin_repack(b_q_weight, perm, size_k, size_n, num_bits):
    """SGLang's own reference. Like the kernel, it reads memory where torch does not see it."""
    from sglang.test.test_marlin_utils import get_weight_perm, marlin_weights

    words, shifts = torch.from_numpy(b_q_weight.numpy().copy()), torch.arange(0, 32, num_bits)
    codes = (words[:, None] >> shifts[:, None]) & (2**num_bits - 1)
    return marlin_weights(codes.reshape(size_k, size_n), size_k, size_n, num_bits, get_weight_perm(num_bits))


def quantize_rows(weight, _, output_q=None, output_s=None):
    scales = weight.float().abs().amax(1, keepdim=True).clamp(1e-10) / 448
    pairs = (output_q, (weight / scales).to(torch.float8_e4m3fn)), (output_s, scales)
    return [made if output is None else output.copy_(made) for output, made in pairs]


def quantize_tensor(weight):
    codes, scale = quantize_rows(weight.reshape(1, -1), None)
    return codes.view(weight.shape), scale[0]


def upcast_from_mxfp(codes, scales, target_dtype, axis):
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    nibbles = torch.stack([codes & 15, codes >> 4], -1).flatten(-2).long()
    factors = torch.exp2(scales.float() - 127).repeat_interleave(32, axis)
    return (torch.cat([values, -values])[nibbles] * factors).to(target_dtype)


def _module(name, **members):
    """Entries for sys.modules: a package that has `members` at every depth of `name`."""
    parts, package = name.split("."), types.ModuleType(name)
    vars(package).update(members, **dict.fromkeys(parts[1:], package))
    return {".".join(parts[: depth + 1]): package for depth in range(len(parts))}


@contextlib.contextmanager
def on(gpu):
    """Ampere repacks FP8 for Marlin, Hopper keeps it as it is, and Blackwell requantises it for DeepGEMM."""
    from sglang.srt.layers.quantization import fp8_utils
    from sglang.srt.model_loader.weight_utils import initialize_dummy_weights

    changes = {
        "torch.cuda.get_device_capability": lambda *_: CAPABILITIES[gpu],
        "torch.cuda.get_device_properties": lambda *_: types.SimpleNamespace(multi_processor_count=4),
        "sglang.srt.model_executor.model_runner.adjust_config_with_unaligned_cpu_tp": lambda config, *_: (
            config
        ),
        # A GPU draws other numbers. Here a scalar's is negative, which SGLang takes for no scale.
        "sglang.srt.model_loader.loader.initialize_dummy_weights": functools.partial(
            initialize_dummy_weights, low=1e-4
        ),
        f"{QUANTIZATION}.fp8._is_cpu": False,
        f"{QUANTIZATION}.fp8._is_cuda": gpu == "ampere",
        f"{QUANTIZATION}.fp8.can_auto_enable_marlin_fp8": lambda: gpu == "ampere",
        f"{QUANTIZATION}.fp8.cutlass_fp8_supported": lambda: gpu != "ampere",
        f"{QUANTIZATION}.fp8.per_token_group_quant_fp8": quantize_rows,
        f"{QUANTIZATION}.fp8.scaled_fp8_quant": quantize_tensor,
        "sglang.kernels.ops.quantization.fp8_kernel.per_token_group_quant_fp8": quantize_rows,
        "sglang.srt.models.deepseek_common.deepseek_weight_loader._is_cuda": True,
    }
    for user in (
        f"{QUANTIZATION}.marlin_utils_fp4",
        f"{QUANTIZATION}.marlin_utils_fp8",
        f"{SCHEMES}_wNa16",
        "sglang.srt.hardware_backend.gpu.quantization.gptq_kernels",
    ):
        changes[f"{user}.gptq_marlin_repack"] = marlin_repack
    packages = _module("triton_kernels.numerics_details.mxfp", upcast_from_mxfp=upcast_from_mxfp)
    if gpu == "blackwell":
        changes |= {
            "sglang.srt.layers.deep_gemm_wrapper.ENABLE_JIT_DEEPGEMM": True,
            "sglang.srt.layers.deep_gemm_wrapper.DEEPGEMM_SCALE_UE8M0": True,
            "sglang.srt.layers.deep_gemm_wrapper.configurer.DEEPGEMM_SCALE_UE8M0": True,
            "sglang.srt.layers.deep_gemm_wrapper.update_deep_gemm_config": lambda *_: None,
            f"{QUANTIZATION}.fp8.Fp8MoEMethod.is_deepgemm_moe_runner_backend_enabled": lambda *_: True,
        }
        packages |= _module(
            "deep_gemm.utils.layout",
            align=lambda size, multiple: size + -size % multiple,
            get_tma_aligned_size=lambda size, _: size,
            get_mn_major_tma_aligned_packed_ue8m0_tensor=(
                fp8_utils._get_mn_major_tma_aligned_packed_ue8m0_tensor_torch_impl
            ),
        )
    with contextlib.ExitStack() as stack:
        for target, value in changes.items():
            stack.enter_context(mock.patch(target, value, create=True))
        for name, package in packages.items():
            stack.callback(sys.modules.pop, name)
            sys.modules[name] = package
        yield


def _in_floats(method, layer, *names):
    from sglang.srt.layers.quantization.fp8_utils import block_quant_dequant

    block = method.quant_config.weight_block_size
    pairs = ((getattr(layer, name), getattr(layer, f"{name}_scale_inv")) for name in names)
    return [block_quant_dequant(codes, scales, block, torch.bfloat16) for codes, scales in pairs]


def _linear(method, layer, x, bias=None):
    return torch.nn.functional.linear(x, *_in_floats(method, layer, "weight"), bias)


def _experts(method, layer, dispatch_output):
    from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput

    x, (weights, chosen, _) = dispatch_output.hidden_states, dispatch_output.topk_output
    first, second = _in_floats(method, layer, "w13_weight", "w2_weight")
    gate, up = torch.einsum("th,tkih->tki", x, first[chosen]).chunk(2, -1)
    each = torch.einsum("tki,tkhi->tkh", torch.nn.functional.silu(gate) * up, second[chosen])
    return StandardCombineInput(hidden_states=(each * weights[..., None]).sum(1).to(x.dtype))


def register():
    from sglang.srt.layers.quantization import fp8

    fp8._is_cpu = False
    fp8.Fp8LinearMethod.apply, fp8.Fp8MoEMethod.apply = _linear, _experts
