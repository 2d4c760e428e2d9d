"""Any pair of shardings, in any dtype, gives what "gather, then slice" gives."""

import itertools
import math
import random

import pytest
import torch

from harness import ANY_BITS, INTEGERS, bits
from ranks import Job, assert_same, slices
from weightsync import Shard

QUANTIZED = {torch.qint8, torch.qint32, torch.quint8, torch.quint4x2, torch.quint2x4}
DTYPES = sorted(
    {value for value in vars(torch).values() if isinstance(value, torch.dtype) and value.itemsize <= 8}
    - QUANTIZED,
    key=str,
)
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def random_bits(shape, dtype):
    """Integers that hold any bit pattern of `dtype`, NaNs included."""
    top = 2 if dtype is torch.bool else 256
    data = torch.randint(top, (math.prod(shape) * dtype.itemsize,), dtype=torch.uint8)
    return data.view(INTEGERS[dtype.itemsize]).view(shape)


def random_shape(rng):
    axes = rng.choice([0, 1, 1, 2, 2, 2, 3, 4, 8])
    return tuple(rng.randint(1, {1: 3000, 2: 70, 3: 14, 4: 7, 8: 3}[axes]) for _ in range(axes))


def random_boxes(rng, offset, extent, depth=3):
    """Boxes that cover the given one. Some are empty, and some overlap."""
    if not extent or depth == 0 or rng.random() < 0.2:
        return [(offset, extent)]
    axis = rng.randrange(len(extent))
    cut = rng.randint(0, extent[axis])
    reach = rng.randint(cut, extent[axis]) if rng.random() < 0.15 else cut

    def side(begin, end):
        at = (*offset[:axis], offset[axis] + begin, *offset[axis + 1 :])
        return random_boxes(rng, at, (*extent[:axis], end - begin, *extent[axis + 1 :]), depth - 1)

    return side(0, reach) + side(cut, extent[axis])


class Local:
    """One shard, at random strides in a padded buffer."""

    def __init__(self, rng, name, shape, dtype, offset, extent):
        self.name, self.box = name, slices(offset, extent)
        plain = rng.random() < 0.4 or len(extent) > 4
        steps = [1 if plain else rng.choice([1, 1, 2]) for _ in extent]
        margins = [0 if plain else rng.randint(0, 2) for _ in extent]
        sizes = [margin + step * size for margin, step, size in zip(margins, steps, extent, strict=True)]
        order = list(range(len(extent)))
        if rng.random() < 0.5:
            rng.shuffle(order)
        self.buffer = torch.empty_permuted(sizes, order, dtype=INTEGERS[dtype.itemsize])
        self.buffer.copy_(random_bits(sizes, dtype))
        self.inside = tuple(slice(margin, None, step) for margin, step in zip(margins, steps, strict=True))
        self.shard = Shard(name, self.buffer[self.inside].view(dtype), offset, shape)
        self.expected = self.buffer.clone()

    def expect(self, tensors):
        self.expected[self.inside] = tensors[self.name][self.box]


def random_sharding(rng, layout):
    ranks = [[] for _ in range(rng.randint(1, 4))]
    for name, (shape, dtype) in layout.items():
        for box in random_boxes(rng, (0,) * len(shape), shape):
            for rank in rng.sample(ranks, rng.randint(1, len(ranks)) if rng.random() < 0.2 else 1):
                rank.append(Local(rng, name, shape, dtype, *box))
    for rank in ranks:
        rng.shuffle(rank)
    return ranks


def run_versions(rng, layout, nodes):
    """Syncs new weights, a sparse change, no change, and a dense change."""
    trainer, engine = random_sharding(rng, layout), random_sharding(rng, layout)
    trainer, engine = ([rank for rank in side if rank] for side in (trainer, engine))
    places = {}
    if nodes > 1 and rng.random() < 0.5:
        places = {
            "trainer_nodes": [rng.randrange(nodes) for _ in trainer],
            "engine_nodes": [rng.randrange(nodes) for _ in engine],
        }
    shards = [[[local.shard for local in rank] for rank in side] for side in (trainer, engine)]
    tensors = {name: random_bits(*layout[name]) for name in layout}
    reports = []
    with Job(*shards, nodes=nodes, checker=ANY_BITS, **places) as job:
        for share in 1, 0.01, 0, 1:
            for name, tensor in tensors.items():
                tensors[name] = torch.where(
                    torch.rand(tensor.shape) < share, random_bits(*layout[name]), tensor
                )
            for local in itertools.chain(*trainer, *engine):
                local.expect(tensors)
            for local in itertools.chain(*trainer):
                local.buffer.copy_(local.expected)
            reports.append(job.sync())
            for local in itertools.chain(*trainer, *engine):
                assert torch.equal(local.buffer, local.expected), (share, local.name, local.box)
    full, sparse, unchanged, _ = reports
    assert {report.mode for report in full} == {"full"}
    assert "delta" in {report.mode for report in sparse}
    assert sum(report.wire_bytes for report in sparse) < sum(report.wire_bytes for report in full)
    assert {report.mode for report in unchanged} == {"none"}


