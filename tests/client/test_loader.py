"""Engines that quantise or repack get whole tensors through their own loader."""

import pytest
import torch
from torch import nn

import weightsync
from harness import MIB, cluster, held, metric, nudge, part, poison, same, size, together, weights
from weightsync import Publisher, Shard, Subscriber

pytestmark = pytest.mark.sanitized
NODES = pytest.mark.parametrize("nodes", [1, 2])
BLOCK = 128


def model(seed, layers=3, rows=512):
    generator = torch.Generator().manual_seed(seed)
    return {f"w{n}": torch.randn(rows, 1024, generator=generator).bfloat16() for n in range(layers)}


class PermutingDouble(nn.Module):
    """After loading it rotates each matrix's rows, which would be wrong if done twice or not at all."""

    def __init__(self, state):
        super().__init__()
        for name, tensor in state.items():
            self.register_parameter(name, nn.Parameter(torch.empty_like(tensor), requires_grad=False))
        self.finalised = 0
        self.load(state.items())

    def load(self, pairs):
        for name, tensor in pairs:
            self.get_parameter(name).copy_(tensor)
        for parameter in self.parameters():
            parameter.data = parameter.roll(1, 0)
        self.finalised += 1


def quantised(state):
    """FP8 with one scale for each block."""
    result = {}
    for name, tensor in state.items():
        blocks = tensor.float().unflatten(0, (-1, BLOCK)).unflatten(2, (-1, BLOCK))
        scales = blocks.abs().amax((1, 3), keepdim=True) / 448
        result[name] = (blocks / scales).to(torch.float8_e4m3fn).view(tensor.shape)
        result[f"{name}_scale_inv"] = scales.squeeze((1, 3))
    return result


def as_fresh(engine, trainer):
    return same(engine.state_dict(), PermutingDouble(trainer).state_dict())


@NODES
def test_an_engine_that_permutes_is_finalised_once_and_equals_a_fresh_load(nodes):
    trainer, engine = model(1), PermutingDouble(model(0))
    with cluster(nodes) as c:
        publisher, subscriber = (
            Publisher(trainer),
            Subscriber(engine, load=engine.load, socket=c.agents[-1].socket),
        )
        for version in 1, 2, 3:
            nudge(trainer, version)
            publisher.publish()
            report = subscriber.update()
            assert as_fresh(engine, trainer)
            assert (engine.finalised, report.verified) == (1 + version, "loader-input")
            assert report.mode == ("full" if version == 1 else "delta")
        assert 0 < report.wire_bytes < size(trainer) / 10
        assert subscriber.update().mode == "none"
        assert engine.finalised == 4
        if nodes == 2:
            assert metric(c.agents[1], "transfer_bytes_total", direction="received") < 1.2 * size(trainer)
            assert held(c.agents[1], "store") == pytest.approx(size(trainer), abs=MIB)


def test_fp8_registered_as_plain_tensors_is_refused_and_points_to_the_loader():
    with cluster():
        subscriber = Subscriber(quantised(model(0)))
        with pytest.raises(weightsync.LayoutError, match=r"w0 in float8_e4m3fn.*scales.*load="):
            Publisher(model(1)).publish()
        subscriber.close()


@NODES
def test_fp8_through_the_loader_equals_a_fresh_quantised_load(nodes):
    trainer, engine = model(1), quantised(model(0))

    def load(pairs):
        for name, tensor in quantised(dict(pairs)).items():
            engine[name].copy_(tensor)

    with cluster(nodes) as c:
        publisher, subscriber = Publisher(trainer), Subscriber(engine, load=load, socket=c.agents[-1].socket)
        for mode in "full", "delta":
            nudge(trainer, 1)
            publisher.publish()
            assert subscriber.update().mode == mode
            assert same(engine, quantised(trainer))


@pytest.mark.parametrize("rows", [8, 16384], ids=["resident", "in batches"])
def test_shards_are_written_in_place_and_the_rest_is_loaded_on_every_rank(rows):
    trainer = weights(1) | {"odd": weights(1, rows)["big"].float()}
    engines, given = [weights(0), weights(0)], [{}, {}]
    with cluster(2) as c:
        subscribers = [
            Subscriber(
                part(engines[rank], rank, 2),
                replica="r",
                rank=rank,
                world_size=2,
                socket=c.agents[rank].socket,
                load=given[rank].update,
                load_dtype=torch.float16,
            )
            for rank in (0, 1)
        ]
        publisher = Publisher(trainer)
        for version in 1, 2:
            nudge(trainer, version)
            publisher.publish()
            reports = together(*(subscriber.update for subscriber in subscribers))
            assert [report.verified for report in reports] == ["loader-input"] * 2
            for rank in 0, 1:
                assert given[rank]["odd"].dtype == torch.float16
                assert same(given[rank], {"odd": trainer["odd"]})
            assert torch.equal(torch.cat([engines[0]["big"][:300], engines[1]["big"][300:]]), trainer["big"])


