"""The hooks around an optimizer's step, which keep the marks up to date."""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from weightsync._rank.adamw.checksum import checksum
from weightsync._rank.adamw.marks import Marks
from weightsync._rank.adamw.memory import Scratch, flat, local, to_host
from weightsync._rank.adamw.undo import Irreversible, Settings, mark_step, refusal

EDITED = "it was edited outside the optimizer's step"


@dataclass(eq=False)
class Track:
    """What has happened to one parameter since the last publish."""

    marks: Marks
    dtypes: frozenset[torch.dtype]
    """The casts whose changes are marked."""
    dtype: torch.dtype
    checksum: float
    """The checksum of the weights after the last marked step, in the model's own `dtype`."""
    lost: str = ""
    """Why the marks no longer cover every change."""

    def lose(self, reason: str) -> None:
        self.lost = self.lost or reason
        self.marks = Marks(self.marks.count)


class StepWatch:
    """Follows one optimizer until it is closed or dropped."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self._tracks: Mapping[int, Track] = {}
        self._counts: dict[int, float] = {}
        self._pre = optimizer.register_step_pre_hook(self._hook(StepWatch._before))
        self._post = optimizer.register_step_post_hook(self._hook(StepWatch._after))
        self._removals = [weakref.finalize(self, handle.remove) for handle in (self._pre, self._post)]

    def follow(self, tracks: Mapping[int, Track]) -> None:
        self._tracks = tracks
        # The user's own hooks may move the scheduler or edit weights, so ours must be nearest to the step.
        for handle, last in (self._pre, True), (self._post, False):
            if isinstance(hooks := handle.hooks_dict_ref(), OrderedDict) and handle.id in hooks:
                hooks.move_to_end(handle.id, last=last)

    def close(self) -> None:
        for remove in self._removals:
            remove()

    def _hook(self, method: Callable[["StepWatch", Optimizer], None]) -> Callable[..., None]:
        reference = weakref.ref(self)

        def hook(optimizer: Optimizer, *_: object) -> None:
            if (watch := reference()) is None:
                return
            try:
                # Waiting for the device would break a capture. The checksum notices the graph's replays.
                if not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
                    with torch.inference_mode(False), torch.no_grad():
                        method(watch, optimizer)
            except Exception as error:
                for track in watch._tracks.values():
                    track.lose(f"following a step failed with {type(error).__name__}: {error}"[:200])

        uncompiled: Callable[..., None] = torch.compiler.disable(hook)
        return uncompiled

    def _before(self, optimizer: Optimizer) -> None:
        followed = [(tensor, track) for _, tensor, track in self._followed(optimizer)]
        for track, value in _checksums(followed):
            if value != track.checksum:
                track.lose(EDITED)
        self._counts = _step_counts(optimizer, [tensor for tensor, _ in followed])

    def _after(self, optimizer: Optimizer) -> None:
        followed = list(self._followed(optimizer))
        before, self._counts = self._counts, {}
        counts = _step_counts(optimizer, [tensor for _, tensor, _ in followed])
        settings = [Settings.of(optimizer, group) for group in optimizer.param_groups]
        stepped, scratch = [], Scratch()
        for group, tensor, track in followed:
            # The count stands still for a missing gradient, and for an overflow in a fused step.
            if (count := counts[id(tensor)]) == before.get(id(tensor)):
                continue
            try:
                if count - 1 != before.get(id(tensor)):
                    raise Irreversible("its step count did not rise by one in a step")
                if reason := refusal(optimizer, tensor.dtype):
                    raise Irreversible(reason)
                state = optimizer.state[tensor]
                mark_step(tensor, state, count, settings[group], track.dtypes, track.marks, scratch)
                stepped.append((tensor, track))
            except Irreversible as error:
                track.lose(str(error))
        for track, value in _checksums(stepped):
            track.checksum = value

    def _followed(self, optimizer: Optimizer) -> Iterator[tuple[int, torch.Tensor, Track]]:
        for number, group in enumerate(optimizer.param_groups):
            for tensor in group["params"]:
                if (track := self._tracks.get(id(tensor))) and not track.lost:
                    yield number, tensor, track


def _checksums(followed: Sequence[tuple[torch.Tensor, Track]]) -> Iterator[tuple[Track, float]]:
    """Leaves out what is offloaded, and so cannot be stepped."""
    sums = [
        (track, checksum(values, track.dtype))
        for tensor, track in followed
        if (values := flat(tensor)) is not None
    ]
    return zip([track for track, _ in sums], to_host([value for _, value in sums]), strict=True)


def _step_counts(optimizer: Optimizer, tensors: Sequence[torch.Tensor]) -> dict[int, float]:
    counts: dict[int, Any] = {
        id(tensor): optimizer.state.get(tensor, {}).get("step", 0) for tensor in tensors
    }
    held = {key: local(count) for key, count in counts.items() if isinstance(count, torch.Tensor)}
    return counts | dict(zip(held, to_host(list(held.values())), strict=True))
