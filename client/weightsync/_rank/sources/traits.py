"""What the agent must know of a shard beside its box: whether it is trained, and what part it plays."""

from collections.abc import Sequence

from torch import nn

from weightsync._proto import window_pb2 as pb
from weightsync._rank.computed.sources import FloatPart
from weightsync._rank.names.tables import is_table
from weightsync._rank.sources.found import Found
from weightsync._rank.sources.parts import Held, Part


def traits_of(found: Found, shards: Sequence[tuple[Held, Part]], *, trainer: bool) -> tuple[int, ...]:
    adapted = {leaf for layer in found.adapted for leaf in layer.frozen}
    quantized = {leaf for weight, each in found.quantized.items() for leaf in (weight, *each.scales.values())}
    traits = []
    for held, part in shards:
        leaf = part.leaf
        # Without modules, only its name shows an adapter's tensor.
        adapter = leaf in found.adapters or (not found.modules and ".lora_" in "." + held.name)
        traits.append(
            pb.Shard.BUFFER * (leaf in found.buffers)
            + pb.Shard.ADAPTER * adapter
            + pb.Shard.FROZEN * (trainer and not adapter and _frozen(found, leaf))
            + pb.Shard.ADAPTED * (trainer and leaf in adapted)
            + pb.Shard.SCALAR * held.scalar
            + pb.Shard.LOADED * (leaf in found.loaded)
            + pb.Shard.WANTED * found.loaded.get(leaf, False)
            + pb.Shard.DUMMY * (leaf in found.dummies)
            + pb.Shard.OPTIONAL * (leaf in found.optional or _is_table(found, leaf, held))
            + pb.Shard.SELF_KEPT * (leaf in found.self_kept)
            + pb.Shard.IGNORED * (leaf in found.ignored)
            + pb.Shard.ARRANGED * (leaf in found.arranged)
            + (_form(part) if leaf in quantized else 0)
        )
    return tuple(traits)


def _is_table(found: Found, leaf: int, held: Held) -> bool:
    real = leaf not in found.dummies and not found.tensors[leaf].requires_grad
    return real and is_table(held.name, len(held.shape))


def _form(part: Part) -> int:
    return pb.Shard.DEQUANTIZED if isinstance(part, FloatPart) else pb.Shard.QUANTIZED


def _frozen(found: Found, leaf: int) -> bool:
    tensor = found.tensors[leaf]
    if tensor.requires_grad or leaf in found.buffers or leaf in found.trained_copies:
        return False
    # A state dict does not show what is trained. Biases and statistics are small enough to read every time.
    return bool(found.modules) or isinstance(tensor, nn.Parameter) or tensor.ndim > 1
