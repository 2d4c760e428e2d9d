"""Vision-language models under transformers 4.56, whose live names already differ from their files'."""

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from harness import background, cluster, same
from weightsync import Publisher, Subscriber, cli

SMALL = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = SMALL | {"vocab_size": 50, "num_key_value_heads": 2}
CLIP = SMALL | {"image_size": 4, "patch_size": 2}
QWEN = {"depth": 1, "hidden_size": 32, "intermediate_size": 48, "num_heads": 4, "out_hidden_size": 32}
MODELS = {
    "gemma3": (TEXT | {"head_dim": 8}, CLIP),
    "llava": (TEXT, CLIP),
    "qwen2_5_vl": (TEXT | {"rope_scaling": {"type": "mrope", "mrope_section": [2, 1, 1]}}, QWEN),
}


@pytest.fixture(params=MODELS)
def build(request):
    def model(seed):
        torch.manual_seed(seed)
        text, vision = map(dict, MODELS[request.param])
        config = transformers.AutoConfig.for_model(request.param, text_config=text, vision_config=vision)
        return transformers.AutoModelForImageTextToText.from_config(config).eval()

    return model


def adapt(model):
    torch.manual_seed(3)
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config)


def push(engine, *arguments, mode="None"):
    with cluster(lora={"mode": mode}), Subscriber(engine) as subscriber:
        update = background(subscriber.update, 1)
        assert cli.main(["push", *map(str, arguments)]) == 0
        assert update.result().verified == "memory"


def test_a_trainer_reaches_an_engine_with_the_files_names(build, tmp_path):
    (trainer := build(1)).save_pretrained(tmp_path)
    files = load_file(tmp_path / "model.safetensors")
    assert not files.keys() <= trainer.state_dict().keys()
    with cluster():
        subscriber = Subscriber(engine := {name: torch.zeros_like(each) for name, each in files.items()})
        Publisher(trainer).publish()
        subscriber.update()
    assert same(engine, files)


def test_push_reaches_a_model(build, tmp_path):
    build(1).save_pretrained(tmp_path)
    push(engine := build(2), tmp_path)
    assert same(engine.state_dict(), build(1).state_dict())


@pytest.mark.parametrize("mode", ["Adapter", "Merged"])
def test_push_takes_an_adapter_with_live_names_and_a_base_with_the_older_ones(build, mode, tmp_path):
    build(1).save_pretrained(tmp_path / "base")
    (trainer := adapt(build(1))).save_pretrained(tmp_path / "adapter")
    engine = adapt(build(2)) if mode == "Adapter" else build(2)
    push(engine, tmp_path / "adapter", "--base", tmp_path / "base", mode=mode)
    expected = trainer if mode == "Adapter" else trainer.merge_and_unload()
    torch.testing.assert_close(engine.state_dict(), expected.state_dict())
