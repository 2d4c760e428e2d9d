"""A draft model is updated when the trainer has its weights, and otherwise kept."""

import pytest
import torch

import weightsync
from engine_doubles import ModelDouble, checkpoint, receiver
from harness import background, cluster, nudge, poison, same, snapshot
from restartable import Nodes
from weightsync import Publisher
from weightsync.frameworks import drafts
from weightsync.frameworks.receiver import Settings
from weightsync.layouts import Manifest, discover

PATHS = {"in_place": "", "loader": "it repacks"}


def under(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


class Main(ModelDouble):
    def load_weights(self, weights):
        super().load_weights(pair for pair in weights if not pair[0].startswith("mtp."))


class Mtp(ModelDouble):
    """Its loader writes to the embedding, which it comes to share."""

    def load_weights(self, weights):
        super().load_weights((name[4:], tensor) for name, tensor in weights if name.startswith("mtp."))


def engine(kind, main_reason="", draft_reason="", dummy=False):
    files = checkpoint(0) | under("mtp.", checkpoint(2))
    main, own = Main(files), files if kind == "mtp" else checkpoint(2)
    draft = (Mtp if kind == "mtp" else ModelDouble)(own)
    draft.embed = main.embed
    found = drafts.find(
        lambda: discover(
            draft,
            Manifest(own, dummy=dummy),
            torch.bfloat16,
            draft.load_weights,
            target=main,
            reason=draft_reason,
        ),
        draft.load_weights,
        draft.load_weights,
        separate=kind != "mtp",
    )
    return main, draft, receiver(main, files, reason=main_reason, drafts=found, unsaved=[draft])


def assert_hold(main, draft, own, drafts_own):
    assert same(main.state_dict(), ModelDouble(own).state_dict())
    assert same(draft.state_dict(), ModelDouble(drafts_own | {"embed": own["embed"]}).state_dict())


@pytest.mark.parametrize("draft_path", PATHS)
@pytest.mark.parametrize("main_path", PATHS)
@pytest.mark.parametrize("kind", ["mtp", "draft"])
def test_a_draft_is_updated_by_a_trainer_that_has_it_and_kept_by_one_that_has_not(
    kind, main_path, draft_path
):
    main, draft, rank = engine(kind, PATHS[main_path], PATHS[draft_path])
    own, drafts_own = checkpoint(1), checkpoint(2)
    with cluster():
        rank.join(Settings())
        for has_it in False, True, False:
            trainer = own | (under(f"{kind}.", drafts_own) if has_it else {})
            with Publisher(trainer) as publisher:
                for sleeps in False, False, True:
                    if sleeps:
                        rank.sleep(discard=True)
                        poison(main), poison(draft)
                        rank.wake(weights=True, generating=False)
                    nudge(trainer, 1, 0.3)
                    publisher.publish()
                    loads = main_path == "loader" or (has_it and draft_path == "loader")
                    assert rank.update().verified == ("loader-input" if loads else "memory")
                    assert_hold(main, draft, own, drafts_own)
        rank.close()


@pytest.mark.parametrize("has_it", [False, True])
def test_the_proof_of_a_draft_that_started_on_dummy_weights_leaves_what_it_has_loaded_since(has_it):
    main, draft, rank = engine("mtp", dummy=True)
    with cluster():
        rank.join(Settings())
        Publisher(checkpoint(1) | (under("mtp.", checkpoint(3)) if has_it else {})).publish()
        assert rank.update().verified == "memory"
        assert_hold(main, draft, checkpoint(1), checkpoint(3 if has_it else 2))
        rank.close()


def test_a_draft_whose_loader_cannot_be_followed_is_kept_with_a_warning(caplog):
    main, draft = Main(checkpoint(0)), ModelDouble(checkpoint(2))

    def load(weights):
        dict(weights)["norm"].numpy()

    def layout():
        return discover(draft, Manifest(checkpoint(2)), torch.bfloat16, load, target=main)

    assert drafts.find(layout, load, load, separate=True) == []
    assert "keeps the weights that it started with" in caplog.text


@pytest.mark.parametrize("path", PATHS)
def test_part_of_a_draft_is_taken_only_if_it_can_be_written_in_place(path, caplog):
    main, draft, rank = engine("mtp", draft_reason=PATHS[path])
    part = {"0.q": checkpoint(3)["0.q"]}
    with cluster():
        rank.join(Settings())
        Publisher(checkpoint(1) | under("mtp.", part)).publish()
        rank.update()
        assert_hold(main, draft, checkpoint(1), checkpoint(2) | (part if path == "in_place" else {}))
        rank.close()
    assert ("the trainer has no mtp.0.k" in caplog.text) == (path == "loader")


def test_an_audit_leaves_a_kept_draft_alone():
    main, draft, rank = engine("mtp")
    with cluster(checker={"audit": "Periodic", "auditEvery": 1}):
        rank.join(Settings())
        Publisher(checkpoint(1)).publish()
        assert rank.update().audit.result == "passed"
        assert_hold(main, draft, checkpoint(1), checkpoint(2))
        rank.close()


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("has_it", [False, True])
def test_with_no_draft_running_a_trainer_may_have_its_tensors_or_not(has_it, path):
    mtp = under("mtp.", checkpoint(2))
    rank = receiver(main := Main(checkpoint(0)), checkpoint(0) | mtp, reason=PATHS[path])
    with cluster():
        rank.join(Settings())
        Publisher(checkpoint(1) | (mtp if has_it else {})).publish()
        rank.update()
        assert same(main.state_dict(), ModelDouble(checkpoint(1)).state_dict())
        rank.close()


@pytest.mark.parametrize("path", PATHS)
def test_beside_a_draft_the_models_own_tensors_are_still_needed(path):
    rank = engine("draft", PATHS[path])[2]
    trainer = {name: tensor for name, tensor in checkpoint(1).items() if name != "norm"}
    with cluster(), pytest.raises(weightsync.LayoutError, match="needs norm"):
        rank.join(Settings()), Publisher(trainer).publish()
    rank.close()


def test_a_head_that_the_engine_ties_is_not_dropped_unseen():
    class Tied(ModelDouble):
        def load_weights(self, weights):
            super().load_weights(pair for pair in weights if pair[0] != "head")

    model = Tied(checkpoint(0))
    model.head = model.embed
    rank = receiver(model, checkpoint(0) | {"head": model.embed[:50]})
    with cluster(), pytest.raises(weightsync.LayoutError, match="head"):
        rank.join(Settings()), Publisher(checkpoint(1) | {"head": checkpoint(2)["embed"]}).publish()
    rank.close()


def test_a_draft_model_survives_a_sleep_during_which_the_agent_restarts():
    main, draft, rank = engine("draft")
    before = snapshot(draft.state_dict())
    with Nodes({"transfer": {"timeout": "20s"}}) as nodes:
        rank.join(Settings())
        nodes.kill(0)
        started = background(nodes.start, 0, after=0.3)
        rank.sleep(discard=True)
        started.result()
        poison(main), poison(draft)
        Publisher(checkpoint(1)).publish()
        rank.wake(weights=True, generating=True)
        assert same(draft.state_dict(), before | {"embed": ModelDouble(checkpoint(1)).embed})
        rank.close()
