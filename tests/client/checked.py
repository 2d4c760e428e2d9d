"""A model with each kind of tensor that the checker tells apart."""

import torch

from harness import bits


class Derived(torch.nn.Linear):
    """`norms` follows from the weight, and `table` and `rotary_inv_freq` from nothing. None is synced."""

    def __init__(self, seed):
        torch.manual_seed(seed)
        super().__init__(64, 32)
        self.register_buffer("table", torch.arange(10), persistent=False)
        self.register_buffer("rotary_inv_freq", torch.linspace(0, 1, 8), persistent=False)
        self.register_buffer("norms", None, persistent=False)
        self.refresh()

    def refresh(self):
        self.norms = self.weight.detach().norm(dim=1)

    def step(self):
        self.weight.data.mul_(1.01)
        self.refresh()


def bytes_of(module):
    return {
        name: bits(tensor).tolist() for name, tensor in [*module.named_parameters(), *module.named_buffers()]
    }
