"""The AdamW detector with real agents: what stays a delta, what goes whole, and what a miss costs."""

import contextlib

import pytest
import torch
from torch import nn
from torch.optim import AdamW

import lora_models
import weightsync
from adamw_models import RATE, backward, cast, network, step
from harness import bits, cluster, eventually, held, metric, same, size


class Job:
    """A trainer and a bf16 engine on two nodes, which have synced once."""

    def __init__(self, stack, model, optimizer, transfer=None, engine=None, **spec):
        self.model, self.optimizer = model, optimizer
        self.engine = engine or {name: torch.zeros_like(tensor) for name, tensor in cast(model).items()}
        transfer = {"detector": "AdamW", **(transfer or {})}
        self.agents = stack.enter_context(cluster(nodes=2, transfer=transfer, **spec)).agents
        self.subscriber = stack.enter_context(
            weightsync.Subscriber(self.engine, socket=self.agents[1].socket)
        )
        self.publisher = stack.enter_context(weightsync.Publisher(model, optimizer=optimizer))
        self.first = self.sync()

    def sync(self):
        """Leaves the two reports in `published` and `updated`, and counts the real changes in `changed`."""
        engine = self.engine.state_dict() if isinstance(self.engine, nn.Module) else self.engine
        before = {name: bits(tensor).clone() for name, tensor in engine.items()}
        self.published = self.publisher.publish()
        with self.publisher.serving():
            self.updated = self.subscriber.update(self.published.version)
        assert self.updated.verified == "memory"
        assert same(engine, self.model.state_dict())
        self.changed = sum(int((bits(engine[name]) != old).sum()) for name, old in before.items())
        return self.updated

    def assert_delta(self):
        self.sync()
        assert (self.published.mode, self.published.reason) == ("delta", "")
        assert (self.updated.mode, self.updated.reason, self.updated.repaired) == ("delta", "", 0)
        assert 0 < self.changed <= self.published.changed

    def assert_whole(self, tensors, reason):
        self.sync()
        assert reason in self.published.reason
        assert reason in self.updated.reason
        assert self.updated.repaired == 0
        assert self.updated.wire_bytes >= sum(self.engine[name].nbytes for name in tensors)


@pytest.fixture
def start():
    with contextlib.ExitStack() as stack:

        def begin(model=None, make=lambda model: AdamW(model.parameters(), lr=RATE), **options):
            model = network() if model is None else model
            return Job(stack, model, make(model), **options)

        yield begin


def test_a_trainer_without_an_optimizer_is_refused():
    with cluster(transfer={"detector": "AdamW"}), pytest.raises(weightsync.SpecError, match="optimizer"):
        weightsync.Publisher(network())


def test_the_snapshot_detector_leaves_the_optimizer_alone(start):
    job = start(transfer={"detector": "Snapshot"})
    assert not job.optimizer._optimizer_step_post_hooks


@pytest.mark.sanitized
def test_two_steps_between_publishes_stay_a_delta(start):
    job = start()
    assert job.first.mode == "full"
    for steps in 2, 1, 5:
        step(job.model, job.optimizer, steps)
        job.assert_delta()
        assert job.updated.wire_bytes < size(job.engine) * 0.75


def test_a_skipped_step_stays_a_delta(start):
    job = start(make=lambda model: AdamW(model.parameters(), lr=RATE, fused=True))
    scaler = torch.amp.GradScaler("cpu")

    def overflow():
        backward(job.model, scaler.scale)
        job.model[0].bias.grad[0] = torch.inf
        scaler.step(job.optimizer)
        scaler.update()

    step(job.model, job.optimizer)
    overflow()
    job.assert_delta()

    overflow()
    job.sync()
    assert (job.published.mode, job.published.changed, job.published.reason) == ("delta", 0, "")

    backward(job.model)
    job.model[0].weight.grad = None
    job.optimizer.step()
    job.assert_delta()


def test_a_scheduler_that_has_already_moved_stays_a_delta(start):
    job = start()
    scheduler = torch.optim.lr_scheduler.ExponentialLR(job.optimizer, 0.2)
    for _ in range(2):
        step(job.model, job.optimizer)
        scheduler.step()
        job.assert_delta()
        assert job.published.changed < 1.02 * job.changed


def test_groups_with_different_rates_stay_a_delta(start):
    def make(model):
        slow = {"params": model[0].parameters(), "lr": RATE / 10, "weight_decay": 0}
        return AdamW([slow, {"params": model[2].parameters(), "betas": (0.8, 0.9)}], lr=RATE, weight_decay=2)

    job = start(make=make)
    for _ in range(2):
        step(job.model, job.optimizer)
        job.assert_delta()
        assert job.published.changed < 1.02 * job.changed


