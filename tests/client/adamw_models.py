"""Small trainers for the AdamW detector's tests."""

import torch
import torch.distributed as dist
from torch import nn

import weightsync

RATE = 1e-5


def network(seed=0, width=96):
    """Its sizes are odd, so that few rows start on a byte of marks."""
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(67, width), nn.Tanh(), nn.Linear(width, 131))


def backward(model, scale=lambda loss: loss):
    model.zero_grad()
    inputs = torch.randn(8, 67, dtype=next(model.parameters()).dtype)
    scale(model(inputs).square().mean()).backward()


def step(model, optimizer, steps=1):
    for _ in range(steps):
        backward(model)
        optimizer.step()


def cast(model, dtype=torch.bfloat16):
    return {name: tensor.detach().to(dtype, copy=True) for name, tensor in model.state_dict().items()}


class DistributedOptimizerDouble:
    """Does what Megatron's does, in torch alone.

    The bf16 parameters lie in one padded buffer, last first, which is cut evenly among the ranks with no
    regard for where a parameter ends. Each rank steps fp32 masters of its cut, copies them to the buffer,
    and all-gathers the rest.
    """

    def __init__(self, model, rank, ranks, **settings):
        parameters = list(model.parameters())[::-1]
        share = -(-sum(parameter.numel() for parameter in parameters) // ranks)
        self.buffer = torch.zeros(share * ranks, dtype=torch.bfloat16)
        self.own = self.buffer[rank * share : (rank + 1) * share]
        self.ranges, at = [], 0
        for parameter in parameters:
            place = self.buffer[at : at + parameter.numel()]
            parameter.data = place.view_as(parameter).copy_(parameter.detach())
            start, stop = max(rank * share - at, 0), min((rank + 1) * share - at, parameter.numel())
            held = (start, place[start:stop].float()) if start < stop else ()
            self.ranges.append(weightsync.FlatRange(parameter, *held))
            at += parameter.numel()
        self.held = [entry for entry in self.ranges if entry.master is not None]
        self.inner = torch.optim.AdamW([entry.master for entry in self.held], **settings)

    def step(self):
        for entry in self.ranges:
            gradient = entry.parameter.grad.float().view(-1)
            if dist.is_initialized():
                dist.all_reduce(gradient)
            if entry.master is not None:
                entry.master.grad = gradient[entry.start : entry.stop]
        self.inner.step()
        for entry in self.held:
            entry.parameter.data.view(-1)[entry.start : entry.stop] = entry.master
        if dist.is_initialized():
            dist.all_gather(list(self.buffer.chunk(dist.get_world_size())), self.own.clone())
