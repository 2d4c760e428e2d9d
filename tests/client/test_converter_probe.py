"""Layouts that are learnt from a converter. The judge is the converter itself, on a real checkpoint."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch import nn

from ranks import Group, Job, assert_same
from weightsync import LayoutError, layouts
from weightsync.layouts.converter import checkpoints


def random_checkpoint(shapes, dtype=torch.bfloat16):
    """Multiples of 1/16, to which 1 can be added exactly."""
    generator = torch.Generator().manual_seed(0)
    return {
        name: (torch.randint(-64, 64, shape, generator=generator) / 16).to(dtype)
        for name, shape in shapes.items()
    }


def model_of(tensors):
    return nn.ParameterDict({key: nn.Parameter(torch.full_like(each, 7)) for key, each in tensors.items()})


def loading(arrange):
    return lambda checkpoint, model: model.load_state_dict(arrange(checkpoint))


def received(source, checkpoint):
    engine = {name: torch.zeros_like(tensor) for name, tensor in checkpoint.items()}
    with Job([source], [engine]) as job:
        job.sync()
    return engine


def assert_carried(model, converter, checkpoint, **options):
    source = layouts.converted(model, converter, layouts.Manifest(checkpoint), **options)
    assert all((parameter == 7).all() for parameter in model.parameters())
    with torch.no_grad():
        converter(checkpoint, model)
    assert_same(received(source, checkpoint), checkpoint)
    return source()


def pairs(rows, heads):
    return rows.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)


def halves(rows, heads):
    return rows.unflatten(0, (heads, -1, 2)).transpose(1, 2).flatten(0, 2)


def grouped(groups, *parts):
    return torch.cat([part.unflatten(0, (groups, -1)) for part in parts], 1).flatten(0, 1)


SHUFFLE = torch.randperm(300, generator=torch.Generator().manual_seed(1))
# The checkpoint's shapes, the model's tensor, and the most boxes that it may take.
ARRANGEMENTS = {
    "long_axes": ({"a": (63000, 3)}, lambda c: c["a"], 1),
    "transposed": ({"b": (300, 260)}, lambda c: c["b"].t().contiguous(), 1),
    "query_groups": (
        {"q": (32, 8), "k": (8, 8), "v": (8, 8)},
        lambda c: grouped(2, c["q"], c["k"], c["v"]),
        6,
    ),
    "side_by_side": ({"l": (4, 3), "r": (4, 5)}, lambda c: torch.cat([c["r"], c["l"]], 1), 2),
    "rotary_pairs": ({"c": (64, 8)}, lambda c: pairs(c["c"], 4), 8),
    "rotary_halves": ({"d": (256, 8)}, lambda c: halves(c["d"], 4), 1),
    "rotary_in_groups": ({"e": (256, 4), "f": (8, 4)}, lambda c: grouped(2, halves(c["e"], 4), c["f"]), 4),
    "alternating": ({"g": (99, 4), "u": (99, 4)}, lambda c: grouped(99, c["g"], c["u"]), 2),
    "shuffled_twice": ({"h": (300, 300)}, lambda c: c["h"][SHUFFLE].flip(1) + 1, 1),
    "offset": ({"norm": (300,)}, lambda c: c["norm"] - 1, 1),
    "stacked": ({"e0": (4, 6), "e1": (4, 6)}, lambda c: torch.stack([c["e0"], c["e1"]]), 2),
    "flattened": ({"patch": (5, 3, 4)}, lambda c: c["patch"].flatten(1), 3),
    "unflattened": ({"heads": (12,)}, lambda c: c["heads"].view(3, 4), 3),
    "scalar": ({"scale": ()}, lambda c: c["scale"], 1),
    "through_numpy": ({"n": (4, 6)}, lambda c: torch.tensor(c["n"].float().numpy().T.copy()).bfloat16(), 1),
}


def test_each_arrangement_is_learnt_as_a_few_boxes():
    shapes = {name: shape for each, _, _ in ARRANGEMENTS.values() for name, shape in each.items()}
    checkpoint = random_checkpoint(shapes)

    def arrange(tensors):
        return {key: make(tensors) for key, (_, make, _) in ARRANGEMENTS.items()}

    shards = assert_carried(model_of(arrange(checkpoint)), loading(arrange), checkpoint)
    for key, (names, _, most) in ARRANGEMENTS.items():
        assert sum(shard.name in names for shard in shards) <= most, key


def test_random_cuts_of_more_tensors_than_one_digit_counts():
    chance = random.Random(0)
    checkpoint = random_checkpoint({f"t{n}": (chance.randint(1, 40), 6) for n in range(260)}, torch.float32)
    plans = {}
    for first in range(0, 260, 4):
        names = [f"t{n}" for n in range(first, first + 4)]
        rows = torch.arange(sum(len(checkpoint[name]) for name in names))
        pieces = list(rows.split(chance.randint(1, 9)))
        chance.shuffle(pieces)
        plans[f"p{first}"] = names, torch.cat(pieces), chance.choice([(0, 1), (1, 0)])

    def arrange(tensors):
        return {
            key: torch.cat([tensors[name] for name in names])[rows].bfloat16().float().permute(axes)
            for key, (names, rows, axes) in plans.items()
        }

    assert_carried(model_of(arrange(checkpoint)), loading(arrange), checkpoint)


def test_a_large_stack_of_experts_is_never_made_whole(monkeypatch):
    monkeypatch.setattr(checkpoints, "_LARGEST_STACK", 1000)
    checkpoint, sizes = random_checkpoint({"experts": (8, 200, 300)}), []

    def arrange(tensors):
        sizes.append(tensors["experts"].untyped_storage().nbytes())
        return {f"e{number}": tensors["experts"][number].t() for number in range(8)}

    assert_carried(model_of(arrange(checkpoint)), loading(arrange), checkpoint)
    assert max(sizes[1:-1]) < checkpoint["experts"].nbytes / 10


def by_slices(checkpoint, model):
    model["ab"].data[:4] = checkpoint["a"]
    model["c"].copy_(checkpoint["c"]).sub_(1)
    model["ab"][4:].copy_(checkpoint["b"])


def by_assignment(checkpoint, model):
    model["ab"].data = torch.cat([checkpoint["a"], checkpoint["b"]])
    model["c"] = nn.Parameter(checkpoint["c"] - 1)


def from_a_thread(checkpoint, model):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(torch.no_grad()(by_slices), checkpoint, model).result()


@pytest.mark.parametrize("converter", [by_slices, by_assignment, from_a_thread])
def test_however_a_converter_writes_the_model_is_left_alone(converter):
    checkpoint = random_checkpoint({"a": (4, 3), "b": (2, 3), "c": (5, 2)})
    model = model_of({"ab": torch.empty(6, 3).bfloat16(), "c": checkpoint["c"]})
    model.register_buffer("steps", torch.tensor(3))

    def state():
        held = [(id(each), each.data_ptr(), each._version) for each in model.parameters()]
        return held, int(model.steps), hasattr(model, "loaded"), torch.get_rng_state().tolist()

    def with_side_effects(tensors, model):
        converter(tensors, model)
        model.steps += 1
        model.loaded = torch.rand(1)

    before = state()
    layouts.converted(model, with_side_effects, layouts.Manifest(checkpoint))
    assert state() == before
    assert_carried(model, converter, checkpoint)


@pytest.mark.parametrize("thread", [False, True])
def test_master_weights_and_other_tensors_that_hang_on_the_model_are_left_alone(thread):
    checkpoint = random_checkpoint({"a": (4, 3)})
    model = model_of(checkpoint)
    weight, model.caches = model["a"], [torch.full((4, 3), 7.0), torch.full((3,), 7.0)]
    weight.main_param = torch.full((12,), 7.0)

    @torch.no_grad()
    def write(tensors, model):
        model["a"].copy_(tensors["a"])
        model["a"].main_param.copy_(model["a"].flatten())
        model.caches[0].zero_().add_(tensors["a"])
        model.caches[1].data = tensors["a"][0].float()

    def running(work):
        def converter(*arguments):
            with ThreadPoolExecutor(1) as pool:
                return pool.submit(work, *arguments).result() if thread else work(*arguments)

        return converter

    layouts.converted(model, running(write), layouts.Manifest(checkpoint))
    stale = running(lambda tensors, _: weight.data.copy_(tensors["a"]))
    with pytest.raises(LayoutError, match="took from the model before"):
        layouts.converted(model, stale, layouts.Manifest(checkpoint))
    assert all((each == 7).all() for each in (weight, weight.main_param, *model.caches))


@pytest.mark.parametrize("second", [slice(None), slice(3, 5)], ids=["untied_head", "one_row"])
def test_two_tensors_that_are_loaded_from_the_same_elements_are_refused(second):
    checkpoint = random_checkpoint({"a": (8, 4)})

    def arrange(tensors):
        return {"first": tensors["a"][:4], "second": tensors["a"][second]}

    with pytest.raises(LayoutError, match=r"first and second are both loaded from a.* Tie them"):
        layouts.converted(model_of(arrange(checkpoint)), loading(arrange), layouts.Manifest(checkpoint))


def test_tensors_may_share_a_checkpoints_tensor_by_columns():
    checkpoint = random_checkpoint({"a": (8, 4)})

    def arrange(tensors):
        return dict(zip("lr", tensors["a"].chunk(2, 1), strict=True))

    assert_carried(model_of(arrange(checkpoint)), loading(arrange), checkpoint)


PADDINGS = {
    "zeros": lambda rows: torch.zeros_like(rows[:3]),
    "last_row": lambda rows: rows[-1:].expand(3, -1),
    "random": lambda rows: torch.randn_like(rows[:3]),
}


@pytest.mark.parametrize("padding", PADDINGS.values(), ids=PADDINGS)
def test_padding_is_left_out_only_where_it_is_declared(padding):
    checkpoint = random_checkpoint({"words": (10, 4)})

    def arrange(tensors):
        return {"w": torch.cat([tensors["words"], padding(tensors["words"])]), "x": padding(tensors["words"])}

    model = model_of(arrange(checkpoint))
    for padded, message in ("x", "w cannot be published.* Name it in `padded`"), ("wxy", "names 'y'"):
        with pytest.raises(LayoutError, match=message):
            layouts.converted(model, loading(arrange), layouts.Manifest(checkpoint), padded=list(padded))
    assert len(assert_carried(model, loading(arrange), checkpoint, padded=["w", "x"])) == 1


def test_block_fp8_files_give_the_names_and_shapes_of_a_wider_trainer():
    checkpoint = random_checkpoint({"w": (300, 4)})
    files = {"w": checkpoint["w"].to(torch.float8_e4m3fn), "w_scale_inv": torch.ones(1, 1)}

    def arrange(tensors):
        return {"w": tensors["w"].bfloat16() * tensors.get("w_scale_inv", 1)}

    (shard,) = layouts.converted(model_of(checkpoint), loading(arrange), layouts.Manifest(files))()
    assert (shard.name, shard.shape, shard.tensor.shape) == ("w", (300, 4), (300, 4))


def one_element_swapped(c):
    w = c["a"].clone()
    w[[3, 5], [4, 2]] = w[[5, 3], [2, 4]]
    return w


REFUSED = {
    "scaled": (lambda c: c["a"] * 2, ""),
    "negated": (lambda c: -c["a"], ""),
    "summed": (lambda c: c["a"] + c["b"], ""),
    "right_on_indices": (lambda c: c["a"].abs(), "on random values"),
    "rounded": (lambda c: c["a"].to(torch.float8_e4m3fn).bfloat16(), "on random values"),
    "pruned": (lambda c: c["a"] * (c["a"].abs() > 0.01), "on random values"),
    "off_the_lines": (one_element_swapped, "on random values"),
    "repeated": (lambda c: c["a"][:4].repeat(2, 1), "repeats elements"),
    "partly_constant": (lambda c: c["a"].index_fill(0, torch.tensor([7]), 0), "does not fill it"),
}


@pytest.mark.parametrize(("make", "reason"), REFUSED.values(), ids=REFUSED)
def test_what_is_no_arrangement_is_refused_by_name(make, reason):
    checkpoint = random_checkpoint({"a": (8, 8), "b": (8, 8)})
    model = model_of({"good": checkpoint["b"], "bad": checkpoint["a"]})
    converter = loading(lambda c: {"good": c["b"], "bad": make(c)})
    with pytest.raises(LayoutError, match=f"^bad cannot be published: .*{reason}"):
        layouts.converted(model, converter, layouts.Manifest(checkpoint))
    assert all(type(each) is nn.Parameter and (each == 7).all() for each in model.parameters())


def test_a_converter_that_cannot_be_followed_is_told_why():
    checkpoint = random_checkpoint({"a": (8, 8), "b": (8, 8)})
    model = model_of(checkpoint)
    earlier = model.state_dict()

    def afterwards(c, model):
        model.load_state_dict(dict(c))
        model["a"].mul_(2)

    for converter, message in [
        (lambda c, model: model["a"].copy_(c["a"]), "b is trained, and the converter loads nothing"),
        (lambda c, model: (model["a"].copy_(c["a"]), model["b"][:4].copy_(c["b"][:4])), "b .* unwritten"),
        (lambda c, model: earlier["a"].copy_(c["a"]), "took from the model before"),
        (lambda c, model: c["missing"], "KeyError: 'missing'"),
        (afterwards, "changes a in place"),
    ]:
        with pytest.raises(LayoutError, match=message):
            layouts.converted(model, converter, layouts.Manifest(checkpoint))
        assert all((each == 7).all() for each in model.parameters())
    model["b"].requires_grad_(False)
    source = layouts.converted(model, lambda c, model: model["a"].copy_(c["a"]), layouts.Manifest(checkpoint))
    assert [shard.name for shard in source()] == ["a"]


@pytest.mark.parametrize("to", [torch.float8_e4m3fn, "meta"])
def test_a_model_without_plain_weights_is_refused(to):
    checkpoint = random_checkpoint({"a": (8, 8)})
    with pytest.raises(LayoutError, match=rf"^a is a Parameter of .*{to}"):
        layouts.converted(model_of(checkpoint).to(to), loading(dict), layouts.Manifest(checkpoint))


def learn_scattered(state, fault):
    rank = dist.get_rank()

    def converter(checkpoint, model):
        parts = None
        if rank == 0:
            parts = list(checkpoint["missing" if fault == "raises" else "a"].chunk(2))
            parts[1] = parts[1].abs() if fault == "computes" else parts[1]
        dist.scatter(model["w"].data, parts, src=0)

    checkpoint = random_checkpoint({"a": (8, 4)} | ({f"b{rank}": (1,)} if fault == "files" else {}))
    try:
        source = layouts.converted(
            model_of({"w": checkpoint["a"][:4]}), converter, layouts.Manifest(checkpoint)
        )
    except LayoutError as error:
        return str(error)
    return [shard.offset for shard in source()]


def test_ranks_follow_collectives_and_are_refused_together():
    with Group(2) as ranks:
        for fault, message in [
            ("raises", "On rank 0: The converter failed (KeyError"),
            ("computes", "On rank 1: w cannot be published"),
            ("files", "The ranks see different tensors"),
        ]:
            first, second = ranks.run(learn_scattered, fault)
            assert first == second
            assert first.startswith(message)
        assert ranks.run(learn_scattered, "") == [[(0, 0)], [(4, 0)]]
