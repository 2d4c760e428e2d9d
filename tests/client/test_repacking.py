"""Each module that an engine reworks after loading takes its own tier, and the rest stay in place."""

import gc
import weakref

import pytest
import torch
from safetensors.torch import save_file

import weightsync
from engine_doubles import gathers
from harness import cluster, nudge, poison, same, together
from repacking_doubles import FINALISERS, ROWS, Engine, checkpoint, pairs, replace
from weightsync import Publisher
from weightsync.frameworks.models import Model
from weightsync.frameworks.receiver import Settings
from weightsync.layouts import Manifest
from weightsync.shard import Arranged, Loaded, Sliced

ALL = {name: finalise for name, (finalise, _) in FINALISERS.items()}
MIXED = {
    name: ALL[name]
    for name in ("leaves", "sums", "refills", "makes_constants", "in_a_closure", "scales", "hands_over")
}


def started(layers, seed=0, **options):
    return Engine(layers, checkpoint(layers, seed), **options)


def tiers(layout):
    """By layer, the last tier that any of its tensors takes."""
    order, found = ["in_place", "arranged", "sliced", "loader"], {}
    for shard in layout.taken():
        tier = order[
            isinstance(shard, Arranged) + 2 * isinstance(shard, Sliced) + 3 * isinstance(shard, Loaded)
        ]
        assert tier == "in_place" or shard.reason
        layer = shard.name.partition(".")[0]
        found[layer] = max(tier, found.get(layer, tier), key=order.index)
    assert found.pop("norm") == "in_place" or layout.reason
    return found


def assert_fresh(engine, state):
    held, fresh = engine.state(), engine.fresh(state).state()
    assert [key for key in fresh if not same({key: held[key]}, {key: fresh[key]})] == []


def saved(layers, folder):
    save_file(checkpoint(layers, 0), folder / "model.safetensors")
    return Manifest.read(str(folder), None)


def test_each_module_has_its_own_tier_and_finding_it_changes_nothing(tmp_path):
    engine = started(ALL, rank=1, size=2)
    before, addresses = engine.state(), engine.addresses()
    layout = engine.layout(saved(ALL, tmp_path))
    assert (layout.reason, layout.proven) == ("", True)
    assert tiers(layout) == {name: tier for name, (_, tier) in FINALISERS.items()}
    assert same(engine.state(), before)
    assert engine.addresses() == addresses


def test_two_ranks_hold_what_fresh_ones_do_at_the_addresses_that_they_had():
    engines, trainer = [started(ALL, rank=rank, size=2) for rank in range(2)], checkpoint(ALL, 1)
    addresses = [engine.addresses() for engine in engines]
    ranks = together(
        *(lambda e=e, g=g: e.receiver(gather=g) for e, g in zip(engines, gathers(2), strict=True))
    )
    with cluster(), Publisher(trainer) as publisher:
        for rank in ranks:
            rank.join(Settings())
        for version, mode in (1, "full"), (2, "delta"):
            nudge(trainer, version, 0.1)
            publisher.publish()
            reports = together(*(rank.update for rank in ranks))
            assert [report.mode for report in reports] == [mode] * 2
            for engine in engines:
                assert_fresh(engine, trainer)
        for rank in ranks:
            rank.close()
    assert [engine.addresses() for engine in engines] == addresses
    assert reports[0].tiers.keys() == {"in_place", "arranged", "sliced"}
    assert reports[0].tiers["arranged"].reason.startswith("the engine rearranges layers.packs;")
    assert reports[0].tiers["sliced"].reason.startswith("the engine computes with layers.scales;")
    own = sum(tensor.nbytes for name, tensor in trainer.items() if name.startswith("scales.")) // 2
    assert reports[0].tiers["sliced"].bytes == own * [tier for _, tier in FINALISERS.values()].count("sliced")


def test_arranged_modules_are_verified_in_memory():
    layers = {name: finalise for name, (finalise, tier) in FINALISERS.items() if tier != "sliced"}
    rank = (engine := started(layers)).receiver()
    with cluster(checker={"audit": "Periodic", "auditEvery": 1}):
        rank.join(Settings())
        Publisher(checkpoint(layers, 1)).publish()
        report = rank.update()
        rank.close()
    assert (report.verified, report.audit.result) == ("memory", "passed")
    assert_fresh(engine, checkpoint(layers, 1))


def test_an_arrangement_is_learnt_once_and_proven_for_each_module():
    runs = []

    def finaliser(name, order):
        def finalise(layer):
            runs.append(name)
            replace(layer, pairs(layer.weight.roll(order, 0)))

        return finalise

    engine = started(
        {"first": finaliser("first", 0), "alike": finaliser("alike", 0), "unlike": finaliser("unlike", 1)}
    )
    runs.clear()
    assert tiers(engine.layout()) == {"first": "arranged", "alike": "arranged", "unlike": "arranged"}
    assert runs.count("alike") == 2 < runs.count("first") < runs.count("unlike")


