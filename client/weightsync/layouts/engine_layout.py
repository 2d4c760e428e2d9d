"""What discovery has found of an engine, as a `Subscriber`'s target."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Sequence

import torch
from torch import nn

from weightsync._rank.checker.skip_marks import skip_check
from weightsync._rank.loader import Load, Weights
from weightsync._rank.own_hooks import OwnHooks
from weightsync.layouts import derived, groups, proof
from weightsync.layouts.agreement import Gather, alone, on_all_ranks
from weightsync.layouts.attributes import tensors_of, unexpanded, views_among
from weightsync.layouts.cuts import Cut, Cuts, plain
from weightsync.layouts.derived import Step
from weightsync.layouts.groups import Group
from weightsync.layouts.loading import Metas, NotFollowed
from weightsync.layouts.manifest import Manifest
from weightsync.layouts.probe import Notes
from weightsync.layouts.repacking import Repacking
from weightsync.shard import Ignored, Loaded, Shard

_DEFAULTS = (
    "_scale",
    "_zero_point",
)  # An engine has such parameters, as for its KV cache, that checkpoints lack.


@dataclasses.dataclass
class Followed:
    """How a model is loaded, where that could be followed. `notes` has nothing of `repacking`'s units."""

    load: Load
    notes: Notes
    repacking: Repacking
    groups: Sequence[Group] = ()  # of the units that only the loader can fill
    steps: Sequence[Step] = ()  # that refresh what the engine derives
    guessed: bool = False  # whether the units' tiers are yet to be decided


