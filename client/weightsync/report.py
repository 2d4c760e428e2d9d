"""What a publish, an update or a check did."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from weightsync._proto import window_pb2 as pb


@dataclass(frozen=True)
class Mismatch:
    """How one shard differs from its snapshot."""

    tensor: str
    rank: int
    count: int
    """How many of `elements` differ in their bits."""
    elements: int
    first_index: tuple[int, ...]
    """In the canonical tensor."""
    max_error: float
    mean_error: float
    """Absolute, over the elements that differ."""
    cause: str
    """`scrambled`, `transposed`, `swapped`, `gone` or `unknown`."""
    swapped_with: str | None


@dataclass(frozen=True)
class CheckReport:
    """One rank's account of an audit, or of a call to its checker."""

    result: str
    """`passed`, `repaired`, `unproven`, `skipped` or `failed`. Empty if nothing was to be compared."""
    tensors: int
    bytes: int
    skipped: tuple[str, ...]
    mismatches: tuple[Mismatch, ...]


@dataclass(frozen=True)
class Tier:
    """The part of an engine's synced weights that reaches it in one way."""

    bytes: int
    share: float
    """Of the bytes of all tiers."""
    reason: str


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
    """Why pieces went whole, were repaired, or left the GPU. Empty when there is nothing to explain."""
    verified: str
    """`memory` if the engine was read back and matched the trainer's fingerprints, `loader-input` if what
    its loader was given did, and otherwise `no`."""
    wire_bytes: int
    """Encoded weight bytes that the call produced or took in, whether or not they crossed a network."""
    elements: int
    changed: int | None
    """How many of `elements` differ from the last version. Only a delta publish knows."""
    repaired: int
    """Pieces that failed verification and were sent again."""
    seconds: Mapping[str, float]
    """By stage, and `total`."""
    audit: CheckReport | None = None
    """Set if the update was audited."""
    tags: Mapping[str, int] = field(default_factory=dict)
    """For an offload, the bytes that it copied out of the engine under each tag."""
    window: str = "host"
    """`device` if the rank had a window on its GPU, else `host`."""
    executor: str = ""
    """What worked on most of the rank's tensors: the `cpu` or `cuda` kernels, or `torch`'s copies."""
    tiers: Mapping[str, Tier] = field(default_factory=dict)
    """For an update, those of `in_place`, `arranged`, `sliced` and `loader` that have any bytes."""


def tiers_from_message(message: pb.Tiers) -> dict[str, Tier]:
    tiers = {
        "in_place": (message.in_place_bytes - message.arranged_bytes, b""),
        "arranged": (message.arranged_bytes, message.arranged_reason),
        "sliced": (message.slices_bytes, message.slices_reason),
        "loader": (message.loader_bytes, message.loader_reason),
    }
    total = sum(size for size, _ in tiers.values())
    return {
        name: Tier(size, size / total, reason.decode(errors="replace"))
        for name, (size, reason) in tiers.items()
        if size
    }


def check_from_message(message: pb.CheckReport) -> CheckReport:
    mismatches = tuple(
        Mismatch(
            tensor=found.tensor,
            rank=found.rank,
            count=found.count,
            elements=found.elements,
            first_index=tuple(found.first_index),
            max_error=found.max_error,
            mean_error=found.mean_error,
            cause=pb.Mismatch.Cause.Name(found.cause).lower(),
            swapped_with=found.swapped_with or None,
        )
        for found in message.mismatches
    )
    return CheckReport(message.result, message.tensors, message.bytes, tuple(message.skipped), mismatches)


def from_message(message: pb.Report, total_seconds: float, executor: str) -> Report:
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
        audit=check_from_message(message.check) if message.HasField("check") else None,
        window="device" if message.on_device else "host",
        executor=executor,
        tiers=tiers_from_message(message.tiers),
    )


def from_dict(fields: Mapping[str, Any]) -> Report:
    """Undoes `dataclasses.asdict` and JSON."""
    if audit := fields["audit"]:
        mismatches = tuple(
            Mismatch(**found | {"first_index": tuple(found["first_index"])}) for found in audit["mismatches"]
        )
        audit = CheckReport(**audit | {"skipped": tuple(audit["skipped"]), "mismatches": mismatches})
    tiers = {name: Tier(**tier) for name, tier in fields["tiers"].items()}
    return Report(**{**fields, "audit": audit, "tiers": tiers})
