"""Probes a converter with addresses, and checks the layout that they show on other values."""

import contextlib
import functools
import hashlib
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from weightsync._rank.computed.computation import Computation, Stored
from weightsync._rank.sources.parts import PLAIN_FLOATS
from weightsync._rank.sources.subclasses import is_opaque
from weightsync.errors import LayoutError
from weightsync.layouts.attributes import tensors_of
from weightsync.layouts.converter.checkpoints import Catalog, Digits, Noise
from weightsync.layouts.converter.lines import Lines, Unplaced, sample
from weightsync.layouts.converter.stand_ins import StandIns
from weightsync.layouts.cuts import Cut, Cuts
from weightsync.layouts.manifest import Manifest

_T = TypeVar("_T")
Checkpoint = Mapping[str, torch.Tensor]
_ADVICE = "Publish a list of weightsync.Shard instead, with weightsync.Computed for what is computed."


def converted(
    model: nn.Module,
    converter: Callable[[Checkpoint, Any], object],
    checkpoint: Manifest,
    *,
    padded: Collection[str] = (),
    process_group: dist.ProcessGroup | None = None,
) -> Cuts:
    """A `Publisher`'s source. `converter(tensors, model)` loads the checkpoint's tensors into the model.

    `padded` names the model's tensors that may end in rows of padding. Every rank of the group must call it.
    """
    tensors = functools.partial(tensors_of, model)
    trained = [key for key, parameter in model.named_parameters() if parameter.requires_grad]
    with on_all_ranks(process_group):
        for key in sorted(set(padded) - tensors().keys()):
            raise LayoutError(f"`padded` names {key!r}, which is no parameter or buffer of the model.")
    learner = Learner([model], tensors(), checkpoint, process_group, "Name it in `padded`.")
    cuts = learner.learn(lambda given: converter(given, model), trained, padded)
    with on_all_ranks(process_group):
        _check_apart(cuts, set(trained))
    return Cuts(tensors, cuts)


def _check_apart(cuts: Sequence[Cut], trained: set[str]) -> None:
    """Training would part two tensors that were loaded from the same elements."""

    def meet(a: Cut, b: Cut) -> bool:
        sides = zip(a.offset, a.spot.extent, b.offset, b.spot.extent, strict=True)
        return all(at < other + reach and other < at + size for at, size, other, reach in sides)

    reaching: list[Cut] = []  # to the first row of the next
    for cut in sorted(cuts, key=lambda cut: (cut.name, cut.offset)):
        reaching = [
            each
            for each in reaching
            if each.name == cut.name
            and (not cut.offset or each.offset[0] + each.spot.extent[0] > cut.offset[0])
        ]
        for each in reaching:
            if len(keys := {each.spot.key, cut.spot.key}) > 1 and keys & trained and meet(each, cut):
                raise LayoutError(
                    f"{each.spot.key} and {cut.spot.key} are both loaded from {cut.name}, and training would "
                    "move them apart. Tie them, or use a checkpoint that has a tensor for each."
                )
        reaching.append(cut)


def _gathered(value: _T, group: dist.ProcessGroup | None) -> list[_T]:
    if not dist.is_available() or not dist.is_initialized():
        return [value]
    values = [value] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values


@contextlib.contextmanager
def on_all_ranks(group: dist.ProcessGroup | None) -> Iterator[None]:
    """If the block fails on any rank, it raises the same `LayoutError` on all."""
    failure, message = None, ""
    try:
        yield
    except Exception as error:
        failure, message = error, str(error)
        if not isinstance(error, LayoutError):
            message = (
                f"The converter failed ({type(error).__name__}: {error}). Check that it fits this model, and "
                "that `checkpoint` has the tensors that it reads."
            )
    messages = _gathered(message, group)
    for rank, each in enumerate(messages):
        if each:
            raise LayoutError(each if len(set(messages)) == 1 else f"On rank {rank}: {each}") from failure


def not_plain(key: str, tensor: torch.Tensor) -> LayoutError:
    return LayoutError(
        f"{key} is a {type(tensor).__name__} of {tensor.dtype} on {tensor.device}, and a layout can be found "
        "only for plain tensors of 16 bits or more. Train without quantised or FSDP parameters, or publish a "
        "list of weightsync.Shard."
    )


def _unquantised(tensors: Checkpoint) -> dict[str, torch.Tensor]:
    """A trainer holds the weights of a block-FP8 checkpoint in a wider type, without their scales."""
    narrow = {name for name, each in tensors.items() if each.is_floating_point() and each.itemsize == 1}
    return {
        name: torch.empty(each.shape, dtype=torch.bfloat16 if name in narrow else each.dtype, device="meta")
        for name, each in tensors.items()
        if name in narrow or name.removesuffix("_scale_inv") not in narrow
    }