class EngineLayout(OwnHooks):
    """A `Subscriber`'s target. Pass `load=layout.loader(load)` as well, if `loaded` is not empty."""

    def __init__(
        self,
        model: nn.Module,
        manifest: Manifest,
        checkpoint: Metas,
        unused: Metas,
        followed: Followed | None = None,
        reason: str = "",
    ) -> None:
        self.model, self.checkpoint, self.quantization = model, checkpoint, manifest.quantization
        self.unused = unused
        """The checkpoint's tensors that no rank needs. A trainer may have them or not."""
        self.loaded = (
            checkpoint
            if followed is None
            else {name: checkpoint[name] for name in sorted(followed.notes.computed)}
        )
        """The canonical tensors that only the engine's loader can place."""
        self.reason = reason
        """Why the whole model must be loaded and finalised again at each update, if it must."""
        self.dummy = manifest.dummy
        """Whether the engine started without its checkpoint's values."""
        self.proven = followed is None
        """If not, call `prove` before the first update."""
        self.casts = derived.Casts(model)
        self._manifest = manifest
        self._changed = False  # whether a tier differs from the one that was guessed
        self._followed = followed or Followed(lambda _: None, Notes(), Repacking(model))
        self._notes, self._repacking = self._followed.notes, self._followed.repacking
        self.repacks = bool(self._repacking.units)
        """Whether the engine reworks some modules, and they are finalised one at a time."""
        self._lay_out()
        why = reason or f"the engine's loader computes with {min(self.loaded, default='')}"
        # They are made once, because new storage would look like an engine that has moved.
        self._wanted = [_stand_in(name, tensor, why) for name, tensor in self.loaded.items()]
        # Nothing shows what a loader that could not be followed really drops, so it is given these too.
        self._unused = [
            _stand_in(name, tensor, why, optional=True) if reason else Ignored.named(name)
            for name, tensor in unused.items()
        ]

    def _lay_out(self) -> None:
        self._cuts = Cuts(self._tensors, [*self._notes.cuts, *self._repacking.cuts])
        self._fills = [*self._notes.fills, *self._repacking.fills]
        self._placed = {cut.spot.key for cut in self._cuts.cuts} | {spot.key for spot, _ in self._fills}

    @property
    def in_place(self) -> bool:
        """Whether all that the engine takes is written straight to its memory."""
        return not (self.loaded or self._repacking.sliced())

    def _tensors(self) -> dict[str, torch.Tensor]:
        return tensors_of(self.model) | self._repacking.homes()

    def __call__(self) -> list[Shard]:
        return [*self.taken(dummy=self.dummy), *self._unused, *self._other_parameters()]

    def taken(self, *, dummy: bool = False) -> list[Shard]:
        """The shards for what the engine takes from a trainer: in place, as slices, or through its loader."""
        wanted = [*self._repacking.sliced(), *self._wanted]
        return [
            *self._cuts(dummy=dummy),
            *(dataclasses.replace(each, dummy=True) if dummy else each for each in wanted),
        ]

    def _other_parameters(self) -> list[Shard]:
        tensors, finalised = self._tensors(), self._repacking.finalised()
        parameters = dict(self.model.named_parameters()) | finalised
        placed = {key: tensors[key] for key in sorted(self._placed)}
        settled = (
            self._placed
            | self._notes.derived
            | self._repacking.dependent(derived=True)
            | views_among(placed | parameters)
        )
        reworked, dependent = self._repacking.parameters(), self._repacking.dependent(derived=False)
        shards = []
        for key, parameter in parameters.items():
            if key in settled or parameter.numel() == 0:
                continue
            tensor, made = plain(parameter), key in finalised or id(parameter) in reworked
            made |= self.quantization is not None and key.endswith(_DEFAULTS)
            if made:
                # No update need write a constant, such as a workspace, so no audit may scramble it.
                tensor = unexpanded(tensor) if key in dependent else skip_check(unexpanded(tensor))
            # The agent refuses by name what no loader fills and no trainer has, unless it is excluded.
            kind, name = (
                (Loaded, f"engine.{key}")
                if made or self.reason or key in self._notes.written
                else (Shard, key)
            )
            shards.append(kind(name, tensor, (0,) * tensor.ndim, tensor.shape, dummy=self.dummy))
        return shards

    def finalised(self) -> list[torch.Tensor]:
        """The tensors of reworked modules, some of which only their kernels refer to."""
        return list(self._repacking.finalised().values())

    def loader(self, load: Load) -> Load:
        """The engine's `load`, made fit for `loaded`. It finalises the reworked modules that it fills."""
        if not self._followed.groups:
            return load
        return functools.partial(groups.load_in_groups, self._followed.groups, self._repacking.load, load)

    def prove(self, reload: Load, gather: Gather = alone) -> "EngineLayout":
        """Returns this layout if the engine bears it out, or else another, which may load the model whole.

        Every rank calls it. If `dummy` is set, the engine is overwritten with generated values. `reload`
        loads and finalises those, unless the layout `repacks`.
        """
        try:
            with on_all_ranks(gather):
                if reason := self._fault(reload):
                    raise NotFollowed(reason)
        except NotFollowed as error:
            whole = EngineLayout(self.model, self._manifest, self.checkpoint, self.unused, reason=str(error))
            whole.dummy, whole.casts = self.dummy, self.casts
            return whole
        changed, self._changed, self.proven = any(gather(self._changed)), False, True
        return copy.copy(self) if changed else self

    def _fault(self, reload: Load) -> str:
        try:
            if self._followed.guessed:
                self._changed, self._followed.guessed = self._repacking.decide(asleep=False), False
                self._lay_out()
            return self._against_generated(reload) if self.dummy else self._against_checkpoint()
        except (NotFollowed, torch.OutOfMemoryError):
            raise
        except Exception as error:  # The other ranks are waiting for this one's answer.
            return f"its layout cannot be checked ({type(error).__name__}: {error})"

    def _against_checkpoint(self) -> str:
        def saved(cut: Cut) -> torch.Tensor | None:
            return self._manifest.values(cut.name, cut.offset, cut.extent)

        wrong = proof.against_checkpoint(self._tensors(), self._cuts.cuts, self._manifest)
        return wrong or self._repacking.check_stages(saved)

    def _against_generated(self, reload: Load) -> str:
        self.casts.look()
        generated = proof.Generated(self.checkpoint)

        def overwrite() -> None:
            if self.repacks:
                derived.refresh(self.model, [functools.partial(self._load_by_unit, generated.weights)])
            else:
                reload(generated.weights(self.checkpoint))

        wrong = proof.against_generated(self._tensors, self._cuts.cuts, generated, overwrite)
        return wrong or self._repacking.check_stages(generated.box)

    def _load_by_unit(self, weights: Callable[[Sequence[str]], Weights]) -> None:
        needs = {unit: {cut.name for cut in unit.cuts} for unit in self._repacking.units}
        needs |= {unit: group.names for group in self._followed.groups for unit in group.units}
        grouped = groups.grouped(needs)
        taken = set[str]().union(*(group.names for group in grouped))
        self._followed.load(weights([name for name in self.checkpoint if name not in taken]))
        for group in grouped:
            self._repacking.load(group.units, self._followed.load, weights(sorted(group.names)))
        for unit in (unit for unit, names in needs.items() if not names):  # They hold only constants.
            self._repacking.load([unit], lambda _: None, iter(()))

    def fill_padding(self) -> None:
        """Writes the constants that the loader would. Memory that was discarded has lost them."""
        tensors = self._tensors()
        with torch.inference_mode():
            for spot, value in self._fills:
                spot.view(tensors).fill_(value)

    def prepare(self) -> None:
        self.casts.look()
        self.fill_padding()

    def refresh(self) -> None:
        """Brings what the engine derives from its weights up to date. A `Subscriber` calls it."""
        self._repacking.refresh()
        derived.refresh(self.model, self._followed.steps)
        self.casts.refresh()


def _stand_in(name: str, meta: torch.Tensor, reason: str, *, optional: bool = False) -> Shard:
    empty = torch.empty((0,) * max(meta.ndim, 1), dtype=meta.dtype, device="cpu")
    shape = tuple(meta.shape) or (1,)
    return Loaded(name, empty, tuple(empty.shape), shape, wanted=True, optional=optional, reason=reason)
