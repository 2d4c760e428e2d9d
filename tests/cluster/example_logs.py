"""Reads what the programs in examples/ print."""

import re

import pytest

from testbed.waiting import until

LINE = re.compile(r"^version=(\d+) loss=([\d.]+)(?: bytes=(\d+) verified=memory)?$", re.MULTILINE)


def updates(read_logs, tolerance, after=0, **patience):
    """The bytes of each update, having checked that engines compute what the trainer did, and improve."""

    def lines():
        found = [line for line in LINE.findall(read_logs()) if int(line[0]) > after]
        trained = {int(version): float(loss) for version, loss, size in found if not size}
        served = sorted(
            (int(v), float(loss), int(size)) for v, loss, size in found if size and int(v) in trained
        )
        return len({version for version, _, _ in served}) >= 3 and (trained, served)

    trained, served = until(lines, "three versions to reach the engines", **patience)
    for version, loss, _ in served:
        assert loss == pytest.approx(trained[version], rel=tolerance)
    assert served[-1][1] < served[0][1]
    return [size for _, _, size in served]
