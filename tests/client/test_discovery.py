"""An engine's shards are found from its own loader, which is run on tensors that have no data."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from safetensors.torch import save_file

import weightsync
from engine_doubles import ModelDouble, checkpoint, gathers
from harness import cluster, nudge, poison, same, snapshot, together
from weightsync import Publisher, Subscriber
from weightsync.layouts import Manifest, discover


def found(engine, manifest=None, load=None, **options):
    before = snapshot(engine.state_dict())
    addresses = [parameter.data_ptr() for parameter in engine.parameters()]
    layout = discover(
        engine, manifest or Manifest(checkpoint(0)), torch.bfloat16, load or engine.load_weights, **options
    )
    assert same(engine.state_dict(), before)
    assert [parameter.data_ptr() for parameter in engine.parameters()] == addresses
    return layout


def sync_twice(engines, layouts):
    trainer = checkpoint(1)
    with cluster():
        subscribers = [
            Subscriber(
                layout,
                replica="r",
                rank=engine.rank,
                world_size=len(engines),
                load=engine.load_weights if layout.loaded else None,
                before_update=layout.fill_padding,
            )
            for engine, layout in zip(engines, layouts, strict=True)
        ]
        publisher = Publisher(trainer)
        for version in 1, 2:
            nudge(trainer, version, 0.2)
            publisher.publish()
            reports = together(*(subscriber.update for subscriber in subscribers))
            assert [report.version for report in reports] == [version] * len(engines)
            for engine in engines:
                fresh = ModelDouble(trainer, engine.rank, engine.size, **engine.quirks)
                assert same(engine.state_dict(), fresh.state_dict())
    return reports[0]


@pytest.mark.parametrize("size", [1, 2, 8])
def test_fused_repeated_padded_and_transposed_tensors_are_written_in_place(size):
    engines = [ModelDouble(checkpoint(0), rank, size) for rank in range(size)]
    layouts = [found(engine) for engine in engines]
    for engine in engines:
        poison(engine)
    assert sync_twice(engines, layouts).verified == "memory"


QUIRKS = {
    "adds": lambda tensor: tensor + 1,
    "in_place": lambda tensor: tensor.clone().mul_(2),
    "interleaves": lambda tensor: tensor.view(2, 2, -1).transpose(0, 1).reshape(4, -1),
    "flips": lambda tensor: tensor.flip(0),
    "strides": lambda tensor: tensor[::2].repeat(2, 1),
    "broadcasts": lambda tensor: tensor[:1],
    "rounds": lambda tensor: tensor.to(torch.float8_e5m2),
    "rounds_to_half": lambda tensor: tensor.half(),
    "reinterprets": lambda tensor: tensor.view(torch.float16),
    "through_a_buffer": lambda tensor: torch.empty(tensor.shape).copy_(tensor),
    "zeroes_a_view": lambda tensor: (tensor := tensor.clone(), tensor[0].zero_())[0],
    "adds_to_zeros": lambda tensor: torch.zeros_like(tensor).add_(tensor),
    "joins_a_constant": lambda tensor: torch.cat([tensor[:2], torch.ones(2, 16).bfloat16()]),
    "reads_values": lambda tensor: tensor / tensor.abs().max().item(),
}


@pytest.mark.parametrize("quirk", QUIRKS)
def test_what_is_not_a_plain_copy_takes_the_loader(quirk):
    engine = ModelDouble(checkpoint(0), k=QUIRKS[quirk])
    layout = found(engine)
    # Q shares the engine's tensor, which is known unless the loader could not be run on K at all.
    blind = quirk in ("reads_values", "interleaves")
    assert set(layout.loaded) == {"0.k", "1.k"} | (set() if blind else {"0.q", "1.q"})
    assert sync_twice([engine], [layout]).verified == "loader-input"


def test_blocks_that_the_loader_flattens_are_written_in_place():
    state = checkpoint(0) | {"0.out": checkpoint(0)["0.out"].view(16, 4, 4)}
    engine = ModelDouble(state, 1, 2, out=lambda tensor: tensor.view(16, -1))
    (shard,) = (each for each in found(engine, Manifest(state))() if each.name == "0.out")
    assert tuple(shard.offset) == (0, 2, 0)
    assert torch.equal(shard.tensor, state["0.out"][:, 2:])


JOINS = {
    "rows": lambda tensor: torch.cat([tensor[12:], tensor[:3], tensor[3:12]]),
    "columns": lambda tensor: torch.cat(tensor.chunk(2, 1)[::-1], -1),
    "stacked": lambda tensor: torch.stack([tensor[row] for row in reversed(range(16))], 1),
    "twice": lambda tensor: torch.cat(
        [torch.cat([tensor[5:, 9:], tensor[5:, :9]], 1).float(), tensor[:5].float()]
    ),
}


@pytest.mark.parametrize("join", JOINS)
def test_boxes_that_the_loader_joins_are_written_in_place(join):
    engines = [ModelDouble(checkpoint(0), rank, 2, q=JOINS[join]) for rank in range(2)]
    assert sync_twice(engines, [found(engine) for engine in engines]).verified == "memory"


@pytest.mark.parametrize(
    "zero", [lambda tensor: tensor.clone().zero_(), torch.zeros_like], ids=["it", "like_it"]
)
def test_a_tensor_that_the_loader_zeroes_on_one_rank_is_padding_there(zero):
    engines = [ModelDouble(checkpoint(0), 0, 2), ModelDouble(checkpoint(0), 1, 2, norm=zero)]
    layouts = [found(engine) for engine in engines]
    poison(engines[1])
    assert sync_twice(engines, layouts).verified == "memory"


def test_ranks_agree_on_what_takes_the_loader():
    engines = [ModelDouble(checkpoint(0), 0, 2), ModelDouble(checkpoint(0), 1, 2, norm=QUIRKS["adds"])]
    layouts = together(
        *(lambda e=e, g=g: found(e, gather=g) for e, g in zip(engines, gathers(2), strict=True))
    )
    assert [list(layout.loaded) for layout in layouts] == [["norm"], ["norm"]]
    sync_twice(engines, layouts)


@pytest.mark.parametrize("how", ["own_pool", "lasting_pool", "thread"])
def test_a_loader_on_other_threads_is_followed(how):
    engine, lasting = ModelDouble(checkpoint(0)), ThreadPoolExecutor(2)

    def load(weights):
        if how == "thread":
            (thread := threading.Thread(target=engine.load_weights, args=[weights])).start()
            return thread.join()
        with ThreadPoolExecutor(2) as own:
            list(
                (own if how == "own_pool" else lasting).map(lambda pair: engine.load_weights([pair]), weights)
            )

    poison(engine)  # A write of the padding that was not seen would show in `found`, and be missing after.
    with lasting:
        layout = found(engine, load=load)
        lasting.submit(engine.norm.fill_, 3).result()
    assert (engine.norm == 3).all()
    assert sync_twice([engine], [layout]).verified == "memory"


def test_a_failure_on_another_thread_takes_only_that_tensor_to_the_loader():
    engine = ModelDouble(checkpoint(0), norm=QUIRKS["reads_values"])

    def load(weights):
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda pair: engine.load_weights([pair]), weights))

    assert list(found(engine, load=load).loaded) == ["norm"]


FINALISERS = {
    "writes": lambda engine: engine.out1.mul_(2),
    "transposes_onto_itself": lambda engine: engine.out1.copy_(engine.out1.t()),
    "replaces_data": lambda engine: setattr(engine.out1, "data", torch.zeros(3)),
    "replaces_parameter": lambda engine: setattr(engine, "out1", torch.nn.Parameter(torch.empty(0))),
}


@pytest.mark.parametrize("how", FINALISERS)
def test_an_engine_that_reworks_a_tensor_is_loaded_whole(how):
    engine = ModelDouble(checkpoint(0))
    layout = found(engine, finalise=lambda: FINALISERS[how](engine))
    assert "out1" in layout.reason
    assert layout.loaded.keys() == checkpoint(0).keys()


def test_an_engine_that_has_emptied_a_tensor_is_loaded_whole():
    engine = ModelDouble(checkpoint(0))
    engine.out1 = torch.nn.Parameter(torch.empty(0), requires_grad=False)

    def load(weights):
        for name, tensor in weights:
            assert name != "1.out" or engine.out1.shape == tensor.shape
            engine.load_weights([(name, tensor)])

    layout = found(engine, load=load)
    assert layout.reason == "the engine empties out1 after loading it"
    assert layout.loaded.keys() == checkpoint(0).keys()


def test_a_layout_gives_the_same_memory_at_each_call():
    layout = found(ModelDouble(checkpoint(0)), reason="it repacks")
    for first, second in zip(layout(), layout(), strict=True):
        assert first.tensor.untyped_storage() is second.tensor.untyped_storage()


HARMLESS = {
    "rewraps": lambda engine: setattr(engine, "out1", torch.nn.Parameter(engine.out1.data)),
    "copies_onto_itself": lambda engine: engine.out1.data.copy_(engine.out1.contiguous()),
}


@pytest.mark.parametrize("how", HARMLESS)
def test_finalising_that_leaves_the_parameters_alone_is_no_reason(how):
    engine = ModelDouble(checkpoint(0))
    layout = found(engine, finalise=lambda: HARMLESS[how](engine))
    assert (layout.reason, layout.loaded) == ("", {})


def test_the_result_is_checked_against_the_checkpoint(tmp_path):
    save_file(checkpoint(0), tmp_path / "model.safetensors")
    engine, manifest = ModelDouble(checkpoint(0), 1, 2), Manifest.read(str(tmp_path), None)
    assert found(engine, manifest).reason == ""
    engine.out0.copy_(engine.out0.roll(1, 0))
    assert found(engine, manifest).reason == "out0 does not hold 0.out where the loader put it"
    assert found(engine, Manifest.read(str(tmp_path), None, loaded=False)).reason == ""


@pytest.mark.parametrize("tied", [False, True])
def test_without_files_the_manifest_is_what_the_model_would_save(tied, tmp_path):
    sizes = {"hidden_size": 16, "moe_intermediate_size": 8, "vocab_size": 32, "num_hidden_layers": 1}
    config = transformers.Qwen3MoeConfig(
        num_attention_heads=2, num_key_value_heads=1, num_experts=2, tie_word_embeddings=tied, **sizes
    )
    transformers.Qwen3MoeForCausalLM(config).save_pretrained(tmp_path / "saved", max_shard_size=2000)
    saved, derived = (Manifest.read(str(folder), config).tensors for folder in (tmp_path / "saved", tmp_path))
    assert "model.layers.0.mlp.experts.1.up_proj.weight" in saved
    assert {name: t.shape for name, t in saved.items()} == {name: t.shape for name, t in derived.items()}


@pytest.mark.parametrize("lacking", ["extra", "norm"])
def test_what_no_trainer_has_is_refused_by_name(lacking):
    engine = ModelDouble(checkpoint(0), norm=QUIRKS["adds"])
    if lacking == "extra":
        engine.extra = torch.nn.Parameter(torch.ones(3))
    with cluster():
        subscriber = Subscriber(found(engine), load=engine.load_weights)
        trainer = {name: tensor for name, tensor in checkpoint(1).items() if name != lacking}
        with pytest.raises(weightsync.LayoutError, match=lacking):
            Publisher(trainer | {"other": torch.ones(1)}).publish()
        subscriber.close()


def test_a_tensor_for_the_loader_must_have_its_checkpoints_shape():
    engine, loaded = ModelDouble(checkpoint(0)), []
    with cluster(), Subscriber(found(engine, reason="it repacks"), load=loaded.extend):
        cause = r"loads embed in the shape \[50, 16\], and the trainer gives it \[40, 16\]"
        with pytest.raises(weightsync.LayoutError, match=cause):
            Publisher(checkpoint(1) | {"embed": torch.ones(40, 16)}).publish()
    assert loaded == []


def test_a_tensor_that_changes_shape_afterwards_is_refused():
    engine = ModelDouble(checkpoint(0))
    layout = found(engine)
    engine.out0.data = engine.out0.t()
    with pytest.raises(weightsync.LayoutError, match="out0 is gone, or has changed"):
        layout()
