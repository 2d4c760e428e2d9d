"""argparse types."""

import argparse
import math
from pathlib import Path

from weightsync._rank.arguments import MAX_WORLD_SIZE


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def ranks(text: str) -> int:
    if positive(text) > MAX_WORLD_SIZE:
        raise argparse.ArgumentTypeError(f"{text} is above the limit, {MAX_WORLD_SIZE}")
    return int(text)


def percentage(text: str) -> float:
    return _number(text.removesuffix("%"), 0, 100)


def interval(text: str) -> float:
    return _number(text, 0.1, 86400)


def filled(text: str) -> str:
    """An empty argument is most often a shell variable that was not set."""
    if not text.strip():
        raise argparse.ArgumentTypeError("it is empty")
    return text


def path(text: str) -> Path:
    return Path(filled(text))


def addresses(text: str) -> list[str]:
    return filled(text.replace(",", " ")).split()


def scale_rule(text: str) -> str | dict[str, str]:
    if "=" not in text:
        return filled(text).strip()
    pairs = (pair.partition("=") for pair in text.split(","))
    return {kind.strip(): name.strip() for kind, _, name in pairs}


def _number(text: str, least: float, most: float) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not least <= number <= most:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from {least} to {most}")
    return number
