"""Shards that are numbered after a rank's own."""

import collections
from collections.abc import Sequence

import torch

from weightsync._rank.executors.codes import Encoded
from weightsync._rank.executors.portable import Bound
from weightsync._rank.executors.table import Table, table_of


class Appended:
    """It holds the entries' tensors and tables, and stays valid when the rank's own shards move."""

    def __init__(self, entries: Sequence[torch.Tensor | Encoded]) -> None:
        self._entries = entries
        self._tensors = [entry.blocks.table if isinstance(entry, Encoded) else entry for entry in entries]
        self._table = table_of(self._tensors, range(len(entries)), {})
        self._table = self._table._replace(
            shards=table_of(
                [
                    torch.empty(e.extent, dtype=e.arithmetic.code.dtype, device="meta")
                    if isinstance(e, Encoded)
                    else e
                    for e in entries
                ]
            ).shards
        )
        self._joined: tuple[Table, Table, dict[int, Encoded]] | None = None

    def to(self, own: Bound) -> Bound:
        """`own`, and then the entries. It is quick while `own.table` is the same object."""
        if self._joined is None or self._joined[0] is not own.table:
            first, second = own.table, self._table
            held = collections.Counter(first.held) + collections.Counter(second.held)
            table = Table(first.shards + second.shards, first.size + second.size, held, first.foreign)
            numbered = enumerate(self._entries, first.size)
            self._joined = first, table, {n: entry for n, entry in numbered if isinstance(entry, Encoded)}
        _, table, encoded = self._joined
        return own._replace(table=table, tensors=lambda: [*own.tensors(), *self._tensors], encoded=encoded)
