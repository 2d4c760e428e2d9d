"""Under a memory limit a sync may get slower, but it finishes, and a larger limit never breaks it."""

import contextlib
import itertools
import random
import threading
import time
from functools import partial

import pytest
import torch

import weightsync
from harness import (
    ANY_BITS,
    MIB,
    background,
    bits,
    cluster,
    eventually,
    held,
    metric,
    part,
    poison,
    same,
    size,
    status,
    together,
)
from weightsync import Publisher, Subscriber


def model(seed, mebibytes):
    """Of tensors of 1 MiB."""
    tile = torch.randn(512, 1024, generator=torch.Generator().manual_seed(seed)).bfloat16()
    return {f"w{number}": tile.roll(number, 0) for number in range(mebibytes)}


def change_all(state):
    for tensor in state.values():
        bits(tensor).add_(1)


def serve(publishers, subscribers):
    """One version, from a trainer that waits in `serving` until every engine has it."""
    version = succeed(partial(publisher.publish, will_serve=True) for publisher in publishers)[0].version
    with contextlib.ExitStack() as stack:
        for publisher in publishers:
            stack.enter_context(publisher.serving())
        return succeed(partial(subscriber.update, version) for subscriber in subscribers)


def succeed(calls):
    """Raises a BudgetError before any other, as the other ranks fail only because of it."""
    results = together(*calls)
    if errors := [result for result in results if isinstance(result, BaseException)]:
        raise max(errors, key=lambda error: isinstance(error, weightsync.BudgetError))
    return results


KINDS = {
    "delta": {},
    "full": {"transfer": {"mode": "Full"}},
    "loader": {},
    "adapter": {"lora": {"mode": "Adapter"}},
    "offload": {},
    "audit": {"checker": {"audit": "Startup"}},
    "relays": {},
}


class Job:
    """Its sizes and its placement come from the seed."""

    def __init__(self, kind, seed):
        draw = random.Random(f"{kind} {seed}")
        self.kind, self.mebibytes = kind, draw.randrange(4, 13)
        self.trainer_ranks, self.engine_ranks = draw.choice([1, 2]), draw.choice([1, 2])
        self.nodes = [1, 2, 3] if kind == "relays" else draw.choice([[0], [1], [1], [1, 1], [0, 1]])

    def run(self, agents, sync):
        trainer = model(1, self.mebibytes)
        factors = {"w0.lora_A.weight": torch.ones(8, 1024).bfloat16()} if self.kind == "adapter" else {}
        trainer |= factors
        engines = [{name: torch.zeros_like(tensor) for name, tensor in trainer.items()} for _ in self.nodes]
        with contextlib.ExitStack() as stack:
            subscribers = [
                stack.enter_context(
                    self._subscriber(engine, rank, sync=sync, replica=str(number), socket=agents[node].socket)
                )
                for number, (engine, node) in enumerate(zip(engines, self.nodes, strict=True))
                for rank in range(self.engine_ranks)
            ]
            ranks = self.trainer_ranks
            publishers = [
                stack.enter_context(Publisher(part(trainer, rank, ranks), sync, rank=rank, world_size=ranks))
                for rank in range(ranks)
            ]
            for step in range(3):
                for tensor in (factors or trainer).values():
                    bits(tensor)[step::16, ::4] += 1
                serve(publishers, subscribers)
                assert all(same(engine, trainer) for engine in engines)
                if self.kind == "offload":
                    succeed(subscriber.offload for subscriber in subscribers)
                    for engine in engines:
                        poison(engine)

    def _subscriber(self, engine, rank, **options):
        options |= {"rank": rank, "world_size": self.engine_ranks}
        if self.kind == "loader":
            return Subscriber({}, load=engine.update, **options)
        return Subscriber(part(engine, rank, self.engine_ranks, axis=1), **options)


def outcomes(job, limits):
    """The error under each limit, or None. Each has its own sync, so nothing is left from the last."""
    spec = KINDS[job.kind]
    spec = spec | {"transfer": {"timeout": "10s", **spec.get("transfer", {})}}
    errors = {}
    with cluster(max(job.nodes) + 1) as c:
        c.configure({f"s{limit}": spec | {"hostMemory": {"limit": limit}} for limit in limits})
        for limit in limits:
            try:
                errors[limit] = job.run(c.agents, f"s{limit}")
            except weightsync.BudgetError as error:
                errors[limit] = error
    return errors


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("seed", "count"), [(0, 3), *(pytest.param(seed, 16, marks=pytest.mark.long) for seed in range(1, 5))]
)
def test_raising_a_limit_never_makes_a_job_fail(kind, seed, count):
    job, draw = Job(kind, seed), random.Random(f"limits {kind} {seed}")
    least, ample = 3 * MIB, (job.mebibytes * (1 + len(job.nodes) * job.engine_ranks) + 32) * MIB
    # One from each of so many equal steps on a logarithmic scale, and one that must do.
    limits = [round(least * (ample / least) ** ((step + draw.random()) / count)) for step in range(count)]
    errors = outcomes(job, [*limits, ample])
    worked = [error is None for error in errors.values()]
    assert worked == sorted(worked), (vars(job), errors)
    assert worked[-1], errors[ample]