@pytest.mark.parametrize(
    "quirk", [torch.neg, lambda tensor: tensor / tensor.abs().max().item()], ids=["adds", "reads"]
)
def test_a_tensor_that_cannot_be_followed_takes_only_its_module_to_the_loader(quirk):
    layers = {"odd": ALL["packs"], "packs": ALL["packs"], "leaves": ALL["leaves"]}
    engines = [started(layers, rank=0, size=2), started(layers, rank=1, size=2, quirks={"odd.up": quirk})]
    addresses = engines[1].addresses()
    ranks = together(
        *(lambda e=e, g=g: e.receiver(gather=g) for e, g in zip(engines, gathers(2), strict=True))
    )
    with cluster():
        for rank in ranks:
            rank.join(Settings())
        Publisher(trainer := checkpoint(layers, 1)).publish()
        reports = together(*(rank.update for rank in ranks))
        for rank in ranks:
            rank.close()
    for engine, report in zip(engines, reports, strict=True):
        assert_fresh(engine, trainer)
        assert "odd." in report.tiers["loader"].reason
    assert engines[1].addresses() == addresses
    assert tiers(engines[1].layout())["leaves"] == "in_place"
    if quirk is torch.neg:
        assert tiers(engines[1].layout()) == {"odd": "loader", "packs": "arranged", "leaves": "in_place"}


@pytest.mark.parametrize("start", ["dummy", "discarded", "asleep"])
def test_an_engine_with_no_weights_of_its_own_gets_them_and_its_constants(start):
    layers = MIXED | {"swaps_halves": ALL["swaps_halves"]}
    engine, trainer = started(layers), checkpoint(layers, 1)
    addresses = engine.addresses()
    rank = engine.receiver(Manifest(trainer, dummy=start == "dummy"), asleep=start == "asleep")
    if start == "discarded":
        rank.sleep(discard=True)
    if start != "asleep":
        poison(engine.tensors())
    with cluster():
        rank.join(Settings())
        Publisher(trainer).publish()
        rank.wake(weights=True, generating=False)
        assert "loader" not in rank.update().tiers
        rank.close()
    held, fresh = engine.state(), engine.fresh(trainer).state()
    if start != "asleep":  # Padding that only the constructor writes is gone.
        held, fresh = (
            {key: t[:-2] if key.endswith(".scale") else t for key, t in each.items()}
            for each in (held, fresh)
        )
    assert [key for key in fresh if not torch.equal(held[key], fresh[key])] == []
    assert engine.addresses() == addresses


@pytest.mark.parametrize("published", [False, True])
def test_a_mixed_model_sleeps_wakes_and_is_audited(published):
    rank, trainer = (engine := started(MIXED)).receiver(), checkpoint(MIXED, int(published))
    with cluster(checker={"audit": "Periodic", "auditEvery": 1}), Publisher(trainer) as publisher:
        rank.join(Settings())
        if published:
            publisher.publish()
            assert rank.update().audit.result == "passed"
        rank.sleep(discard=True)
        poison(engine.tensors())
        rank.wake(weights=True, generating=True)
        rank.close()
    assert_fresh(engine, trainer)


def test_a_tied_head_in_a_handle_follows_the_embedding():
    class Tied(Engine):
        def load_weights(self, weights):
            self.layers["head"].weight = self.layers["embed"].weight
            super().load_weights(weights)

    layers = {"embed": ALL["leaves"], "head": ALL["hands_over"]}
    own, trainer = (
        {n: t for n, t in checkpoint(layers, seed).items() if n not in ("head.gate", "head.up")}
        for seed in (0, 1)
    )
    rank = (engine := Tied(layers, own)).receiver(Manifest(own))
    with cluster():
        rank.join(Settings())
        Publisher(trainer).publish()
        assert rank.update().verified == "memory"
        rank.close()
    assert same(engine.state(), Tied(layers, trainer).state())


@pytest.mark.parametrize("name", ["packs", "clamps"])
def test_a_view_that_another_module_took_before_the_repacking_is_kept_up_to_date(name):
    class Viewing(Engine):
        def load_weights(self, weights):
            super().load_weights(weights)
            vars(self).setdefault("view", self.layers[name].weight.data.view(-1))

    layers = {name: ALL[name]}
    rank, trainer = (engine := Viewing(layers, checkpoint(layers, 0))).receiver(), checkpoint(layers, 1)
    with cluster():
        rank.join(Settings())
        Publisher(trainer).publish()
        rank.update()
        rank.close()
    assert_fresh(engine, trainer)
    assert torch.equal(engine.view, Viewing(layers, trainer).view)


