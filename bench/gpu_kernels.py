"""Row G1: runs the program that times the kernels."""

from dataclasses import dataclass

from bench import programs


@dataclass(frozen=True)
class Pass:
    bytes: int
    """The weights that it reads, and for a copy, those that it writes too."""
    seconds: list[float]

    @property
    def rates(self) -> list[float]:
        return [self.bytes / seconds for seconds in self.seconds]


@dataclass(frozen=True)
class Kernels:
    gpu: str
    changed_share: float
    batch_blocks: int
    passes: dict[str, Pass]


def measure(mib: int, repeats: int) -> Kernels:
    found = programs.run("gpu_kernels", mib, repeats, row="G1", target="gpu-programs")
    return Kernels(**found | {"passes": {name: Pass(**each) for name, each in found["passes"].items()}})
