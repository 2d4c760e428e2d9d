"""The formats that an engine wants, or that a trainer's own codes are in."""

import collections
import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from weightsync._proto import window_pb2 as pb
from weightsync._rank.names.conversions import is_model
from weightsync._rank.quantized import patterns
from weightsync._rank.quantized.config import read
from weightsync._rank.quantized.recipe import EXPONENTS, Recipe
from weightsync._rank.views import Views
from weightsync.errors import SpecError


def formats_of(config: Mapping[str, Any], dtype: torch.dtype) -> list[pb.Format]:
    """The formats of a quantization_config, as its checkpoints spell them. Raises `SpecError` for others.

    `dtype` is the checkpoint's float type, unless `config` has a "dtype". A weight has the first format
    that has a target for its name and does not ignore it.
    """
    return [recipe.format(targets, ignored) for recipe, targets, ignored in read(config, dtype)]


def declare(config: Mapping[str, Any] | None, views: Views, load_dtype: torch.dtype | None) -> pb.Layout:
    """Sets only `formats` or `unproducible`. With no `config`, a transformers model's own counts."""
    if config is not None:
        return _layout(config, views, load_dtype)
    for model in filter(is_model, views.found.modules):
        if own := getattr(model.config, "quantization_config", None):
            try:
                return _layout(own, views, load_dtype)
            except SpecError as error:
                return pb.Layout(unproducible=str(error))
    return pb.Layout()


def declare_held(config: Mapping[str, Any] | None, views: Views) -> pb.Layout:
    """A trainer's. Codes in any other format pass through on the strength of their names and shapes."""
    try:
        return declare(config, views, None)
    except SpecError:
        return pb.Layout()


def _layout(config: object, views: Views, dtype: torch.dtype | None) -> pb.Layout:
    layout = pb.Layout()
    for recipe, targets, ignored in read(config, dtype or _usual_float(views)):
        recipe = _as_held(recipe, views)
        layout.formats.append(
            recipe.format(_for_agent(targets, recipe, views), _for_agent(ignored, recipe, views))
        )
    return layout


def _usual_float(views: Views) -> torch.dtype:
    """Scales and vectors may be float32 in any checkpoint."""
    elements: collections.Counter[str] = collections.Counter()
    for info in views.infos:
        matrix = len(info.shape) > 1 and "_scale" not in info.name.rpartition(".")[2]
        if info.dtype in ("bfloat16", "float16") or (info.dtype == "float32" and matrix):
            elements[info.dtype] += math.prod(info.shape)
    dtype: torch.dtype = getattr(torch, max(elements, key=elements.__getitem__, default="bfloat16"))
    return dtype


def _as_held(recipe: Recipe, views: Views) -> Recipe:
    """Engines differ in the name, the axes and the dtype that they give to one configuration's FP8 scales."""
    if recipe.kind not in ("fp8", "mxfp8"):
        return recipe
    weights = {info.name for info in views.infos if info.dtype == "float8_e4m3fn"}
    for suffix in recipe.scale_suffix, "_scale_inv", "_scale":
        for number, info in enumerate(views.infos):
            if not info.name.endswith(suffix) or info.name.removesuffix(suffix) not in weights:
                continue
            recipe = dataclasses.replace(recipe, scale_suffix=suffix)
            if recipe.power_of_two and info.dtype in EXPONENTS:
                recipe = dataclasses.replace(recipe, scale_dtype=info.dtype)
            if not recipe.rows and math.prod(info.shape) == 1:
                axes = 0 if views.traits[number] & pb.Shard.SCALAR else len(info.shape)
                recipe = dataclasses.replace(recipe, scale_axes=axes)
            return recipe
    return recipe


def _for_agent(listed: Sequence[str], recipe: Recipe, views: Views) -> list[str]:
    """A pattern that the agents cannot read is replaced by the names of the engine's weights that it fits."""
    readable = [pattern for pattern in listed if patterns.fits_re2(pattern)]
    for pattern in (each for each in listed if each not in readable):
        if not views.infos:
            raise SpecError(
                f"quantization_config selects modules by {pattern!r}, which is more than RE2 can read. "
                "List them by name, or give the Subscriber a target that has the engine's tensors."
            )
        names = dict.fromkeys(info.name.removesuffix(recipe.codes_suffix) for info in views.infos)
        # An empty list of targets would stand for all.
        readable.append("|".join(re.escape(name) for name in names if re.fullmatch(pattern, name)) or "$^")
    return readable
