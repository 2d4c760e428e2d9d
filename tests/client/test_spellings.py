"""Names match across a model's live, saved and published spellings."""

import itertools
import math
import random

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import lora_models
from harness import cluster, nudge, part, poison, same, snapshot, together
from lora_models import adapt
from test_push import following
from weightsync import LayoutError, Publisher, Subscriber
from weightsync._rank.sources.parts import Part
from weightsync._rank.sources.reshaping import reshaped
from weightsync.shard import Loaded

SMALL = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = SMALL | {"vocab_size": 50, "num_key_value_heads": 2, "head_dim": 8}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 48, "num_heads": 4, "out_hidden_size": 32}
VISION |= {"num_position_embeddings": 16, "patch_size": 2}


def moe(seed):
    return lora_models.base("qwen3_moe", seed, torch.bfloat16, **EXPERTS)


def vlm(kind, seed, text, vision=VISION):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, text_config=TEXT | text, vision_config=vision)
    return transformers.AutoModelForImageTextToText.from_config(config).eval()


def qwen35(seed):
    linear = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2}
    text = {"layer_types": ["linear_attention", "full_attention"], "linear_num_value_heads": 4}
    return vlm("qwen3_5_moe", seed, text | linear | EXPERTS | {"shared_expert_intermediate_size": 16})


def gemma3(seed):
    return vlm("gemma3", seed, {}, SMALL | {"image_size": 4, "patch_size": 2, "vision_use_head": False})


def files(model, folder, rewrite=lambda name, tensor: (name, tensor), **options):
    model.save_pretrained(folder, **options)
    tensors = dict(rewrite(*item) for item in load_file(folder / "model.safetensors").items())
    tensors = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return tensors


def zeros(tensors):
    return {name: torch.zeros_like(tensor) for name, tensor in tensors.items()}


def sync(trainer, engine, *, exclude=(), **spec):
    with cluster(transfer={"exclude": list(exclude)}, **spec):
        subscriber, publisher = Subscriber(engine), Publisher(trainer)
        publisher.publish(will_serve=True)
        with publisher.serving():
            return subscriber.update()


def as_published(name, tensor):
    return name.replace("vision_tower.", "vision_tower.vision_model."), tensor


def test_gemma3s_published_files_match_a_loaded_model_and_a_built_one(tmp_path, command):
    published = files(gemma3(1), tmp_path, as_published)
    for trainer in gemma3(1), transformers.AutoModelForImageTextToText.from_pretrained(tmp_path):
        sync(trainer, engine := zeros(published))
        assert same(engine, published)
    with cluster(), following(Subscriber(engine := gemma3(2))):
        assert command("push", tmp_path)[0] == 0
    assert same(engine.state_dict(), gemma3(1).state_dict())


def test_replicas_with_fused_and_separate_experts_share_each_publish(tmp_path):
    trainer = moe(1)
    fused, separate = zeros(trainer.state_dict()), zeros(files(trainer, tmp_path))
    with cluster(nodes=2) as c:
        publisher = Publisher(trainer)
        place = {"replica": "fused", "world_size": 2, "socket": c.agents[1].socket}
        ranks = [Subscriber(part(fused, rank, 2, axis=1), rank=rank, **place) for rank in range(2)]
        ranks.append(Subscriber(separate))
        for mode in "full", "delta":
            nudge(trainer.state_dict(), 1)
            publisher.publish()
            reports = together(*(rank.update for rank in ranks))
            assert {(report.mode, report.verified) for report in reports} == {(mode, "memory")}
            assert same(fused, trainer.state_dict())
            assert same(separate, files(trainer, tmp_path))


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_a_draft_is_spelt_as_its_own_files_are_and_not_as_its_targets(kind, tmp_path):
    trainer, draft = lora_models.base("mixtral", 1), lora_models.base(kind, 2)
    expected = files(trainer, tmp_path / "target")
    expected |= {f"draft.{name}": tensor for name, tensor in files(draft, tmp_path / "draft").items()}
    trainer.draft = draft
    sync(trainer, engine := zeros(expected))
    assert same(engine, expected)


def test_a_spelling_that_no_replica_has_costs_no_bytes():
    trainer = moe(1)
    with cluster():
        subscriber = Subscriber(moe(2))
        assert Publisher(trainer).publish().elements == sum(p.numel() for p in trainer.parameters())
        assert subscriber.update().wire_bytes < 1.05 * sum(p.nbytes for p in trainer.parameters())


@pytest.mark.parametrize("audit", ["Never", "Periodic"])
def test_an_engine_that_is_written_in_another_spelling_is_audited_and_wakes(audit):
    trainer, engine = moe(1).state_dict(), moe(2)
    tables = snapshot(dict(engine.named_buffers()))
    with cluster(checker={"audit": audit, "auditEvery": 1}):
        publisher, subscriber = Publisher(trainer), Subscriber(engine)
        for _ in range(3):
            nudge(trainer, 1)
            publisher.publish()
            report = subscriber.update()
            assert same(engine.state_dict(), trainer)
            assert same(dict(engine.named_buffers()), tables)
            assert audit == "Never" or report.audit.result == "passed"
            assert subscriber.offload().tags["weights"] <= sum(
                t.nbytes for t in (*trainer.values(), *tables.values())
            )
            poison(engine)


