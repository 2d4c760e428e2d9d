"""What Megatron needs to run on a CPU, and a double of Transformer Engine, which has no CPU build.

The double's layers have the names, parameters and splits of Megatron's wrappers of Transformer Engine, and
compute with torch. They prove nothing about Transformer Engine itself.
"""

import contextlib
import functools
import gc
import importlib.machinery
import sys
import types

import torch
from megatron.core import parallel_state, tensor_parallel, utils
from megatron.core.extensions import transformer_engine as wrappers
from megatron.core.models import backends
from megatron.core.models.common.embeddings import RotaryEmbedding
from megatron.core.ssm import mamba_mixer
from megatron.core.ssm.gated_delta_net import common as delta_net
from megatron.core.transformer import multi_latent_attention, multi_token_prediction, transformer_block
from megatron.core.transformer.moe import moe_utils
from torch import nn
from torch.nn import functional


def keep_on_the_cpu():
    torch.cuda.current_device = lambda: "cpu"
    torch.Tensor.cuda = nn.Module.cuda = lambda self, *_, **__: self
    tensor_parallel.get_cuda_rng_tracker().fork = contextlib.nullcontext  # It is for dropout, which is off.
    moe_utils.te_general_gemm = None  # Without Transformer Engine, the name is left undefined.
    torch.cuda.current_stream = lambda *_: None
    torch.cuda.is_current_stream_capturing = lambda: False
    RotaryEmbedding._get_cached_emb = lambda self, length, at, *_: self._get_emb_and_scale(length, at)


def regroup(state, parallel):
    """Drops the last test's model. Its groups' threads end only when nothing refers to them."""
    state.clear()
    parallel_state.destroy_model_parallel()
    gc.collect()
    parallel_state.initialize_model_parallel(**parallel)


def _normalise(values, weight, bias, config, eps):
    weight = weight + 1 if config.layernorm_zero_centered_gamma else weight
    if config.normalization == "RMSNorm":
        return functional.rms_norm(values, weight.shape, weight, eps)
    return functional.layer_norm(values, weight.shape, weight, bias, eps)


def _norm_parameters(config, size):
    ones = torch.ones(size, dtype=config.params_dtype)
    bias = None if config.normalization == "RMSNorm" else nn.Parameter(ones * 0)
    return nn.Parameter(ones - config.layernorm_zero_centered_gamma * 1), bias


class TENorm(nn.Module):
    def __init__(self, config, hidden_size, eps=1e-5, **_):
        super().__init__()
        self.config, self.eps = config, eps
        self.weight, self.bias = _norm_parameters(config, hidden_size)

    def forward(self, values):
        return _normalise(values, self.weight, self.bias, self.config, self.eps)


def _known(options, *names):
    usual = "config", "init_method", "bias", "skip_bias_add", "is_expert", "tp_group", "pg_collection"
    return {name: options[name] for name in (*usual, *names) if name in options}


class TEColumnParallelLinear(tensor_parallel.ColumnParallelLinear):
    def __init__(self, input_size, output_size, **options):
        super().__init__(input_size, output_size, **_known(options, "stride"))


class TERowParallelLinear(tensor_parallel.RowParallelLinear):
    def __init__(self, input_size, output_size, **options):
        super().__init__(input_size, output_size, input_is_parallel=True, **_known(options))
        self.out_features, self.in_features = self.weight.shape


class TELayerNormColumnParallelLinear(TEColumnParallelLinear):
    def __init__(self, input_size, output_size, **options):
        super().__init__(input_size, output_size, **options)
        self.layer_norm_weight, self.layer_norm_bias = _norm_parameters(self.config, input_size)

    def forward(self, values):
        norm = self.layer_norm_weight, self.layer_norm_bias, self.config, self.config.layernorm_epsilon
        return super().forward(_normalise(values, *norm))


class TELinear(nn.Linear):
    def __init__(self, input_size, output_size, *, parallel_mode, config, bias, **_):
        assert parallel_mode == "duplicated"
        super().__init__(input_size, output_size, bias, dtype=config.params_dtype)
        self.parallel_mode = parallel_mode

    def forward(self, values):
        return super().forward(values), None


