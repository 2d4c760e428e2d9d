"""Compares a discovered layout with what the engine's loader really writes. Each returns what is wrong."""

from collections.abc import Mapping, Sequence

import torch
from torch import nn

from weightsync._rank.loader import Load
from weightsync.layouts.attributes import tensors_of
from weightsync.layouts.cuts import Cut
from weightsync.layouts.manifest import Manifest


def against_checkpoint(model: nn.Module, cuts: Sequence[Cut], manifest: Manifest) -> str:
    """Compares a row from the middle of one box in each of the engine's tensors."""
    tensors = tensors_of(model)
    for cut in {cut.spot.key: cut for cut in cuts}.values():
        view = cut.spot.view(tensors)
        row = [size // 2 for size in view.shape[:-1]]
        offset = tuple(at + step for at, step in zip(cut.offset, [*row, 0], strict=False))
        saved = manifest.values(cut.name, offset, (*[1] * len(row), *view.shape[-1:]))
        if saved is not None and not _same(view[tuple(row)], saved):
            return _misplaced(cut)
    return ""


def against_generated(
    model: nn.Module, cuts: Sequence[Cut], checkpoint: Mapping[str, torch.Tensor], reload: Load
) -> str:
    """Overwrites the engine with generated values, and compares every box."""
    # Each tensor starts at its own place in one random sequence, so none has to be generated or kept.
    starts = {name: start for start, name in enumerate(checkpoint)}
    length = len(starts) + max(tensor.numel() for tensor in checkpoint.values())
    sequence = torch.empty(length, dtype=torch.bfloat16, device="cpu")
    sequence.normal_(std=0.02, generator=torch.Generator().manual_seed(0))

    def values(name: str, box: tuple[slice, ...] = ()) -> torch.Tensor:
        meta = checkpoint[name]
        part = sequence[starts[name] :][: meta.numel()].view(meta.shape)[box]
        return (part if meta.is_floating_point() else part > 0).to(meta.dtype, copy=True)

    try:
        reload((name, values(name)) for name in checkpoint)
    except Exception as error:  # The other ranks are waiting for this one's answer.
        return f"the engine's loader does not take generated values ({type(error).__name__}: {error})"
    tensors = tensors_of(model)
    for cut in cuts:
        if not _same(cut.spot.view(tensors), values(cut.name, box_of(cut))):
            return _misplaced(cut)
    return ""


def box_of(cut: Cut) -> tuple[slice, ...]:
    return tuple(slice(at, at + size) for at, size in zip(cut.offset, cut.spot.extent, strict=True))


def _same(held: torch.Tensor, expected: torch.Tensor) -> bool:
    pair = held, expected.to(held.device, held.dtype)
    return torch.equal(*(tensor.flatten().contiguous().view(torch.uint8) for tensor in pair))


def _misplaced(cut: Cut) -> str:
    return f"{cut.spot.key} does not hold {cut.name} where the loader put it"
