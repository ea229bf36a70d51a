"""A team's `mlflow server`, on loopback."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

from discovery.review.mlflow_store import Store
from discovery.review.team_server import Unreachable


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def team_server(folder, port=None):
    """Gives its address. It keeps the artifacts itself, so they can only go through it."""
    port = port or free_port()
    folder.mkdir(exist_ok=True)
    words = f"server --host 127.0.0.1 --port {port} --workers 1 --backend-store-uri sqlite:///team.sqlite"
    light = {
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "MLFLOW_ENABLE_AI_GATEWAY": "false",
        "MLFLOW_MODEL_CATALOG_URI": "",
    }
    with (folder / "log").open("w") as log:
        server = subprocess.Popen(
            [sys.executable, "-m", "mlflow", *words.split()],
            cwd=folder,
            env=os.environ | light,
            stdout=log,
            stderr=log,
            process_group=0,
        )
    try:
        address = f"http://127.0.0.1:{port}"
        for _ in range(600):
            assert server.poll() is None, (folder / "log").read_text()
            with suppress(Unreachable):
                Store(folder, address).check()
                break
            time.sleep(0.5)
        yield address
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()
