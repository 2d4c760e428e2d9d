"""Runs the ranks of a test: as threads around embedded agents, or as torch.distributed processes."""

import contextlib
import datetime
import functools
import multiprocessing
import os
import pickle
import tempfile
import traceback
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist

import weightsync
from harness import bits

SPEC = {"transfer": {"timeout": "30s"}}


def assert_same(actual, expected):
    """Two mappings have the same names, shapes, dtypes and bytes."""
    assert sorted(actual) == sorted(expected)
    for name, tensor in expected.items():
        assert (actual[name].shape, actual[name].dtype) == (tensor.shape, tensor.dtype), name
        assert torch.equal(bits(actual[name]), bits(tensor)), name


def assemble(*ranks):
    """The canonical tensors that the ranks' `Views` add up to. Replicated boxes must agree."""
    tensors, filled = {}, {}
    for views in ranks:
        for info, tensor in zip(views.infos, views.tensors, strict=True):
            assert tensor.shape == info.extent
            whole = tensors.setdefault(info.name, torch.zeros(info.shape, dtype=tensor.dtype))
            seen = filled.setdefault(info.name, torch.zeros(info.shape, dtype=torch.bool))
            box = slices(info.offset, info.extent)
            assert torch.equal(whole[box][seen[box]], tensor[seen[box]]), info
            whole[box], seen[box] = tensor, True
    assert [name for name, seen in filled.items() if not seen.all()] == []
    return tensors


def slices(offset, extent):
    return tuple(slice(at, at + length) for at, length in zip(offset, extent, strict=True))


def together(calls):
    """Runs each call in a thread of its own, and returns the finished futures."""
    with ThreadPoolExecutor(len(calls)) as pool:
        return [pool.submit(call) for call in calls]


class Job:
    """One trainer and one replica on embedded agents. Each source and each target is a rank."""

    def __init__(self, sources, targets, *, nodes=1, trainer_nodes=None, engine_nodes=None, **spec):
        with contextlib.ExitStack() as stack:
            agents = stack.enter_context(weightsync.local(SPEC | spec, nodes=nodes)).agents

            def join(side, given, places):
                return [
                    stack.enter_context(
                        side(one, rank=rank, world_size=len(given), socket=agents[node].socket)
                    )
                    for rank, (one, node) in enumerate(zip(given, places, strict=True))
                ]

            replica = functools.partial(weightsync.Subscriber, replica="engine")
            self.subscribers = join(replica, targets, engine_nodes or [nodes - 1] * len(targets))
            self.publishers = join(weightsync.Publisher, sources, trainer_nodes or [0] * len(sources))
            self._stack = stack.pop_all()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stack.close()

    def sync(self):
        """Publishes a version and applies it. Returns the engine ranks' reports."""
        (version,) = {done.result().version for done in together([one.publish for one in self.publishers])}
        reports = [done.result() for done in together([one.update for one in self.subscribers])]
        assert {(report.version, report.verified) for report in reports} == {(version, "memory")}
        return reports

    def refusal(self):
        """The message of the `LayoutError` that every rank of both sides must get."""
        errors = [done.exception() for done in together([one.publish for one in self.publishers])]
        errors += [done.exception() for done in together([one.update for one in self.subscribers])]
        assert all(isinstance(error, weightsync.LayoutError) for error in errors), errors
        return str(errors[0])


class Group:
    """Processes that form a gloo group on loopback, and run the functions that they are sent."""

    def __init__(self, size):
        context = multiprocessing.get_context("forkserver")
        # Imported once in the server, these cost each rank nothing.
        context.set_forkserver_preload(
            [
                "torch.distributed.fsdp",
                "torch._dynamo",
                "peft",
                "transformers.models.mixtral.modeling_mixtral",
            ]
        )
        self._folder = tempfile.TemporaryDirectory()
        self._pipes, self._processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            process = context.Process(
                target=_serve, args=(theirs, rank, size, self._folder.name), daemon=True
            )
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._processes:
            process.kill()
            process.join()
        self._folder.cleanup()

    def run(self, function, *args):
        """Calls `function(state, *args)` on every rank. `state` is a dict that the rank keeps."""
        for pipe in self._pipes:
            pipe.send_bytes(pickle.dumps((function, args)))
        replies = []
        for rank, pipe in enumerate(self._pipes):
            assert pipe.poll(200), f"rank {rank} did not finish {function.__name__}"
            replies.append(pickle.loads(pipe.recv_bytes()))
        failures = [f"rank {rank}: {failure}" for rank, (_, failure) in enumerate(replies) if failure]
        assert not failures, "\n".join(failures)
        return [result for result, _ in replies]


def _serve(pipe, rank, size, folder):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, world_size=size, rank=rank)
    state = {}
    with contextlib.suppress(EOFError):
        while True:
            function, args = pickle.loads(pipe.recv_bytes())
            try:
                reply = pickle.dumps((function(state, *args), None))
            except BaseException:  # pytest's own failures are not Exceptions
                reply = pickle.dumps((None, traceback.format_exc()))
            pipe.send_bytes(reply)