class Learner:
    """`tensors` are those of the `roots` that may be published. `on_padding` is advice for an error."""

    def __init__(
        self,
        roots: Sequence[nn.Module],
        tensors: Mapping[str, torch.Tensor],
        checkpoint: Manifest,
        group: dist.ProcessGroup | None,
        on_padding: str = _ADVICE,
    ) -> None:
        self._roots, self._group, self._on_padding = roots, group, on_padding
        self._all = {key: tensor for key, tensor in tensors.items() if tensor.numel()}
        self._tensors = {key: tensor for key, tensor in self._all.items() if tensor.dtype in PLAIN_FLOATS}
        largest = max(self._all.values(), key=torch.numel, default=torch.empty(0))
        self._catalog = Catalog(_unquantised(checkpoint.tensors), largest.device)

    def learn(
        self, convert: Callable[[Checkpoint], object], trained: Collection[str], padded: Collection[str]
    ) -> list[Cut]:
        """Each `trained` key is placed or refused. Other tensors are left out if they are not loaded."""
        self._check_catalogs()
        with contextlib.ExitStack() as stack:
            with on_all_ranks(self._group):
                self._check_kinds(trained)
                stand_ins = stack.enter_context(StandIns(self._roots, self._tensors))
                noise = Noise(self._catalog)
            # A converter that fails on one rank would leave the others in its next collective.
            with on_all_ranks(self._group), stand_ins.run(lambda *_: None, rehearsal=True):
                convert(noise)
            with on_all_ranks(self._group):
                samples = self._sample(convert, stand_ins)
                cuts = self._place(samples, set(trained), set(padded))
                for key in sorted(stand_ins.changed_late):
                    raise LayoutError(
                        f"The converter changes {key} in place after it has gone on to other tensors, which "
                        "cannot be followed. Have it finish each tensor before the next."
                    )
            with on_all_ranks(self._group):
                check = _Check(cuts, noise)
                with stand_ins.run(check.compare):
                    convert(noise)
                check.finish()
        return [cut for each in cuts.values() for cut in each]

    def _check_catalogs(self) -> None:
        listed = repr([(name, self._catalog.shape(name)) for name in self._catalog.names[1:]])
        if len(set(_gathered(hashlib.sha256(listed.encode()).digest(), self._group))) > 1:
            raise LayoutError(
                "The ranks see different tensors in the checkpoint. Put the same files on every node."
            )

    def _check_kinds(self, trained: Collection[str]) -> None:
        for key, tensor in self._all.items():
            if is_opaque(type(tensor)) or tensor.is_meta or (key in trained and key not in self._tensors):
                raise not_plain(key, tensor)

    def _sample(
        self, convert: Callable[[Checkpoint], object], stand_ins: StandIns
    ) -> dict[str, torch.Tensor]:
        """By key, a row for each pass."""
        samples: dict[str, torch.Tensor] = {}

        def keep(key: str, values: torch.Tensor) -> None:
            new = sample(values)
            if key not in samples:
                samples[key] = new.new_full((self._catalog.passes, len(new)), math.nan)
            samples[key][number] = samples[key][number].where(new.isnan(), new)

        for number in range(self._catalog.passes):
            with stand_ins.run(keep):
                convert(Digits(self._catalog, number))
        return samples

    def _place(
        self, samples: Mapping[str, torch.Tensor], trained: set[str], padded: set[str]
    ) -> dict[str, list[Cut]]:
        lines, cuts = Lines(self._catalog), {}
        for key, tensor in self._tensors.items():
            rows = samples.get(key)
            # What is the same in every pass does not come from the checkpoint.
            if rows is None or (rows.isnan() | (rows == rows[0])).all():
                if key in trained and (rows is None or key not in padded):
                    raise LayoutError(
                        f"{key} is trained, and the converter loads nothing from the checkpoint into it, so "
                        "it has no name to be published under. Have the converter load it, or freeze it."
                    )
                continue
            try:
                cuts[key] = lines.cuts(key, tensor, rows, padded=key in padded)
            except Unplaced as what:
                why = f"{what}. {_ADVICE}"
                with contextlib.suppress(Unplaced):
                    if tensor.ndim and lines.cuts(key, tensor, rows, padded=True):
                        why = f"ends it in rows that the checkpoint does not have. {self._on_padding}"
                raise LayoutError(f"{key} cannot be published: the converter {why}") from None
        return cuts


class _Check:
    """Compares every element that would be published with the checkpoint that the converter was given."""

    def __init__(self, cuts: Mapping[str, Sequence[Cut]], noise: Noise) -> None:
        self._cuts, self._noise = cuts, noise
        self._right: Counter[tuple[str, int]] = Counter()
        self._wrong: set[tuple[str, int]] = set()

    def compare(self, key: str, values: torch.Tensor) -> None:
        views = {
            name: self._noise.view(name, values.dtype) for name in {c.name for c in self._cuts.get(key, ())}
        }
        for number, cut in enumerate(self._cuts.get(key, ())):
            held, extent = cut.spot.view({key: values}), cut.spot.extent
            sent = Computation(Stored(0), cut.formula).read([held], (0,) * len(extent), extent)
            box = tuple(slice(at, at + size) for at, size in zip(cut.offset, extent, strict=True))
            expected = views[cut.name][box]
            # Adding an offset rounds, and so does taking it away.
            slack = _offset(cut) / 64
            right = int(
                (sent.isclose(expected, 1 / 64, slack) if slack else sent == expected).count_nonzero()
            )
            self._right[key, number] += right
            if right + int(sent.isnan().count_nonzero()) < sent.numel():
                self._wrong.add((key, number))

    def finish(self) -> None:
        for key, cuts in self._cuts.items():
            for number, cut in enumerate(cuts):
                if (key, number) in self._wrong or self._right[key, number] < math.prod(cut.spot.extent):
                    raise LayoutError(
                        f"{key} cannot be published: on random values, the converter does not fill it with "
                        f"copies of {cut.name} where it did on indices. {_ADVICE}"
                    )


def _offset(cut: Cut) -> float:
    """The size of what the cut's formula adds."""
    if cut.formula is None:
        return 0
    one = (1,) * len(cut.offset)
    zero = cut.formula.evaluate(lambda _, extent: torch.zeros(extent), (0,) * len(one), one)
    return abs(zero.item())
