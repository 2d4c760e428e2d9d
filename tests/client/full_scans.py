import contextlib
from unittest import mock

from weightsync._rank import views


@contextlib.contextmanager
def counting_full_scans():
    """Gives a list with an item for each time that a resolver walks its source in Python."""
    scans, find = [], views.find

    def counted(*arguments, **options):
        scans.append(None)
        return find(*arguments, **options)

    with mock.patch.object(views, "find", counted):
        yield scans
