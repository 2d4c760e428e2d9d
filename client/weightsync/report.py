"""What a publish or an update did."""

from collections.abc import Mapping
from dataclasses import dataclass

from weightsync._proto import window_pb2 as pb


@dataclass(frozen=True)
class Report:
    """One rank's account of one call. The counts are of that rank alone."""

    version: int
    """The first is 1. An update reports 0 while nothing has been published."""
    step: int | None
    """What the trainer passed to `publish`."""
    mode: str
    """`delta` or `full`; `none` for an update that had nothing to move."""
    reason: str
    """Why pieces went whole or were repaired. Empty when there is nothing to explain."""
    verified: str
    """`memory` if the engine was read back and matched the trainer's fingerprints, otherwise `no`."""
    wire_bytes: int
    """Encoded weight bytes that the call produced or took in, whether or not they crossed a network."""
    elements: int
    changed: int | None
    """How many of `elements` differ from the last version. Only a delta publish knows."""
    repaired: int
    """Pieces that failed verification and were sent again."""
    seconds: Mapping[str, float]
    """By stage, and `total`."""


def from_message(message: pb.Report, total_seconds: float) -> Report:
    return Report(
        version=message.version,
        step=message.step if message.HasField("step") else None,
        mode=message.mode,
        reason=message.reason,
        verified=message.verified,
        wire_bytes=message.wire_bytes,
        elements=message.elements,
        changed=message.changed if message.HasField("changed") else None,
        repaired=message.repaired,
        seconds={**dict(sorted(message.seconds.items())), "total": total_seconds},
    )
