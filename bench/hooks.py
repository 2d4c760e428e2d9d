"""What the AdamW detector's hooks add to an optimizer step."""

import time

import torch

import weightsync
from bench import network, product
from bench.errors import BenchError
from bench.limits import one_core
from bench.recording import LEARNING_RATE
from bench.workload import Llama

LARGEST = Llama.of_size(64)
"""With its gradients and moments it is far larger than a cache, and each element costs the same beyond."""


@one_core()
def step_seconds(model: Llama, repeats: int) -> dict[str, list[float]]:
    """By kind of step: torch's fused one alone and with the hooks, and its foreach one alone."""
    torch.manual_seed(0)
    weights = {tensor.name: torch.randn(tensor.shape) * 0.02 for tensor in model.tensors}
    for weight in weights.values():
        weight.grad = torch.randn_like(weight)

    def timed(optimizer: torch.optim.Optimizer) -> list[float]:
        seconds = []
        for _ in range(1 + repeats):
            start = time.monotonic()
            optimizer.step()
            seconds.append(time.monotonic() - start)
        return seconds[1:]

    result = {"foreach": timed(torch.optim.AdamW(weights.values(), lr=LEARNING_RATE, foreach=True))}
    fused = torch.optim.AdamW(weights.values(), lr=LEARNING_RATE, fused=True)
    result["fused"] = timed(fused)
    engine = {name: weight.bfloat16() for name, weight in weights.items()}
    with (
        product.agents(network.LOOPBACK, product.ADAMW, colocated=True) as (socket, _),
        weightsync.Subscriber(engine, socket=socket) as subscriber,
        weightsync.Publisher(weights, optimizer=fused, socket=socket) as publisher,
    ):
        subscriber.update(publisher.publish().version)
        result["hooked"] = timed(fused)
        if (report := publisher.publish()).mode != "delta" or report.reason:
            raise BenchError(f"the hooks did not follow the timed steps. {report.reason}")
    return result
