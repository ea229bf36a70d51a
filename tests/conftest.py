import os

import pytest

# Importing hostutil turns telemetry off, before any test imports ONNX Runtime.
from hostutil.garbage_collection import collect_rarely

# No test may reach the MLflow server of a developer's team.
os.environ.pop("MLFLOW_TRACKING_URI", None)
# Tests start hundreds of interpreters, and each would compile the project again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# Each core has a test worker, so idle BLAS threads would spin on another's time.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
collect_rarely()


@pytest.fixture(scope="session", autouse=True)
def precompiled_headers(pytestconfig):
    from gpu_profiler.backends.cpu.compiler import find_compiler
    from tests.precompiled_headers import precompile_headers

    compiler = find_compiler()
    if compiler.version.startswith("GCC") and "AVX2" in compiler.macros:
        precompile_headers(compiler, folder := pytestconfig.cache.mkdir(f"precompiled-{compiler.key}"))
        os.environ["C_INCLUDE_PATH"] = str(folder)


def pytest_collection_modifyitems(items):
    """The longest go first, so that no worker is left alone with one at the end.

    The two tests of ONNX's node cases then share a worker, and so the generating of those cases.
    """
    items.sort(key=lambda item: not (item.path.name == "test_install.py" or "node_case" in item.name))