@pytest.mark.sanitized
def test_a_weight_edited_by_hand_goes_whole_once(start):
    job = start()
    job.model[0].weight.data[3, 4] = 7
    step(job.model, job.optimizer)
    job.assert_whole(["0.weight"], "edited outside the optimizer's step")
    assert "0.weight" in job.published.reason
    assert job.updated.wire_bytes < size(job.engine)
    step(job.model, job.optimizer)
    job.assert_delta()


def test_another_optimizers_tensors_go_whole(start):
    job = start(make=lambda m: [torch.optim.SGD(m[0].parameters(), lr=1), AdamW(m[2].parameters(), lr=RATE)])
    for _ in range(2):
        backward(job.model)
        for optimizer in job.optimizer:
            optimizer.step()
        job.assert_whole(["0.weight"], "the steps of SGD cannot be undone")
        assert job.updated.wire_bytes < size(job.engine)


def test_buffers_and_frozen_weights_are_found_by_fingerprint(start):
    model = network()
    model.register_buffer("statistics", torch.randn(5000))
    job = start(model, lambda model: AdamW(model[2].parameters(), lr=RATE / 10))
    step(model, job.optimizer)
    job.assert_delta()
    assert job.updated.wire_bytes < job.engine["statistics"].nbytes

    model.statistics += 1
    step(model, job.optimizer)
    assert (job.sync().repaired, job.published.reason) == (0, "")

    model[0].weight.data += 1
    job.assert_whole(["0.weight"], "the optimizer does not own it")


@pytest.mark.sanitized
def test_a_miss_is_repaired_and_counted(start):
    job = start()
    backward(job.model)
    # The closure runs between the two hooks, so the edit passes for part of the step.
    job.optimizer.step(lambda: job.model[2].weight.data[:4].add_(1))
    assert job.sync().repaired == 1
    assert job.published.reason == ""
    assert metric(job.agents[1], "repaired_pieces_total") == 1
    step(job.model, job.optimizer)
    job.assert_delta()


def test_200_steps_of_a_llama_need_no_repair_and_under_two_percent_more(start):
    job = start(lora_models.base(), lambda model: AdamW(model.parameters(), lr=1e-6, fused=True))
    marked = changed = 0
    for _ in range(200):
        tokens = torch.randint(50, (2, 8))
        job.model(input_ids=tokens, labels=tokens).loss.backward()
        job.optimizer.step()
        job.optimizer.zero_grad()
        assert (job.sync().repaired, job.published.mode, job.published.reason) == (0, "delta", "")
        marked, changed = marked + job.published.changed, changed + job.changed
    assert 0 < changed <= marked < 1.02 * changed


def test_the_trainers_node_holds_under_a_tenth_of_the_model(start):
    job = start(network(width=40_000), lambda model: AdamW(model.parameters(), lr=1e-7, fused=True))
    for _ in range(8):
        step(job.model, job.optimizer)
        job.assert_delta()
    trainers = job.agents[0]
    eventually(lambda: held(trainers) - held(trainers, "window") < 0.1 * size(job.engine))


def test_full_every_interrupts_the_deltas(start):
    job = start(transfer={"fullEvery": 2})
    modes = []
    for _ in range(5):
        step(job.model, job.optimizer)
        modes.append((job.sync().mode, job.updated.repaired))
    assert modes == [(mode, 0) for mode in ("delta", "delta", "full", "delta", "delta")]


def test_an_adapter_travels_by_its_marks(start):
    model, engine = (lora_models.adapt(lora_models.base(), r=32, init_lora_weights=False) for _ in range(2))
    job = start(model, engine=engine.bfloat16(), lora={"mode": "Adapter"})
    for _ in range(2):
        model(input_ids=lora_models.PROMPT, labels=lora_models.PROMPT).loss.backward()
        job.optimizer.step()
        job.assert_delta()
        assert job.published.changed < 1.02 * job.changed


def test_experts_that_are_fused_in_memory_keep_their_marks(start):
    model, engine = (lora_models.base("mixtral", num_local_experts=2) for _ in range(2))
    job = start(model, engine=engine.bfloat16())
    model(input_ids=lora_models.PROMPT, labels=lora_models.PROMPT).loss.backward()
    job.optimizer.step()
    job.assert_delta()
    assert job.published.changed < 1.02 * job.changed


def test_a_replica_that_lags_and_one_that_joins_in_another_dtype_catch_up(start):
    job = start()
    for _ in range(3):
        step(job.model, job.optimizer)
        job.publisher.publish()
    step(job.model, job.optimizer)
    assert (job.sync().mode, job.updated.reason, job.updated.repaired) == ("delta", "", 0)

    late = cast(network(seed=1), torch.float32)
    with weightsync.Subscriber(late, replica="late", socket=job.agents[1].socket) as subscriber:
        for _ in range(3):
            step(job.model, job.optimizer)
            assert job.sync().repaired == 0
            with job.publisher.serving():
                assert subscriber.update(job.published.version).repaired == 0
            assert same(late, job.model.state_dict())
        assert job.published.reason == ""
