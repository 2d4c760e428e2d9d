"""The models, how the engine cuts them, and the values that they hold at each step."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import torch

RANKS = 2
"""On each side."""


class Model(ABC):
    @property
    @abstractmethod
    def tensors(self) -> list["Canonical"]: ...

    def build(self) -> torch.nn.Module:
        """A module whose parameters are `tensors`, in their order."""
        root = torch.nn.Module()
        for tensor in self.tensors:
            *path, leaf = tensor.name.split(".")
            module = root
            for name in path:
                if not hasattr(module, name):
                    module.add_module(name, torch.nn.Module())
                module = module.get_submodule(name)
            module.register_parameter(leaf, torch.nn.Parameter(torch.empty(tensor.shape)))
        return root

    @property
    def elements(self) -> int:
        return sum(tensor.elements for tensor in self.tensors)

    @property
    def bytes(self) -> int:
        return self.elements * torch.bfloat16.itemsize


@dataclass(frozen=True)
class Llama(Model):
    hidden: int
    layers: int
    vocabulary: int

    @staticmethod
    def of_size(mib: int) -> "Llama":
        """The model whose bf16 weights fill `mib` MiB, to within a few rows of the vocabulary."""
        elements = mib * 2**19
        hidden = 2 ** int(math.log2(elements / 128) / 2)
        per_layer = 4 * hidden**2 + 3 * hidden * _intermediate(hidden) + 2 * hidden
        layers = elements * 4 // 5 // per_layer
        rows = (elements - layers * per_layer - hidden) // (2 * hidden)
        return Llama(hidden, layers, rows - rows % RANKS)

    def build(self) -> torch.nn.Module:
        import transformers  # The GPU rows import this file on hosts that lack it.

        config = transformers.LlamaConfig(
            vocab_size=self.vocabulary,
            hidden_size=self.hidden,
            intermediate_size=_intermediate(self.hidden),
            num_hidden_layers=self.layers,
            num_attention_heads=4,
        )
        return transformers.LlamaForCausalLM(config)

    @cached_property
    def tensors(self) -> list["Canonical"]:
        """The parameters of what `build` gives, in their order."""
        hidden = self.hidden
        attention: dict[str, tuple[int, ...]] = {f"{letter}_proj": (hidden, hidden) for letter in "qkvo"}
        return _end_to_end(_decoder(attention, hidden, _intermediate(hidden), self.layers, self.vocabulary))


@dataclass(frozen=True)
class Linears(Model):
    """Only the tensors of `whole` that an FP8 checkpoint quantises, with the values that they have there."""

    whole: Model

    @cached_property
    def tensors(self) -> list["Canonical"]:
        return [tensor for tensor in self.whole.tensors if tensor.is_linear]


def _decoder(
    attention: dict[str, tuple[int, ...]], hidden: int, wide: int, layers: int, vocabulary: int
) -> dict[str, tuple[int, ...]]:
    layer = {
        **{f"self_attn.{name}": shape for name, shape in attention.items()},
        "mlp.gate_proj": (wide, hidden),
        "mlp.up_proj": (wide, hidden),
        "mlp.down_proj": (hidden, wide),
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
    }
    return {
        "model.embed_tokens": (vocabulary, hidden),
        **{f"model.layers.{n}.{name}": shape for n in range(layers) for name, shape in layer.items()},
        "model.norm": (hidden,),
        "lm_head": (vocabulary, hidden),
    }


def _end_to_end(shapes: dict[str, tuple[int, ...]]) -> list["Canonical"]:
    tensors, start = [], 0
    for name, shape in shapes.items():
        tensors.append(Canonical(f"{name}.weight", shape, start))
        start += math.prod(shape)
    return tensors


def _intermediate(hidden: int) -> int:
    return hidden * 11 // 4


@dataclass(frozen=True)
class Qwen3(Model):
    """What one of `ranks` holds of Qwen3-8B: all of its tensors, each with that share of the rows."""

    ranks: int

    @cached_property
    def tensors(self) -> list["Canonical"]:
        hidden, keys, head = 4096, 1024, 128
        attention = {
            **{f"{letter}_proj": (hidden, hidden) for letter in "qo"},
            **{f"{letter}_proj": (keys, hidden) for letter in "kv"},
            **{f"{letter}_norm": (head,) for letter in "qk"},
        }
        shapes = _decoder(attention, hidden, wide=12288, layers=36, vocabulary=151936)
        return _end_to_end(
            {name: (math.ceil(rows / self.ranks), *rest) for name, (rows, *rest) in shapes.items()}
        )


@dataclass(frozen=True)
class Matrices(Model):
    """Equal tensors, whose number and size can be set apart. The engine cuts rows and columns in turn."""

    count: int
    rows: int
    columns: int

    @cached_property
    def tensors(self) -> list["Canonical"]:
        return [
            Canonical(
                f"model.layers.{n // 2}.mlp.{('up', 'down')[n % 2]}_proj.weight",
                (self.rows, self.columns),
                n * self.rows * self.columns,
            )
            for n in range(self.count)
        ]


@dataclass(frozen=True)
class Experts(Model):
    """The small matrices of a mixture of experts, three for each."""

    layers: int
    experts: int
    hidden: int
    wide: int

    @staticmethod
    def of_size(mib: int) -> "Experts":
        """At 512 MiB it has 30,000 tensors of 17.5 KiB. Smaller ones have fewer experts."""
        return Experts(40, max(1, 250 * mib // 512), 128, 70)

    @cached_property
    def tensors(self) -> list["Canonical"]:
        up, down = (self.wide, self.hidden), (self.hidden, self.wide)
        shapes = {
            f"model.layers.{layer}.mlp.experts.{expert}.{name}_proj.weight": shape
            for layer in range(self.layers)
            for expert in range(self.experts)
            for name, shape in (("gate", up), ("up", up), ("down", down))
        }
        return [Canonical(name, shape, n * math.prod(up)) for n, (name, shape) in enumerate(shapes.items())]


@dataclass(frozen=True)
class Canonical:
    name: str
    shape: tuple[int, ...]
    start: int
    """Of its first element, were all the model's tensors laid end to end."""

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def is_linear(self) -> bool:
        """The head does not count."""
        return self.name.endswith("_proj.weight")

    @property
    def cut(self) -> int | None:
        """The axis along which tensor parallelism cuts it, as in Megatron. Norms are on every rank."""
        if len(self.shape) == 1:
            return None
        return 1 if self.name.endswith(("o_proj.weight", "down_proj.weight")) else 0

    def engine_part(self, whole: torch.Tensor, rank: int) -> torch.Tensor:
        return whole if self.cut is None else whole.chunk(RANKS, self.cut)[rank]

    def engine_offset(self, rank: int) -> list[int]:
        return [size // RANKS * rank if axis == self.cut else 0 for axis, size in enumerate(self.shape)]


@dataclass(frozen=True)
class State:
    """The weights after one recorded step. Negating alternate steps makes every element change."""

    step: int
    negated: bool = False

    def values(self, recording: torch.Tensor) -> torch.Tensor:
        return -recording[self.step] if self.negated else recording[self.step]


def tile(values: torch.Tensor, start: int, out: torch.Tensor) -> None:
    """Fills the contiguous `out` from position `start` of `values` repeated without end."""
    flat, done = out.view(-1), 0
    while done < len(flat):
        source = values[(start + done) % len(values) :][: len(flat) - done]
        flat[done : done + len(source)] = source
        done += len(source)
