"""Canonical names do not depend on what wraps a model."""

import itertools

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper, offload_wrapper

from ranks import assemble, assert_same
from weightsync._rank.views import Resolver


def tensors(source):
    return assemble(Resolver(source, writable=True).resolve())


def compiled(module):
    return torch.compile(module, backend="eager")


def llama(tied=False):
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2, "vocab_size": 11}
    config = transformers.LlamaConfig(num_hidden_layers=1, tie_word_embeddings=tied, **sizes)
    return transformers.LlamaForCausalLM(config)


def lora(**options):
    return peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj"], "init_lora_weights": False, **options})


def saved_adapter(model):
    saved = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    return {name.removeprefix("base_model.model."): tensor for name, tensor in saved.items()}


@pytest.mark.parametrize(
    "wrappers", list(itertools.permutations([compiled, checkpoint_wrapper, offload_wrapper], 2))
)
def test_wrappers_are_stripped_at_every_depth(wrappers):
    def wrap(module):
        return wrappers[0](wrappers[1](wrappers[0](module)))

    layer = nn.Linear(2, 2)
    model = wrap(nn.ModuleDict({"block": wrap(nn.Sequential(wrap(layer)))}))
    expected = {"block.0.weight": layer.weight, "block.0.bias": layer.bias}
    assert_same(tensors(model), expected)
    assert_same(tensors(dict(model.named_parameters())), expected)


@pytest.mark.parametrize("name", ["module", "base_layer", "base_model", "default", "my_orig_mod"])
def test_a_submodule_named_like_a_wrapper_stays(name):
    model = nn.ModuleDict({name: nn.Linear(2, 2)})
    assert_same(tensors(model), model.state_dict())
    assert_same(tensors(model.state_dict()), model.state_dict())


def test_modules_are_judged_by_type_alone():
    model = nn.ModuleDict({"_orig_mod": nn.Linear(2, 2)})
    assert_same(tensors(model), model.state_dict())


@pytest.mark.parametrize("as_mapping", [False, True])
@pytest.mark.parametrize(
    "config",
    [
        lora(),
        lora(target_modules=["embed_tokens", "down_proj"]),
        lora(use_dora=True),
        lora(modules_to_save=["lm_head", "norm"]),
        lora(trainable_token_indices=[1, 2]),
        peft.IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"]),
    ],
    ids=["lora", "embedding", "dora", "modules_to_save", "tokens", "ia3"],
)
def test_peft_is_the_base_checkpoint_with_the_saved_adapter_over_it(config, as_mapping):
    base = llama()
    checkpoint = base.state_dict()
    model = peft.get_peft_model(base, config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            nn.init.normal_(parameter)
    assert_same(tensors(model.state_dict() if as_mapping else model), checkpoint | saved_adapter(model))


def test_an_injected_adapter_has_the_same_names():
    injected = peft.inject_adapter_in_model(lora(), llama())
    assert list(tensors(injected)) == list(tensors(peft.get_peft_model(llama(), lora())))


def test_only_the_active_adapter_loses_its_name():
    model = peft.get_peft_model(llama(), lora(modules_to_save=["lm_head"]), adapter_name="policy")
    model.add_adapter("reference", lora(modules_to_save=["lm_head"]))
    resolver = Resolver(model, writable=True)
    layer, name = model.model.model.layers[0].self_attn.q_proj, "model.layers.0.self_attn.q_proj.lora_A"
    for active, other in ("policy", "reference"), ("reference", "policy"):
        model.set_adapter(active)
        views = resolver.resolve()
        found = {info.name: tensor for info, tensor in zip(views.infos, views.tensors, strict=True)}
        assert found[f"{name}.weight"].is_set_to(layer.lora_A[active].weight)
        assert found[f"{name}.{other}.weight"].is_set_to(layer.lora_A[other].weight)
        assert found["lm_head.weight"].is_set_to(model.model.lm_head.modules_to_save[active].weight)
        assert f"lm_head.modules_to_save.{other}.weight" in found


def test_a_tuned_prompt_is_listed_beside_the_base():
    base = llama()
    expected = {*base.state_dict(), "prompt_encoder.embedding.weight"}
    model = peft.get_peft_model(base, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    assert set(tensors(model)) == expected


def test_adapters_on_fused_experts_keep_their_saved_names():
    sizes = {"hidden_size": 8, "intermediate_size": 6, "num_attention_heads": 2, "num_key_value_heads": 2}
    base = transformers.MixtralForCausalLM(
        transformers.MixtralConfig(num_hidden_layers=1, vocab_size=11, **sizes)
    )
    checkpoint = tensors(base)
    fused = ["experts.gate_up_proj", "experts.down_proj"]
    model = peft.get_peft_model(base, lora(target_modules=[], target_parameters=fused))
    assert_same(tensors(model), checkpoint | saved_adapter(model))