@pytest.mark.filterwarnings("ignore:.*support is experimental")
@pytest.mark.parametrize("nodes", [1, 2])
@pytest.mark.parametrize("seed", range(10))
def test_any_pair_of_shardings_in_every_dtype(seed, nodes):
    rng = random.Random(2 * seed + nodes)
    torch.manual_seed(seed)
    run_versions(rng, {str(dtype): (random_shape(rng), dtype) for dtype in DTYPES}, nodes)


@pytest.mark.parametrize("seed", range(4))
def test_shardings_of_tensors_that_span_many_blocks(seed):
    torch.manual_seed(seed)
    layout = {
        "matrix": ((1201, 1501), torch.bfloat16),
        "long rows": ((3, 400_001), torch.float32),
        "cube": ((61, 83, 101), torch.int64),
        "vector": ((3_000_001,), torch.uint8),
    }
    run_versions(random.Random(seed), layout, nodes=1 + seed % 2)


def hard_to_round(dtype):
    """Random values, halfway cases of each narrower type, and values at the ends of their ranges."""
    halfway = [1 + odd * 2.0**-places for places in (8, 11, 24) for odd in (1, 3)]
    near = [value + nudge for value in halfway for nudge in (-(2.0**-40), 2.0**-40)]
    ends = [0.0, math.inf, 65504, 65520, 3.4e38, 1e300, 6e-8, 2.0**-25, 1e-40, 1e-46]
    values = torch.tensor(halfway + near + ends, dtype=torch.float64)
    return torch.cat([values, -values, torch.randn(1000, dtype=torch.float64)]).to(dtype).view(8, -1)


@pytest.mark.parametrize("nodes", [1, 2])
def test_float_casts_round_as_torch_does(nodes):
    torch.manual_seed(0)
    pairs = {f"{held} to {wanted}": (held, wanted) for held, wanted in itertools.product(FLOATS, repeat=2)}
    trainer = {name: hard_to_round(held) for name, (held, _) in pairs.items()}
    engine = {name: torch.ones_like(trainer[name], dtype=wanted) for name, (_, wanted) in pairs.items()}
    halves = [
        [Shard(name, tensor[at : at + 4], (at, 0), tensor.shape) for name, tensor in trainer.items()]
        for at in (0, 4)
    ]
    with Job(halves, [engine], nodes=nodes, checker=ANY_BITS) as job:
        for _ in range(3):
            job.sync()
            assert_same(engine, {name: trainer[name].to(wanted) for name, (_, wanted) in pairs.items()})
            for tensor in trainer.values():
                tensor[:, -3:] *= 1.01


@pytest.mark.parametrize(
    ("held", "wanted"),
    [
        (torch.bfloat16, torch.float8_e4m3fn),
        (torch.float32, torch.float8_e5m2),
        (torch.float8_e4m3fn, torch.bfloat16),
        (torch.float8_e4m3fn, torch.float8_e5m2),
        (torch.float32, torch.int32),
        (torch.int64, torch.int32),
        (torch.int8, torch.uint8),
        (torch.bool, torch.uint8),
        (torch.complex64, torch.float64),
    ],
    ids=str,
)
def test_other_dtype_mismatches_are_refused(held, wanted):
    engine = {"fine": torch.zeros(4), "proj.weight": torch.zeros(4, dtype=wanted)}
    with Job([{"fine": torch.ones(4), "proj.weight": torch.ones(4, dtype=held)}], [engine]) as job:
        message = job.refusal()
    for word in "proj.weight", str(held).removeprefix("torch."), str(wanted).removeprefix("torch."):
        assert word in message
    assert not any(bits(tensor).any() for tensor in engine.values())
