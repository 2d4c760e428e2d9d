"""Quantised checkpoints as transformers, compressed-tensors and torchao make them, and read them back."""

import re
from types import SimpleNamespace
from typing import NamedTuple

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_dtype, to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize, per_tensor_amax_to_scale
from transformers.integrations.finegrained_fp8 import Fp8Quantize

E4M3, E2M1 = torch.float8_e4m3fn, torch.float4_e2m1fn_x2
E2M1_VALUES = torch.tensor([sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])


class Reference(NamedTuple):
    config: dict
    outputs: object
    """From a weight, and all that share its global scale, to its tensors by suffix."""
    multiple: int = 1
    stacks: bool = True
    """Whether it holds fused experts."""

    def quantize(self, state, dtype=torch.bfloat16, kept="lm_head|embed|norm|bias|gate\\.weight|router"):
        floats = {name: tensor.detach().to(dtype) for name, tensor in state.items()}
        made = {}
        for name, weight in floats.items():
            if weight.ndim < 2 or re.search(kept, name):
                made[name] = weight.clone()
                continue
            fused = [other for key, other in floats.items() if _fused(key) == _fused(name)]
            matrices = [self.outputs(matrix, fused) for matrix in weight.reshape(-1, *weight.shape[-2:])]
            for suffix, first in matrices[0].items():
                stacked = torch.stack([each[suffix] for each in matrices])
                made[name + suffix] = stacked.reshape(weight.shape[:-2] + first.shape)
        return made


def _fused(name):
    return re.sub(r"\b(gate|up)_proj", "gate_up", re.sub(r"\b[qkv]_proj", "qkv", name))


def in_blocks(weight, block):
    """By block row, block column, and then the block's own two axes. Zeros fill the last blocks."""
    (rows, columns), (high, wide) = weight.shape, (block[0] or weight.shape[0], block[1] or weight.shape[1])
    padded = torch.nn.functional.pad(weight, (0, -columns % wide, 0, -rows % high))
    return padded.unflatten(1, (-1, wide)).unflatten(0, (-1, high)).transpose(1, 2)


def from_blocks(blocks, shape):
    return blocks.transpose(1, 2).flatten(2).flatten(0, 1)[: shape[0], : shape[1]]


def by_transformers(block, method="fp8", scale_fmt="float"):
    def outputs(weight, _):
        blocks = in_blocks(weight, block or (0, 0))
        settings = SimpleNamespace(weight_block_size=blocks.shape[2:], scale_fmt=scale_fmt)
        padded = from_blocks(blocks, (None, None))  # It takes only whole blocks.
        made = Fp8Quantize(SimpleNamespace(quantization_config=settings)).convert({"w": padded})
        codes, scales = made["w"][: len(weight), : weight.shape[1]], made["w_scale_inv"]
        if block is None:
            return {"": codes, "_scale": scales.reshape(())}
        return {"": codes, "_scale_inv": scales.view(torch.uint8) if method == "mxfp8" else scales.float()}

    config = {"quant_method": method, "activation_scheme": "dynamic", "weight_block_size": block}
    return Reference(config | {"scale_fmt": scale_fmt}, outputs, 32 if method == "mxfp8" else 1, bool(block))


def by_compressed_tensors(packing, multiple=1, stacks=True, **weights):
    group = {"targets": ["Linear"], "format": packing, "weights": {"symmetric": True, **weights}}
    scheme = QuantizationScheme.model_validate(group)
    settings = scheme.weights

    def outputs(weight, fused):
        state = {"weight": weight}
        if settings.strategy == "tensor_group":
            everything = torch.cat([each.flatten() for each in fused])
            state["weight_global_scale"] = generate_gparam(*everything.aminmax())
        block = settings.block_structure or (settings.strategy != "tensor", settings.group_size or 0)
        low, high = in_blocks(weight, block).flatten(2).aminmax(dim=2)
        scale, _ = calculate_qparams(low, high, settings, state.get("weight_global_scale"))
        state["weight_scale"] = (scale[0] if settings.strategy == "tensor" else scale).to(weight.dtype)
        made = BaseCompressor.get_value_from_registry(packing).compress(state, scheme)
        return {name.removeprefix("weight"): tensor for name, tensor in made.items()}

    config = {"quant_method": "compressed-tensors", "format": packing, "quantization_status": "compressed"}
    config |= {"config_groups": {"group_0": group}, "ignore": ["lm_head", "re:.*mlp.gate$"]}
    return Reference(config, outputs, multiple, stacks)


