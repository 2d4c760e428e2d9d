"""Runs a native executor against torch's copies, on a few small tensors of its own."""

import contextlib
import ctypes
import mmap
import os
import struct
from collections.abc import Iterator, Sequence

import torch

from weightsync import errors
from weightsync._rank import devices, native
from weightsync._rank.executors.appended import Appended
from weightsync._rank.executors.codes import Arithmetic, Blocks, Code, Encoded
from weightsync._rank.executors.lists import RESULT, Op, Step, aligned
from weightsync._rank.executors.runner import NOTHING, Bound, Runner
from weightsync._rank.executors.table import Measured, table_of
from weightsync._rank.sources.parts import Ints

# No agent gives an arena this number.
MEMORY = 2**32 - 1
_ROWS, _COLUMNS = 12, 200
_PART = 16 << 10  # of the memory, which has a list, changes, and then a part for each step's data
_CHANGES = 3, 77, 1200
_MFD_CLOEXEC = 1


@contextlib.contextmanager
def scratch(runner: Runner, size: int) -> Iterator[mmap.mmap]:
    """Memory that lists can name, as `MEMORY`."""
    # Some builds of Python, such as conda-forge's, have no os.memfd_create.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"weightsync-self-test", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    with open(descriptor, "r+b") as file:
        file.truncate(size)
        runner.map(MEMORY, file.fileno(), size, writable=True)
        try:
            with mmap.mmap(file.fileno(), size) as memory:
                yield memory
        finally:
            runner.unmap(MEMORY)


def run_steps(runner: Runner, memory: mmap.mmap, steps: Sequence[Step]) -> list[tuple[int, ...]]:
    """Lays their list at the start of the memory. Returns each one's list::Result."""
    listed = b"".join(step.packed(MEMORY) for step in steps)
    memory[: len(listed)] = listed
    runner.run(MEMORY, 0, len(listed))
    at = aligned(len(listed))
    return [*RESULT.iter_unpack(memory[at : at + len(steps) * RESULT.size])]


def check(runner: Runner, device: int) -> None:
    """Raises `Unavailable` if the device's executor fails, or gives other bits. It leaves nothing bound."""
    special = _arranged_trial if runner.writable else _codes_trial
    with torch.inference_mode(False), scratch(runner, 6 * _PART) as memory:
        try:
            own, portable = (
                _trial(runner, memory, each) | special(runner, memory, each)
                for each in (device, native.OTHER)
            )
        finally:
            runner.bind(NOTHING)
    if wrong := [name for name in own if own[name] != portable[name]]:
        raise errors.Unavailable(f"in its self-test, the executor's {wrong[0]} were not torch's.")


def _placed(tensor: torch.Tensor, device: int) -> torch.Tensor:
    return tensor if device == native.OTHER else devices.moved(tensor, device)


def _bound(tensors: list[torch.Tensor], device: int, arranged: dict[int, Ints]) -> Bound:
    copied = range(len(tensors)) if device == native.OTHER else ()
    return Bound(table_of(tensors, copied, arranged), lambda: tensors, arranged=arranged)


def _noise() -> torch.Tensor:
    """Bit patterns from all over the range, with NaNs and subnormals among them."""
    return torch.arange(_ROWS * _COLUMNS, device="cpu").mul_(0x9E3779B1).to(torch.int32).view(_ROWS, _COLUMNS)


def _trial(runner: Runner, memory: mmap.mmap, device: int) -> dict[str, object]:
    noise = _noise()
    tensors = [noise.view(torch.float32), noise.to(torch.int16).t().contiguous().t()]
    tensors = [_placed(tensor, device) for tensor in tensors]
    runner.bind(_bound(tensors, device, {}))
    memory[:] = bytes(len(memory))
    whole, inner = ((0, 0), (_ROWS, _COLUMNS)), ((1, 8), (_ROWS - 2, _COLUMNS - 9))
    reads = [
        Step(Op.READ, 0, *whole, torch.bfloat16, data=2 * _PART),
        Step(Op.READ, 0, *inner, torch.float16, data=3 * _PART),
        Step(Op.READ, 1, *inner, torch.int16, data=4 * _PART),
    ]
    found: dict[str, object] = {
        "fingerprints": run_steps(runner, memory, reads),
        "reads": memory[2 * _PART :],
    }

    for position in _CHANGES:
        memory[2 * _PART + 2 * position] ^= 1
    count = len(_CHANGES)
    counted = run_steps(runner, memory, [Step(Op.DIFF, 0, *whole, torch.bfloat16, 2 * _PART, _PART, count)])
    found["diffs"] = counted, memory[_PART : 2 * _PART]

    if runner.writable:
        struct.pack_into(f"<{len(_CHANGES)}I", memory, _PART, *_CHANGES)
        writes = [
            Step(Op.WRITE, 0, *inner, torch.float32, data=2 * _PART),
            Step(Op.ADD, 1, *whole, torch.int16, changes=_PART, count=count),
        ]
        results = run_steps(runner, memory, writes)
        found["writes"] = results, tensors[0].view(torch.int32).tolist(), tensors[1].tolist()
    return found


def _arranged_trial(runner: Runner, memory: mmap.mmap, device: int) -> dict[str, object]:
    tensor = _placed(_noise().to(torch.int16), device)
    pairs = tensor.view(3, _COLUMNS // 2, _ROWS // 3, 2).permute(0, 2, 1, 3)
    runner.bind(_bound([pairs], device, {0: (_ROWS, _COLUMNS)}))
    struct.pack_into(f"<{len(_CHANGES)}I", memory, _PART, *_CHANGES)
    steps = [
        Step(Op.WRITE, 0, (1, 8), (2, _COLUMNS - 9), torch.int16, data=2 * _PART),
        Step(Op.ADD, 0, (3, 0), (_ROWS - 3, _COLUMNS), torch.int16, changes=_PART, count=len(_CHANGES)),
    ]
    return {"arranged writes": (run_steps(runner, memory, steps), tensor.tolist())}


def _codes_trial(runner: Runner, memory: mmap.mmap, device: int) -> dict[str, object]:
    floats = _placed(_noise().float(), device)
    table = _placed(torch.ones(3, 7, dtype=torch.float32, device="cpu"), device)
    blocks = Blocks(0, (0, 0), (_ROWS, _COLUMNS), False, torch.bfloat16, (5, 32), (1, 8), table)
    bound = _bound([floats], device, {})
    runner.bind(bound)
    runner.measure(Measured([blocks]))
    sizes = table.tolist()

    table = _placed(torch.tensor(sizes, dtype=torch.float32, device="cpu").div_(7), device)
    shards = [
        Encoded(blocks._replace(table=table), Arithmetic(code, False, code == Code.INT4, *code.limits))
        for code in Code
    ]
    runner.bind(Appended(shards).to(bound))
    steps = [
        Step(Op.READ, number, (0, 0), shard.extent, shard.arithmetic.code.dtype, data=number * _PART)
        for number, shard in enumerate(shards, 1)
    ]
    return {"block sizes": sizes, "codes": (run_steps(runner, memory, steps), memory[_PART:])}
