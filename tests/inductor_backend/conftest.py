import pytest

from tests.programs import library


@pytest.fixture(scope="session")
def torch():
    return library("torch")


@pytest.fixture(scope="session")
def inductor_cache(pytestconfig):
    """It holds Inductor's precompiled header, which takes longer than any test here."""
    return pytestconfig.cache.mkdir("inductor")


@pytest.fixture(autouse=True)
def caches(inductor_cache, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(inductor_cache))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
