import pickle

import pytest


def as_sent(value):
    """The two sides share no object, and what cannot be sent to a worker fails here too."""
    return pickle.loads(pickle.dumps(value))


@pytest.fixture
def comparing_in_this_process(monkeypatch):
    """For a test of many cases, none of which may crash: a worker's imports cost more than a small case."""

    class InProcess:
        def __init__(self, make):
            self.function = as_sent(make)()

        def call(self, *args):
            return as_sent(self.function(*as_sent(args)))

        def stop(self):
            pass

    monkeypatch.setattr("ort_backend.check.crash_recovery.Worker", InProcess)
