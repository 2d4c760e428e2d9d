"""What the default lets through of NaNs and infinities, and what it does not."""

import math

import pytest
import torch
from torch import nn

from harness import cluster, nudge, part, same, snapshot, together, weights
from weightsync import CheckError, Publisher, Subscriber

pytestmark = pytest.mark.sanitized
TRANSFERS = pytest.mark.parametrize("transfer", [{}, {"mode": "Full"}, {"detector": "AdamW"}], ids=str)
OPTIMIZER = {"optimizer": torch.optim.AdamW([nn.Parameter(torch.ones(1))])}


@TRANSFERS
@pytest.mark.parametrize(
    ("held", "wanted", "value", "cause"),
    [
        (torch.float32, torch.bfloat16, math.nan, "it is a NaN"),
        (torch.float32, torch.bfloat16, 3.4e38, "3.4e.38 overflows"),
        (torch.float32, torch.float16, 65520, "65520 overflows"),
        (torch.bfloat16, torch.bfloat16, math.inf, "had no infinity"),
        (torch.float16, torch.float16, -math.inf, "had no infinity"),
        (torch.float64, torch.float32, math.nan, "it is a NaN"),
    ],
)
def test_a_bad_version_is_refused_and_the_last_good_one_can_still_be_taken(
    transfer, held, wanted, value, cause
):
    trainer, engine = weights(1, dtype=held), weights(0, dtype=wanted)
    with (
        cluster(transfer=transfer),
        Publisher(trainer, **OPTIMIZER) as publisher,
        Subscriber(engine) as subscriber,
    ):
        publisher.publish(), subscriber.update()
        nudge(trainer, 1)
        publisher.publish()
        good = snapshot(trainer)
        nudge(trainer, 2)
        trainer["big"][599, 2046] = value
        for _ in range(2):
            with pytest.raises(CheckError, match=rf"big\[599, 2046\].*{cause}"):
                publisher.publish()
        assert subscriber.update().version == 2
        assert same(engine, good)
        trainer["big"][599, 2046] = 65519 if wanted != held else 0
        subscriber.update(publisher.publish().version)
        assert same(engine, trainer)


@pytest.mark.parametrize("value", [math.nan, 1e5, -1e5])
def test_the_first_version_is_screened_too(value):
    with cluster(), Subscriber({"w": torch.zeros(8).half()}), pytest.raises(CheckError, match=r"w\[0\]"):
        Publisher({"w": torch.full((8,), value)}).publish()


@TRANSFERS
@pytest.mark.parametrize("fill", [-math.inf, math.inf, torch.finfo(torch.float32).min, -1e9])
def test_a_table_that_holds_infinities_from_the_start_syncs_and_may_change(transfer, fill):
    trainer = {"mask": nn.Parameter(torch.randn(1100, 512), requires_grad=False)}
    engine = {"mask": torch.zeros(1100, 512).half()}
    with (
        cluster(transfer=transfer),
        Publisher(trainer, **OPTIMIZER) as publisher,
        Subscriber(engine) as subscriber,
    ):
        for row in 0, 1, 1099:
            trainer["mask"][row] = fill
            report = subscriber.update(publisher.publish().version)
            assert same(engine, trainer)
        assert transfer or report.wire_bytes < 10_000
        trainer["mask"][0, 7] = math.nan
        with pytest.raises(CheckError, match=r"mask\[0, 7\]"):
            publisher.publish()


def test_a_table_that_was_published_unscreened_is_still_one_when_the_default_comes_on():
    trainer, engine = {"mask": torch.full((8,), -math.inf)}, {"mask": torch.zeros(8)}
    with cluster(checker={"rejectNonFinite": False}) as c, Publisher(trainer) as publisher:
        subscriber = Subscriber(engine)
        trainer["mask"][0] = math.nan
        subscriber.update(publisher.publish().version)
        assert same(engine, trainer)
        c.configure({"default": {}})
        with pytest.raises(CheckError, match="NaN"):
            publisher.publish()
        trainer["mask"][0] = 0
        subscriber.update(publisher.publish().version)
        assert same(engine, trainer)


def test_a_new_sharding_does_not_make_an_infinity_look_old():
    trainer = weights(1)
    with cluster(), Subscriber(weights(0)):
        with Publisher(trainer) as publisher:
            publisher.publish()
        trainer["big"][0, 0] = math.inf
        ranks = [Publisher(part(trainer, rank, 2, axis=1), rank=rank, world_size=2) for rank in range(2)]
        assert all("had no infinity" in str(error) for error in together(*(rank.publish for rank in ranks)))


@pytest.mark.parametrize(("value", "cause"), [(math.nan, "had no NaN"), (1e6, "overflows")])
def test_a_buffer_may_gain_infinities_and_keep_its_nans_and_no_more(value, cause):
    trainer, engine = nn.BatchNorm1d(4), nn.BatchNorm1d(4).half()
    trainer.running_var[0] = math.nan
    with cluster(), Publisher(trainer) as publisher, Subscriber(engine):
        for mask in 0, -math.inf, 1e30:
            trainer.running_mean[1] = trainer.running_var[1] = mask
            publisher.publish()
        trainer.running_mean[2] = value
        with pytest.raises(CheckError, match=rf"running_mean\[2\].*{cause}"):
            publisher.publish()
