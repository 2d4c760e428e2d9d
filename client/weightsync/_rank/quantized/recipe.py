"""All that decides the tensors of a quantised weight, apart from the trainer's choice of a scale rule."""

import contextlib
import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from weightsync._proto import window_pb2 as pb
from weightsync._rank.executors.codes import Code
from weightsync._rank.sources.parts import PLAIN_FLOATS, dtype_name
from weightsync.errors import LayoutError

# Places in a format's outputs. INT4's third is the weight's shape, and NVFP4's its global scale.
CODES, SCALES, WHOLE = range(3)


class Kind(NamedTuple):
    title: str
    code: Code


KINDS = {
    "fp8": Kind("FP8", Code.E4M3),
    "mxfp8": Kind("MXFP8", Code.E4M3),
    "int4": Kind("INT4", Code.INT4),
    "mxfp4": Kind("MXFP4", Code.E2M1),
    "nvfp4": Kind("NVFP4", Code.E2M1),
}
EXPONENTS = "uint8", "float8_e8m0fnu"
"""The dtypes of scales that are kept as a biased exponent."""


@dataclass(frozen=True)
class Recipe:
    kind: str
    rows: int
    columns: int
    """Of a block, which has one scale. 0 is all."""
    dtype: str
    """The checkpoint's float type. Weights are rounded to it first."""
    rule: str
    """The scale rule that holds unless the trainer chooses another."""
    scale_suffix: str
    scale_dtype: str
    codes_suffix: str = ""
    power_of_two: bool = False
    scale_axes: int = 2
    """Of a whole tensor's one scale."""
    global_suffix: str = ""
    """NVFP4's. `_global_scale` divides the blocks' scales, and `_scale_2` multiplies them."""
    transposed: bool = False
    """As in gpt-oss: a block runs down a column, and its bytes have an axis of their own."""

    @classmethod
    def of(cls, format_: pb.Format) -> "Recipe":
        """An engine has sent it, and the agents have planned by its outputs."""
        with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError):
            recipe = cls(**json.loads(format_.recipe))
            if (
                recipe.float_type in PLAIN_FLOATS
                and recipe.format(format_.targets, format_.ignored) == format_
            ):
                return recipe
        raise LayoutError(
            f"An engine wants the format {format_.name!r}, with a recipe that does not describe it."
        )

    @property
    def name(self) -> str:
        if self.kind != "fp8":
            return KINDS[self.kind].title
        name = "block FP8" if self.columns else "FP8 by channel" if self.rows else "FP8 by tensor"
        return name + " with power-of-two scales" * self.power_of_two

    @property
    def float_type(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.dtype)
        return dtype

    @property
    def cell(self) -> int:
        """How many neighbouring floats make one cell of the codes."""
        return self.columns if self.transposed else KINDS[self.kind].code.packing

    def format(self, targets: Sequence[str], ignored: Sequence[str]) -> pb.Format:
        code = KINDS[self.kind].code
        tail = self.columns // code.packing if self.transposed else 0
        outputs = [_output(self.codes_suffix, dtype_name(code.dtype), rows=1, columns=self.cell, tail=tail)]
        if self.rows or self.columns or self.scale_axes == 2:
            outputs.append(_output(self.scale_suffix, self.scale_dtype, rows=self.rows, columns=self.columns))
        else:
            outputs.append(
                _output(self.scale_suffix, self.scale_dtype, shape=[1], scalar=not self.scale_axes)
            )
        if self.kind == "int4":
            outputs.append(_output("_shape", "int64", shape=[2]))
        elif self.global_suffix:
            scalar = self.global_suffix == "_scale_2"
            outputs.append(_output(self.global_suffix, "float32", shape=[1], scalar=scalar))
        return pb.Format(
            name=self.name,
            recipe=json.dumps(dataclasses.asdict(self), separators=(",", ":")).encode(),
            outputs=outputs,
            transposed=self.transposed,
            column_multiple=1 if self.kind == "fp8" else self.columns or code.packing,
            targets=targets,
            ignored=ignored,
        )


def _output(suffix: str, dtype: str, **geometry: Any) -> pb.Format.Output:
    return pb.Format.Output(suffix=suffix, dtype=dtype, width=getattr(torch, dtype).itemsize, **geometry)
