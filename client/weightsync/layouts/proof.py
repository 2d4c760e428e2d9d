"""Compares a discovered layout with what the engine's loader really writes. Each returns what is wrong."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import torch

from weightsync._rank.loader import Weights
from weightsync._rank.sources.parts import PLAIN_FLOATS
from weightsync.layouts.attributes import same_bits
from weightsync.layouts.cuts import Cut
from weightsync.layouts.manifest import Manifest


def against_checkpoint(tensors: Mapping[str, torch.Tensor], cuts: Sequence[Cut], manifest: Manifest) -> str:
    """Compares a row from the middle of one box in each of the engine's tensors."""
    for cut in {cut.spot.key: cut for cut in cuts}.values():
        view, row = cut.spot.view(tensors), [size // 2 for size in cut.extent[:-1]]
        offset = tuple(at + step for at, step in zip(cut.offset, [*row, 0], strict=False))
        saved = manifest.values(cut.name, offset, (*[1] * len(row), *cut.extent[-1:]))
        if saved is not None and not _same(view.reshape(cut.extent)[tuple(row)], saved):
            return _misplaced(cut)
    return ""


class Generated:
    """A checkpoint's tensors. Each starts at its own place in one random sequence, so none is kept."""

    def __init__(self, checkpoint: Mapping[str, torch.Tensor]) -> None:
        self._checkpoint = checkpoint
        self._starts = {name: start for start, name in enumerate(checkpoint)}
        length = len(checkpoint) + max((tensor.numel() for tensor in checkpoint.values()), default=0)
        self._sequence = torch.empty(length, dtype=torch.bfloat16, device="cpu")
        self._sequence.normal_(std=0.02, generator=torch.Generator().manual_seed(0))

    def weights(self, names: Iterable[str]) -> Weights:
        return ((name, self._values(name, ())) for name in names)

    def box(self, cut: Cut) -> torch.Tensor:
        return self._values(cut.name, box_of(cut))

    def _values(self, name: str, box: tuple[slice, ...]) -> torch.Tensor:
        meta = self._checkpoint[name]
        part = self._sequence[self._starts[name] :][: meta.numel()].view(meta.shape)[box]
        if "scale" in name.rpartition(".")[2]:  # Powers of two, which a byte holds as their exponent.
            exponents = part.view(torch.int16) % 8 - 7
            return (torch.exp2(exponents.float()) if meta.is_floating_point() else exponents + 127).to(
                meta.dtype
            )
        if meta.dtype in PLAIN_FLOATS:
            return part.to(meta.dtype, copy=True)
        if meta.is_floating_point():
            return (part * 64).to(meta.dtype)
        return (part > 0 if meta.dtype in (torch.bool, torch.int64) else part.view(torch.int16)).to(
            meta.dtype
        )


def against_generated(
    tensors: Callable[[], Mapping[str, torch.Tensor]],
    cuts: Sequence[Cut],
    generated: Generated,
    reload: Callable[[], object],
) -> str:
    """`reload` overwrites the engine with the generated values. Every box is compared."""
    try:
        reload()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # The other ranks are waiting for this one's answer.
        return f"the engine's loader does not take generated values ({type(error).__name__}: {error})"
    now = tensors()
    return next((_misplaced(cut) for cut in cuts if not _same(cut.spot.view(now), generated.box(cut))), "")


def box_of(cut: Cut) -> tuple[slice, ...]:
    return tuple(slice(at, at + size) for at, size in zip(cut.offset, cut.extent, strict=True))


def _same(held: torch.Tensor, expected: torch.Tensor) -> bool:
    return same_bits(held.flatten(), expected.to(held.device, held.dtype).flatten())


def _misplaced(cut: Cut) -> str:
    return f"{cut.spot.key} does not hold {cut.name} where the loader put it"