def test_a_large_model_passes_through_a_few_tensors_at_a_time():
    trainer, staged, names = model(1, layers=12, rows=8192), [], []
    with cluster() as c:

        def load(pairs):
            for name, tensor in pairs:
                assert torch.equal(tensor, trainer[name])
                names.append(name)
                staged.append(held(c.agents[0], "staging"))

        subscriber = Subscriber({}, load=load)
        Publisher(trainer).publish()
        subscriber.update()
    assert names == sorted(trainer)
    assert 16 * MIB <= max(staged) <= 65 * MIB


@NODES
@pytest.mark.parametrize("fault", ["raises", "stops"])
def test_a_loader_that_fails_is_given_everything_again(fault, nodes):
    trainer, engine, broken = model(1, layers=6, rows=8192), {}, [False]

    def load(pairs):
        for name, tensor in pairs:
            engine[name] = tensor
            if broken[0] and fault == "raises":
                raise KeyError("no such layer")
            if broken[0]:
                return

    with cluster(nodes) as c:
        publisher, subscriber = Publisher(trainer), Subscriber({}, load=load, socket=c.agents[-1].socket)
        publisher.publish()
        subscriber.update()
        nudge(trainer, 1)
        publisher.publish()
        broken[0] = True
        with pytest.raises(KeyError if fault == "raises" else weightsync.LayoutError):
            subscriber.update()
        broken[0] = False
        assert subscriber.update().version == 2
        assert same(engine, trainer)


@NODES
def test_an_offloaded_engine_is_loaded_again_without_the_trainer(nodes):
    trainer, engine = model(1), PermutingDouble(model(0))
    with cluster(nodes) as c:
        subscriber = Subscriber(engine, load=engine.load, socket=c.agents[-1].socket)
        for version in 0, 1:
            if version:
                with Publisher(trainer) as publisher:
                    publisher.publish()
                    subscriber.update()
            subscriber.offload()
            poison(engine)
            assert subscriber.update().version == version
            assert as_fresh(engine, trainer if version else model(0))


def test_without_a_host_copy_tensors_come_whole_and_the_report_says_why():
    trainer, engine = model(1), PermutingDouble(model(0))
    with cluster(2, rollouts=[{"keepBase": "Never"}]) as c:
        publisher, subscriber = (
            Publisher(trainer),
            Subscriber(engine, load=engine.load, socket=c.agents[1].socket),
        )
        for version in 1, 2:
            nudge(trainer, version)
            publisher.publish()
            report = subscriber.update()
            assert as_fresh(engine, trainer)
        assert report.mode == "full"
        assert "keepBase is Never" in report.reason
        assert held(c.agents[1], "store") == 0


@NODES
def test_full_mode_reaches_a_loader(nodes):
    trainer, engine = model(1), PermutingDouble(model(0))
    with cluster(nodes, transfer={"mode": "Full"}) as c:
        publisher, subscriber = (
            Publisher(trainer),
            Subscriber(engine, load=engine.load, socket=c.agents[-1].socket),
        )
        for version in 1, 2, 3:
            nudge(trainer, version)
            _, report = together(publisher.publish, lambda version=version: subscriber.update(version))
            assert (report.mode, engine.finalised) == ("full", 1 + version)
            assert as_fresh(engine, trainer)


@pytest.mark.parametrize("sound", [True, False])
def test_an_audit_proves_what_the_loader_did(sound):
    trainer, engine = model(1), PermutingDouble(model(1))

    def load(pairs):
        engine.load([pair for pair in pairs if sound or pair[0] != "w1"])

    with cluster(checker={"audit": "Startup"}):
        subscriber = Subscriber(engine, load=load)
        Publisher(trainer).publish(0)
        if sound:
            assert subscriber.update().audit.result == "passed"
        else:
            with pytest.raises(weightsync.CheckError, match="w1"):
                subscriber.update()


def test_a_loader_that_would_never_be_called_is_refused():
    state = model(0)
    with cluster():
        subscriber = Subscriber([Shard(name, w, (0, 0), w.shape) for name, w in state.items()], load=list)
        with pytest.raises(weightsync.LayoutError, match="never be called"):
            Publisher(model(1)).publish()
        subscriber.close()


@pytest.mark.parametrize("options", [{"load_dtype": torch.float16}, {"load": list, "load_dtype": torch.int8}])
def test_load_dtype_is_a_float_and_needs_a_loader(options):
    with pytest.raises(weightsync.SpecError, match="load_dtype"):
        Subscriber({}, **options)
