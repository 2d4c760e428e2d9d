"""The layout faults that other RL stacks have had, through the public API.

The engine starts from other weights than the trainer. Each test syncs version A, then B, then A, and
after each compares the engine with a fresh load.
"""

import copy

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from ranks import Job, assert_same
from weightsync import LayoutError, Publisher, Shard, Subscriber, local

A_B_A = (1, 2, 1)


def weights(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def load(model, seed):
    with torch.no_grad():
        for index, parameter in enumerate(model.parameters()):
            parameter.copy_(weights(1000 * seed + index, *parameter.shape))
    return model


def assert_refused(sources, targets, *words):
    """The job is refused with these words, and the engine is not written."""

    def memory():
        return {
            f"{rank} {name}": tensor.clone()
            for rank, target in enumerate(targets)
            for name, tensor in named(target)
        }

    def named(target):
        if isinstance(target, list):
            return enumerate(shard.tensor for shard in target)
        return (target.state_dict() if isinstance(target, nn.Module) else target).items()

    before = memory()
    with Job(sources, targets) as job:
        message = job.refusal()
    assert all(word in message for word in words), message
    assert_same(memory(), before)


def language_model(*, tied, head=True):
    model = nn.ModuleDict({"embed": nn.Embedding(6, 4)})
    if head:
        model["head"] = nn.Linear(4, 6, bias=False)
    if tied:
        model.head.weight = model.embed.weight
    return model


def rows(name, whole, begin, end):
    return Shard(name, whole[begin:end], (begin,) + (0,) * (whole.ndim - 1), whole.shape)


@pytest.mark.parametrize("engine_is", ["untied", "tied", "headless"])
def test_a_tied_head_reaches_every_copy(engine_is):
    trainer = language_model(tied=True)
    engine = language_model(tied=engine_is == "tied", head=engine_is != "headless")
    with Job([trainer], [engine]) as job:
        for seed in A_B_A:
            load(trainer, seed)
            job.sync()
            assert_same(engine.state_dict(), dict.fromkeys(engine.state_dict(), weights(1000 * seed, 6, 4)))


@pytest.mark.parametrize("kept", ["embed.weight", "head.weight"])
def test_a_checkpoint_without_its_tied_head_feeds_a_tied_engine(kept):
    checkpoint, engine = {kept: torch.zeros(6, 4)}, language_model(tied=True)
    with Job([checkpoint], [engine]) as job:
        for seed in A_B_A:
            checkpoint[kept] = weights(seed, 6, 4)
            job.sync()
            assert_same(engine.state_dict(), dict.fromkeys(engine.state_dict(), weights(seed, 6, 4)))


def test_a_tie_is_found_across_uneven_and_empty_shards():
    shared, engine = torch.zeros(6, 4), language_model(tied=False, head=False)
    sources = [
        [rows(name, shared, begin, end) for name in ("embed.weight", "head.weight")]
        for begin, end in [(0, 4), (4, 6), (6, 6)]
    ]
    with Job(sources, [engine]) as job:
        for seed in A_B_A:
            shared.copy_(weights(seed, 6, 4))
            job.sync()
            assert_same(engine.state_dict(), {"embed.weight": weights(seed, 6, 4)})


@pytest.mark.parametrize("headless_side", ["trainer", "engine"])
def test_an_untied_head_is_never_guessed_or_dropped(headless_side):
    trainer, engine = (
        language_model(tied=False, head=side != headless_side) for side in ("trainer", "engine")
    )
    assert_refused([trainer], [engine], "head.weight")


@pytest.mark.parametrize("equal_versions", [0, 2])
def test_a_tied_engine_takes_separate_tensors_only_while_they_are_equal(equal_versions):
    trainer, engine = language_model(tied=False), language_model(tied=True)
    with Job([trainer], [engine]) as job:
        for seed in range(equal_versions):
            trainer.load_state_dict(dict.fromkeys(trainer.state_dict(), weights(seed, 6, 4)))
            job.sync()
            assert_same(engine.state_dict(), trainer.state_dict())
        before = copy.deepcopy(engine.state_dict())
        trainer.embed.weight.data[0, 0] += 1
        job.publishers[0].publish()
        with pytest.raises(LayoutError, match=r"embed\.weight and head\.weight"):
            job.subscribers[0].update()
    assert_same(engine.state_dict(), before)


def test_interleaved_qkv_reaches_ranks_that_share_kv_heads():
    fused = torch.zeros(8, 3)
    source = []
    for group, block in enumerate(fused.split(4)):
        source += [
            Shard("q", block[:2], (2 * group, 0), (4, 3)),
            Shard("k", block[2:3], (group, 0), (2, 3)),
            Shard("v", block[3:], (group, 0), (2, 3)),
        ]
    engine = [torch.zeros(3, 3) for _ in range(4)]
    targets = [
        [
            Shard("q", qkv[:1], (rank, 0), (4, 3)),
            Shard("k", qkv[1:2], (rank // 2, 0), (2, 3)),
            Shard("v", qkv[2:], (rank // 2, 0), (2, 3)),
        ]
        for rank, qkv in enumerate(engine)
    ]
    with Job([source], targets) as job:
        for seed in A_B_A:
            fused.copy_(weights(seed, 8, 3))
            job.sync()
            expected = weights(seed, 8, 3)[torch.tensor([[0, 2, 3], [1, 2, 3], [4, 6, 7], [5, 6, 7]])]
            assert_same({"qkv": torch.stack(engine)}, {"qkv": expected})


@pytest.mark.parametrize("fused_side", ["trainer", "engine"])
def test_fused_experts_arrive_in_order(fused_side):
    shape = (512, 1024)  # 2 MiB each, so that no slot holds all four
    fused, separate = torch.zeros(4, *shape), [torch.zeros(shape) for _ in range(4)]
    trainer, engine = (list(fused), separate) if fused_side == "trainer" else (separate, list(fused))
    source = {f"experts.{index}.weight": expert for index, expert in enumerate(trainer)}
    target = {f"experts.{index}.weight": engine[index] for index in (2, 0, 3, 1)}
    with Job([source], [target]) as job:
        for seed in A_B_A:
            for expert, values in zip(trainer, weights(seed, 4, *shape), strict=True):
                expert.copy_(values)
            job.sync()
            assert_same({"experts": torch.stack(engine)}, {"experts": weights(seed, 4, *shape)})


def test_halves_registered_as_the_whole_are_refused():
    halves = [{"proj.weight": weights(rank, 2, 3)} for rank in range(2)]
    assert_refused(halves, [{"proj.weight": torch.zeros(4, 3)}], "proj.weight", "2, 3", "4, 3")


def test_shapes_must_agree_in_more_than_size():
    source, target = {"proj.weight": weights(1, 2, 3)}, {"proj.weight": torch.zeros(3, 2)}
    assert_refused([source], [target], "proj.weight", "2, 3", "3, 2")


def test_ranks_of_one_side_must_agree_on_the_shape():
    sources = [[rows("proj.weight", weights(1, 4, 3), 0, 2)], [rows("proj.weight", weights(1, 5, 3), 2, 4)]]
    assert_refused(sources, [{"proj.weight": torch.zeros(4, 3)}], "proj.weight", "4, 3", "5, 3")


@pytest.mark.parametrize("short_side", ["trainer", "engine"])
def test_a_row_that_one_side_leaves_out_is_refused(short_side):
    def side(name, seed):
        whole = weights(seed, 4, 3)
        return [[rows("proj.weight", whole, 0, 2)], [rows("proj.weight", whole, 2 + (name == short_side), 4)]]

    assert_refused(side("trainer", 1), side("engine", 2), "proj.weight")


def test_padding_is_neither_sent_nor_written():
    padded = torch.full((8, 3), 99.0)
    engine = torch.full((64, 3), -1.0)
    targets = [[Shard("embed", engine[:5], (0, 0), (5, 3))], [Shard("embed", engine[32:32], (5, 0), (5, 3))]]
    with Job([[Shard("embed", padded[:5], (0, 0), (5, 3))]], targets) as job:
        for seed in A_B_A:
            padded[:5] = weights(seed, 5, 3)
            job.sync()
            assert_same({"embed": engine}, {"embed": torch.cat([weights(seed, 5, 3), -torch.ones(59, 3)])})


def layers():
    return nn.ModuleDict({"block": nn.ModuleDict({"proj": nn.Linear(4, 4)})})


def with_lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["proj"]))


@pytest.mark.parametrize("wrapped_side", ["trainer", "engine"])
def test_wrappers_do_not_change_names(wrapped_side):
    inner = {"trainer": layers(), "engine": layers()}
    given = {side: with_lora(model) for side, model in inner.items()}
    given[wrapped_side] = torch.compile(checkpoint_wrapper(given[wrapped_side]), backend="eager")
    inner[wrapped_side]["block"] = checkpoint_wrapper(inner[wrapped_side].block)
    with Job([given["trainer"]], [given["engine"]]) as job:
        for seed in A_B_A:
            load(inner["trainer"], seed)
            job.sync()
            assert_same(inner["engine"].state_dict(), inner["trainer"].state_dict())


def test_an_adapter_is_not_dropped_for_a_plain_engine():
    assert_refused([with_lora(layers())], [layers()], "block.proj.lora_")


@pytest.mark.parametrize("engine_name", ["layers.0.q_proj.wieght", "model.layers.0.q_proj.weight"])
def test_an_unknown_name_gets_its_near_match(engine_name):
    source = {"layers.0.q_proj.weight": weights(1, 2), "norm.weight": weights(2, 2)}
    target = {engine_name: torch.zeros(2), "norm.weight": torch.zeros(2)}
    with Job([source], [target]) as job:
        message = job.refusal()
    assert engine_name in message
    assert "layers.0.q_proj.weight" in message.replace(engine_name, "")
    assert not any(tensor.any() for tensor in target.values())


@pytest.mark.parametrize("side", [Publisher, Subscriber])
def test_colliding_or_no_names_are_refused_at_once(side):
    with local():
        with pytest.raises(LayoutError, match=r"Two tensors .* proj\.weight"):
            side({"proj.weight": torch.ones(1), "_orig_mod.proj.weight": torch.ones(1)})
        with pytest.raises(LayoutError, match="no tensors"):
            side(nn.ReLU())


@pytest.mark.parametrize(("trainer_ranks", "engine_ranks"), [(3, 4), (4, 3)])
def test_uneven_and_empty_shards_arrive_whole(trainer_ranks, engine_ranks):
    def chunked(tensors, ranks):
        def chunk(name, rank):
            size = len(tensors[name])
            step = -(-size // ranks)
            return rows(name, tensors[name], min(rank * step, size), (rank + 1) * step)

        return [[chunk(name, rank) for name in tensors] for rank in range(ranks)]

    def version(seed):
        return {"seven": weights(seed, 7, 2), "two": weights(seed + 10, 2, 3), "none": weights(seed, 3, 0)}

    trainer, engine = version(0), version(3)
    with Job(chunked(trainer, trainer_ranks), chunked(engine, engine_ranks)) as job:
        for seed in A_B_A:
            for name, tensor in version(seed).items():
                trainer[name].copy_(tensor)
            job.sync()
            assert_same(engine, version(seed))


@pytest.mark.parametrize(
    ("shape", "nodes"), [((3001, 4099), 1), ((2, 3_000_001), 2), ((5_000_003,), 1), ((2, 3, 700_001), 1)]
)
def test_tensors_and_rows_larger_than_the_window_arrive_whole(shape, nodes):
    trainer = torch.zeros(shape)
    engine = torch.zeros(shape[::-1]).permute(*reversed(range(len(shape))))
    with Job([{"w": trainer}], [{"w": engine}], nodes=nodes) as job:
        for seed in A_B_A:
            trainer.copy_(weights(seed, *shape))
            job.sync()
            assert_same({"w": engine}, {"w": weights(seed, *shape)})
        trainer.view(-1)[[0, trainer.numel() // 2, -1]] += 1
        assert job.sync()[0].mode == "delta"
        assert_same({"w": engine}, {"w": trainer})


@pytest.mark.parametrize("trainer_dtype", [torch.bfloat16, torch.float32])
def test_an_fp32_tensor_keeps_its_bits_in_a_bf16_model(trainer_dtype):
    def version(seed, dtype):
        return {
            "weight": weights(seed, 4, 4).to(dtype),
            "bias": torch.tensor([1.001, 1.002]) + (seed - 1) / 1e6,
        }

    trainer, engine = {}, version(3, torch.bfloat16)
    trainer.update(version(0, trainer_dtype))
    with Job([trainer], [engine]) as job:
        for seed in A_B_A:
            trainer.update(version(seed, trainer_dtype))
            job.sync()
            assert_same(engine, version(seed, torch.bfloat16))


@pytest.mark.parametrize("forms", ["live to live", "live to checkpoint", "checkpoint to live"])
@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe"])
def test_fused_experts_sync_with_either_form(kind, forms, tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 6, "num_attention_heads": 2, "num_key_value_heads": 2}
    experts = (
        {"num_local_experts": 3} if kind == "mixtral" else {"num_experts": 3, "moe_intermediate_size": 6}
    )
    config = transformers.AutoConfig.for_model(
        kind, num_hidden_layers=1, vocab_size=11, num_experts_per_tok=2, **sizes, **experts
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    for seed in range(3):
        load(model, seed).save_pretrained(tmp_path / str(seed))

    def fresh(form, seed):
        if form == "live":
            return type(model).from_pretrained(tmp_path / str(seed))
        return copy.deepcopy(load_file(tmp_path / str(seed) / "model.safetensors"))

    def state(held):
        return held.state_dict() if isinstance(held, nn.Module) else held

    trainer_form, engine_form = forms.split(" to ")
    assert any("gate_up_proj" in name for name in model.state_dict())
    assert any(".experts.2." in name for name in fresh("checkpoint", 0))
    trainer, engine = fresh(trainer_form, 0), fresh(engine_form, 0)
    with Job([lambda: trainer], [engine]) as job:
        for seed in A_B_A:
            trainer = fresh(trainer_form, seed)
            job.sync()
            assert_same(state(engine), state(fresh(engine_form, seed)))


@pytest.mark.parametrize("column_major", [False, True])
def test_tensors_that_move_between_versions_are_followed(column_major):
    trainer, engine = nn.Linear(8, 8), nn.Linear(8, 8)
    with Job([trainer], [engine]) as job:
        for seed in A_B_A:
            left = [model.weight.data for model in (trainer, engine)]
            for model in trainer, engine:
                moved = model.weight.data.clone()
                model.weight.data = moved.t().contiguous().t() if column_major == (seed == 1) else moved
            for tensor in left:
                tensor.fill_(99)
            load(trainer, seed)
            job.sync()
            assert_same(engine.state_dict(), load(nn.Linear(8, 8), seed).state_dict())
            assert all((tensor == 99).all() for tensor in left)