@pytest.mark.parametrize("reads", [False, True])
def test_a_handle_beside_a_shared_weight_is_a_stage_unless_it_is_made_from_that(reads):
    class Sharing(Engine):
        def load_weights(self, weights):
            self.layers["router"].bias = self.norm
            super().load_weights(weights)

    def finalise(layer):
        layer.weight[0, :24] += layer.bias if reads else 0
        ALL["hands_over"](layer)

    layout = Sharing({"router": finalise}, checkpoint(["router"], 0)).layout()
    assert tiers(layout) == {"router": "loader" if reads else "sliced"}
    assert ("together with another module's weights" in layout.reason) == reads


def test_a_draft_is_finalised_by_module_too():
    main, draft = started({"leaves": ALL["leaves"]}), started(MIXED, 2)
    rank = main.receiver(
        drafts=[Model(draft.layout(target=main), draft.load_weights, None, "draft.")], unsaved=[draft]
    )
    with cluster():
        rank.join(Settings())
        for seed, has_it in (2, False), (3, True):
            drafts = {f"draft.{name}": tensor for name, tensor in checkpoint(MIXED, seed).items() if has_it}
            with Publisher(checkpoint(main.layers, seed) | drafts) as publisher:
                rank.sleep(discard=True)
                poison(draft.tensors())
                publisher.publish()
                rank.wake(weights=True, generating=True)
            assert_fresh(draft, checkpoint(MIXED, seed))
        rank.close()


def test_part_of_a_reworked_module_is_refused_by_name():
    rank = (engine := started(MIXED)).receiver()
    with (
        cluster(transfer={"exclude": ["scales.up"]}),
        pytest.raises(weightsync.LayoutError, match=r"scales\.up"),
    ):
        rank.join(Settings()), Publisher(checkpoint(MIXED, 1)).publish(), rank.update()
    rank.close()
    assert_fresh(engine, checkpoint(MIXED, 0))


LATER = {
    "shape": (
        "packs",
        lambda layer: replace(layer, layer.weight.flatten()),
        "reworks layers.packs.weight again",
    ),
    "order": ("packs", lambda layer: layer.weight.copy_(layer.weight.roll(1)), "does not hold packs.up"),
    "values": ("scales", lambda layer: layer.weight.mul_(2), "layers.scales.weight is not what finalising"),
}


@pytest.mark.parametrize("change", LATER)
def test_what_the_engine_did_besides_the_finalisers_is_caught(change, tmp_path):
    name, rework, cause = LATER[change]
    engine = started({name: ALL[name]})
    rework(engine.layers[name])
    layout = engine.layout(saved([name], tmp_path))
    assert cause in layout.reason
    assert layout.loaded.keys() == checkpoint([name], 0).keys()


@pytest.mark.parametrize("run", [1, 2, 5, 10])
def test_a_lack_of_memory_is_an_error_and_decides_no_tier(run):
    runs = []

    def finalise(layer):
        runs.append(None)
        if len(runs) == run + 1:  # The first is the engine's own.
            raise torch.OutOfMemoryError("a test says so")
        ALL["packs"](layer)

    layout = started({"packs": finalise}).layout(asleep=True)
    with pytest.raises(weightsync.LayoutError, match="no room on the device"):
        layout.prove(None)
    assert tiers(layout.prove(None)) == {"packs": "arranged"}


def test_scratch_memory_that_a_finaliser_leaves_uninitialised_is_no_fault(tmp_path):
    def finalise(layer):
        ALL["scales"](layer)
        layer.kernel.scratch = torch.randint(99, (64,))

    layout = started({"scales": finalise}).layout(saved(["scales"], tmp_path))
    assert (layout.reason, tiers(layout)) == ("", {"scales": "sliced"})


def test_a_finaliser_that_writes_to_another_module_is_stopped():
    others = []
    engine = started({"packs": lambda layer: (ALL["packs"](layer), [other.add_(1) for other in others])})
    others.append(engine.norm)
    assert "writes to another module's weight" in engine.layout().reason
    assert torch.equal(engine.norm, checkpoint([], 0)["norm"])


def test_a_record_keeps_no_weights_alive():
    seen = []

    def finalise(layer):
        seen.append(weakref.ref(layer.weight.untyped_storage()))
        ALL["packs"](layer)
        gc.collect(0)
        assert seen[-1]() is None

    assert started({"packs": finalise}).layers["packs"].weight.shape[0] == ROWS // 2


def test_a_module_that_the_engine_drops_is_freed():
    engine = started(MIXED)
    dropped = weakref.ref(engine.layers.pop("scales").weight)
    gc.collect()
    assert dropped() is None


def test_a_hook_that_would_derive_from_packed_weights_is_not_run_on_them():
    engine = started(MIXED)

    def derive(name):
        return lambda: setattr(engine, "total", engine.layers[name].weight.sum())

    assert engine.layout(derive=derive("sums")).reason == ""
    assert "derives from layers.scales" in engine.layout(derive=derive("scales")).reason


def test_a_checkpoint_that_no_trainer_produces_is_refused_by_name():
    with pytest.raises(weightsync.SpecError, match="awq"):
        started(MIXED).layout(Manifest(checkpoint(MIXED, 0), quantization={"quant_method": "awq"}))
