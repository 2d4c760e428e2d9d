"""NIXL on UCX, which is held to TCP: between hosts, shared memory is no option."""

import os
import time
from collections.abc import Sequence
from typing import Any

import torch

from bench.errors import BenchError
from bench.network import Host
from bench.peers.writes import Transfers, Write

# Its progress thread does the work, and a caller that spun would take a CPU from it.
_POLL_SECONDS = 2e-4


class Nixl(Transfers):
    bucket_elements = 8 * 2**20

    def __init__(self, host: Host) -> None:
        os.environ.update(UCX_TLS="tcp", UCX_NET_DEVICES=host.interface)
        from nixl import nixl_agent, nixl_agent_config

        self._agent = nixl_agent(f"rank-{os.getpid()}", nixl_agent_config(backends=["UCX"]))
        self._peers: dict[bytes, str] = {}

    def register(self, tensors: Sequence[torch.Tensor]) -> None:
        self._agent.register_memory(list(tensors))

    def card(self) -> Any:
        return self._agent.get_agent_metadata()

    def prepare(self, card: bytes, writes: Sequence[Write]) -> Any:
        if card not in self._peers:
            self._peers[card] = self._agent.add_remote_agent(card)
        local = self._agent.get_xfer_descs([(write.local, write.bytes, 0) for write in writes], "DRAM")
        remote = self._agent.get_xfer_descs([(write.remote, write.bytes, 0) for write in writes], "DRAM")
        return self._agent.initialize_xfer("WRITE", local, remote, self._peers[card])

    def start(self, prepared: Any) -> Any:
        self._agent.transfer(prepared)
        return prepared

    def finish(self, started: Any) -> None:
        while (state := self._agent.check_xfer_state(started)) == "PROC":
            time.sleep(_POLL_SECONDS)
        if state != "DONE":
            raise BenchError(f"NIXL could not write: {state}.")
