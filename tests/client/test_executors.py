"""The three executors on the same seeded lists. They must give one another's bits, and torch's."""

import random
import struct

import pytest
import torch

from harness import bits
from weightsync._rank import devices, native
from weightsync._rank.executors import self_test
from weightsync._rank.executors.lists import FLOATS, INTEGERS, Op, Step, aligned
from weightsync._rank.executors.runner import Bound, Runner
from weightsync._rank.executors.table import table_of

CHANGES, DATA, SIZE = 1 << 12, 1 << 20, 2 << 20
NANS = {torch.float16: 0x7E00, torch.bfloat16: 0x7FC0, torch.float32: 0x7FC00000, torch.float64: 0x7FF8 << 48}
OTHERS = torch.uint8, torch.int16, torch.int32, torch.int64, torch.float8_e4m3fn, torch.complex64


def noise(shape, dtype, chance):
    """Any bit patterns. In floats, many lie at or by a tie, a limit or the subnormals of a narrower one."""
    generator = torch.Generator().manual_seed(chance.getrandbits(32))
    raw = torch.randint(256, (*shape, dtype.itemsize), dtype=torch.uint8, generator=generator)
    tensor = raw.view(dtype).view(shape)
    if dtype in (torch.float32, torch.float64):
        narrow = chance.choice([torch.float16, torch.bfloat16, torch.float32][: dtype.itemsize // 4 + 1])
        low = noise(shape, narrow, chance)
        ties = (low.double() / 2 + (bits(low) + 1).view(narrow).double() / 2).to(dtype)
        bits(ties).add_(torch.randint(-1, 2, shape, generator=generator))
        chosen = torch.rand(shape, generator=generator) < 0.7
        bits(tensor)[chosen] = bits(ties)[chosen]
        if chance.random() < 0.5:  # The fastest loops leave a run with a NaN to slower ones.
            bits(tensor)[~tensor.to(torch.bfloat16).isfinite()] = 0
    return tensor


def cast(tensor, dtype):
    if tensor.dtype == dtype:
        return bits(tensor).clone(memory_format=torch.contiguous_format)
    return bits(tensor.to(dtype)).masked_fill(tensor.isnan(), NANS[dtype]).contiguous()


def as_bytes(tensor):
    return bytes(tensor.contiguous().view(-1).view(torch.uint8).tolist())


class Case:
    """A shard that is a permuted part of a larger tensor, and a box of it."""

    def __init__(self, seed):
        self.chance = chance = random.Random(seed)
        self.shape = [chance.randint(1, 5) for _ in range(chance.randint(0, 2))]
        self.shape.append(chance.choice([1, 3, 64, 70, 128, 320, 2112]))
        dtype = chance.choice([*FLOATS.values(), torch.float32, torch.float32, chance.choice(OTHERS)])
        self.wanted = chance.choice([*FLOATS.values(), torch.bfloat16]) if dtype in NANS else dtype
        axes = range(len(self.shape))
        self._order = chance.sample(axes, len(axes)) if chance.random() < 0.3 else [*axes]
        self.whole = noise([self.shape[axis] + chance.randint(0, 1) for axis in self._order], dtype, chance)
        self.offset = [chance.randrange(size) * (chance.random() < 0.3) for size in self.shape]
        self.extent = [size - at for size, at in zip(self.shape, self.offset, strict=True)]

    def shard(self, whole):
        ordered = whole.permute([self._order.index(axis) for axis in range(whole.ndim)])
        return ordered[tuple(map(slice, self.shape))]

    def box(self, whole):
        return self.shard(whole)[tuple(slice(at, None) for at in self.offset)]

    def step(self, op, dtype, count=0):
        return Step(op, 0, self.offset, self.extent, dtype, DATA, CHANGES, count)

    def positions(self):
        elements = self.box(self.whole).numel()
        return sorted(self.chance.sample(range(elements), self.chance.randint(0, min(elements, 300))))


@pytest.fixture
def run(gpus):
    """Runs a step in each executor. Gives the result, the window and the tensor, on which all must agree."""
    runner = Runner(writable=True)
    for device in native.CPU, 0:
        runner.add_executor(device)

    def run_in(device, case, step, contents):
        whole = case.whole.clone()
        whole = whole if device == native.OTHER else devices.moved(whole, device)
        tensors = [case.shard(whole)]
        runner.bind(Bound(table_of(tensors, [0] if device == native.OTHER else []), lambda: tensors))
        memory[:] = bytes(SIZE)
        for at, content in contents.items():
            memory[at : at + len(content)] = content
        [result] = self_test.run_steps(runner, memory, [step])
        return result, memory[CHANGES:], as_bytes(whole.cpu())

    def run(case, step, contents):
        first, *others = (run_in(device, case, step, contents) for device in (native.OTHER, native.CPU, 0))
        assert [other == first for other in others] == [True, True]
        return first

    with self_test.scratch(runner, SIZE) as memory:
        yield run


def test_reads_and_diffs_have_torchs_bits(run):
    for seed in range(150):
        case = Case(seed)
        expected = cast(case.box(case.whole), case.wanted)
        (fingerprint, *_), window, tensor = run(case, case.step(Op.READ, case.wanted), {})
        assert window[DATA - CHANGES :][: expected.nbytes] == as_bytes(expected), seed
        assert tensor == as_bytes(case.whole)

        positions, base = case.positions(), expected.clone()
        base.view(-1)[positions] ^= 1
        step = case.step(Op.DIFF, case.wanted, len(positions))
        result, window, _ = run(case, step, {DATA: as_bytes(base)})
        assert result[:2] == (fingerprint, len(positions)), seed
        assert [*struct.unpack_from(f"<{len(positions)}I", window)] == positions
        assert window[aligned(4 * len(positions)) :].startswith(as_bytes(expected.view(-1)[positions]))


def test_writes_and_patches_keep_every_bit_and_touch_nothing_else(run):
    for seed in range(150, 300):
        case = Case(seed)
        dtype, integer = case.whole.dtype, INTEGERS[case.whole.itemsize]
        expected = bits(case.whole).clone()
        values = cast(case.box(case.whole), dtype)
        if (op := case.chance.choice([Op.WRITE, Op.ADD, Op.SET])) == Op.WRITE:
            values = bits(noise(case.extent, dtype, case.chance))
            step, contents = case.step(op, dtype), {DATA: as_bytes(values)}
        else:
            positions = case.positions()
            numbers = noise([len(positions)], integer, case.chance)
            values.view(-1)[positions] = numbers + values.view(-1)[positions] * (op == Op.ADD)
            listed = struct.pack(f"<{len(positions)}I", *positions).ljust(aligned(4 * len(positions)))
            step, contents = case.step(op, dtype, len(positions)), {CHANGES: listed + as_bytes(numbers)}
        case.box(expected).copy_(values)
        (fingerprint, *_), _, tensor = run(case, step, contents)
        assert tensor == as_bytes(expected), seed

        case.whole = expected.view(dtype)
        assert run(case, case.step(Op.FINGERPRINT, dtype), {})[0][0] == fingerprint


def test_the_self_test_runs_in_a_python_without_memfd_create(monkeypatch):
    monkeypatch.delattr("os.memfd_create")
    with self_test.scratch(Runner(writable=True), SIZE) as memory:
        assert len(memory) == SIZE