def test_published_experts_with_their_axes_in_another_order_match(tmp_path, command):
    def build(seed):
        return vlm("qwen3_vl_moe", seed, EXPERTS)

    published = files(build(1), tmp_path, lambda n, t: (n, t.transpose(1, 2) if ".experts." in n else t))
    sync(build(1), engine := zeros(published))
    assert same(engine, published)
    with cluster(), following(Subscriber(engine := build(2))):
        assert command("push", tmp_path)[0] == 0
    assert same(engine.state_dict(), build(1).state_dict())


@pytest.mark.parametrize("original_format", [True, False])
def test_a_text_trainer_feeds_the_vision_language_engine(original_format, tmp_path):
    published = files(qwen35(1), tmp_path, save_original_format=original_format)
    trainer = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    with pytest.raises(LayoutError, match=r"add model\.visual\.\* to spec\.transfer\.exclude"):
        sync(trainer, zeros(published))
    sync(trainer, engine := zeros(published), exclude=["model.visual.*"])
    assert same(engine, published | zeros({name: t for name, t in published.items() if ".visual." in name}))
    sync(trainer, model := qwen35(2), exclude=["*visual*"])
    assert same(model.model.language_model.state_dict(), trainer.model.state_dict())
    assert same(model.model.visual.state_dict(), qwen35(2).model.visual.state_dict())


def test_a_text_trainers_adapter_reaches_the_vision_language_engine(tmp_path):
    qwen35(1).save_pretrained(tmp_path)
    trainer = adapt(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), init_lora_weights=False)
    options = {"exclude": ["*visual*"]}
    for mode, engine in ("Merged", qwen35(2)), ("Adapter", adapt(qwen35(2), lora_alpha=1)):
        sync(trainer, engine, lora={"mode": mode}, **options)
        torch.testing.assert_close(lora_models.logits(engine), lora_models.logits(trainer))


@pytest.mark.parametrize("pushed", [False, True])
@pytest.mark.parametrize("loader", [False, True])
def test_a_renamed_adapter_comes_with_a_configuration_for_its_new_names(loader, pushed, tmp_path, command):
    qwen35(1).save_pretrained(tmp_path / "base")
    targets = {"target_modules": r"model\.layers\.\d\.self_attn\.[qv]_proj", **lora_models.EXPERTS}
    trainer = adapt(
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base"),
        alpha_pattern={
            r"^model\.layers\.1\.self_attn\.q_proj": 40,
            "model.layers.0.mlp.experts.down_proj": 2,
        },
        init_lora_weights=False,
        **targets,
    )
    trainer.save_pretrained(tmp_path / "adapter")
    given, own = {}, adapt(qwen35(1), **lora_models.EXPERTS)
    with cluster(lora={"mode": "Adapter"}, transfer={"exclude": ["*visual*"]}):
        subscriber = Subscriber(qwen35(1), load=given.update) if loader else Subscriber(own)
        with following(subscriber):
            assert command("push", tmp_path / "adapter")[0] == 0 if pushed else Publisher(trainer).publish()
    config = peft.LoraConfig.from_peft_type(**subscriber.adapter_config)
    rebuilt = peft.get_peft_model(qwen35(1), config).eval()
    if loader:
        lora_models.peft_loader(rebuilt)(given.items())
    else:
        rebuilt.load_state_dict(own.state_dict())
    for engine in [rebuilt] if loader else [rebuilt, own]:
        torch.testing.assert_close(lora_models.logits(engine), lora_models.logits(trainer))


def test_a_language_model_that_was_taken_out_of_gemma3_feeds_it(tmp_path):
    published = files(gemma3(1), tmp_path, as_published)
    names = {r"^language_model\.model\.": "model."}
    trainer = transformers.Gemma3ForCausalLM.from_pretrained(tmp_path, key_mapping=names)
    text = {name: tensor for name, tensor in published.items() if name.startswith("language_model.")}
    tower = ["vision_tower.*", "multi_modal_projector.*"]
    sync(torch.nn.ModuleDict({"language_model": trainer}), engine := zeros(published), exclude=tower)
    assert same(engine, zeros(published) | text)


def test_gpt2s_old_files_need_no_prefix_and_no_exclusion(tmp_path, command):
    def build(seed):
        return lora_models.base("gpt2", seed, tie_word_embeddings=True)

    old = files(build(1), tmp_path, lambda name, tensor: (name.removeprefix("transformer."), tensor))
    tables = {"h.0.attn.bias": torch.ones(1, 1, 4, 4), "h.0.attn.masked_bias": torch.tensor(-1e4)}
    save_file(old | tables, tmp_path / "model.safetensors")
    with cluster(), following(Subscriber(model := build(2))):
        assert command("push", tmp_path)[0] == 0
    assert same(model.state_dict(), build(1).state_dict())
    with cluster():
        subscriber = Subscriber(engine := zeros(old) | snapshot(tables))
        subscriber.offload()
        poison(engine)
        Publisher(build(1)).publish()
        subscriber.update()
    assert same(engine, old | tables)


