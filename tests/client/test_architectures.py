"""Every causal and image-text architecture of transformers, through every way to sync it."""

import collections
import copy
import functools
import re
import warnings

import huggingface_hub
import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers.conversion_mapping import get_model_conversion_mapping

import architectures
import weightsync
from harness import background, cluster
from weightsync import Publisher, Subscriber

LAYOUTS = "saved", "live", "published"
TO_FILES = (
    "live to saved names",
    "live to published names",
    "push live to published names",
    "Merged to saved names",
)
# By architecture and way, what the error must say. Any other refusal fails the test.
# Inkling2's files pad the head with rows that no trainer has.
REFUSED = {
    f"Inkling2{loop}For{task}": dict.fromkeys(
        TO_FILES, "model.llm.unembed.weight, which no trainer rank holds"
    )
    for loop in ("", "Loop")
    for task in ("CausalLM", "ConditionalGeneration")
}
QUICK = ["GptOssForCausalLM"]


@pytest.fixture(autouse=True)
def no_hub(monkeypatch):
    """Some default configurations ask it for a backbone's."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


class Refused(Exception):
    pass


def save(model, layout, folder):
    if layout == "published":  # as after loading files that had every prefix that transformers drops
        model = copy.copy(model)
        model._weight_conversions = get_model_conversion_mapping(model, add_legacy=False)
    model.save_pretrained(folder, save_original_format=layout != "live")
    return folder


def blank(folder):
    """An engine that holds the files' own tensors, as the plug-ins register them."""
    return {
        name: torch.zeros_like(tensor) for name, tensor in load_file(folder / "model.safetensors").items()
    }


def sync(trainer, engine, mode="None"):
    try:
        with cluster(lora={"mode": mode}), Subscriber(engine) as subscriber, Publisher(trainer) as publisher:
            publisher.publish(will_serve=True)
            with publisher.serving():
                assert subscriber.update().verified == "memory"
    except weightsync.LayoutError as error:
        raise Refused(error) from None


def push(command, engine, *arguments, mode="None"):
    with cluster(lora={"mode": mode}), Subscriber(engine) as subscriber:
        update = background(subscriber.update, 1)
        code, _, errors = command("push", *arguments)
        if code:
            raise Refused(errors)
        assert update.result().verified == "memory"


def assert_holds(engine, expected, tolerance=0):
    held, wanted = (each if isinstance(each, dict) else each.state_dict() for each in (engine, expected))
    torch.testing.assert_close(dict(held), dict(wanted), rtol=0, atol=tolerance)


def adapt(model, seed):
    """Every linear layer, and fused experts too. For some families PEFT needs those named."""
    # An adapter would untie a tied weight.
    holders = collections.Counter(id(each) for _, each in model.named_parameters(remove_duplicate=False))
    untied = {name: each for name, each in model.named_parameters() if holders[id(each)] == 1}
    stacks = {".".join(name.split(".")[-2:]) for name, each in untied.items() if is_experts(name, each)}
    linear = {
        name for name, module in model.named_modules() if is_linear(module) and f"{name}.weight" in untied
    }
    # Heads are left out, and so is what PEFT refuses in a Mamba layer.
    linear = {name for name in linear if "." in name and not re.search(r"(mixer|mamba)\.out_proj$", name)}
    if model.config.model_type == "pp_formulanet":  # PEFT asks for it, and the model has no answer.
        model.get_input_embeddings = model.model.decoder.get_input_embeddings
    config = peft.LoraConfig(
        r=2, lora_alpha=3, target_modules=linear, target_parameters=sorted(stacks) or None
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        adapted = peft.get_peft_model(model, config)
    generator = torch.Generator().manual_seed(seed)
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data.copy_(torch.randn(parameter.shape, generator=generator) / 4)
    return adapted


def is_linear(module):
    return type(module).__name__ in ("Linear", "FalconLinear", "Conv1D")


def is_experts(name, parameter):
    return parameter.ndim == 3 and name.split(".")[-2:][0] == "experts"


class Ways:
    """Each method syncs one model one way, and compares the engine with what transformers or PEFT gives."""

    def __init__(self, architecture, command, folder):
        self.build = functools.partial(
            architectures.build, architecture, architectures.tiny_settings(architecture)
        )
        self.command, self.trained = command, self.build(1)
        self.files = {layout: save(self.trained, layout, folder / layout) for layout in LAYOUTS}
        self.adapted, self.adapter = adapt(self.build(1), 3), folder / "adapter"
        self.adapted.save_pretrained(self.adapter)
        self.merged = adapt(self.build(1), 3).merge_and_unload()
        self.merged_files = save(self.merged, "saved", folder / "merged")

    def all(self):
        yield "live", self.live
        for layout in LAYOUTS:
            yield f"live to {layout} names", functools.partial(self.live_to_files, layout)
            yield f"push {layout}", functools.partial(self.pushed, layout)
        yield "push live to published names", self.pushed_to_files
        for mode in "Adapter", "Merged":
            yield mode, functools.partial(self.lora, mode, pushed=False)
            yield f"push {mode}", functools.partial(self.lora, mode, pushed=True)
        yield "Merged to saved names", self.merged_to_files

    def live(self):
        sync(self.trained, engine := self.build(2))
        assert_holds(engine, self.trained)

    def live_to_files(self, layout):
        sync(self.trained, engine := blank(self.files[layout]))
        assert_holds(engine, load_file(self.files[layout] / "model.safetensors"))

    def pushed(self, layout):
        push(self.command, engine := self.build(2), self.files[layout])
        assert_holds(engine, self.trained)

    def pushed_to_files(self):
        push(self.command, engine := blank(self.files["published"]), self.files["live"])
        assert_holds(engine, load_file(self.files["published"] / "model.safetensors"))

    def lora(self, mode, pushed):
        engine = adapt(self.build(2), 4) if mode == "Adapter" else self.build(2)
        if pushed:
            push(self.command, engine, self.adapter, "--base", self.files["saved"], mode=mode)
        else:
            sync(self.adapted, engine, mode)
        assert_holds(engine, *((self.adapted, 0) if mode == "Adapter" else (self.merged, 1e-5)))

    def merged_to_files(self):
        sync(self.adapted, engine := blank(self.merged_files), "Merged")
        assert_holds(engine, load_file(self.merged_files / "model.safetensors"), 1e-5)


@pytest.mark.parametrize(
    "architecture",
    [name if name in QUICK else pytest.param(name, marks=pytest.mark.long) for name in architectures.ALL],
)
def test_an_architecture_syncs_in_every_way(architecture, command, tmp_path):
    faults = []
    for name, way in Ways(architecture, command, tmp_path).all():
        expected = REFUSED.get(architecture, {}).get(name)
        try:
            way()
        except Refused as error:
            if expected is None or expected not in str(error):
                faults.append(f"{name} is refused: {error}")
        except AssertionError as error:
            faults.append(f"{name} is WRONG: {error}")
        else:
            faults += [f"{name} is no longer refused"] * (expected is not None)
    assert not faults, "\n".join(faults)
