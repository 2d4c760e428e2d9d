"""The file that `publish` writes for Perfetto."""

import itertools
import json
import time
from collections import defaultdict

import pytest

import weightsync
from harness import cluster, size, weights
from weightsync import Publisher, Subscriber

pytestmark = pytest.mark.sanitized


def test_it_accounts_for_the_call_and_for_every_byte(tmp_path):
    trained = weights(1, rows=3000)
    with cluster(), Publisher(trained) as trainer, Subscriber(weights(0, rows=3000)):
        report = trainer.publish(timeline=tmp_path / "rank-{rank}.json")
    events = json.loads((tmp_path / "rank-0.json").read_text())["traceEvents"]
    names = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    tracks = defaultdict(list)
    for event in events:
        if event["ph"] == "X":
            tracks[names[event["tid"]]].append(event)

    (call,) = tracks["call"]
    assert (call["args"]["version"], call["args"]["wire_bytes"]) == (1, report.wire_bytes)
    assert call["ts"] == pytest.approx(time.time() * 1e6, abs=60e6)
    # Perfetto drops a slice that overlaps another of its track.
    for spans in tracks.values():
        edges = [edge for span in spans for edge in (span["ts"], span["ts"] + span["dur"])]
        assert all(a <= b for a, b in itertools.pairwise([call["ts"], *edges, call["ts"] + call["dur"]]))
    stages = {span["name"]: span["dur"] / 1e6 for span in tracks["stages"]}
    assert stages | {"total": report.seconds["total"]} == pytest.approx(report.seconds, abs=1e-5)
    pool = [span for name, spans in tracks.items() if name.startswith("agent") for span in spans]
    for spans in tracks["rank"], pool:
        assert sum(span["args"].get("bytes", 0) for span in spans) == pytest.approx(size(trained), abs=1024)


@pytest.mark.parametrize("path", ["/nowhere/t.json", ".", "", 3])
def test_a_bad_path_is_refused_before_anything_is_published(path):
    with cluster(), Publisher(weights(1, rows=1)) as trainer, Subscriber(weights(0, rows=1)):
        with pytest.raises(weightsync.SpecError, match="timeline"):
            trainer.publish(timeline=path)
        assert trainer.publish().version == 1


def test_a_full_disk_does_not_fail_the_publish():
    with (
        cluster(),
        Publisher(weights(1, rows=1)) as trainer,
        Subscriber(weights(0, rows=1)),
        pytest.warns(UserWarning, match="No space"),
    ):
        assert trainer.publish(timeline="/dev/full").version == 1
