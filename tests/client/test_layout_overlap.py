"""A target's shards may share memory only as identical views. Listing every byte checks the decision."""

import random

import pytest
import torch

from weightsync import LayoutError, Shard
from weightsync._rank.views import Resolver


def accepted(tensors, writable=True):
    shards = [Shard(f"t{index}", each, (0,) * each.ndim, each.shape) for index, each in enumerate(tensors)]
    try:
        Resolver(shards, writable=writable).resolve()
    except LayoutError as error:
        if "overlap" not in str(error):
            raise
        return False
    return True


def byte_numbers(tensor):
    numbers = torch.arange(4096).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    size = tensor.element_size()
    return [number * size + byte for number in numbers.flatten().tolist() for byte in range(size)]


def strided_view(rng, memory):
    sizes = [rng.randint(1, 4) for _ in range(rng.randint(1, 3))]
    strides = [rng.choice([0, *range(1, 14), 16, 24, 32]) for _ in sizes]
    dtype = rng.choice([torch.uint8, torch.int16, torch.int32])
    return memory.view(dtype).as_strided(sizes, strides, rng.randrange(24))


def sliced_view(rng, memory):
    view = memory[:720].view(rng.choice([torch.uint8, torch.int16])).view(6, 5, -1)
    view = view[tuple(slice(rng.randrange(size), None, rng.randint(1, 3)) for size in view.shape)]
    return view[tuple(slice(rng.randint(1, size)) for size in view.shape)].permute(rng.sample(range(3), 3))


@pytest.mark.parametrize("make", [strided_view, sliced_view])
def test_overlap_is_decided_exactly(make):
    rng, memory, outcomes = random.Random(0), torch.zeros(4096, dtype=torch.uint8), []
    for _ in range(2000):
        tensors = [make(rng, memory) for _ in range(rng.randint(1, 5))]
        distinct = {(tensor.dtype, tensor.shape, tuple(byte_numbers(tensor))) for tensor in tensors}
        every = [number for _, _, numbers in distinct for number in numbers]
        outcomes.append(len(every) == len(set(every)))
        assert accepted(tensors) == outcomes[-1], [(t.storage_offset(), t.shape, t.stride()) for t in tensors]
    assert 200 < sum(outcomes) < 1800


@pytest.mark.parametrize("make", [strided_view, sliced_view])
def test_a_mappings_inner_views_lie_wholly_in_a_tensor_that_is_written(make):
    rng, memory, inner = random.Random(0), torch.zeros(4096, dtype=torch.uint8), 0
    for _ in range(1000):
        dense = memory[rng.randrange(16) : rng.randrange(100, 720)]
        tensors = [make(rng, memory), make(rng, memory), dense]
        try:
            infos = Resolver(dict(zip("abc", tensors, strict=True)), writable=True).resolve().infos
        except LayoutError:
            continue
        for info, tensor in zip(infos, tensors, strict=True):
            if info.within:
                inner += 1
                assert infos[info.within.shard].is_own
                assert set(byte_numbers(tensor)) <= set(byte_numbers(tensors[info.within.shard]))
    assert inner > 200


def test_a_source_may_overlap_in_any_way():
    memory = torch.zeros(8)
    for tensors in [memory[:5], memory[4:]], [memory.expand(3, 8)]:
        assert accepted(tensors, writable=False)
        assert not accepted(tensors)


def test_the_error_names_both_shards():
    memory = torch.zeros(8)
    target = [Shard("q", memory[:5], (0,), (5,)), Shard("k", memory[4:], (2,), (6,))]
    with pytest.raises(LayoutError, match=r"q at offset \(0,\) and k at offset \(2,\) overlap"):
        Resolver(target, writable=True).resolve()


@pytest.mark.timeout(30)
def test_thousands_of_column_slices_are_quick():
    memory = torch.empty(1024, 20_000, dtype=torch.uint8)
    columns = list(memory.split(2, dim=1))
    assert accepted(columns)
    assert not accepted([*columns, memory[1000:, 19_001]])
