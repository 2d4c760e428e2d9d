"""Block-FP8 layers for the demo's engines. They quantise in plain torch, in which WeightSync has no part."""

from typing import Any

import torch
from torch import nn

BLOCK = 128
CONFIG = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK]}
_LARGEST = torch.finfo(torch.float8_e4m3fn).max


def quantize(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """A matrix's codes, and the scale of each block, by the rule that transformers has."""
    rows, columns = weight.shape
    padded = nn.functional.pad(weight.float(), (0, -columns % BLOCK, 0, -rows % BLOCK))
    blocks = padded.view(-1, BLOCK, padded.shape[1] // BLOCK, BLOCK)
    amax = blocks.abs().amax((1, 3), keepdim=True)
    factors = torch.where(amax > 0, _LARGEST / amax, 1)
    codes = (blocks * factors).clamp_(-_LARGEST, _LARGEST).view_as(padded)[:rows, :columns]
    return codes.to(torch.float8_e4m3fn).contiguous(), factors.reciprocal()[:, 0, :, 0]


def dequantize(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    # torch converts FP8 slowly on a CPU. Moved into a float16, a code's bits are a 256th of its value.
    halves = codes.view(torch.int8).short().bitwise_left_shift_(7).bitwise_and_(~0x4000).view(torch.float16)
    values, wide = halves.float(), (256 * scales).repeat_interleave(BLOCK, 1)[:, : codes.shape[1]]
    for rows, scale in zip(values.split(BLOCK), wide, strict=True):
        rows.mul_(scale)
    return values


class Linear(nn.Module):
    """It holds only codes and scales. A CPU has no FP8 product, so each call turns them into floats."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self._transposed = not isinstance(layer, nn.Linear)
        codes, scales = quantize(layer.weight.detach())
        self.weight = nn.Parameter(codes, requires_grad=False)
        self.weight_scale_inv = nn.Parameter(scales, requires_grad=False)
        self.bias = layer.bias

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        weight = dequantize(self.weight, self.weight_scale_inv).to(inputs.dtype)
        return nn.functional.linear(inputs, weight.T if self._transposed else weight, self.bias)


def convert(model: Any) -> Any:
    """Replaces every linear layer of a transformers model but its head, as published checkpoints do."""
    head = model.get_output_embeddings()
    for name, module in list(model.named_modules()):
        if module is not head and (type(module) is nn.Linear or type(module).__name__ == "Conv1D"):
            model.set_submodule(name, Linear(module))
    return model
