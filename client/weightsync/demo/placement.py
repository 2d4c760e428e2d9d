"""Which device each process uses."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Placement:
    trainers: tuple[str, str]
    engines: tuple[str, str]


def place(gpus: int, colocated: bool = False) -> Placement:
    if gpus == 0:
        return Placement(trainers=("cpu", "cpu"), engines=("cpu", "cpu"))
    if gpus == 1:
        # NCCL refuses two ranks on one device, and gloo has only some collectives for CUDA tensors.
        # The engines use no collectives, so they can share it.
        return Placement(trainers=("cpu", "cpu"), engines=("cuda:0", "cuda:0"))
    if colocated:
        return Placement(trainers=("cuda:0", "cuda:1"), engines=("cuda:0", "cuda:1"))
    return Placement(trainers=("cuda:0", "cuda:1"), engines=(f"cuda:{2 % gpus}", f"cuda:{3 % gpus}"))
