import pytest


@pytest.fixture(autouse=True)
def mining_in_this_process(monkeypatch):
    """A mining process takes longer to start than a small model takes to mine."""
    monkeypatch.setenv("FUSEMINE_JOBS", "0")
