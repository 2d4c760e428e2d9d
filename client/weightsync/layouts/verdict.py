"""Decides from trials how a unit is updated: in place, through an arrangement, or as a stage."""

import dataclasses
import enum
import functools
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import NamedTuple

import torch

from weightsync._rank.sources.overlap import storage_of
from weightsync._rank.sources.parts import PLAIN_FLOATS
from weightsync.layouts import arrangement, trials
from weightsync.layouts.arrangement import NotArranged, Piece
from weightsync.layouts.attributes import form_of, has_memory, same_bits, spans
from weightsync.layouts.cuts import Spot, plain
from weightsync.layouts.loading import NotFollowed
from weightsync.layouts.record import Blank
from weightsync.layouts.replay import Results, Tensors, dressed
from weightsync.layouts.results import Path, Result
from weightsync.layouts.trials import Values
from weightsync.layouts.unit import Unit


class Tier(enum.Enum):
    LEFT = enum.auto()
    ARRANGED = enum.auto()
    STAGED = enum.auto()


class Home(NamedTuple):
    """The memory that the tensor at `path` reaches over, as a vector of `dtype`."""

    path: Path
    dtype: torch.dtype

    def flat(self, tensor: torch.Tensor) -> torch.Tensor:
        reach = 1 + sum(
            (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
        )
        data = plain(tensor).as_strided((reach,), (1,)).view(torch.uint8)
        return data[: len(data) // self.dtype.itemsize * self.dtype.itemsize].view(self.dtype)


@dataclasses.dataclass(frozen=True)
class Verdict:
    """It holds for every unit of a kind."""

    tier: Tier
    how: str = ""  # what the engine does to such a unit, for reports
    dependent: frozenset[Path] = frozenset()  # results that change with the weights
    held: tuple[Path, ...] = ()  # the tensors that finalising gives
    derives: bool = False  # whether it must be finalised again after a write in place
    pieces: Mapping[tuple[object, ...], list[tuple[Home, Piece]]] = dataclasses.field(default_factory=dict)

    def pieces_of(self, unit: Unit, spot: Spot) -> list[tuple[Home, Piece]]:
        return self.pieces[(unit.replay.places[unit.keys[spot.key]], *spot[1:])]


def guess(unit: Unit) -> Verdict:
    """For an engine whose code cannot be run yet."""
    left = all(blank.is_like(unit.replay.live(unit.replay.places[blank])) for blank in unit.boxes)
    return Verdict(Tier.LEFT) if left else Verdict(Tier.STAGED, "reworks")


def judge(unit: Unit, weights: Container[int], expected: Verdict | None, seed: int) -> Verdict:
    """`weights` are the storages of the live model's parameters. `expected` is that of a unit of its kind."""
    try:
        if expected is not None and _holds(unit, weights, expected, seed):
            return expected
        return _Judge(unit, weights).verdict()
    except (NotFollowed, torch.OutOfMemoryError):
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise NotFollowed(
            f"what the engine does to {unit.replay.key} cannot be repeated ({cause})"
        ) from error


def _holds(unit: Unit, weights: Container[int], verdict: Verdict, seed: int) -> bool:
    """What is written in place is proven for each unit. A stage runs the engine's code anyway."""
    if verdict.tier is Tier.LEFT:
        return _Judge(unit, weights).leaves([seed], verdict.dependent)
    return verdict.tier is Tier.STAGED or _is_arranged(unit, verdict, [seed])


def _is_arranged(unit: Unit, verdict: Verdict, seeds: Iterable[int]) -> bool:
    """Whether the engine's code puts random values where the verdict says, and changes nothing else."""
    try:
        base = trials.run(unit, trials.uniform)
        return all(_bears_out(unit, verdict, base, trials.wild(unit, seed)) for seed in seeds)
    except torch.OutOfMemoryError:
        raise
    except Exception:  # Code that looks at the values is no mere rearrangement.
        return False


def _bears_out(unit: Unit, verdict: Verdict, base: Results, values: Values) -> bool:
    """It writes the values into `base`, as an update would."""
    found = trials.run(unit, values)
    for blank, spots in unit.boxes.items():
        given = {blank: trials.laid_like(blank, values(blank))}
        for spot in spots:
            for home, piece in verdict.pieces_of(unit, spot):
                box = tuple(slice(at, at + size) for at, size in zip(piece.corner, piece.extent, strict=True))
                view = piece.spot.view({"": home.flat(base[home.path].new)})
                view.copy_(unit.view(spot, given)[box].reshape(view.shape))
    homes = {home.path for pieces in verdict.pieces.values() for home, _ in pieces}
    laid_alike = all(
        found[path].fits and form_of(found[path].new) == form_of(found[path].live) for path in homes
    )
    return laid_alike and not _differing(base, found)


def _differing(a: Results, b: Results) -> set[Path]:
    return {path for path in a.keys() | b.keys() if path not in a or not a[path].equals(b.get(path))}


class _Judge:
    def __init__(self, unit: Unit, weights: Container[int]) -> None:
        self._unit, self._replay = unit, unit.replay
        self._shared = set(map(storage_of, unit.shared.values()))
        self._fence = trials.Fence(weights)
        tensors = trials.inputs(unit, trials.uniform)
        with self._replay.installed(dressed(tensors)) as finalise:
            self._base = finalise(self._fence)
        loaded = [self._replay.places[blank] for blank in unit.boxes]
        made = self._replay.without_untouched(self._base, tensors, but=loaded)
        self._held = tuple(
            path for path, each in made.items() if each.is_tensor and each.fits and not self._is_shared(each)
        )
        self._dependent: set[Path] = set()

    def verdict(self) -> Verdict:
        try:
            left = self._try(trials.tame)
        except (NotFollowed, torch.OutOfMemoryError):
            raise
        except Exception:  # It insists that some are equal, such as the scales of fused modules.
            self._try(functools.partial(trials.uniform, digit=1))
            left = False
        if left and self.leaves(trials.SEEDS):
            homes = {storage_of(self._base[self._replay.places[blank]].live) for blank in self._unit.boxes}
            copies = (path for path in self._dependent if not _lies_in(self._base[path], homes))
            return self._as(Tier.LEFT, derives=self._fence.read or any(copies))
        if self._fence.read or self._uses_borrowed():
            raise NotFollowed(f"the engine reworks {self._replay.key} together with another module's weights")
        if not all(self._base[path].is_tensor for path in self._dependent):
            return self._as(Tier.STAGED, "hands its kernel a private copy of")
        try:
            pieces = {} if self._unit.whole else dict(self._arrangement())
        except torch.OutOfMemoryError:
            raise
        except Exception:
            pieces = {}
        arranged, self._base = dataclasses.replace(self._as(Tier.ARRANGED, "rearranges"), pieces=pieces), {}
        if pieces and _is_arranged(self._unit, arranged, trials.SEEDS):
            return arranged
        return self._as(Tier.STAGED, "computes with")

    def _as(self, tier: Tier, how: str = "", *, derives: bool = False) -> Verdict:
        return Verdict(tier, how, frozenset(self._dependent), self._held, derives)

    def _is_shared(self, result: Result) -> bool:
        return _lies_in(result, self._shared)

    def _try(self, values: Values) -> bool:
        """Notes what depends on the values. Returns whether the loaded tensors are left as they were."""
        unit, replay = self._unit, self._replay
        tensors = trials.inputs(unit, values, values)
        found = replay.finalise(tensors)
        for path in _differing(self._base, found):
            if path not in found or path not in self._base or not replay.can_adopt(path, found[path]):
                raise NotFollowed(
                    f"the engine reworks {replay.label(path)} again after finalising its module"
                )
            self._dependent.update([] if self._is_shared(found[path]) else [path])
        if any(not same_bits(tensors[blank], values(blank)) for blank in unit.borrowed):
            raise NotFollowed(f"the engine reworks a weight that {replay.key} shares with another module")
        if not all(self._stays(blank, found) for blank in unit.boxes):
            return False
        kept: Tensors = {blank: found[replay.places[blank]].new for blank in unit.boxes}
        del found
        again = trials.inputs(unit, values, values)
        return all(same_bits(again[blank], each[blank]) for blank in unit.boxes for each in (tensors, kept))

    def _stays(self, blank: Blank, found: Results) -> bool:
        result = found.get(self._replay.places[blank])
        return result is not None and blank.is_like(result.new) and blank.is_like(result.live)

    def leaves(self, seeds: Iterable[int], dependent: frozenset[Path] | None = None) -> bool:
        """Whether random values are left as they are, and change no results but the `dependent`."""
        try:
            left = all(self._try(trials.wild(self._unit, seed)) for seed in seeds)
        except (NotFollowed, torch.OutOfMemoryError):
            raise
        except Exception:
            return False
        return left and (dependent is None or self._dependent <= dependent)

    def _uses_borrowed(self) -> bool:
        """A handle is new at each run, so it is taken to use them if they are read at all."""
        if not self._unit.borrowed:
            return False
        tensors = trials.inputs(self._unit, trials.uniform, trials.tame)
        fence = trials.Fence({storage_of(tensors[blank]) for blank in self._unit.borrowed})
        with self._replay.installed(dressed(tensors)) as finalise:
            changed = _differing(self._base, finalise(fence)) & self._dependent
        return any(fence.read or isinstance(self._base[path].new, torch.Tensor | float) for path in changed)

    def _arrangement(self) -> Iterator[tuple[tuple[object, ...], list[tuple[Home, Piece]]]]:
        anchors, self._base = self._anchors(), {}
        unmarked = self._marked(None, lambda _: None)
        for blank, spots in self._unit.boxes.items():
            homes = {}
            for number, path in enumerate(anchors):
                held = unmarked[path].new.dtype
                homes[str(number)] = Home(
                    path, held if {held, blank.dtype} <= set(PLAIN_FLOATS) else blank.dtype
                )
            run = functools.partial(self._marked_flats, blank, homes)
            moves = arrangement.learn(blank.shape, blank.strides, _flats(unmarked, homes), run)
            # A trainer's values are cast once, and a tensor has one dtype on a rank.
            dtypes = {homes[key].dtype for key in moves}
            if len(dtypes) != 1 or (dtypes != {blank.dtype} and torch.float32 not in {*dtypes, blank.dtype}):
                raise NotArranged
            for spot in spots:
                pieces = [
                    (homes[key], piece) for key, each in moves.items() for piece in each.pieces(spot, "")
                ]
                yield (self._replay.places[blank], *spot[1:]), pieces

    def _marked(self, blank: Blank | None, mark: Callable[[torch.Tensor], None]) -> Results:
        """Padding has the background too, as the marks cross it."""
        tensors = trials.inputs(self._unit, trials.uniform)
        for each in self._unit.boxes:
            tensors[each].copy_(trials.uniform(each))
        if blank is not None:
            mark(tensors[blank])
        return self._replay.finalise(tensors)

    def _marked_flats(
        self, blank: Blank, homes: Mapping[str, Home], mark: Callable[[torch.Tensor], None]
    ) -> dict[str, torch.Tensor]:
        return _flats(self._marked(blank, mark), homes)

    def _anchors(self) -> list[Path]:
        """For each live storage that depends on the weights, the tensor of which any others are views."""
        groups: dict[int, list[Path]] = defaultdict(list)
        for path in (path for path in self._base if path in self._dependent):
            groups[storage_of(self._base[path].live)].append(path)
        anchors = [max(paths, key=lambda path: self._base[path].live.nbytes) for paths in groups.values()]
        for anchor, paths in zip(anchors, groups.values(), strict=True):
            if not all(spans(self._base[anchor].live, self._base[path].live) for path in paths):
                raise NotArranged
        return anchors


def _flats(found: Results, homes: Mapping[str, Home]) -> dict[str, torch.Tensor]:
    return {key: home.flat(found[home.path].new) for key, home in homes.items()}


def _lies_in(result: Result, storages: Container[int]) -> bool:
    return result.is_tensor and has_memory(result.live) and storage_of(result.live) in storages
