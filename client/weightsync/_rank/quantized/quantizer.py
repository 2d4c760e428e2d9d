"""Makes a trainer rank's quantised outputs ready at each publish, and adds them to its shards."""

import contextlib
import functools
import struct
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch

from weightsync import errors
from weightsync._proto import window_pb2 as pb
from weightsync._rank.adamw.detector import Placed
from weightsync._rank.executors.appended import Appended
from weightsync._rank.executors.codes import Encoded
from weightsync._rank.executors.runner import Bound
from weightsync._rank.executors.table import Measured, Table
from weightsync._rank.names.merging import number_of
from weightsync._rank.quantized.exchange import split
from weightsync._rank.quantized.marks import Changes
from weightsync._rank.quantized.parts import Part
from weightsync._rank.quantized.recipe import CODES, SCALES, Recipe
from weightsync._rank.quantized.rules import Rules
from weightsync._rank.quantized.tables import Tables
from weightsync._rank.sources.survey import without_collections
from weightsync._rank.threads import OneThread
from weightsync._rank.views import Views
from weightsync._rank.window import Window
from weightsync.shard import Shard

# The agent's limit on a message, less room for what is around the numbers.
_MOST_EXCHANGED = (16 << 20) - 64


@contextlib.contextmanager
def _plainly() -> Iterator[None]:
    with torch.inference_mode(False), torch.no_grad(), OneThread():
        yield


class Quantizer:
    """It lasts as long as the plan and the rank's layout do, and holds none of the trainer's memory."""

    @without_collections()
    def __init__(self, plan: pb.Quantizing, views: Views, rules: Rules) -> None:
        self.plan, self.infos = plan, views.infos
        recipes = [Recipe.of(each) for each in plan.formats]
        self._recipes = [recipes[part.format] for part in plan.parts]
        self._parts = [
            Part(part, recipe, views.infos[part.shard])
            for part, recipe in zip(plan.parts, self._recipes, strict=True)
        ]
        self._rules = {recipe: rules.of(recipe) for recipe in dict.fromkeys(self._recipes)}
        self._rule_names = {recipe: rules.name(recipe) for recipe in self._rules}
        self._own: Table | None = None  # the rank's own table, when the devices were last looked at
        self._changes: list[Changes] = []  # by tables, under the AdamW detector
        self._build(self._devices_of(views))

    def extend(self, views: Views, own: Bound) -> Bound:
        """`own`, and then the outputs. Their tables follow the floats to another device."""
        if own.table is not self._own:
            if (devices := self._devices_of(views)) != self._devices:
                before = self._entries
                self._build(devices)
                with _plainly():
                    for old, new in zip(before, self._entries, strict=True):
                        _memory(new).copy_(_memory(old))
            self._own = own.table
        return self._appended.to(own)

    def measure(self, window: Window, bound: Bound, out: pb.Maxima) -> None:
        """`bound` is one that `extend` has given."""
        window.measure(bound, self._measured)
        tensors = functools.cache(bound.tensors)
        values = []
        with _plainly():
            for tables in self._tables:
                tables.gather(lambda shard: bound.reader(tensors(), shard))
                values.append(tables.exchange.offer(out))
        for recipe in self._rules:
            out.MergeFrom(pb.Maxima(keys=[number_of(f"{recipe} rule")], starts=[0], counts=[2]))
            values.append(bytearray(self._proof(recipe)))
        out.values = b"".join(values)
        if (size := out.ByteSize()) > _MOST_EXCHANGED:
            raise errors.LayoutError(
                f"this rank's shards cut so many quantised blocks that it would exchange {size} bytes, and "
                f"the limit is {_MOST_EXCHANGED}. Cut the weights between blocks, or by rows."
            )

    def prepare(self, agreed: pb.Maxima, *, adamw: bool) -> None:
        sizes = [tables.exchange.size for tables in self._tables]
        values = split(agreed.values, sizes + [8] * len(self._rules))
        for recipe, proof in zip(self._rules, values[len(sizes) :], strict=True):
            if proof != self._proof(recipe):
                raise errors.SpecError(
                    f"this rank's scale rule for {recipe.name} is {self._rule_names[recipe]}, and another "
                    "rank's is not. Give all the trainer's ranks the same scale_rule."
                )
        with _plainly():
            self._changes = (self._changes or [*map(Changes, self._tables)]) if adamw else []
            for number, tables in enumerate(self._tables):
                tables.exchange.accept(values[number])
                tables.finish(self._changes[number].blocks if adamw else None)
            for changes in self._changes:
                changes.compare()

    def float_casts(self, casts: Sequence[pb.Cast]) -> list[pb.Cast]:
        """The casts of the rank's own shards whose marks these need."""
        sent = {cast.shard for cast in casts}
        needed = [cast for cast in casts if cast.shard < len(self.infos)]
        for number, (part, recipe, output) in enumerate(self._outputs(), len(self.infos)):
            if output.output == CODES and number in sent:
                needed.append(pb.Cast(shard=part.shard, dtype=recipe.dtype))
        return needed

    @without_collections()
    def scales(self) -> dict[int, Shard]:
        """The outputs that hold a scale for each block, group or channel, by shard number."""
        found = {}
        for index, (part, recipe, output) in enumerate(self._outputs()):
            if output.output == SCALES and recipe.rows:
                shape = *part.shape[:-2], *(-(-side.size // side.block) for side in (part.rows, part.columns))
                name, tensor = part.name + recipe.scale_suffix, _memory(self._entries[index])
                found[len(self.infos) + index] = Shard(name, tensor, tuple(output.offset), shape)
        return found

    def marks(self, floats: Sequence[Placed | str]) -> list[Placed | str]:
        """For each output, its marks or why it has none."""
        with _plainly():
            made = [list(changes.marks(floats)) for changes in self._changes]
        return [each for tables, number in self._places for each in made[tables][number]]

    def published(self) -> None:
        for changes in self._changes:
            changes.published()

    def _outputs(self) -> Iterator[tuple[Part, Recipe, pb.Quantizing.Output]]:
        for part, recipe in zip(self._parts, self._recipes, strict=True):
            yield from ((part, recipe, output) for output in part.outputs)

    def _proof(self, recipe: Recipe) -> bytes:
        """A number and its complement come back from the exchange only if every rank gave the same."""
        number = number_of(self._rule_names[recipe]) >> 32
        return struct.pack("<II", number, number ^ 0xFFFFFFFF)

    def _devices_of(self, views: Views) -> list[torch.device]:
        return [views.tensors[part.shard].device for part in self._parts]

    def _build(self, devices: list[torch.device]) -> None:
        groups: dict[tuple[Recipe, torch.device], list[Part]] = defaultdict(list)
        numbers: dict[tuple[Recipe, torch.device], int] = {}
        places = []
        for part, key in zip(self._parts, zip(self._recipes, devices, strict=True), strict=True):
            places.append((numbers.setdefault(key, len(numbers)), len(groups[key])))
            groups[key].append(part)
        with _plainly():
            self._tables = [
                Tables(recipe, self._rules[recipe], parts, device)
                for (recipe, device), parts in groups.items()
            ]
            self._measured = Measured([box for tables in self._tables for box in tables.boxes()])
        self._entries = [each for tables, number in places for each in self._tables[tables].outputs[number]]
        self._appended = Appended(self._entries)
        self._devices, self._places = devices, places
        self._changes = []


def _memory(entry: torch.Tensor | Encoded) -> torch.Tensor:
    return entry.blocks.table if isinstance(entry, Encoded) else entry
