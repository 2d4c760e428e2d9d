"""Saves a model as a quantised checkpoint. transformers, compressed-tensors and torchao do the quantising.

They run in the project's own environment, as the frameworks pin other releases of them, and have no torchao.
"""

import atexit
import functools
import json
import os
import re
import subprocess
import sys
import types
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

# For `rigs.build`, and for the family deepseek_v3: each of two ranks then has whole 128 x 128 blocks.
SIZES = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 128, "num_key_value_heads": 2}
EXPERTS = SIZES | {"moe_intermediate_size": 256}
LATENT = {"hidden_size": 256, "intermediate_size": 512, "moe_intermediate_size": 256}
LATENT |= {"q_lora_rank": 128, "qk_nope_head_dim": 128, "v_head_dim": 128}

_BLOCKS = {
    "quant_method": "fp8",
    "activation_scheme": "dynamic",
    "fmt": "e4m3",
    "weight_block_size": [128, 128],
}
_FP8 = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": False}
_FP4 = _FP8 | {"num_bits": 4}
_MX = {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}


def _compressed(packing, weights, activations=None):
    group = {"targets": ["Linear"], "format": packing, "weights": weights, "input_activations": activations}
    return {
        "quant_method": "compressed-tensors",
        "format": packing,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group | {"output_activations": None}},
        "kv_cache_scheme": None,
    }


FORMATS = {
    "fp8_block": _BLOCKS,
    "fp8_block_ue8m0": _BLOCKS | {"scale_fmt": "ue8m0"},
    "fp8_channel": _compressed(
        "float-quantized", _FP8 | {"strategy": "channel"}, _FP8 | {"strategy": "token", "dynamic": True}
    ),
    "mxfp8": _compressed("mxfp8-quantized", _FP8 | _MX, _FP8 | _MX | {"dynamic": True}),
    "mxfp8_sglang": _BLOCKS | {"quant_method": "mxfp8", "weight_block_size": [1, 32], "scale_fmt": "ue8m0"},
    "int4": _compressed("pack-quantized", _FP4 | {"type": "int", "strategy": "group", "group_size": 32}),
    "mxfp4": _compressed("mxfp4-pack-quantized", _FP4 | _MX),
    "nvfp4": _compressed(
        "nvfp4-pack-quantized",
        _FP4 | {"strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn"},
    ),
    "gpt_oss": {
        "quant_method": "mxfp4",
        "modules_to_not_convert": [
            "model.layers.*.self_attn",
            "model.layers.*.mlp.router",
            "model.embed_tokens",
            "lm_head",
        ],
    },
}
KEPT = r".*(lm_head|\.gate|\.router|shared_expert_gate|eh_proj|shared_head\.head)"
"""The linear layers that published checkpoints leave in floats."""
_FUSED = r"\b[qkv]_proj$|\b(gate|up)_proj$"  # Each set has one global scale.


def save(model, folder, kind, kept=KEPT, **changes):
    """`kind` is a key of `FORMATS`. `kept` matches whole names of modules. `changes` are to its config."""
    model.save_pretrained(folder)
    return quantize(folder, kind, kept, **changes)


def quantize(folder, kind, kept=KEPT, **changes):
    """The same, in place, for a folder that has a float checkpoint."""
    worker = _worker()
    print(json.dumps([str(folder), FORMATS[kind] | changes, kept]), file=worker.stdin, flush=True)
    assert worker.stdout.readline() == "done\n", "The references failed. See the standard error."
    return str(folder)


@functools.cache
def _worker():
    python = Path(__file__).parents[2] / ".venv/bin/python"
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    worker = subprocess.Popen([python, __file__], **pipes, text=True, env=environment)
    atexit.register(worker.communicate)
    return worker


def _by_transformers(weight, config):
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    (rows, columns), (high, wide) = weight.shape, config["weight_block_size"]
    settings = types.SimpleNamespace(**{"scale_fmt": None} | config)
    padded = torch.nn.functional.pad(weight, (0, -columns % wide, 0, -rows % high))  # It takes whole blocks.
    made = Fp8Quantize(types.SimpleNamespace(quantization_config=settings)).convert({".weight": padded})
    scales = made[".weight_scale_inv"]
    scales = scales.view(torch.uint8) if config["quant_method"] == "mxfp8" else scales.float()
    return {"weight": made[".weight"][:rows, :columns], "weight_scale_inv": scales}


def _by_compressed_tensors(weight, config, fused):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = QuantizationScheme.model_validate(config["config_groups"]["group_0"])
    state, settings = {"weight": weight}, scheme.weights
    if settings.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(*torch.cat(fused).aminmax())
    groups = weight.unflatten(1, (-1, settings.group_size or weight.shape[1]))
    scale, _ = calculate_qparams(*groups.aminmax(dim=2), settings, state.get("weight_global_scale"))
    state["weight_scale"] = scale.to(weight.dtype)
    return BaseCompressor.get_value_from_registry(config["format"]).compress(state, scheme)


def _by_torchao(experts):
    from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx

    scales, codes = to_mx(experts.mT.contiguous(), torch.float4_e2m1fn_x2, 32, ScaleCalculationMode.RCEIL)
    blocks = codes.view(torch.uint8).unflatten(-1, (-1, 16))
    return {"blocks": blocks, "scales": scales.view(torch.uint8).reshape(blocks.shape[:-1])}


def _convert(folder, config, kept):
    state = load_file(path := Path(folder, "model.safetensors"))
    linear = {
        name.removesuffix(".weight"): weight
        for name, weight in state.items()
        if name.endswith(".weight") and weight.ndim == 2 and "embed" not in name
    }
    floats = sorted({"lm_head", *(name for name in linear if re.fullmatch(kept, name))})
    chosen = {name: weight for name, weight in linear.items() if name not in floats}
    if config["quant_method"] == "mxfp4":
        for name in [name for name in state if re.search(r"experts\.(gate_up|down)_proj$", name)]:
            state |= {f"{name}_{part}": made for part, made in _by_torchao(state.pop(name)).items()}
        chosen = {}
    else:
        config = {"ignore" if "config_groups" in config else "modules_to_not_convert": floats} | config

    def fused(name):
        return re.sub(_FUSED, lambda found: "gate_up" if found[1] else "qkv", name)

    for name, weight in chosen.items():
        if "weight_block_size" in config:
            made = _by_transformers(weight, config)
        else:
            together = [other for key, other in chosen.items() if fused(key) == fused(name)]
            made = _by_compressed_tensors(weight, config, together)
        del state[f"{name}.weight"]
        state |= {f"{name}.{part}": tensor for part, tensor in made.items()}
    save_file({name: tensor.contiguous().clone() for name, tensor in state.items()}, path, {"format": "pt"})
    saved = json.loads((path := Path(folder, "config.json")).read_text())
    path.write_text(json.dumps(saved | {"quantization_config": config}, indent=2))


if __name__ == "__main__":
    answers, sys.stdout = sys.stdout, sys.stderr  # The packages may print.
    torch.set_num_threads(1)
    for line in sys.stdin:
        _convert(*json.loads(line))
        print("done", file=answers, flush=True)