def by_torchao_mx(config, element, mode, codes="", scales="_scale"):
    def outputs(weight, _):
        exponents, packed = to_mx(weight.contiguous(), element, 32, ScaleCalculationMode[mode])
        packed = packed if element == E4M3 else packed.view(torch.uint8)
        return {codes: packed, scales: exponents.view(torch.uint8).view(len(weight), -1)}

    return Reference(config, outputs, 32)


def _gpt_oss(weight, fused):
    made = by_torchao_mx({}, E2M1, "RCEIL").outputs(weight.T, fused)
    return {"_blocks": made[""].unflatten(1, (-1, 16)), "_scales": made["_scale"]}


def _modelopt_nvfp4(weight, fused):
    whole = per_tensor_amax_to_scale(torch.stack([each.abs().max() for each in fused]).max())
    scales, codes = nvfp4_quantize(weight.contiguous(), 16, whole)
    return {"": codes.view(torch.uint8), "_scale": scales, "_scale_2": whole}


FP8, FP4, INT4 = ({"num_bits": bits, "type": kind} for bits, kind in [(8, "float"), (4, "float"), (4, "int")])
MX = {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
NV = {"strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn"}
FORMATS = {
    "fp8 block": by_transformers([128, 128]),
    "fp8 small block": by_transformers([16, 24]),
    "fp8 ue8m0": by_transformers([32, 32], scale_fmt="ue8m0"),
    "fp8 tensor": by_transformers(None),
    "mxfp8": by_transformers([1, 32], "mxfp8", "ue8m0"),
    "ct fp8 block": by_compressed_tensors(
        "float-quantized", **FP8, strategy="block", block_structure=[32, 16]
    ),
    "ct fp8 channel": by_compressed_tensors("float-quantized", **FP8, strategy="channel"),
    "ct fp8 tensor": by_compressed_tensors("float-quantized", 1, False, **FP8, strategy="tensor"),
    "ct mxfp8": by_compressed_tensors("mxfp8-quantized", 32, **FP8, **MX),
    "int4": by_compressed_tensors("pack-quantized", 32, False, **INT4, strategy="group", group_size=32),
    "int4 channel": by_compressed_tensors("pack-quantized", 8, False, **INT4, strategy="channel"),
    "mxfp4": by_compressed_tensors("mxfp4-pack-quantized", 32, **FP4, **MX),
    "nvfp4": by_compressed_tensors("nvfp4-pack-quantized", 16, False, **FP4, **NV),
    "gpt-oss": Reference({"quant_method": "mxfp4"}, _gpt_oss, 32),
    "modelopt mxfp8": by_torchao_mx({"quant_method": "modelopt", "quant_algo": "MXFP8"}, E4M3, "RCEIL"),
    "modelopt nvfp4": Reference(
        {"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4"}, _modelopt_nvfp4, 16, False
    ),
}


def dequantize(made, block, dtype=torch.bfloat16):
    """One matrix's floats, from its tensors by suffix."""
    if "_blocks" in made:
        return dequantize({"": made["_blocks"].flatten(1), "_scale": made["_scales"]}, block, dtype).T
    codes = made.get("_packed", made.get(""))
    scales = made.get("_scale", made.get("_scale_inv"))
    if scales.dtype == torch.uint8:
        return to_dtype(codes, scales, E4M3 if codes.dtype == E4M3 else E2M1, 32, dtype)
    if codes.dtype == torch.int32:
        codes = ((codes[..., None] >> torch.arange(0, 32, 4) & 15) - 8).flatten(1)
    elif codes.dtype == torch.uint8:
        codes = E2M1_VALUES[torch.stack([codes & 15, codes >> 4], 2).flatten(1).long()]
    scales = scales.float() * made.get("_scale_2", 1) / made.get("_global_scale", 1)
    return from_blocks(in_blocks(codes.float(), block) * scales[..., None, None], codes.shape).to(dtype)
