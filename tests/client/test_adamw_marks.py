"""The AdamW detector's marks, element by element against a copy of the weights. No agent takes part."""

import copy
import gc
import itertools
import math
import random
import weakref

import pytest
import torch
from torch import nn
from torch.optim import Adam, AdamW

import weightsync
from adamw_models import RATE, DistributedOptimizerDouble, backward, network, step
from harness import bits
from ranks import slices
from weightsync._proto import window_pb2 as pb
from weightsync._rank.adamw import undo, watch
from weightsync._rank.adamw.checksum import checksum
from weightsync._rank.adamw.detector import Detector
from weightsync._rank.adamw.marks import Marks
from weightsync._rank.views import Resolver


def unpack(packed, extent):
    flags = (packed[:, None] >> torch.arange(8) & 1).view(-1).bool()
    assert not flags[math.prod(extent) :].any()
    return flags[: math.prod(extent)].view(extent)


def read(write, extent):
    packed = torch.full((-(-math.prod(extent) // 8),), 0xA5, dtype=torch.uint8)
    write(packed)
    return unpack(packed, extent)


class AgentDouble:
    """Asks for marks as the agent does, and fails on any change that has none."""

    def __init__(self, source, optimizer, dtypes=("bfloat16",)):
        self.detector, self.resolver = Detector(optimizer), Resolver(source, writable=False)
        self.dtypes, self.version, self.copies = dtypes, 0, {}
        self.publish()
        self.marked = self.changed = 0

    def publish(self, *, fails=False, merges=()):
        """Returns the reason of each unmarked tensor."""
        views, out, reasons, copies = self.resolver.resolve(), pb.Marks(), {}, {}
        casts = [pb.Cast(shard=n, dtype=dtype) for n in range(len(views.infos)) for dtype in self.dtypes]
        write = self.detector.prepare(views, casts, merges, out).write
        assert out.since == self.version
        for number, (info, view, code) in enumerate(
            zip(views.infos, views.tensors, out.unmarked, strict=True)
        ):
            key = info.name, info.offset
            copies[key] = [bits(view.to(getattr(torch, dtype), copy=True)) for dtype in self.dtypes]
            if code:
                reasons[info.name] = out.reasons[code - 1]
                continue
            marks = read(lambda to, n=number, v=view: write(n, (0,) * v.ndim, v.shape, to), view.shape)
            changed = torch.stack([a != b for a, b in zip(copies[key], self.copies[key], strict=False)]).any(
                0
            )
            assert not (changed & ~marks).any(), f"{info.name} has changes with no mark"
            self.marked += int(marks.sum())
            self.changed += int(changed.sum())
        if not fails:
            self.version, self.copies = self.version + 1, copies
            self.detector.published(self.version)
        return reasons

    def assert_tight(self):
        assert 0 < self.changed <= self.marked < 1.02 * self.changed


def start(kind=AdamW, **settings):
    model = network()
    optimizer = kind(model.parameters(), **{"lr": RATE, **settings})
    return model, optimizer, AgentDouble(model, optimizer)


class Named(AdamW):
    """A subclass that keeps torch's step."""


VARIANTS = {
    "plain": {},
    "no_decay": {"kind": Adam},
    "decoupled_adam": {"kind": Adam, "weight_decay": 0.1, "decoupled_weight_decay": True},
    "subclass": {"kind": Named},
    "strong_decay": {"lr": 1e-3, "weight_decay": 20},
    "large_rate": {"lr": 0.05},
    "amsgrad": {"amsgrad": True, "betas": (0.5, 0.6)},
    "maximize": {"maximize": True},
    "large_epsilon": {"eps": 1e-3, "lr": 1e-4},
    "capturable": {"capturable": True},
    "tensor_rate": {"lr": torch.tensor(RATE), "capturable": True, "weight_decay": 0.1},
}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("path", [{"foreach": False}, {"foreach": True}, {"fused": True}], ids=str)
def test_marks_cover_each_kind_of_step(path, variant, monkeypatch):
    # torch keeps its capturable arithmetic for accelerators, though it runs anywhere.
    monkeypatch.setitem(Adam.__init__.__globals__, "_get_capturable_supported_devices", lambda **_: ["cpu"])
    monkeypatch.setattr(undo, "chunk_elements", lambda _: 4096)
    model, optimizer, agent = start(**path, **VARIANTS[variant])
    for _ in range(12):
        step(model, optimizer)
        assert agent.publish() == {}
    agent.assert_tight()


@pytest.mark.parametrize("decay", [0, 0.1, 300])
@pytest.mark.parametrize("path", [{"foreach": False}, {"fused": True}], ids=str)
def test_weights_on_the_edge_of_rounding_are_not_missed(path, decay):
    torch.manual_seed(0)
    weight = nn.Parameter(torch.empty(100_000))
    optimizer = AdamW([weight], lr=1e-3, weight_decay=decay, **path)
    agent = AgentDouble({"weight": weight}, optimizer)
    for _ in range(4):
        weight.data = (torch.randn(100_000) * 10 ** torch.empty(100_000).uniform_(-7, 1)).bfloat16().float()
        bits(weight).add_(0x8000 + torch.randint(-2, 3, weight.shape))
        agent.publish()
        weight.grad = torch.randn(100_000) * 10 ** torch.empty(100_000).uniform_(-12, 0)
        optimizer.step()
        assert agent.publish() == {}
    assert agent.changed


@pytest.mark.parametrize(
    "dtypes", [("float16",), ("float32",), ("bfloat16", "float16"), ("float64",)], ids=str
)
@pytest.mark.parametrize("held", [torch.float32, torch.float64], ids=str)
def test_marks_are_for_the_dtypes_that_travel(held, dtypes):
    model = network().to(held)
    optimizer = AdamW(model.parameters(), lr=RATE)
    agent = AgentDouble(model, optimizer, dtypes)
    step(model, optimizer)
    assert agent.publish() == {}
    agent.assert_tight()


def test_a_new_dtype_has_marks_from_the_next_version():
    model, optimizer, agent = start()
    agent.dtypes = ("float16",)
    step(model, optimizer)
    assert set(agent.publish().values()) == {"its marks were kept for another dtype"}
    step(model, optimizer)
    assert agent.publish() == {}


def test_a_gradient_that_is_not_finite_is_marked():
    model, optimizer, agent = start()
    backward(model)
    model[0].weight.grad[0, :2] = torch.tensor([math.nan, math.inf])
    optimizer.step()
    assert model[0].weight[0, :2].isnan().all()
    assert agent.publish() == {}


@pytest.mark.parametrize("fused", [False, True])
def test_a_step_that_the_scaler_skips_marks_nothing(fused):
    model, optimizer, agent = start(fused=fused)
    scaler = torch.amp.GradScaler("cpu")
    for overflow in True, False, True:
        backward(model, scaler.scale)
        model[0].bias.grad[0] = math.inf if overflow else 0
        scaler.step(optimizer)
        scaler.update()
        agent.marked = 0
        assert agent.publish() == {}
        assert (agent.marked == 0) == overflow


def test_the_users_own_hooks_may_schedule_clear_gradients_and_publish():
    model = network()
    optimizer = AdamW(model.parameters(), lr=RATE)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    reasons = []
    optimizer.register_step_post_hook(lambda *_: scheduler.step())
    optimizer.register_step_post_hook(lambda *_: reasons.append(agent.publish()))
    optimizer.register_step_post_hook(lambda *_: optimizer.zero_grad())
    agent = AgentDouble(model, optimizer)
    step(model, optimizer, 3)
    assert reasons == [{}] * 3
    agent.assert_tight()


def test_a_failed_publish_keeps_the_marks():
    model, optimizer, agent = start()
    for fails in True, False:
        step(model, optimizer)
        assert agent.publish(fails=fails) == {}
    assert agent.changed


def test_state_may_be_loaded_and_groups_added():
    model = network()
    optimizer = AdamW(model[0].parameters(), lr=RATE)
    agent = AgentDouble(model, optimizer)
    step(model, optimizer)
    saved = copy.deepcopy(optimizer.state_dict())
    step(model, optimizer, 3)
    optimizer.load_state_dict(saved)
    step(model, optimizer)
    assert agent.publish() == dict.fromkeys(["2.weight", "2.bias"], "the optimizer does not own it")
    optimizer.add_param_group({"params": model[2].parameters()})
    step(model, optimizer)
    assert sorted(agent.publish()) == ["2.bias", "2.weight"]
    step(model, optimizer)
    assert agent.publish() == {}


def reallocate(model, optimizer):
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()
    for state in optimizer.state.values():
        state.update({key: value.clone() for key, value in state.items()})


def resize(model, optimizer):
    saved = [parameter.detach().clone() for parameter in model.parameters()]
    model.zero_grad()
    for parameter in model.parameters():
        parameter.untyped_storage().resize_(0)
    optimizer.step()  # It has nothing to do, and the hooks must not read what is gone.
    for parameter, values in zip(model.parameters(), saved, strict=True):
        parameter.untyped_storage().resize_(values.nbytes)
        parameter.data.copy_(values)


def swap(model, _):
    for parameter in model.parameters():
        torch.utils.swap_tensors(parameter, nn.Parameter(parameter.detach().clone()))


@pytest.mark.parametrize("move", [reallocate, resize, swap])
def test_marks_outlive_the_trainers_memory(move):
    model, optimizer, agent = start()
    for _ in range(2):
        for _ in range(2):
            step(model, optimizer)
            move(model, optimizer)
        assert agent.publish() == {}
        move(model, optimizer)
    assert agent.changed


def test_nothing_of_the_trainers_is_written_or_kept_alive():
    (model, optimizer, agent), twin = start(), network()
    twins = AdamW(twin.parameters(), lr=RATE)
    for pair in (model, optimizer), (twin, twins):
        torch.manual_seed(1)
        step(*pair, 2)
    agent.publish(fails=True)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(optimizer.state_dict()["state"], twins.state_dict()["state"], rtol=0, atol=0)

    weight = model[0].weight
    storages = [weakref.ref(t.untyped_storage()) for t in (weight, *optimizer.state[weight].values())]
    reallocate(model, optimizer)
    assert [storage() for storage in storages] == [None] * 4


def test_marks_take_one_bit_for_each_element():
    def live_bytes():
        gc.collect()
        tensors = [found for found in gc.get_objects() if type(found) is torch.Tensor and not found.is_sparse]
        return sum(
            {id(storage): storage.nbytes() for storage in [t.untyped_storage() for t in tensors]}.values()
        )

    model = network()
    optimizer = AdamW(model.parameters(), lr=RATE)
    step(model, optimizer)
    agent = AgentDouble(model, optimizer)
    before = live_bytes()
    step(model, optimizer, 2)
    assert live_bytes() - before == sum(-(-parameter.numel() // 8) for parameter in model.parameters())
    agent.detector.close()
    assert live_bytes() == before


@pytest.mark.parametrize("ending", ["closed", "dropped"])
def test_the_hooks_go_with_the_detector(ending):
    _, optimizer, agent = start()
    assert len(optimizer._optimizer_step_post_hooks) == 1
    if ending == "closed":
        agent.detector.close()
    else:
        del agent
    assert not optimizer._optimizer_step_post_hooks
    assert not optimizer._optimizer_step_pre_hooks


def test_a_failure_in_the_hook_does_not_reach_the_trainer(monkeypatch):
    model, optimizer, agent = start()
    with monkeypatch.context() as patch:
        patch.setattr(watch, "mark_step", lambda *_: torch.empty(-1))
        step(model, optimizer)
    assert "following a step failed with RuntimeError" in agent.publish()["2.bias"]
    step(model, optimizer)
    assert agent.publish() == {}


class Halved(AdamW):
    def step(self):
        super().step()
        self.param_groups[0]["params"][0].data.div_(2)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"kind": torch.optim.SGD}, "the steps of SGD cannot be undone"),
        ({"kind": Halved}, "the steps of Halved cannot be undone"),
        ({"kind": Adam, "weight_decay": 0.1}, "its weight decay is coupled to the gradient"),
        (
            {"lr": 0.5, "weight_decay": 2},
            "weight decay multiplied it by 0 in one step, which cannot be undone",
        ),
    ],
)
def test_a_step_that_cannot_be_undone_is_named(settings, reason):
    model, optimizer, agent = start(**settings)
    step(model, optimizer)
    assert agent.publish() == dict.fromkeys(model.state_dict(), reason)


def test_low_precision_is_named():
    model = network()
    model[2].bfloat16()
    optimizer = AdamW(model.parameters(), lr=RATE, foreach=False)
    agent = AgentDouble(model, optimizer)
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    state = optimizer.state[model[0].bias]
    state["exp_avg_sq"] = state["exp_avg_sq"].half()
    optimizer.step()
    assert agent.publish() == {
        "0.bias": "its optimizer state is float16",
        **dict.fromkeys(["2.weight", "2.bias"], "a step on bfloat16 weights cannot be undone"),
    }


def test_what_is_no_optimizer_or_is_merged_is_named():
    reasons = AgentDouble(network(), [object()]).publish(merges={0})
    assert reasons["0.weight"] == "an adapter is merged into it"
    assert reasons["0.bias"] == "object is neither a torch optimizer nor a FlatRanges"


@pytest.mark.parametrize("moment", [0, 1, 2], ids=["before_the_steps", "between", "after"])
def test_an_edit_is_noticed_whenever_it_is_made(moment):
    model, optimizer, agent = start()
    for now in range(3):
        if now == moment:
            model[2].weight.data[5, 7] += 1
        step(model, optimizer, now < 2)
    assert agent.publish() == {"2.weight": watch.EDITED}
    step(model, optimizer)
    assert agent.publish() == {}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_checksum_notices_regular_edits(dtype):
    torch.manual_seed(0)
    values = torch.randn(1024, 1024).to(dtype)
    last = values.clone()
    bits(last)[-1, -1] ^= 1
    edits = [values, -values, values * 2, values.T, values.flip(0), values.flip(1), values.roll(1), last]
    assert len({int(checksum(edit.reshape(-1), dtype)) for edit in edits}) == len(edits)


def test_shards_that_trade_places_or_parameters_that_overlap_have_no_marks():
    a, b, c = (nn.Parameter(torch.randn(64)) for _ in range(3))
    source = {"a": a, "b": b, "c": c}
    agent = AgentDouble(source, AdamW([a, b, c, nn.Parameter(c.data[8:])]))
    source.update(a=b, b=a)
    assert agent.publish() == {
        **dict.fromkeys("ab", "its steps have not been followed since the last version"),
        "c": "two of the optimizer's parameters share its memory",
    }


def test_views_of_a_parameter_have_its_marks(monkeypatch):
    monkeypatch.setattr(undo, "chunk_elements", lambda _: 1000)
    model = network()
    model[2].weight.data = model[2].weight.data.T.contiguous().T
    optimizer = AdamW(model.parameters(), lr=RATE, foreach=False)
    first, second = model[0].weight.detach(), model[2].weight.detach()
    views = [first, first, first.T, first[3:50, 5:], first[::2, ::3], first[:, 9], second, second[1:].T]
    agent = AgentDouble({str(number): view for number, view in enumerate(views)}, optimizer)
    for _ in range(3):
        step(model, optimizer)
        assert agent.publish() == {}
        state = optimizer.state[model[2].weight]
        state["exp_avg"] = state["exp_avg"].contiguous()  # as a checkpoint may bring it
    agent.assert_tight()


def random_view(tensor, chance):
    for axis, size in enumerate(tensor.shape):
        if chance.random() < 0.5:
            begin = chance.randrange(0, size, chance.choice([1, 8]))
            index = slice(begin, begin + chance.choice([1, 8, 16, 21]), chance.choice([1, 1, 2]))
            tensor = tensor[(slice(None),) * axis + (index,)]
    return tensor.permute(chance.sample(range(3), 3)) if chance.random() < 0.3 else tensor


@pytest.mark.parametrize("shape", [(9, 24, 64), (7, 13, 29)])
def test_any_box_of_marks_is_written_in_its_own_order(shape):
    chance = random.Random(0)
    flags = torch.rand(shape, generator=torch.Generator().manual_seed(0)) < 0.5
    marks = Marks(flags.numel())
    marks.add(0, flags.flatten().clone())
    for _ in range(400):
        box = random_view(flags, chance)
        found = read(lambda to, b=box: marks.write(b.storage_offset(), b.shape, b.stride(), to), box.shape)
        assert torch.equal(found, box)


def test_flat_ranges_cut_any_view_into_exactly_their_elements():
    chance = random.Random(0)
    parameter = torch.arange(7 * 13 * 29.0).view(7, 13, 29)
    for _ in range(100):
        view = random_view(parameter, chance)
        cuts = [0, *sorted(chance.sample(range(parameter.numel()), 2)), parameter.numel()]
        seen = torch.zeros(view.shape)
        for begin, end in itertools.pairwise(cuts):
            master = torch.zeros(end - begin)
            ranges = weightsync.FlatRanges(AdamW([master]), [weightsync.FlatRange(parameter, begin, master)])
            for shard in ranges.own({"view": view})():
                box = slices(shard.offset, shard.tensor.shape)
                assert torch.equal(shard.tensor, view[box])
                assert begin <= shard.tensor.min() <= shard.tensor.max() < end
                seen[box] += 1
        assert (seen == 1).all()


def test_flat_ranges_keep_a_computed_shard_whole_and_an_optional_one_optional():
    parameter, master, formula = torch.zeros(10), torch.zeros(4), weightsync.Offset(1)
    ranges = weightsync.FlatRanges(AdamW([master]), [weightsync.FlatRange(parameter, 0, master)])
    computed, plain = ranges.own(
        [
            weightsync.Computed("norm", parameter[:6], [0], [6], formula=formula),
            weightsync.Shard("mtp", parameter, [0], [10], optional=True),
        ]
    )()
    assert (len(computed.tensor), computed.formula, computed.optional) == (6, formula, False)
    assert (len(plain.tensor), plain.optional) == (4, True)


@pytest.mark.parametrize("edited", ["parameter", "master"])
def test_flat_ranges_notice_an_edit_on_either_side(edited):
    model = network()
    optimizer = DistributedOptimizerDouble(model, 0, 2, lr=RATE)
    ranges = weightsync.FlatRanges(optimizer.inner, optimizer.ranges)
    own, whole = AgentDouble(ranges.own(model), ranges), AgentDouble(model, ranges)
    step(model, optimizer)
    assert own.publish() == {}
    assert "other ranks step some of it" in whole.publish()["2.weight"]
    getattr(optimizer.ranges[0], edited).data[3] += 1
    step(model, optimizer, edited == "master")
    assert own.publish() == {"2.bias": watch.EDITED}


def test_flat_ranges_that_cannot_be_right_are_refused():
    parameter, master = torch.zeros(10), torch.zeros(4)
    optimizer, entry = AdamW([master]), weightsync.FlatRange
    for given, ranges, message in [
        (object(), [], "not a torch optimizer"),
        (optimizer, [(parameter, 0, master)], "is a tuple"),
        (optimizer, [entry(parameter, 7, master)], "from 7 to 11 in a parameter of 10"),
        (optimizer, [entry(parameter, 0, master.clone())], "does not step the master"),
        (optimizer, [entry(parameter, 0, master), entry(parameter)], "repeats a parameter"),
    ]:
        with pytest.raises(weightsync.SpecError, match=message):
            weightsync.FlatRanges(given, ranges)
