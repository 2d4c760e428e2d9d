"""Runs in a guest: a trainer's or an engine's rank, which answers each line of JSON with another.

It serves one test after another, because importing torch is slow under emulation.
"""

import dataclasses
import hashlib
import json
import sys

import torch

import weightsync

WIDTH = 2048
ONE_IN_BFLOAT16 = 0x3F80


class Rank:
    def __init__(self):
        layers = [torch.nn.Linear(WIDTH, WIDTH, dtype=torch.bfloat16) for _ in range(2)]
        self.model = torch.nn.Sequential(*layers)
        self.bits = [tensor.detach().view(torch.int16).flatten() for tensor in self.model.parameters()]
        self.member = None

    def join(self, role, socket, seed):
        torch.manual_seed(seed)
        for bits in self.bits:
            bits.random_(0, ONE_IN_BFLOAT16)
        self.member = getattr(weightsync, role)(self.model, socket=socket)

    def leave(self):
        if self.member:
            self.member.close()
        self.member = None

    def nudge(self):
        """Moves one element in 50 by a unit in the last place, as a small optimizer step does."""
        for bits in self.bits:
            bits[::50] += 1

    def publish(self):
        return dataclasses.asdict(self.member.publish())

    def update(self, version):
        return dataclasses.asdict(self.member.update(version))

    def size(self):
        return sum(bits.nbytes for bits in self.bits)

    def digest(self):
        return [hashlib.sha256(bits.numpy()).hexdigest() for bits in self.bits]


def main():
    rank = Rank()
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        try:
            answer = {"result": getattr(rank, method)(*arguments)}
        except weightsync.Error as error:
            public = next(kind for kind in type(error).__mro__ if kind.__module__ == "weightsync.errors")
            answer = {"error": public.__name__, "message": str(error)}
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
