"""Ranks and agents on GPUs: real ones, or the test doubles of tests/doubles."""

import contextlib
import ctypes
import functools
import os
import tempfile
import weakref
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from harness import background, metric, nudge, same
from weightsync import Publisher, Subscriber
from weightsync._rank import devices, native
from weightsync.cluster import Agent, configure

DOUBLES = Path(__file__).parents[2] / "build" / "doubles"
SMALL_BUFFERS = ["--device-memory-limit", "64Mi"]
NO_ROOM = {"hostMemory": {"limit": "16Mi"}, "rollouts": [{"keepBase": "Never"}]}
STREAMED = {**NO_ROOM, "flags": SMALL_BUFFERS}


class Rig:
    @contextlib.contextmanager
    def cluster(self, nodes=1, flags=(), timeout="30s", transfer=None, **spec):
        with contextlib.ExitStack() as stack:
            agents = [
                stack.enter_context(Agent(launcher=["env", *self.settings(node)], flags=flags))
                for node in range(nodes)
            ]
            configure(agents, {"default": {"transfer": {"timeout": timeout, **(transfer or {})}, **spec}})
            yield agents

    @contextlib.contextmanager
    def job(self, trainer, engine, nodes=1, **settings):
        """A trainer on the first node and GPU, and an engine on the last node and that node's GPU."""
        trainer, engine = self.put(trainer), self.put(engine, nodes - 1)
        with (
            self.cluster(nodes, **settings) as agents,
            Publisher(trainer, socket=agents[0].socket) as publisher,
            Subscriber(engine, socket=agents[-1].socket) as subscriber,
        ):
            yield SimpleNamespace(
                agents=agents, trainer=trainer, engine=engine, publisher=publisher, subscriber=subscriber
            )


class RealGpus(Rig):
    def put(self, state, gpu=0):
        return {name: tensor.cuda(gpu % torch.cuda.device_count()) for name, tensor in state.items()}

    def settings(self, node):
        # With a host name each, NCCL lets the agents share one GPU, and joins them by sockets.
        return [f"NCCL_HOSTID=node-{node}", "NCCL_SOCKET_IFNAME=lo", "NCCL_IB_DISABLE=1"]


@functools.cache
def _folder():
    """The double reads its settings once in each process."""
    return tempfile.TemporaryDirectory()


def _disown(double, placed):
    for address in placed:
        double.cuda_double_disown(address)


class GpuDoubles(Rig):
    """CPU tensors stand in for CUDA tensors: the double lets the CUDA executor reach their memory."""

    def __init__(self, monkeypatch, everything=False):
        self._folder = Path(_folder().name)
        self._placed = {}
        self._default = 0 if everything else None
        for file in self._folder.glob("faults-*"):
            file.unlink()
        monkeypatch.setenv("WEIGHTSYNC_CUDA_LIBRARY", str(DOUBLES / "libcuda_double.so"))
        monkeypatch.setenv("WEIGHTSYNC_NCCL_LIBRARY", str(DOUBLES / "libnccl_double.so"))
        monkeypatch.setenv("CUDA_DOUBLE_DEVICES", "0,1,2,3")
        monkeypatch.setenv("CUDA_DOUBLE_STATS", str(self._folder))
        monkeypatch.setenv("CUDA_DOUBLE_FAULTS", str(self._folder / "faults-client"))
        monkeypatch.setattr(devices, "device_of", self._device_of)
        monkeypatch.setattr(devices, "moved", self._moved)
        monkeypatch.setattr(devices, "current_stream", lambda gpu: None)
        monkeypatch.setattr(devices, "await_stream", lambda device: None)
        self._double = ctypes.CDLL(os.environ["WEIGHTSYNC_CUDA_LIBRARY"])
        self._double.cuda_double_adopt.argtypes = ctypes.c_void_p, ctypes.c_uint64, ctypes.c_int
        self._double.cuda_double_disown.argtypes = (ctypes.c_void_p,)
        # Before their memory is freed, or the double would mistake what is mapped there next for a tensor.
        weakref.finalize(self, _disown, self._double, self._placed).atexit = False
        self._double.cuda_double_count.restype = ctypes.c_int64

    def put(self, state, gpu=0):
        """With None, they are back on the CPU. As on a real move, what was placed before gets new memory."""
        for tensor in state.values():
            if self._placed.get(tensor.untyped_storage().data_ptr(), [gpu])[0] != gpu:
                tensor.data = tensor.clone()
        self._placed.update(
            {t.untyped_storage().data_ptr(): (gpu, t.untyped_storage()) for t in state.values()}
        )
        return state

    def settings(self, node):
        # The agents number the devices in another order than the ranks.
        faults = self._folder / f"faults-{node}"
        return [f"NCCL_HOSTID=node-{node}", "CUDA_DOUBLE_DEVICES=2,1,0", f"CUDA_DOUBLE_FAULTS={faults}"]

    def fail(self, where, *faults):
        """Replaces the faults of a node, by its number, or of the "client"."""
        draft = self._folder / "draft"
        draft.write_text("".join(f"{fault}\n" for fault in faults))
        draft.replace(self._folder / f"faults-{where}")

    def count(self, counter, agent=None):
        """With no agent, this process's."""
        if agent is None:
            return self._double.cuda_double_count(counter.encode())
        path = self._folder / str(agent.pid)
        return int(dict(map(str.split, path.read_text().splitlines()))[counter]) if path.exists() else 0

    def _device_of(self, tensor):
        gpu = self._placed.get(tensor.untyped_storage().data_ptr(), [self._default])[0]
        self._moved(tensor, device := native.CPU if gpu is None else gpu)
        return device

    def _moved(self, tensor, device):
        if device != native.CPU:
            storage = tensor.untyped_storage()
            self._placed[storage.data_ptr()] = device, storage
            self._double.cuda_double_adopt(storage.data_ptr(), storage.nbytes(), device)
        return tensor


def real_gpus():
    if not torch.cuda.is_available():
        assert not os.environ.get("WEIGHTSYNC_TEST_GPU"), "torch sees no GPU"
        pytest.skip("needs a GPU")
    return RealGpus()


def on_cpu(state):
    return {name: tensor.cpu() for name, tensor in state.items()}


def in_step(job):
    return same(on_cpu(job.engine), on_cpu(job.trainer))


def carried(agent, transport):
    """The bytes that the agent has received."""
    total = metric(agent, "transfer_bytes_total", direction="received")
    host = metric(agent, "transfer_bytes_total", direction="received", transport="host")
    return host if transport == "Host" else total - host


def stream(job, version):
    nudge(job.trainer, version)
    published = background(job.publisher.publish)
    report = job.subscriber.update(version)
    published.result()
    assert in_step(job)
    return report
