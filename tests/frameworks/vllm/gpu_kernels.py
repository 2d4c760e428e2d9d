"""Makes vLLM choose a GPU's kernels on a CPU. Their code for after loading is real, apart from one double."""

import pytest
import torch

EXPERTS = {"hopper": "triton", "marlin": "marlin"}


def marlin_repack_double(codes, size_k, size_n, num_bits, *_):
    """As the CUDA kernel, it makes tiles and splits up words, though in another order."""
    mixed = (
        codes.flip(1) & 0x00FF00FF | codes & ~0x00FF00FF
        if num_bits == 8
        else codes.flip(1) & 0x0F0F0F0F | codes & ~0x0F0F0F0F
    )
    return mixed.reshape(size_k // 16, -1, size_n).transpose(1, 2).reshape(size_k // 16, -1).contiguous()


def choose(state, kernels):
    from vllm.model_executor.kernels import linear
    from vllm.model_executor.layers.fused_moe.experts.marlin_moe import MarlinExpertsBase
    from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
    from vllm.model_executor.layers.quantization.utils import marlin_utils
    from vllm.platforms import PlatformEnum

    patch = state["kernels"] = pytest.MonkeyPatch()
    marlin = kernels == "marlin"
    choices = {
        "FP8_BLOCK_": linear.MarlinFP8ScaledMMLinearKernel if marlin else linear.TritonFp8BlockScaledMMKernel,
        "FP8_": linear.MarlinFP8ScaledMMLinearKernel if marlin else linear.CutlassFP8ScaledMMLinearKernel,
        "MXFP8_": linear.MarlinMxfp8LinearKernel,
        "MXFP4_": linear.MarlinMxFp4LinearKernel,
        "NVFP4_": linear.MarlinNvFp4LinearKernel,
        "": linear.MarlinLinearKernel,
    }
    for name, kernel in choices.items():
        patch.setitem(getattr(linear, f"_POSSIBLE_{name}KERNELS"), PlatformEnum.CPU, [kernel])
        for check in "is_supported", "can_implement":
            patch.setattr(kernel, check, classmethod(lambda *_, **__: (True, None)), raising=False)
    for experts in MarlinExpertsBase, TritonExperts:
        for check in "_supports_current_device", "_supports_quant_scheme":
            patch.setattr(experts, check, staticmethod(lambda *_: True))
    patch.setattr(marlin_utils, "num_compute_units", lambda _: 4)
    patch.setattr(torch.ops._C, "gptq_marlin_repack", marlin_repack_double, raising=False)


def undo(state):
    state.pop("kernels").undo()
