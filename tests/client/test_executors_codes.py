"""The three executors on seeded blocks of floats, and on arranged shards. They must give torch's bits."""

import math
import random
import struct

import pytest
import torch

from harness import bits
from test_executors import CHANGES, DATA, SIZE, as_bytes, noise
from weightsync import Offset, Unavailable
from weightsync._rank import devices, native
from weightsync._rank.computed.computation import Computation, Stored
from weightsync._rank.executors import self_test
from weightsync._rank.executors.appended import Appended
from weightsync._rank.executors.codes import Arithmetic, Blocks, Code, Encoded
from weightsync._rank.executors.lists import FLOATS, INTEGERS, Op, Step, aligned
from weightsync._rank.executors.runner import Bound, Runner
from weightsync._rank.executors.table import Measured, table_of

DEVICES = native.OTHER, native.CPU, 0
BLOCKS = (128, 128), (3, 40), (16, 5), (1, 16), (1, 32), (1, 128), (1, 0), (0, 0)
# The even codes come first, so that they win a tie.
E2M1 = {0: 0, 2: 1, 4: 2, 6: 4, 1: 0.5, 3: 1.5, 5: 3, 7: 6}


@pytest.fixture
def rank(gpus):
    runner = Runner(writable=True)
    for device in DEVICES[1:]:
        runner.add_executor(device)
    with self_test.scratch(runner, SIZE) as memory:
        yield runner, memory


def placed(tensor, device):
    return tensor.clone() if device == native.OTHER else devices.moved(tensor.clone(), device)


def bound_on(device, tensor, arranged=None):
    arranged = {0: arranged} if arranged else {}
    table = table_of([tensor], [0] if device == native.OTHER else [], arranged)
    return Bound(table, lambda: [tensor], arranged=arranged)


def some_box(chance, shape):
    offset = [chance.randrange(size) * (chance.random() < 0.4) for size in shape]
    extent = [
        size - at - chance.randrange(size - at) * (chance.random() < 0.3)
        for size, at in zip(shape, offset, strict=True)
    ]
    return offset, extent, tuple(slice(at, at + size) for at, size in zip(offset, extent, strict=True))


