"""Shards that are numbered after a rank's own."""

from collections.abc import Sequence

import torch

from weightsync._rank.executors.codes import Encoded
from weightsync._rank.executors.portable import Bound
from weightsync._rank.executors.table import Table, table_of


class Appended:
    """It holds the entries' tensors and tables, and stays valid when shards move on their device."""

    def __init__(self, entries: Sequence[torch.Tensor | Encoded]) -> None:
        self._entries, self._table = entries, table_of(entries)
        self._tensors = [entry.blocks.table if isinstance(entry, Encoded) else entry for entry in entries]
        self._joined: tuple[Table, Table, dict[int, Encoded]] | None = None

    def to(self, own: Bound) -> Bound:
        """`own`, whose tensors are a list, and then the entries. It is quick while `own.table` stays."""
        if self._joined is None or self._joined[0] is not own.table:
            numbered = enumerate(self._entries, own.table.size)
            encoded = {number: entry for number, entry in numbered if isinstance(entry, Encoded)}
            self._joined = own.table, own.table.then(self._table), encoded
        _, table, encoded = self._joined
        return own._replace(table=table, tensors=lambda: [*own.tensors(), *self._tensors], encoded=encoded)
