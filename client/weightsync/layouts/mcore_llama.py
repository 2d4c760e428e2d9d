"""Maps a megatron-core model to a checkpoint with Llama's and Qwen's names. It needs no converter or file."""

import importlib
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from weightsync.layouts.cuts import Cut, Spot

_OUTER = {
    "embedding.word_embeddings.weight": "model.embed_tokens.weight",
    "output_layer.weight": "lm_head.weight",
    "decoder.final_layernorm.weight": "model.norm.weight",
}
# Whole on every rank. Transformer Engine keeps a norm inside the linear layer that follows it.
_WHOLE = {
    "input_layernorm.weight": "input_layernorm.weight",
    "self_attention.linear_qkv.layer_norm_weight": "input_layernorm.weight",
    "pre_mlp_layernorm.weight": "post_attention_layernorm.weight",
    "mlp.linear_fc1.layer_norm_weight": "post_attention_layernorm.weight",
    "self_attention.q_layernorm.weight": "self_attn.q_norm.weight",
    "self_attention.k_layernorm.weight": "self_attn.k_norm.weight",
    "self_attention.linear_proj.bias": "self_attn.o_proj.bias",
    "mlp.router.weight": "mlp.gate.weight",
    "mlp.router.expert_bias": "mlp.gate.e_score_correction_bias",
    "mlp.shared_experts.gate_weight": "mlp.shared_expert_gate.weight",
}
_LAYER = re.compile(r"decoder\.layers\.(\d+)\.(.+)")
_MLP = re.compile(
    r"mlp\.(?:(shared_experts\.)|experts\.(?:local_experts\.(\d+)\.)?)?linear_fc([12])\.weight(\d*)"
)

_NAME = re.compile(
    "|".join(map(re.escape, _OUTER.values()))
    + r"|model\.layers\.\d+\.(self_attn\.[qkv]_proj\.(weight|bias)|self_attn\.o_proj\.weight|"
    + r"mlp\.(shared_experts?\.|experts\.\d+\.)?(gate|up|down)_proj\.weight|"
    + "|".join(map(re.escape, _WHOLE.values()))
    + ")"
)


class Unmapped(Exception):
    """What the model has that only a converter can place."""


class _Box(NamedTuple):
    name: str
    view: torch.Tensor
    axis: int
    at: int
    size: int  # of the canonical tensor, on that axis


class _Place(NamedTuple):
    rank: int
    size: int


def knows(names: Iterable[str]) -> bool:
    """Whether it has a place for each of a checkpoint's names that a trainer would hold."""
    return all(_NAME.fullmatch(name) or name.endswith(("inv_freq", "_scale_inv")) for name in names)


def cuts(chunk: Any, config: Any, tensors: Mapping[str, torch.Tensor], prefix: str) -> Iterator[Cut]:
    """Of the chunk's `tensors`. `prefix` makes their keys those of the whole model."""
    if not hasattr(chunk, "decoder") or not chunk.config.gated_linear_unit:
        raise Unmapped(f"This {type(chunk).__name__} is not a decoder with gated_linear_unit.")
    state = importlib.import_module("megatron.core.parallel_state")
    dense = _Place(state.get_tensor_model_parallel_rank(), state.get_tensor_model_parallel_world_size())
    expert = dense
    if chunk.config.num_moe_experts:
        expert = _Place(
            state.get_expert_tensor_parallel_rank(), state.get_expert_tensor_parallel_world_size()
        )
    for key, tensor in tensors.items():
        for name, view, axis, at, size in _Mapper(chunk, config, dense, expert).boxes(key, tensor.data):
            offset, shape = [0] * view.ndim, list(view.shape)
            offset[axis], shape[axis] = at, size
            yield Cut(Spot.of(prefix + key, tensor, view), name, tuple(offset), tuple(shape))


def _overlap(name: str, tensor: torch.Tensor, first: int, rows: range, at: int, size: int) -> Iterator[_Box]:
    """`tensor` starts at row `first` of a matrix, whose `rows` are the canonical tensor's from row `at`."""
    begin, end = max(first, rows.start), min(first + len(tensor), rows.stop)
    if begin < end:
        yield _Box(name, tensor[begin - first : end - first], 0, at + begin - rows.start, size)


def _split(name: str, tensor: torch.Tensor, axis: int, place: _Place) -> _Box:
    return _Box(name, tensor, axis, place.rank * tensor.shape[axis], place.size * tensor.shape[axis])


class _Mapper(NamedTuple):
    chunk: Any
    config: Any
    dense: _Place
    expert: _Place

    def boxes(self, key: str, tensor: torch.Tensor) -> Iterator[_Box]:
        if key in _OUTER:
            return self._outer(key, tensor)
        if found := _LAYER.fullmatch(key):
            layer, rest = self.chunk.decoder.layers[int(found[1])], found[2]
            prefix = f"model.layers.{layer.layer_number - 1}."
            if rest in _WHOLE:
                return iter([_split(prefix + _WHOLE[rest], tensor, 0, _Place(0, 1))])
            if rest == "self_attention.linear_proj.weight":
                return iter([_split(prefix + "self_attn.o_proj.weight", tensor, 1, self.dense)])
            if rest in ("self_attention.linear_qkv.weight", "self_attention.linear_qkv.bias"):
                return self._qkv(prefix, rest.rpartition(".")[2], tensor)
            if mlp := _MLP.fullmatch(rest):
                return self._mlp(prefix + "mlp.", layer, mlp, tensor)
        raise Unmapped(f"Megatron's {key} has no place in a checkpoint like Llama's or Qwen's.")

    def _outer(self, key: str, tensor: torch.Tensor) -> Iterator[_Box]:
        if tensor.ndim == 1:
            yield _split(_OUTER[key], tensor, 0, _Place(0, 1))
        else:
            size = self.config.vocab_size
            yield from _overlap(_OUTER[key], tensor, self.dense.rank * len(tensor), range(size), 0, size)

    def _qkv(self, prefix: str, kind: str, tensor: torch.Tensor) -> Iterator[_Box]:
        """Each query group has its queries, then its key and its value."""
        config = self.chunk.config
        head, groups = config.kv_channels, config.num_query_groups
        heights = {"q": config.num_attention_heads // groups * head, "k": head, "v": head}
        row = 0
        for group in range(groups):
            for letter, height in heights.items():
                name, rows = f"{prefix}self_attn.{letter}_proj.{kind}", range(row, row + height)
                yield from _overlap(
                    name, tensor, self.dense.rank * len(tensor), rows, group * height, groups * height
                )
                row += height

    def _mlp(self, prefix: str, layer: Any, found: re.Match[str], tensor: torch.Tensor) -> Iterator[_Box]:
        shared, sequential, which, grouped = found.groups()
        place = self.dense
        if shared:
            prefix += "shared_expert." if self.chunk.config.moe_shared_expert_gate else "shared_experts."
        elif local := sequential or grouped:
            prefix, place = f"{prefix}experts.{layer.mlp.local_expert_indices[int(local)]}.", self.expert
        if which == "2":
            yield _split(prefix + "down_proj.weight", tensor, 1, place)
        else:
            gate, up = tensor.chunk(2)
            yield _split(prefix + "gate_proj.weight", gate, 0, place)
            yield _split(prefix + "up_proj.weight", up, 0, place)
