"""Trainers with floats and engines with codes, on embedded agents."""

import contextlib
import itertools

import torch

from harness import bits, cluster, together
from ranks import slices
from weightsync import Publisher, Shard, Subscriber
from weightsync._rank.sources.flat_slice import flat_boxes
from weightsync._rank.threads import OneThread


def floats(seed, shapes, dtype=torch.bfloat16):
    """Rows and columns differ in size, so that neighbouring blocks differ in scale."""
    generator = torch.Generator().manual_seed(seed)

    def drawn(shape):
        sizes = [
            torch.rand(shape[:-1], generator=generator)[..., None],
            torch.rand(shape[-1], generator=generator),
        ]
        return (torch.randn(shape, generator=generator) * 2 ** (4 * sum(sizes) - 9)).to(dtype)

    return {name: drawn(shape) for name, shape in shapes.items()}


def blank(state):
    return {name: torch.full_like(bits(tensor), 0x55).view(tensor.dtype) for name, tensor in state.items()}


def _cut(rng, offset, extent, depth):
    axes = [axis for axis, size in enumerate(extent) if size > 1]
    if not axes or depth == 0:
        return [(offset, extent)]
    axis = rng.choice(axes + axes[-2:])
    at = rng.choice([1, extent[axis] - 1, *(rng.randrange(1, extent[axis]) for _ in range(3))])
    sides = [
        (
            (*offset[:axis], offset[axis] + begin, *offset[axis + 1 :]),
            (*extent[:axis], size, *extent[axis + 1 :]),
        )
        for begin, size in [(0, at), (at, extent[axis] - at)]
    ]
    return [box for side in sides for box in _cut(rng, *side, depth - 1)]


def scattered(rng, state, ranks, depth=3, copies=2):
    """Views of `state` for each rank: random boxes, or FSDP's flat slices. Some are on `copies` ranks."""
    shards = [[] for _ in range(ranks)]
    for name, tensor in state.items():
        shape = tuple(tensor.shape)
        if shape and rng.random() < 0.3:
            cuts = sorted([0, tensor.numel(), *(rng.randrange(tensor.numel()) for _ in range(depth))])
            boxes = [box for ends in itertools.pairwise(cuts) for box in flat_boxes(shape, *ends)]
        else:
            boxes = _cut(rng, (0,) * len(shape), shape, depth)
        for offset, extent in boxes:
            for rank in rng.sample(shards, min(ranks, rng.choice([1, 1, 1, copies]))):
                rank.append(Shard(name, tensor[slices(offset, extent)], offset, shape))
    return shards


class Sync(contextlib.ExitStack):
    """The trainer is on the first node, and engines are on the last."""

    def __init__(self, **spec):
        super().__init__()
        self.enter_context(OneThread())  # More would only spin on CPUs that the agents need.
        self.agents = self.enter_context(cluster(**spec)).agents
        self.publishers, self._replicas = [], itertools.count()

    def trainer(self, *sources, **options):
        self.publishers = [
            self.enter_context(
                Publisher(source, rank=rank, world_size=len(sources), socket=self.agents[0].socket, **options)
            )
            for rank, source in enumerate(sources)
        ]
        return self.publishers[0]

    def engine(self, *targets, **options):
        """A replica's ranks."""
        options |= {"replica": f"r{next(self._replicas)}", "socket": self.agents[-1].socket}
        return [
            self.enter_context(Subscriber(target, rank=rank, world_size=len(targets), **options))
            for rank, target in enumerate(targets)
        ]

    def publish(self):
        return succeeded(together(*(publisher.publish for publisher in self.publishers)))

    def update(self, ranks, verified="memory"):
        """Publishes, and gives the report of the first of these ranks."""
        self.published = self.publish()[0]
        with contextlib.ExitStack() as serving:
            for publisher in self.publishers:
                serving.enter_context(publisher.serving())
            self.reports = succeeded(together(*(rank.update for rank in ranks)))
        for report in self.reports:
            assert (report.version, report.verified, report.repaired) == (self.published.version, verified, 0)
        return self.reports[0]


def succeeded(results):
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results
