"""Features that each work alone, drawn together at random. `-k "seed[17]"` repeats one job."""

import contextlib

import pytest

from combinations import Job

QUICK, ALL = 16, 200


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.long] * (seed >= QUICK)) for seed in range(ALL)]
)
def test_every_update_that_returns_is_right_and_the_job_finishes_from_seed(seed, tmp_path_factory):
    with contextlib.ExitStack() as stack:
        job = Job(seed, tmp_path_factory.mktemp("c"), stack)
        stack.callback(lambda: print(*job.log, sep="\n"))
        job.run()
        last = job.versions[max(job.versions)]
        assert not any(rank.wrong(last) for replica in job.replicas for rank in replica)
