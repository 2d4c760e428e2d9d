"""Writes where one call's time went in the Trace Event format, which Perfetto and chrome://tracing open."""

import contextlib
import json
import os
import time
import warnings
from collections.abc import Iterator
from typing import Any

from weightsync._proto import window_pb2 as pb
from weightsync.errors import SpecError

TimelinePath = str | os.PathLike[str] | None


@contextlib.contextmanager
def recording(path: TimelinePath, name: str, rank: int) -> Iterator[list[pb.Report]]:
    """Put the call's report in the list. A path that cannot be written is refused before the call."""
    reports: list[pb.Report] = []
    if path is None:
        yield reports
        return
    if not isinstance(path, str | os.PathLike):
        raise SpecError(f"timeline must be a path, not {path!r}.")
    path = os.fspath(path).replace("{rank}", str(rank))
    folder = os.path.dirname(path) or "."
    if os.path.isdir(path) or not path or not os.access(folder, os.W_OK):
        raise SpecError(f"cannot write a timeline to {path!r}. Name a file in a folder that exists.")

    begin = time.monotonic_ns()
    yield reports
    call = pb.Span(track="call", name=name, begin_nanos=begin, end_nanos=time.monotonic_ns())
    try:
        with open(path, "w") as file:
            json.dump({"traceEvents": _events(call, reports[0], rank), "displayTimeUnit": "ms"}, file)
    except OSError as error:  # The version is committed, so the call has not failed.
        warnings.warn(f"cannot write the timeline to {path}: {error.strerror}.", stacklevel=4)


def _events(call: pb.Span, report: pb.Report, rank: int) -> list[dict[str, Any]]:
    # Times of day let the files of several ranks be compared. Whole microseconds stay exact as floats.
    shift = time.time_ns() - time.monotonic_ns()
    spans = [call, *report.spans]
    names = ["call", "stages", "rank", *sorted({span.track for span in spans})]
    tracks = {name: 100 * (rank + 1) + number for number, name in enumerate(dict.fromkeys(names), 1)}
    process = {"pid": 100 * (rank + 1)}
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": "process_name", **process, "args": {"name": f"trainer rank {rank}"}},
        *(
            {"ph": "M", "name": "thread_name", **process, "tid": number, "args": {"name": name}}
            for name, number in tracks.items()
        ),
    ]
    summary = {name: getattr(report, name) for name in ("version", "mode", "reason", "wire_bytes")}
    for span in spans:
        begin, end = (span.begin_nanos + shift) // 1000, (span.end_nanos + shift) // 1000
        details = summary if span is call else {"bytes": span.bytes} if span.bytes else {}
        events.append(
            {"ph": "X", "name": span.name, "ts": begin, "dur": end - begin, "args": details}
            | {**process, "tid": tracks[span.track]}
        )
    return events
