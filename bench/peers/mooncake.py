"""Mooncake's transfer engine over TCP, with its peer-to-peer handshake."""

import os
from collections.abc import Sequence
from typing import Any

import torch

from bench.errors import BenchError
from bench.network import Host
from bench.peers.writes import Transfers, Write


def _check(code: int, what: str) -> None:
    if code != 0:
        raise BenchError(f"Mooncake could not {what}: code {code}.")


class Mooncake(Transfers):
    bucket_elements = 4 * 2**20

    def __init__(self, host: Host) -> None:
        # The handshake lists every tensor, and crashes past the default of 1 MiB.
        os.environ["MC_HANDSHAKE_MAX_LENGTH"] = str(128 * 2**20)
        # A bucket of small tensors has more writes than may wait by default.
        os.environ["MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER"] = "65535"
        from mooncake.engine import TransferEngine

        self._address, self._engine = host.address, TransferEngine()
        _check(self._engine.initialize(host.address, "P2PHANDSHAKE", "tcp", ""), "start")

    def register(self, tensors: Sequence[torch.Tensor]) -> None:
        places = [tensor.data_ptr() for tensor in tensors], [tensor.nbytes for tensor in tensors]
        _check(self._engine.batch_register_memory(*places), "register memory")

    def card(self) -> str:
        return f"{self._address}:{self._engine.get_rpc_port()}"

    def prepare(self, card: str, writes: Sequence[Write]) -> Any:
        return card, *map(list, zip(*writes, strict=True))

    def start(self, prepared: Any) -> Any:
        return self._engine.batch_transfer_async_write(*prepared)

    def finish(self, started: Any) -> None:
        _check(self._engine.get_batch_transfer_status([started]), "write")
