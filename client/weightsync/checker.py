"""`subscriber.checker`."""

import contextlib
import os
from pathlib import Path

from weightsync import errors
from weightsync._proto import window_pb2 as pb
from weightsync._rank.checker.snapshot_file import SnapshotFile
from weightsync._rank.engine_hooks import EngineHooks
from weightsync._rank.session import Session
from weightsync.report import CheckReport


class Checker:
    """Shows whether a sync, this one or any other, writes all of one rank's weights.

    Take a `snapshot`, `reset`, sync the same weights again, and `compare`. Each rank makes these calls by
    itself, and no trainer is needed. The engine must not generate between `reset` and the sync.
    """

    def __init__(self, session: Session, hooks: EngineHooks) -> None:
        self._session = session
        self._hooks = hooks

    def snapshot(self) -> CheckReport:
        """Copies all parameters and buffers to the agent, in place of any earlier snapshot."""
        return self._call(pb.Call.SNAPSHOT)

    def reset(self) -> CheckReport:
        """Scrambles them, so that whatever the next sync leaves out will show."""
        scrambled, self._hooks.scrambled = self._hooks.scrambled, True
        try:
            return self._call(pb.Call.RESET)
        except (errors.BudgetError, errors.SpecError, errors.LayoutError):  # These come before any write.
            self._hooks.scrambled = scrambled
            raise

    def compare(self) -> CheckReport:
        """Releases the snapshot if every bit is back. Otherwise keeps it, and raises `CheckError`."""
        report = self._call(pb.Call.COMPARE)
        self._hooks.scrambled = False
        return report

    def restore(self) -> CheckReport:
        """Writes the snapshot back into the engine, and releases it."""
        report = self._call(pb.Call.RESTORE)
        self._hooks.scrambled = False
        return report

    def save(self, path: str | os.PathLike[str]) -> CheckReport:
        """Writes the snapshot, or that of a failed audit, to a safetensors file."""
        if not isinstance(path, str | os.PathLike):
            raise errors.SpecError(f"path must be a path, not {path!r}.")
        try:
            if Path(path).is_dir():
                raise errors.SpecError(f"{path} is a folder. Name a file in it.")
            file = self._hooks.file = SnapshotFile(Path(path))
        except (OSError, ValueError) as error:
            raise errors.SpecError(f"cannot write {path}: {getattr(error, 'strerror', error)}.") from None
        with contextlib.closing(file):
            try:
                report = self._call(pb.Call.SAVE)
            finally:
                self._hooks.file = None
            file.commit()
        return report

    def _call(self, kind: pb.Call.Kind) -> CheckReport:
        if self._hooks.offloaded and kind != pb.Call.SAVE:
            raise errors.SpecError("the engine is offloaded. Call update() first, which brings it back.")
        report = self._session.call(pb.Call(kind=kind)).audit
        assert report is not None
        return report
