"""The client on tensors that are not on the CPU."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from harness import bits, cluster, nudge, part, same, weights
from weightsync import Publisher, Subscriber
from weightsync._rank import devices, native
from weightsync._rank.executors.lists import TYPES, Op
from weightsync._rank.executors.portable import Bound, TorchCopier
from weightsync._rank.executors.table import EMPTY


@pytest.mark.gpu
@pytest.mark.parametrize("source", ["cpu", "cuda"])
@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_full_delta_and_repair(source, target):
    if "cuda" in (source, target) and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    master = weights(1)
    trainer = {name: tensor.to(source) for name, tensor in weights(1, dtype=torch.float32).items()}
    engine = {name: tensor.to(target) for name, tensor in weights(0).items()}
    with cluster(2) as c:
        # Column halves, so that the engine's pieces are not contiguous.
        publisher = Publisher(part(trainer, 0, 2, axis=1)[:1] + part(trainer, 1, 2, axis=1))
        subscriber = Subscriber(engine, socket=c.agents[1].socket)
        for step, expected in enumerate([("full", 0), ("delta", 0), ("delta", 1)]):
            nudge(master, step)
            for name, tensor in trainer.items():
                tensor.copy_(master[name])
            if expected[1]:
                bits(engine["big"])[0, 0] ^= 1
            publisher.publish()
            report = subscriber.update()
            assert (report.mode, report.repaired) == expected
            assert same({name: tensor.cpu() for name, tensor in engine.items()}, master)


def test_on_a_cuda_double_every_portable_op_has_a_cuda_kernel_and_the_last_write_is_awaited(monkeypatch):
    """torch's fake tensors check devices and shapes, and hold no data. They prove nothing about a GPU."""
    events = []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "aten":
                events.append(op)
            return op(*args, **(kwargs or {}))

    monkeypatch.setattr(devices, "await_stream", events.append)
    copier = TorchCopier()
    box = {"axes": 2, "offset": (1, 1), "extent": (4, 4)}
    with FakeTensorMode(allow_non_fake_inputs=True):
        tensors = [torch.empty(8, 8, device="cuda:0")]
        with Record():
            for copy in (
                native.Copy(op=Op.READ, type=TYPES[torch.bfloat16], read=True, **box),
                native.Copy(op=Op.WRITE, type=TYPES[torch.float32], read=True, **box),
                native.Copy(op=Op.ADD, type=TYPES[torch.float32], count=3, **box),
            ):
                copier.copy(copy, Bound(EMPTY, list), tensors)

    *ops, last = events
    assert last == torch.device("cuda:0")
    assert torch.ops.aten.scatter_add_.default in ops
    assert all(torch._C._dispatch_has_computed_kernel_for_dispatch_key(op.name(), "CUDA") for op in ops)