def test_push_passes_over_layers_that_the_model_does_not_load_and_gives_them_to_who_has_them(
    tmp_path, command
):
    whole = files(moe(1), tmp_path) | {"model.layers.2.eh_proj.weight": torch.ones(4, 4)}
    save_file(whole, tmp_path / "model.safetensors")
    with cluster(), following(Subscriber(model := moe(2))), following(Subscriber(drafting := zeros(whole))):
        assert command("push", tmp_path)[0] == 0
    assert same(model.state_dict(), moe(1).state_dict())
    assert same(drafting, whole)


@pytest.mark.parametrize(
    "extra",
    [
        "score.0.weight",
        "model.layers.1.self_attn.q_proj.bias",
        "model.layers.0.self_attn.q_proj.weight_scale",
    ],
)
def test_push_passes_over_no_other_tensor(extra, tmp_path, command):
    save_file(files(moe(1), tmp_path) | {extra: torch.ones(32)}, tmp_path / "model.safetensors")
    with cluster(), Subscriber(moe(2)):
        code, _, errors = command("push", tmp_path)
    assert (code, f"has no place for the trainer's {extra}" in errors) == (2, True), errors


def test_a_loader_gets_the_names_that_it_asks_for():
    trainer, given = moe(1), {}
    wanted = [
        Loaded(name, torch.empty((0,) * t.ndim, dtype=t.dtype), (0,) * t.ndim, t.shape, wanted=True)
        for name, t in trainer.state_dict().items()
    ]
    with cluster():
        subscriber = Subscriber(wanted, load=given.update)
        Publisher(trainer).publish()
        subscriber.update()
    assert same(given, trainer.state_dict())


@pytest.mark.parametrize("glob", ["*.experts.*.down_proj.weight", "*.experts.down_proj"])
@pytest.mark.parametrize("module", ["trainer", "engine"])
def test_a_glob_may_have_either_sides_names(glob, module):
    trainer, engine = moe(1), moe(2)
    sides = (trainer, engine.state_dict()) if module == "trainer" else (trainer.state_dict(), engine)
    sync(*sides, exclude=[glob])
    kept = {name: t for name, t in moe(2).state_dict().items() if name.endswith("experts.down_proj")}
    assert same(engine.state_dict(), trainer.state_dict() | kept)


@pytest.mark.parametrize("module", ["trainer", "engine"])
def test_part_of_a_fused_tensor_cannot_be_excluded(module):
    trainer, engine = moe(1), moe(2)
    sides = (trainer, engine.state_dict()) if module == "trainer" else (trainer.state_dict(), engine)
    with pytest.raises(LayoutError, match=r"experts.* covers only a part"):
        sync(*sides, exclude=["*.experts.0.down_proj.weight"])
    assert same(engine.state_dict(), moe(2).state_dict())


def test_a_missing_tensor_is_named_in_the_spelling_that_fits_best(tmp_path):
    engine = zeros(files(gemma3(1), tmp_path, as_published)) | {"extra.weight": torch.zeros(2)}
    with pytest.raises(LayoutError, match=r"needs extra\.weight, which no trainer rank holds"):
        sync(gemma3(1), engine)


def test_a_reshaped_part_keeps_each_element_in_its_place():
    for seed in range(500):
        check_reshape(random.Random(seed))


def check_reshape(chance):
    def shape():
        factors = chance.sample([1, 1, 2, 2, 3, 4], 6)
        cuts = [0, *sorted(chance.sample(range(1, 6), chance.randrange(4))), 6]
        return tuple(math.prod(factors[a:b]) for a, b in itertools.pairwise(cuts))

    old, new = shape(), shape()
    order = chance.sample(range(len(old)), len(old))
    memory = torch.arange(1, 49)
    whole = memory.view([old[axis] for axis in order]).permute(
        [order.index(axis) for axis in range(len(old))]
    )
    box = [slice(begin := chance.randrange(size), chance.randint(begin + 1, size)) for size in old]
    held, expected, found = whole[tuple(box)], torch.zeros(old, dtype=int), torch.zeros(new, dtype=int)
    expected[tuple(box)] = held
    given = Part(
        0, tuple(each.start for each in box), tuple(held.shape), held.stride(), held.storage_offset()
    )
    for _, offset, extent, strides, start in reshaped(given, old, new):
        place = tuple(slice(at, at + size) for at, size in zip(offset, extent, strict=True))
        found[place] += memory.as_strided(extent, strides, start)
    assert torch.equal(found, expected.view(new))
