import re

import pytest


@pytest.fixture(autouse=True)
def no_sanitizer_report(capfd):
    """An agent's sanitizer may speak only as the agent exits, when every call has already returned."""
    yield
    stderr = capfd.readouterr().err
    assert not re.search(r"Sanitizer|runtime error:|terminate called", stderr), stderr
