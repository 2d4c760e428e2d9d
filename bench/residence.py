"""How much memory processes take, as the kernel counts it."""

from collections.abc import Sequence
from pathlib import Path

_RESET_PEAK = "5"
"""What proc_pid_clear_refs(5) takes to bring `VmHWM` down to `VmRSS`."""


class Residence:
    """The resident memory of some processes, above what they have when this is constructed."""

    def __init__(self, pids: Sequence[int]) -> None:
        self._folders = [Path(f"/proc/{pid}") for pid in pids]
        self.reset()
        self._idle_bytes = self._sum("VmRSS")

    def reset(self) -> None:
        for folder in self._folders:
            (folder / "clear_refs").write_text(_RESET_PEAK)

    def peak_bytes(self) -> int:
        """The sum of each one's peak since the last reset."""
        return self._sum("VmHWM") - self._idle_bytes

    def _sum(self, field: str) -> int:
        lines = (line for folder in self._folders for line in (folder / "status").read_text().splitlines())
        return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith(f"{field}:"))