@pytest.mark.parametrize("mebibytes", [24, pytest.param(128, marks=pytest.mark.long)])
def test_a_host_copy_that_just_fits_yields_to_the_loaders_input(mebibytes):
    job = Job("loader", 0)
    job.mebibytes, job.trainer_ranks, job.engine_ranks, job.nodes = mebibytes, 1, 1, [1]
    batch = min(mebibytes, 64)
    # Room for a batch; for the copy and half a batch; and for both.
    limits = [(room + 10) * MIB for room in (batch, mebibytes + batch // 2, mebibytes + batch)]
    assert outcomes(job, limits) == dict.fromkeys(limits)


def test_a_limit_a_fifth_above_one_version_leaves_room_to_prefetch_each():
    trainer, engines = model(1, 32), [model(0, 32), model(0, 32)]
    limit = round(1.2 * (1.05 * size(trainer) + 9 * MIB))
    with cluster(3, transfer={"mode": "Full"}, hostMemory={"limit": limit}) as c:
        nodes = c.agents[1:]
        subscribers = [
            Subscriber(engine, socket=node.socket) for engine, node in zip(engines, nodes, strict=True)
        ]
        publisher = Publisher(trainer)
        for version in 1, 2, 3:
            change_all(trainer)
            before = [metric(node, "transfer_bytes_total", direction="received") for node in nodes]
            publisher.wait(publisher.publish().version, staged=True)
            after = [metric(node, "transfer_bytes_total", direction="received") for node in nodes]
            if version > 1:  # A node subscribes once its engine has a version.
                assert after == pytest.approx([bytes_ + size(trainer) for bytes_ in before], abs=MIB / 4)
            for subscriber in subscribers:  # In turn, so that the first node's relay fills all its room.
                subscriber.update()
            assert all(same(engine, trainer) for engine in engines)


def test_a_slow_engine_finishes_a_version_however_fast_the_trainer_publishes(replace_copy):
    trainer, engine = model(1, 16), model(0, 16)
    slow = {tensor.untyped_storage().data_ptr() for tensor in engine.values()}
    copy = torch.Tensor.copy_

    def slow_copy(target, *arguments, **options):
        if target.untyped_storage().data_ptr() in slow:
            time.sleep(0.02)
        return copy(target, *arguments, **options)

    replace_copy(slow_copy)
    first, stop = {name: tensor.clone() for name, tensor in trainer.items()}, threading.Event()
    with cluster(2, "8s", {"mode": "Full"}, hostMemory={"limit": "25Mi"}, checker=ANY_BITS) as c:
        publisher, subscriber = Publisher(trainer), Subscriber(engine, socket=c.agents[1].socket)
        steps = [publisher.publish(0).step]

        def train():
            while not stop.is_set():
                change_all(trainer)
                steps.append(publisher.publish(len(steps)).step)

        training = background(train)
        try:
            for _ in range(2):
                due = len(steps) + 2
                eventually(lambda due=due: len(steps) >= due)
                step = subscriber.update().step
                assert all(torch.equal(bits(engine[name]), bits(first[name]) + step) for name in first)
        finally:
            stop.set()
        training.result()


@pytest.mark.parametrize(("mode", "limit"), [("Delta", "28Mi"), ("Full", None)])
def test_a_chain_of_slow_loaders_keeps_up_with_a_fast_trainer_in_bounded_memory(mode, limit):
    trainer, stop, loaded = model(1, 16), threading.Event(), [{}, {}, {}]
    first = {name: tensor.clone() for name, tensor in trainer.items()}

    def load(node, tensors):
        for name, tensor in tensors:
            time.sleep(0.01 * (node + 1))
            loaded[node][name] = tensor

    def follow(node):
        report = subscribers[node].update(1)
        report = subscribers[node].update(report.version + 1)
        assert all(torch.equal(bits(loaded[node][name]), bits(first[name]) + report.step) for name in first)

    def train():
        for step in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
            publisher.publish(step)
            change_all(trainer)

    spec = {
        "hostMemory": {"limit": limit},
        "checker": ANY_BITS,
        "rollouts": [{"keepBase": "Auto" if limit else "Never"}],
    }
    with cluster(4, "8s", {"mode": mode}, **spec) as c:
        subscribers = [
            Subscriber({}, load=partial(load, node), socket=c.agents[node + 1].socket) for node in range(3)
        ]
        publisher = Publisher(trainer)
        training = background(train)
        try:
            succeed(partial(follow, node) for node in range(3))
        finally:
            stop.set()
        training.result()
        for agent in c.agents[1:]:
            assert metric(agent, "host_memory_peak_bytes") - held(agent, "window") < 3 * size(trainer)


def test_slow_replicas_cost_the_trainers_node_one_copy_for_each_version_that_they_read():
    trainer, proceed, paused = model(1, 8), threading.Event(), []
    engines = [model(0, 8) for _ in range(3)]

    def pause():
        if versions:
            paused.append(None)
            proceed.wait(20)

    with cluster(2) as c:
        versions, updates = [], []
        subscribers = [
            Subscriber(engine, before_update=pause, socket=c.agents[1].socket) for engine in engines
        ]
        publisher = Publisher(trainer)
        serve([publisher], subscribers)
        for number in range(6):
            for tensor in trainer.values():
                bits(tensor).bitwise_xor_(
                    torch.randint(
                        1,
                        128,
                        tensor.shape,
                        dtype=torch.int16,
                        generator=torch.Generator().manual_seed(number),
                    )
                )
            publisher.publish()
            versions.append({name: tensor.clone() for name, tensor in trainer.items()})
            if number < len(subscribers):
                updates.append(background(subscribers[number].update))
                eventually(lambda: len(paused) == len(updates))
        proceed.set()
        assert [update.result().version for update in updates] == [2, 3, 4]
        assert all(same(engine, version) for engine, version in zip(engines, versions, strict=False))
        copies = (metric(c.agents[0], "host_memory_peak_bytes") - held(c.agents[0], "window")) / size(trainer)
        assert 1 + 3 <= copies <= 1 + 0.25 + 1 + 3


def outside_the_ledger(agent):
    """The heap, less the tables that the ledger counts. Windows and stores are not anonymous memory."""
    return status(agent, "RssAnon") * 1024 - held(agent, "plan") - held(agent, "staging")


@pytest.mark.parametrize("tensors", [2000, pytest.param(20_000, marks=pytest.mark.long)])
def test_a_stuck_replica_does_not_grow_the_trainers_agent_outside_its_ledger(tensors):
    flat = torch.zeros(tensors, 64, dtype=torch.bfloat16)
    trainer = {f"layers.{number}.w": row for number, row in enumerate(flat)}
    engine = dict(zip(trainer, torch.ones_like(flat), strict=True))
    with cluster(2) as c:
        publisher, subscriber = Publisher(trainer), Subscriber(engine, socket=c.agents[1].socket)
        for version in range(70):
            bits(flat)[version, 0] += 1
            publisher.publish()
            if version < 3:
                subscriber.update()
                before = outside_the_ledger(c.agents[0])
        # Less than one fingerprint for each tensor and version, and some noise.
        assert outside_the_ledger(c.agents[0]) - before < 8 * tensors * 64 + 2 * MIB
        subscriber.update()
        assert same(engine, trainer)


@pytest.mark.parametrize("tensors", [400, pytest.param(5000, marks=pytest.mark.long)])
def test_the_tables_of_many_pieces_are_in_the_ledger(tensors):
    """Rows on the trainer and columns on the engine make 64 pieces of each tensor."""
    trainer, engine = (
        torch.zeros(tensors, 16, 16, dtype=torch.bfloat16),
        torch.ones(tensors, 16, 16, dtype=torch.bfloat16),
    )

    def shards(state, rank, axis):
        return part({f"layers.{number}.w": tensor for number, tensor in enumerate(state)}, rank, 8, axis)

    with cluster(2) as c:
        publishers = [Publisher(shards(trainer, rank, 0), rank=rank, world_size=8) for rank in range(8)]
        subscribers = [
            Subscriber(
                shards(engine, rank, 1), replica="r", rank=rank, world_size=8, socket=c.agents[1].socket
            )
            for rank in range(8)
        ]
        before = [outside_the_ledger(agent) for agent in c.agents]
        for _ in range(3):
            bits(trainer)[::10, 0, 0] += 1
            succeed(publisher.publish for publisher in publishers)
            succeed(subscriber.update for subscriber in subscribers)
            assert torch.equal(bits(engine), bits(trainer))
        pieces = 64 * tensors
        for agent, idle in zip(c.agents, before, strict=True):
            assert 100 * pieces < held(agent, "plan") < 500 * pieces
            # An agent returns its free heap once it is idle. Threads and streams keep some scratch.
            most = idle + 32 * MIB + 50 * pieces
            eventually(lambda agent=agent, most=most: outside_the_ledger(agent) < most)
