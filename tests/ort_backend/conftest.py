import pickle
from contextlib import contextmanager

import pytest


def as_sent(value):
    """The two sides share no object, and what cannot be sent to a worker fails here too."""
    return pickle.loads(pickle.dumps(value))


@pytest.fixture
def comparing_in_this_process(monkeypatch):
    """For a test of many cases, none of which may crash: a worker's imports cost more than a small case."""

    @contextmanager
    def started(make):
        function = as_sent(make)()
        yield lambda *args: as_sent(function(*as_sent(args)))

    monkeypatch.setattr("ort_backend.check.crash_recovery.started", started)
