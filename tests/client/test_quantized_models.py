"""transformers models that were loaded from a quantised checkpoint declare its format by themselves."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from harness import background, snapshot, together
from lora_models import GPT_OSS, MOE, base, logits, perturb
from quantized_jobs import Sync, blank
from quantized_references import FORMATS, by_transformers
from ranks import assert_same
from weightsync import LayoutError

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
MODELS = {
    "dense": {},
    "qwen3_moe": MOE | {"moe_intermediate_size": 32},
    "mixtral": {"kind": "mixtral", "num_local_experts": 3},
    "gpt_oss": GPT_OSS,
}
BLOCKS = by_transformers([32, 32])


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    """transformers dequantises FP8 on a CPU. With this double of its check a model loads, but cannot run."""
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)


def trained(kind, seed):
    return base(seed=seed, dtype=torch.bfloat16, **MODELS[kind] | SIZES)


def saved(model, folder, reference, **options):
    model.save_pretrained(folder)
    state = reference.quantize(load_file(folder / "model.safetensors"), **options)
    save_file(state, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": reference.config}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def loaded(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, **options)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("dense", "fp8 block"),
        ("mixtral", "fp8 ue8m0"),
        ("qwen3_moe", "mxfp8"),
        ("dense", "ct fp8 channel"),
        ("dense", "ct mxfp8"),
        ("dense", "int4"),
        ("dense", "mxfp4"),
        ("dense", "nvfp4"),
    ],
)
def test_a_model_holds_what_a_fresh_load_gives(kind, name, tmp_path):
    trainer, engine = trained(kind, 1), loaded(saved(trained(kind, 0), tmp_path / "old", FORMATS[name]))
    with Sync() as sync:
        sync.trainer(trainer)
        ranks = sync.engine(engine)
        sync.update(ranks)
        trainer.model.layers[0].self_attn.q_proj.weight.detach()[3] *= 2
        assert sync.update(ranks).mode == "delta"
    fresh = loaded(saved(trainer, tmp_path / "new", FORMATS[name]))
    assert any(tensor.dtype != torch.bfloat16 for tensor in engine.state_dict().values())
    assert_same(engine.state_dict(), fresh.state_dict())


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe"])
@pytest.mark.parametrize("source", ["live names", "saved names", "float files", "quantised files"])
def test_fused_experts_and_their_scales_match_every_spelling(kind, source, tmp_path, command):
    trainer, engine = trained(kind, 1), loaded(saved(trained(kind, 0), tmp_path / "old", BLOCKS))
    trainer.save_pretrained(tmp_path / "float files")
    fresh = loaded(saved(trainer, tmp_path / "quantised files", BLOCKS))
    with Sync() as sync:
        ranks = sync.engine(engine)
        if source.endswith("files"):
            ranks += sync.engine(mapping := blank(engine.state_dict()), quantization=BLOCKS.config)
            updated = [background(rank.update, 1) for rank in ranks]
            assert command("push", tmp_path / source)[::2] == (0, "")
            assert [each.result().verified for each in updated] == ["memory", "memory"]
            assert_same(mapping, fresh.state_dict())
        else:
            files = load_file(tmp_path / "float files" / "model.safetensors")
            sync.trainer(files if source == "saved names" else dict(trainer.state_dict()))
            sync.update(ranks)
    assert_same(engine.state_dict(), fresh.state_dict())


def test_a_model_that_decompresses_itself_runs_the_version_and_is_then_refused_by_name(tmp_path):
    trainer, engine = (
        trained("dense", 1),
        loaded(saved(trained("dense", 0), tmp_path / "old", FORMATS["int4"])),
    )
    with Sync() as sync:
        publisher, (subscriber,) = sync.trainer(trainer), sync.engine(engine)
        sync.update([subscriber])
        assert torch.equal(logits(engine), logits(loaded(saved(trainer, tmp_path / "new", FORMATS["int4"]))))
        before = snapshot(engine.state_dict())
        perturb(trainer)
        together(publisher.publish)
        with pytest.raises(LayoutError, match=r"_proj\.weight_s"):
            subscriber.update()
    assert_same(engine.state_dict(), before)


@pytest.mark.parametrize(
    ("kind", "name", "config"),
    [("gpt_oss", "gpt-oss", "Mxfp4Config"), ("dense", "int4", "CompressedTensorsConfig")],
)
def test_a_model_that_was_dequantised_as_it_loaded_gets_floats(kind, name, config, tmp_path):
    options = {"kept": r"^(?!.*_proj$)"} if kind == "gpt_oss" else {}
    folder, trainer = saved(trained(kind, 0), tmp_path, FORMATS[name], **options), trained(kind, 1)
    engine = loaded(folder, quantization_config=getattr(transformers, config)(dequantize=True))
    with Sync() as sync:
        sync.trainer(trainer)
        sync.update(sync.engine(engine))
    assert_same(engine.state_dict(), trainer.state_dict())


def test_static_activation_scales_pass_through_and_are_refused_for_a_trainer_with_floats(tmp_path):
    static = BLOCKS._replace(config=BLOCKS.config | {"activation_scheme": "static"})
    trainer, engine = (loaded(saved(trained("dense", seed), tmp_path / str(seed), static)) for seed in (1, 0))
    with Sync() as sync:
        sync.trainer(trainer)
        sync.update(sync.engine(engine))
    assert_same(engine.state_dict(), trainer.state_dict())
    with Sync() as sync:
        (subscriber,) = sync.engine(engine)
        together(sync.trainer(trained("dense", 1)).publish)
        with pytest.raises(LayoutError, match="activation_scheme is 'static'"):
            subscriber.update()


def test_a_model_with_a_loader_gets_floats_unless_it_asks_for_its_format(tmp_path):
    trainer, engine, got = trained("dense", 1), loaded(saved(trained("dense", 0), tmp_path, BLOCKS)), [{}, {}]
    with Sync() as sync:
        sync.trainer(trainer)
        ranks = sync.engine(engine, load=got[0].update)
        ranks += sync.engine(engine, load=got[1].update, quantization=engine.config.quantization_config)
        sync.update(ranks, "loader-input")
    assert_same(got[0], trainer.state_dict())
    assert_same(got[1], BLOCKS.quantize(trainer.state_dict()))
