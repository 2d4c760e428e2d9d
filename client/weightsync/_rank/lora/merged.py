"""Prepares, for each shard of an adapted tensor, the formula that merges its adapter into it."""

from collections import defaultdict
from functools import partial

from weightsync._rank.computed.computation import Stored
from weightsync._rank.computed.dequantize import Dequantized
from weightsync._rank.computed.formulas import Formula, Read
from weightsync._rank.computed.sources import FloatPart, floats_of
from weightsync._rank.lora.active import find_active
from weightsync._rank.lora.dora import Piece, with_gains
from weightsync._rank.lora.factors import find_terms
from weightsync._rank.lora.placement import Placement, locate
from weightsync._rank.lora.term import Merge
from weightsync._rank.sources.parts import Ints, Part
from weightsync._rank.sources.sharding import local_of, parts_of, summed
from weightsync._rank.views import Views
from weightsync.errors import LayoutError


def prepare(views: Views) -> dict[int, Formula]:
    """By shard number. Every rank calls it at once. The result holds none of the trainer's memory."""
    found = views.found
    active = find_active(found, "trainer")
    if active is None:
        raise LayoutError(
            "lora.mode is Merged, but the trainer has no PEFT LoRA layers to take the scaling from. Pass "
            "the PEFT model itself, not its state dict, or set lora.mode to None."
        )
    terms = find_terms(found, active)
    numbers = defaultdict(list)
    for number, (_, part) in enumerate(views.shards):
        if 0 not in part.extent and isinstance(part, FloatPart) == (part.leaf in found.quantized):
            numbers[part.leaf].append(number)
    # They last as long as the shards do. With many experts they take long to find.
    shards, placements = views.notes.get("placements", (None, {}))
    if shards is not views.shards:
        views.notes["placements"] = views.shards, (placements := {})

    merges: dict[int, Formula] = {}
    for leaf, term in terms.items():
        name, tensor = found.names[leaf], found.tensors[leaf]
        live = parts_of(name, leaf, floats_of(found, leaf))
        product = term.gather([(part.offset, part.extent) for part in live], local_of(tensor).device)
        if term.magnitude is not None:
            pieces = [
                Piece(
                    _reader(views, numbers[leaf], part),
                    part.extent,
                    Placement.of_box(part.offset, term.shape),
                )
                for part in live
            ]
            product = with_gains(term, product, pieces, partial(summed, tensor))
        for number in numbers[leaf]:
            if number not in placements:
                placements[number] = _place(name, term.shape, live, views.shards[number][1])
            merges[number] = Merge(product, placements[number])
    return merges


def _place(name: str, shape: Ints, live: list[Part], shard: Part) -> Placement:
    if (placement := locate(name, shape, live, shard)) is None:
        raise LayoutError(
            f"the checkpoint's tensors are not evenly spaced in the trainer's {name}, so its adapter cannot "
            "be merged. Make it contiguous, and shard it along its first axis."
        )
    return placement


def _reader(views: Views, shards: list[int], live: Part) -> Read:
    """Reads a part of the live tensor, from which `shards` are cut."""
    if live.leaf in views.found.quantized:
        origin = views.computed[shards[0]].origin
        assert isinstance(origin, Dequantized)
        return partial(origin._replace(start=live.start, strides=live.strides).read, views.tensors)
    local = local_of(views.found.tensors[live.leaf]).detach()
    view = local.as_strided(live.extent, live.strides, int(local.storage_offset()) + live.start)
    return partial(Stored(0).read, [view])
