"""What all plug-ins share: hooks, the check of releases, and an engine's rank."""

import ctypes
import importlib
import sys
import types
from pathlib import Path

import pytest
import torch

import weightsync
from engine_doubles import ModelDouble, checkpoint, receiver
from harness import cluster, poison, same
from weightsync import Publisher
from weightsync.frameworks import patching, releases
from weightsync.frameworks.receiver import Settings

ROOT = Path(__file__).parents[2]


def test_an_untested_release_is_named_with_the_tested_ones(monkeypatch, recwarn):
    monkeypatch.setitem(releases.TESTED, "pytest", (pytest.__version__,))
    releases.check("pytest")
    assert not recwarn
    monkeypatch.setitem(releases.TESTED, "pytest", ("1.0", "2.0"))
    with pytest.warns(releases.UntestedRelease, match=f"pytest {pytest.__version__},.*with 1.0 and 2.0"):
        releases.check("pytest")


def test_the_tested_releases_are_those_that_are_pinned_and_documented():
    pins = {
        tuple(line.replace("-cpu==", "==").split("=="))
        for path in ROOT.glob("tests/frameworks/*/requirements.txt")
        for line in path.read_text().splitlines()
    }
    rows = [
        line.lower() for line in (ROOT / "docs/frameworks.md").read_text().splitlines() if line[:1] == "|"
    ]
    for package, versions in releases.TESTED.items():
        assert set(versions) == {pin[1] for pin in pins if pin[0] == package}
        for version in versions:
            assert any(package in row and version in row for row in rows), (package, version)


def test_a_hook_attaches_once_and_a_missing_method_is_an_error():
    owner = types.SimpleNamespace(sleep=lambda level: [level])

    def hook(original, level):
        return ["hook", *original(level)]

    for _ in range(2):
        patching.wrap("vllm", owner, "sleep", hook)
    assert owner.sleep(2) == ["hook", 2]
    with pytest.raises(weightsync.SpecError, match=r"cannot attach to vllm: .* has no nap.*was tested with"):
        patching.wrap("vllm", owner, "nap", hook)


def test_a_module_is_attached_to_before_or_after_its_import(tmp_path, monkeypatch):
    (tmp_path / "framework_double.py").write_text("value = 3")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    seen = []
    patching.after_import("framework_double", lambda module: seen.append(module.value))
    assert not seen
    importlib.import_module("framework_double")
    patching.after_import("framework_double", lambda module: seen.append(-module.value))
    assert seen == [3, -3]


@pytest.mark.parametrize("reason", ["", "it repacks"], ids=["in_place", "loader"])
def test_discarded_weights_are_restored_before_the_engine_generates(reason):
    trainer, model = checkpoint(1), ModelDouble(checkpoint(0))
    rank = receiver(model, reason=reason)
    with cluster():
        with pytest.raises(weightsync.SpecError, match="has not joined"):
            rank.update()
        rank.join(Settings())
        Publisher(trainer).publish()
        assert rank.update().verified == ("loader-input" if reason else "memory")
        rank.sleep(discard=True)
        poison(model)
        with pytest.raises(weightsync.SpecError, match="asleep"):
            rank.update()
        rank.wake(weights=True, generating=False)
        with pytest.raises(weightsync.SpecError, match="offloaded to another sync"):
            rank.join(Settings(sync="other"))
        assert rank.offloaded
        rank.wake(weights=False, generating=True)
        assert same(model.state_dict(), ModelDouble(trainer).state_dict())
        rank.close()


def test_an_engine_whose_update_was_cut_short_is_restored_before_it_generates():
    model, failures = ModelDouble(checkpoint(0)), [RuntimeError("out of luck")]
    rank = receiver(model, reason="it repacks")

    def once(tensor):
        if failures:
            raise failures.pop()
        return tensor

    model.quirks["norm"] = once
    with cluster():
        rank.join(Settings())
        Publisher(checkpoint(1)).publish()
        with pytest.raises(RuntimeError, match="out of luck"):
            rank.update()
        assert not rank.state()["intact"]
        for needed in True, False:
            rank.sleep(discard=False)
            assert rank.wake(weights=True, generating=True) == needed
            assert same(model.state_dict(), ModelDouble(checkpoint(1)).state_dict())
        rank.close()


def test_a_refusal_that_wrote_nothing_leaves_the_engine_intact():
    rank = receiver(ModelDouble(checkpoint(0)))
    with cluster(rollouts=[{"minReplicas": 0}]):
        Publisher(checkpoint(1) | {"norm": torch.ones(3)}).publish()
        with pytest.raises(weightsync.LayoutError, match="norm"):
            rank.join(Settings()), rank.update()
        assert rank.state()["intact"]
        rank.close()


def test_an_update_moves_the_version_counters_of_the_engines_parameters():
    model = ModelDouble(checkpoint(0))
    rank, before = receiver(model), model.qk0._version
    with cluster():
        rank.join(Settings())
        Publisher(checkpoint(1)).publish()
        rank.update()
        assert model.qk0._version > before
        rank.close()


@pytest.mark.parametrize("unseen", [False, True], ids=["right", "wrong"])
def test_on_dummy_weights_the_loader_proves_the_layout_at_the_first_update(unseen):
    class Model(ModelDouble):
        def load_weights(self, weights):
            super().load_weights(weights)
            if unseen:  # As a compiled kernel does, it bypasses torch.
                rows = ctypes.string_at(self.norm.data_ptr(), self.norm.nbytes)
                ctypes.memmove(self.norm.data_ptr(), rows[2:] + rows[:2], len(rows))

    model = Model(checkpoint(5))
    rank = receiver(model, dummy=True)
    with cluster():
        rank.join(Settings())
        publisher = Publisher(checkpoint(1))
        publisher.publish(will_serve=True)
        with publisher.serving():
            assert rank.update(1).verified == ("loader-input" if unseen else "memory")
        assert same(model.state_dict(), Model(checkpoint(1)).state_dict())
        rank.close()


@pytest.mark.parametrize("how", ["dummy", "dummy_behind_a_loader", "discarded"])
def test_a_tensor_without_real_values_cannot_be_excluded(how):
    model = ModelDouble(checkpoint(0))
    rank = receiver(model, dummy="dummy" in how, reason="it repacks" * ("loader" in how))
    if how == "discarded":
        rank.sleep(discard=True)
    with cluster(transfer={"exclude": ["norm"]}), pytest.raises(weightsync.LayoutError, match=r"dummy.*norm"):
        rank.join(Settings()), Publisher(checkpoint(1)).publish()
    rank.close()


def test_weights_that_were_discarded_before_any_sync_do_not_wake_until_one():
    model = ModelDouble(checkpoint(0))
    rank = receiver(model)
    rank.sleep(discard=True)
    poison(model)
    with cluster():
        for _ in "before joining", "with nothing published":
            with pytest.raises(weightsync.SpecError, match="discarded before it joined"):
                rank.wake(weights=True, generating=True)
            rank.join(Settings())
        Publisher(checkpoint(1)).publish()
        assert rank.wake(weights=True, generating=True)
        assert rank.state()["restored"] == 1
        assert same(model.state_dict(), ModelDouble(checkpoint(1)).state_dict())
        rank.close()