class TEGroupedLinear(nn.Module):
    def __init__(self, experts, input_size, output_size, *, config, bias, skip_bias_add, **_):
        super().__init__()
        shape, self.adds = [output_size, input_size], bias and not skip_bias_add
        shape[self.split] //= parallel_state.get_expert_tensor_parallel_world_size()
        self.use_bias = bias
        for number in range(experts):
            for kind, size in [("weight", shape), ("bias", shape[:1])][: 1 + bias]:
                parameter = nn.Parameter(torch.zeros(size, dtype=config.params_dtype))
                parameter.allreduce = config.expert_model_parallel_size == 1
                self.register_parameter(f"{kind}{number}", parameter)

    def forward(self, values, counts):
        parts = enumerate(values.split(list(counts)))
        biases = [getattr(self, f"bias{number}", None) for number in range(len(counts))]
        results = [
            functional.linear(part, getattr(self, f"weight{number}"), biases[number] if self.adds else None)
            for number, part in parts
        ]
        return torch.cat(results), biases if self.use_bias and not self.adds else None


class TEColumnParallelGroupedLinear(TEGroupedLinear):
    split = 0


class TERowParallelGroupedLinear(TEGroupedLinear):
    split = 1


class TEDotProductAttention(nn.Module):
    """Causal, with no window."""

    def __init__(self, config, *_, softmax_scale=None, **__):
        super().__init__()
        self.scale, self.softmax_offset = softmax_scale or config.softmax_scale, None
        if config.softmax_type == "learnable":
            heads = config.num_attention_heads // config.tensor_model_parallel_size
            self.softmax_offset = nn.Parameter(torch.zeros(heads, dtype=config.params_dtype))

    def forward(self, query, key, value, *_, **__):
        repeats, length = query.shape[2] // key.shape[2], len(query)
        key, value = key.repeat_interleave(repeats, 2), value.repeat_interleave(repeats, 2)
        scores = torch.einsum("sbhd,tbhd->bhst", query, key) * (self.scale or query.shape[-1] ** -0.5)
        scores.masked_fill_(torch.ones(length, length, dtype=torch.bool).triu(1), -torch.inf)
        if self.softmax_offset is not None:
            scores = torch.cat([scores, self.softmax_offset.view(-1, 1, 1).expand_as(scores[..., :1])], -1)
        return torch.einsum("bhst,tbhd->sbhd", scores.softmax(-1)[..., :length], value).flatten(2)


class GatedNorm(nn.Module):
    """For mamba-ssm's, which is a GPU kernel too. It has the weight, and no forward pass."""

    def __init__(self, size, dtype=None, **_):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size, dtype=dtype))


class _Empty(types.ModuleType):
    """A package that has an empty class of every name."""

    def __init__(self, name):
        super().__init__(name)
        self.__path__, self.__spec__ = [], importlib.machinery.ModuleSpec(name, None)
        self.__version__ = "2.10.0"

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return sys.modules.get(f"{self.__name__}.{name}") or type(name, (nn.Module,), {})


@functools.cache
def import_bridge():
    """Bridge imports Transformer Engine and flash-linear-attention whether or not a model uses them."""
    keep_on_the_cpu()
    wrappers.TENorm.__new__ = lambda _, *given, **named: TENorm(*given, **named)  # Some defaults hold it.
    doubles = {name: each for name, each in globals().items() if name.startswith("TE")}
    for module in [module for name, module in sys.modules.items() if name.startswith("megatron.core")]:
        vars(module).update({name: each for name, each in doubles.items() if name in vars(module)})
    multi_latent_attention.QuantizedTensor = ()
    delta_net.HAVE_FLA = mamba_mixer.HAVE_MAMBA_SSM = True
    mamba_mixer.ExtendedRMSNorm = type("ExtendedRMSNorm", (GatedNorm,), {})
    transformer_block.LayerNormImpl = TENorm
    multi_token_prediction.is_inference_column_parallel_linear = lambda _: False
    backends.require = lambda *_, **__: None
    wrappers.get_cpu_offload_context = lambda *_, **__: (contextlib.nullcontext(), None)
    importlib.reload(importlib.import_module("megatron.core.models.hybrid.hybrid_layer_specs"))
    for name in (
        "transformer_engine",
        "transformer_engine.pytorch",
        "transformer_engine.pytorch.ops",
        "fla",
        "fla.modules",
    ):
        sys.modules[name] = _Empty(name)
    utils._te_version = None
    return importlib.import_module("megatron.bridge")
