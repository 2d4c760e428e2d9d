"""Under the AdamW detector, marks cover every code and scale that changes."""

import random

import pytest
import torch

from quantized_jobs import Sync, blank, floats, scattered
from quantized_references import FORMATS
from ranks import assert_same
from weightsync import CheckError
from weightsync._rank.quantized import marks


class Training:
    """A step moves a few elements far, so blocks change their scales while most of their floats stay."""

    def __init__(self, name):
        shapes = {"q_proj.weight": (160, 288), "k_proj.weight": (96, 288), "norm.weight": (99,)}
        if FORMATS[name].stacks:
            shapes["experts.down_proj"] = (3, 64, 96)
        self.weights = {key: torch.nn.Parameter(t) for key, t in floats(0, shapes, torch.float32).items()}
        self.optimizer = torch.optim.AdamW(self.weights.values(), lr=0.1, betas=(0.0, 0.9), weight_decay=0)
        self.reference, self._generator = FORMATS[name], torch.Generator().manual_seed(0)

    def step(self):
        for weight in self.weights.values():
            weight.grad = (torch.rand(weight.shape, generator=self._generator) < 3e-4).float()
        self.optimizer.step()

    def start(self, sync, ranks):
        state = {name: weight.detach() for name, weight in self.weights.items()}
        self.engine = blank(self.reference.quantize(state))
        sync.trainer(*scattered(random.Random(1), state, ranks), optimizer=self.optimizer)
        self.ranks = sync.engine(self.engine, quantization=self.reference.config)
        sync.update(self.ranks)

    def update(self, sync):
        """`Sync.update` checks that nothing needed a repair, as a miss would."""
        report = sync.update(self.ranks)
        assert_same(self.engine, self.reference.quantize(self.weights))
        return report


@pytest.mark.parametrize(
    ("name", "executor"),
    [
        ("fp8 small block", "native"),
        ("ct fp8 channel", "torch"),
        ("int4", "native"),
        ("nvfp4", "native"),
        ("gpt-oss", "native"),
    ],
)
def test_steps_stay_deltas_when_another_rank_changes_a_blocks_scale(name, executor, monkeypatch):
    monkeypatch.setenv("WEIGHTSYNC_EXECUTOR", executor)
    monkeypatch.setattr(marks, "chunk_elements", lambda device: 3000)
    training = Training(name)
    with Sync(nodes=2, transfer={"detector": "AdamW"}) as sync:
        training.start(sync, ranks=3)
        whole = sync.reports[0].wire_bytes
        for steps in 1, 2:
            for _ in range(steps):
                training.step()
            report = training.update(sync)
            assert (report.mode, sync.published.reason) == ("delta", "")
            assert report.wire_bytes < whole
        assert training.update(sync).mode == "none"


def test_marks_outlast_a_failed_publish_and_an_edit_goes_whole():
    training = Training("fp8 small block")
    with Sync(transfer={"detector": "AdamW"}) as sync:
        training.start(sync, ranks=1)
        training.step()
        norm = training.weights["norm.weight"].detach()
        kept, norm[0] = float(norm[0]), torch.nan  # It is found after the scales have been made.
        with pytest.raises(CheckError, match=r"norm\.weight"):
            sync.publish()
        norm[0] = kept
        assert (training.update(sync).mode, sync.published.reason) == ("delta", "")
        training.weights["q_proj.weight"].detach()[3, 4] += 0.01
        training.update(sync)
        assert "it was edited outside the optimizer's step" in sync.published.reason