class Case:
    """A box of a shard of floats, cut into blocks. Half its values have few digits, so ties are many."""

    def __init__(self, seed):
        self.chance = chance = random.Random(seed)
        generator = torch.Generator().manual_seed(seed)
        shape = [*[2] * chance.randint(0, 2), chance.choice([1, 7, 140]), chance.choice([3, 64, 256, 300])]
        transposed = chance.random() < 0.25
        if transposed:
            shape[-2:] = shape[-1], shape[-2]
        values = torch.randn(shape, generator=generator, dtype=torch.float64) * 4
        values *= 2.0 ** torch.randint(-chance.choice([1, 14]), 1, shape, generator=generator)
        values = torch.where(torch.rand(shape, generator=generator) < 0.5, values, values.mul(4).round() / 4)
        self.floats = values.to(chance.choice([*FLOATS.values(), torch.float32, torch.bfloat16]))
        offset, extent, self._box = some_box(chance, shape)
        block = chance.choice(BLOCKS)
        phase = tuple(chance.randrange(size or 1) * (chance.random() < 0.4) for size in block)
        dtype = chance.choice([torch.bfloat16, torch.bfloat16, torch.float16, torch.float32])
        self.blocks = Blocks(0, offset, extent, transposed, dtype, block, phase, None)
        sides = zip(block, phase, self.blocks.shape[-2:], strict=True)
        self.rows, self.columns = ((torch.arange(count) + at) // (size or count) for size, at, count in sides)
        self.grid = (*extent[:-2], int(self.rows[-1]) + 1, int(self.columns[-1]) + 1)

    def rounded(self):
        box = self.floats[self._box].to(self.blocks.dtype).float()
        return box.mT if self.blocks.transposed else box

    def sizes(self):
        sizes = self.rounded().abs()
        for axis, blocks in (-2, self.rows), (-1, self.columns):
            sizes = torch.stack(
                [run.amax(axis) for run in sizes.split(blocks.bincount().tolist(), axis)], axis
            )
        return sizes

    def codes(self, factors, arithmetic):
        code, multiplies, rounds, low, high, adds_zero = arithmetic
        factors = factors[..., self.rows, :][..., self.columns]
        values = self.rounded() * factors if multiplies else self.rounded() / factors
        values = values.to(self.blocks.dtype).float() if rounds else values
        values = (values + 0 if adds_zero else values).clamp(low, high)
        if code == Code.E4M3:
            return bits(values.to(code.dtype))
        nibbles = values.round().long() + 8
        if code == Code.E2M1:
            nearest = (values.abs().double()[..., None] - torch.tensor([*E2M1.values()])).abs().argmin(-1)
            nibbles = torch.tensor([*E2M1])[nearest] + 8 * values.signbit()
        nibbles = torch.nn.functional.pad(nibbles, (0, -nibbles.shape[-1] % code.packing))
        packed = nibbles.unflatten(-1, (-1, code.packing)) << 4 * torch.arange(code.packing)
        return packed.sum(-1).to(code.dtype)


def test_each_blocks_largest_size_is_torchs(rank):
    runner, _ = rank
    for seed in range(80):
        case = Case(seed)
        if seed % 4 == 0:
            for value in math.nan, -math.inf, 1e30:
                case.floats.view(-1)[case.chance.randrange(case.floats.numel())] = torch.tensor(value)
        for device in DEVICES:
            wider = placed(torch.full((*case.grid[:-1], case.grid[-1] + 1), 9e9), device)
            runner.bind(bound_on(device, placed(case.floats, device)))
            runner.measure(Measured([case.blocks._replace(table=wider[..., 1:])]))
            torch.testing.assert_close(wider[..., 1:].cpu(), case.sizes(), rtol=0, atol=0, equal_nan=True)
            assert (wider[..., 0] == 9e9).all(), seed


def test_codes_are_torchs_and_so_are_their_diffs(rank):
    runner, memory = rank
    for seed in range(100, 220):
        case = Case(seed)
        chance = case.chance
        code, flags = chance.choice([*Code]), [chance.random() < 0.5 for _ in range(3)]
        high = code.limits[1]
        arithmetic = Arithmetic(code, *flags[:2], chance.choice([code.limits[0], -high]), high, flags[2])
        factors = case.sizes().clamp(min=1e-3) / high
        factors = chance.choice([factors, factors.log2().floor().exp2()])
        factors = 1 / factors if arithmetic.multiplies else factors
        codes = case.codes(factors, arithmetic)
        tail = chance.choice([0, *(size for size in (2, 16) if codes.shape[-1] % size == 0)])
        offset, extent, box = some_box(
            chance, (codes := codes.unflatten(-1, (-1, tail)) if tail else codes).shape
        )
        expected = codes[box].contiguous()
        changed = sorted(chance.sample(range(expected.numel()), min(expected.numel(), 5)))
        base = expected.clone()
        base.view(-1)[changed] ^= 1

        results = set()
        for device in DEVICES:
            shard = Encoded(case.blocks._replace(table=placed(factors, device)), arithmetic, tail)
            runner.bind(Appended([shard]).to(bound_on(device, placed(case.floats, device))))
            memory[DATA : DATA + base.nbytes] = as_bytes(base)
            step = Step(Op.DIFF, 1, offset, extent, code.dtype, DATA, CHANGES, len(changed))
            [(fingerprint, count, *_)] = self_test.run_steps(runner, memory, [step])
            assert count == len(changed), (seed, device)
            assert [*struct.unpack_from(f"<{count}I", memory, CHANGES)] == changed
            assert memory[CHANGES + aligned(4 * count) : DATA].startswith(
                as_bytes(expected.view(-1)[changed])
            )
            [read] = self_test.run_steps(runner, memory, [Step(Op.READ, 1, offset, extent, code.dtype, DATA)])
            assert memory[DATA : DATA + base.nbytes] == as_bytes(expected), (seed, device)
            results |= {fingerprint, read[0]}
        assert len(results) == 1, seed


def test_torch_measures_and_encodes_a_computed_shard_beside_a_stored_one(rank):
    runner, memory = rank
    tensors = [torch.full((2, 8), 2.0), torch.full((2, 8), 2.0)]
    table = torch.zeros(2, 1)
    boxes = [
        Blocks(n, (0, 0), (2, 8), False, torch.bfloat16, (0, 0), (0, 0), table[n : n + 1]) for n in (0, 1)
    ]
    own = Bound(table_of(tensors, [1]), lambda: tensors, {1: Computation(Stored(1), Offset(1.0))})
    runner.bind(Appended([Encoded(box, Arithmetic(Code.INT4, False, False, -8, 7)) for box in boxes]).to(own))
    runner.measure(Measured(boxes))
    assert table.tolist() == [[2], [3]]
    table.fill_(0.5)
    steps = [Step(Op.READ, 2 + n, (0, 0), (2, 1), torch.int32, DATA + 8 * n) for n in (0, 1)]
    self_test.run_steps(runner, memory, steps)
    assert memory[DATA : DATA + 16] == b"\xcc" * 8 + b"\xee" * 8


def test_a_box_that_does_not_fit_its_shard_or_its_table_is_refused(rank):
    runner, _ = rank
    good = Blocks(0, (0, 0), (4, 8), False, torch.bfloat16, (1, 0), (0, 0), torch.zeros(4, 1))
    runner.bind(bound_on(native.CPU, torch.ones(4, 8)))
    for bad, cause in (
        (good._replace(offset=(0, 1)), "the box lies outside it"),
        (good._replace(shard=1), "this rank does not have it"),
        (good._replace(table=placed(good.table, 0)), "on another device"),
    ):
        with pytest.raises(Unavailable, match=cause):
            runner.measure(Measured([bad]))
    with pytest.raises(ValueError, match="needs a float32 table of"):
        Measured([good._replace(block=(1, 4))])
    runner.measure(Measured([good]))
    assert good.table.tolist() == [[1]] * 4


def test_an_arranged_shard_is_its_tensor_reshaped(rank):
    runner, memory = rank
    for seed in range(80):
        chance = random.Random(seed)
        axes = [
            [chance.choice([1, 2, 3, 4, 8]) for _ in range(chance.randint(1, 3))]
            for _ in range(chance.randint(1, 2))
        ]
        digits, shape = [size for axis in axes for size in axis], [*map(math.prod, axes)]
        order = chance.sample(range(len(digits)), len(digits))
        integer = chance.choice([*INTEGERS.values()])
        before = noise([2, *(digits[digit] for digit in order)], integer, chance)
        axes = [order.index(digit) for digit in range(len(digits))]

        offset, extent, box = some_box(chance, shape)
        written = noise(extent, integer, chance)
        positions = sorted(chance.sample(range(written.numel()), chance.randint(1, min(written.numel(), 50))))
        numbers = noise([len(positions)], integer, chance)
        patched = written.flatten().index_add(0, torch.tensor(positions), numbers).view(extent)
        expected, shard = before.clone(), before[1].permute(axes).reshape(shape).clone()
        shard[box] = patched
        expected[1].permute(axes).copy_(shard.view(digits))

        runner.bind(bound_on(native.CPU, shard))
        [(fingerprint, *_)] = self_test.run_steps(
            runner, memory, [Step(Op.FINGERPRINT, 0, offset, extent, integer)]
        )
        for device in DEVICES:
            whole = placed(before, device)
            runner.bind(bound_on(device, whole[1].permute(axes), shape))
            listed = struct.pack(f"<{len(positions)}I", *positions).ljust(aligned(4 * len(positions)))
            for at, content in (CHANGES, listed + as_bytes(numbers)), (DATA, as_bytes(written)):
                memory[at : at + len(content)] = content
            steps = [
                Step(op, 0, offset, extent, integer, DATA, CHANGES, len(positions))
                for op in (Op.WRITE, Op.ADD)
            ]
            assert self_test.run_steps(runner, memory, steps)[1][0] == fingerprint, (seed, device)
            assert torch.equal(whole.cpu(), expected), (seed, device)
            self_test.run_steps(runner, memory, [Step(Op.READ, 0, [0] * len(shape), shape, integer, DATA)])
            assert memory[DATA : DATA + shard.nbytes] == as_bytes(shard), (seed, device)
