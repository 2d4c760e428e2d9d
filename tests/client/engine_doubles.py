"""Doubles of an inference engine. They prove nothing about a real one: `tests/frameworks/` has those."""

import contextlib
import http.server
import json
import threading

import torch
from torch import nn

import weightsync
from harness import background
from weightsync.frameworks.models import Model
from weightsync.frameworks.receiver import Host, Receiver
from weightsync.layouts.discovery import alone, discover
from weightsync.layouts.manifest import Manifest

VOCAB, PADDED, WIDTH = 50, 64, 16


def checkpoint(seed):
    generator = torch.Generator().manual_seed(seed)
    shapes = {"embed": (VOCAB, WIDTH), "norm": (WIDTH,), "scale": ()}
    for layer in 0, 1:
        shapes |= {f"{layer}.q": (WIDTH, WIDTH), f"{layer}.k": (4, WIDTH), f"{layer}.out": (WIDTH, WIDTH)}
    return {name: torch.randn(shape, generator=generator).bfloat16() for name, shape in shapes.items()}


class ModelDouble(nn.Module):
    """One of `size` ranks: a padded vocabulary, fused Q and K with K repeated, and a transposed matrix.

    `quirks` has, by the last part of a name, what the loader does to that tensor first.
    """

    def __init__(self, state, rank=0, size=1, **quirks):
        super().__init__()
        self.rank, self.size, self.quirks = rank, size, quirks
        shapes = {"embed": (PADDED // size, WIDTH), "norm": (WIDTH,), "scale": (1,)}
        for layer in 0, 1:
            shapes |= {f"qk{layer}": (WIDTH // size + 4, WIDTH), f"out{layer}": (WIDTH // size, WIDTH)}
        for key, shape in shapes.items():
            self.register_parameter(key, nn.Parameter(torch.full(shape, 7.0).bfloat16(), requires_grad=False))
        self.load_weights(state.items())

    def load_weights(self, weights):
        rows = WIDTH // self.size
        for name, tensor in weights:
            layer, _, kind = name.rpartition(".")
            tensor = self.quirks.get(kind, lambda tensor: tensor)(tensor)
            if kind == "embed":
                own = tensor[self.rank * len(self.embed) :][: len(self.embed)]
                self.embed[: len(own)].data.copy_(own)
                self.embed[len(own) :].data.fill_(0)
            elif kind == "q":
                self.get_parameter(f"qk{layer}")[:rows] = tensor.narrow(0, self.rank * rows, rows)
            elif kind == "k":
                self.get_parameter(f"qk{layer}").data[rows:].copy_(tensor.to(self.norm.device, torch.float32))
            elif kind == "out":
                self.get_parameter(f"out{layer}").copy_(
                    tensor.chunk(self.size, 1)[self.rank].t().contiguous()
                )
            else:
                self.get_parameter(kind).copy_(tensor)


def gathers(size):
    barrier, values = threading.Barrier(size, timeout=20), [None] * size

    def gather(rank, value):
        values[rank] = value
        barrier.wait()
        result = list(values)
        barrier.wait()
        return result

    return [lambda value, rank=rank: gather(rank, value) for rank in range(size)]


def receiver(model, files=None, *, reason="", dummy=False, finalise=None, **parts):
    """The real thing, around a `ModelDouble` of one rank."""

    def reload(weights):
        model.load_weights(weights)
        if finalise:
            finalise()

    manifest = Manifest(files or checkpoint(0), dummy=dummy)
    layout = discover(model, manifest, torch.bfloat16, model.load_weights, finalise=finalise, reason=reason)
    return Receiver(Host(Model(layout, model.load_weights, reload), torch.bfloat16, 0, alone, **parts))


class EngineDouble(weightsync.rollouts.Engine):
    """Notes each step that it is taken through. `hooks` has, by step, what to do first."""

    def __init__(self, name, state, agent=None, **hooks):
        self.name, self.state, self.hooks, self.steps = name, state, hooks, []
        self._socket, self._subscriber = agent and agent.socket, None

    def _step(self, step):
        self.steps.append(step)
        self.hooks.get(step, lambda: None)()

    def join(self, settings):
        self._step("join")
        self._subscriber = self._subscriber or weightsync.Subscriber(
            self.state, settings.sync, replica=self.name, rank=0, world_size=1, socket=self._socket
        )

    def pause(self):
        self._step("pause")

    def update(self, version, adapter=None):
        self._step("update")
        return [self._subscriber.update(version)]

    def flush(self):
        self._step("flush")

    def resume(self):
        self._step("resume")

    def recover(self):
        self._step("recover")
        return self._subscriber.intact


@contextlib.contextmanager
def server_double(answer):
    """Gives a URL and the requests so far. `answer(path)` gives a status and a body."""
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"] or 0))
            requests.append((self.path, self.headers["Authorization"]))
            status, body = answer(self.path)
            self.send_response(status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

        do_GET = do_POST

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        background(server.serve_forever, 0.01)
        try:
            yield f"http://127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()
