"""Serves a store's MLflow pages on loopback. It runs in this process, so it can leave no orphan."""

from __future__ import annotations

import os
import socket
import warnings
from contextlib import suppress
from pathlib import Path

from discovery.review.store import Store, quieten_mlflow
from opgraph.errors import FusemineError

_HOST = "127.0.0.1"
_USUAL_PORTS = range(5000, 5020)
_LIGHT_SERVER = {
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    "MLFLOW_ENABLE_AI_GATEWAY": "false",
    "MLFLOW_MODEL_CATALOG_URI": "",
}


def listen(port: int | None = None) -> socket.socket:
    """A socket on `port`, or else on the first free one from MLflow's usual port up."""
    if port is None:
        for usual in _USUAL_PORTS:
            with suppress(OSError):
                return socket.create_server((_HOST, usual))
    try:
        return socket.create_server((_HOST, port or 0))
    except OSError as error:
        raise FusemineError(
            f"cannot serve on port {port}: {os.strerror(error.errno or 0).lower()}; "
            "give another with --port, or leave it out to get a free one"
        ) from error


def address_of(listener: socket.socket) -> str:
    return f"http://{_HOST}:{listener.getsockname()[1]}"


def serve(store: Store, listener: socket.socket) -> None:
    """Answers on `listener` until Ctrl-C. A request that comes early waits for its answer."""
    # These are what `mlflow server` hands to its workers.
    os.environ.update(
        _LIGHT_SERVER,
        _MLFLOW_SERVER_FILE_STORE=store.team or store.tracking_uri,
        _MLFLOW_SERVER_REGISTRY_STORE=store.team or store.tracking_uri,
        _MLFLOW_SERVER_ARTIFACT_ROOT=store.artifacts_uri,
        _MLFLOW_SGI_NAME="uvicorn",
    )
    quieten_mlflow()
    # uvicorn raises the signal again once it has shut down.
    with suppress(KeyboardInterrupt), warnings.catch_warnings(action="ignore"):
        import uvicorn

        _add_to_pages()
        config = uvicorn.Config(
            "mlflow.server.fastapi_app:app", log_level="error", lifespan="off", timeout_graceful_shutdown=3
        )
        uvicorn.Server(config).run([listener])


def _add_to_pages() -> None:
    """MLflow folds a description to five lines, and has no button for a decision."""
    from mlflow.server import app

    page = Path(str(app.static_folder), "index.html").read_text(encoding="utf-8")
    additions = Path(__file__).with_name("additions.html").read_text(encoding="utf-8")
    app.view_functions["serve"] = lambda: page.replace("</body>", f"{additions}</body>")
