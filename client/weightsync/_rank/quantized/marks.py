"""Marks for the AdamW detector: which elements of quantised outputs may have changed."""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence

import torch

from weightsync._rank import devices
from weightsync._rank.adamw.detector import NOT_FOLLOWED, Placed
from weightsync._rank.adamw.marks import Marks
from weightsync._rank.adamw.memory import chunk_elements
from weightsync._rank.executors.codes import Encoded
from weightsync._rank.quantized.recipe import CODES, SCALES
from weightsync._rank.quantized.tables import Tables
from weightsync._rank.sources.flat_slice import dense_strides


class Changes:
    """Follows which blocks have had another factor or scale, by the doing of any rank."""

    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        self._last = torch.zeros_like(tables.factors)
        self.blocks = torch.zeros_like(tables.factors, dtype=torch.bool)
        """Since the last version. A publish that fails leaves them set."""
        self._followed = False

    def compare(self) -> None:
        """Call it each time that the tables are finished."""
        factors = self._tables.factors
        for chunk in self._tables.chunks():
            self.blocks[chunk] |= factors[chunk] != self._last[chunk]
        self._last.copy_(factors)

    def published(self) -> None:
        with torch.inference_mode(False):
            self.blocks.zero_()
        self._followed = True

    def marks(self, floats: Sequence[Placed | str]) -> Iterator[list[Placed | str]]:
        """For each output of each part, its marks or why it has none. `floats` are the rank's own shards'."""
        tables, device = self._tables, devices.device_of(self.blocks)
        scales = Marks(len(self.blocks))
        for chunk in tables.chunks():
            scales.add(chunk.start, self.blocks[chunk].clone())
        for part, outputs in zip(tables.parts, tables.outputs, strict=True):
            found: list[Placed | str] = []
            for message, output in zip(part.outputs, outputs, strict=True):
                own = floats[part.shard]
                if not self._followed:
                    found.append(NOT_FOLLOWED)
                elif isinstance(output, Encoded):
                    found.append(own if isinstance(own, str) else self._of_codes(output, own, device))
                elif message.output == SCALES:
                    found.append(Placed(scales, int(output.storage_offset()), output.stride(), device))
                else:  # Codes with another part's floats in them, a global scale, or a shape, which stays.
                    marks = Marks(output.numel())
                    if message.output == CODES or tables.recipe.global_suffix:
                        marks.add(0, torch.ones(marks.count, dtype=torch.bool, device=output.device))
                    found.append(Placed(marks, 0, output.stride(), device))
            yield found

    def _of_codes(self, codes: Encoded, floats: Placed, device: int) -> Placed:
        """A cell of codes is marked if one of its floats is, or its block."""
        blocks, cell = codes.blocks, self._tables.recipe.cell
        *leading, rows, columns = blocks.shape
        (high, top), (wide, left) = blocks.grid
        table = blocks.table
        changed = self.blocks.as_strided(table.shape, table.stride(), table.storage_offset())
        of_column = (torch.arange(0, columns, cell, device=table.device) + left) // wide
        strides = floats.strides[-2:][:: -1 if blocks.transposed else 1]
        marks, at = Marks(math.prod(codes.extent)), 0
        step = max(1, chunk_elements(table.device) // columns)
        for *matrix, row in itertools.product(*map(range, leading), range(0, rows, step)):
            count = min(step, rows - row)
            offset, _ = blocks.locate((*matrix, row, 0), blocks.shape)
            start = floats.start + sum(map(operator.mul, offset, floats.strides))
            first, last = (row + top) // high, (row + count - 1 + top) // high
            of_row = (torch.arange(row, row + count, device=table.device) + top) // high - first
            flags = changed[tuple(matrix)][first : last + 1][:, of_column][of_row]
            if (own := floats.marks.flags(start, (count, columns), strides)) is not None:
                own = own.to(flags.device).view(torch.bool)
                flags |= own.view(count, -1, cell).any(2) if cell > 1 else own.view(count, -1)
            flags = flags.repeat_interleave(codes.tail) if codes.tail else flags.flatten()
            marks.add(at - at % 8, torch.cat([flags.new_zeros(at % 8), flags]))
            at += len(flags)
        return Placed(marks, 0, dense_strides(codes.extent), device)
