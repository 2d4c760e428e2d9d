import contextlib
from unittest import mock

from weightsync import views


@contextlib.contextmanager
def counting_full_looks():
    """Gives a list with an item for each time that a resolver walks its source in Python."""
    looks, find = [], views.find

    def counted(*arguments, **options):
        looks.append(None)
        return find(*arguments, **options)

    with mock.patch.object(views, "find", counted):
        yield looks
