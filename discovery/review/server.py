"""Serves a store's MLflow pages on loopback. It runs in this process, so it can leave no orphan."""

from __future__ import annotations

import json
import os
import socket
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from discovery.review.mlflow_store import Store, quieten_mlflow
from discovery.review.run_tags import ID_PARAM, LOOKS, NOTE_TAG, REVIEW_TAG
from hostutil.errors import FusemineError

_HOST = "127.0.0.1"
_USUAL_PORTS = range(5000, 5020)
_LIGHT_SERVER = {
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    "MLFLOW_ENABLE_AI_GATEWAY": "false",
    "MLFLOW_MODEL_CATALOG_URI": "",
}
_SET_TAG = "/runs/set-tag"
_TAG_CALLS = (_SET_TAG, "/runs/delete-tag", "/runs/log-batch")
_GENERATED = "This description shows the rule that would ship. Use the tags guard and reason."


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


def serve(store: Store, listener: socket.socket, on_decision: Callable[[str], None]) -> None:
    """Answers on `listener` until Ctrl-C. A request that comes early waits for its answer.

    `on_decision` gets the id of each run whose tag `review` was set or deleted, before the page hears back.
    """
    # These are what `mlflow server` hands to its workers.
    os.environ.update(
        _LIGHT_SERVER,
        _MLFLOW_SERVER_FILE_STORE=store.team or store.tracking_uri,
        _MLFLOW_SERVER_REGISTRY_STORE=store.team or store.tracking_uri,
        _MLFLOW_SERVER_ARTIFACT_ROOT=store.artifacts_uri,
        _MLFLOW_SGI_NAME="uvicorn",
    )
    quieten_mlflow()
    # Requests try to import this plugin, which fails halfway, and others meanwhile find half of it.
    sys.modules["mlflow.server.auth"] = None  # type: ignore[assignment]
    # uvicorn raises the signal again once it has shut down.
    with suppress(KeyboardInterrupt), warnings.catch_warnings(action="ignore"):
        import uvicorn
        from mlflow.server.fastapi_app import app

        _add_to_pages()
        _watch_tags(store, on_decision)
        config = uvicorn.Config(
            _for_own_pages(app), log_level="error", lifespan="off", timeout_graceful_shutdown=3
        )
        uvicorn.Server(config).run([listener])


def _add_to_pages() -> None:
    """MLflow folds a description to five lines, and has no button for a decision."""
    from mlflow.server import app

    page = Path(str(app.static_folder), "index.html").read_text(encoding="utf-8")
    additions = Path(__file__).with_name("buttons.html").read_text(encoding="utf-8")
    colours = json.dumps({state: colour for state, (_, colour) in LOOKS.items()})
    additions = f"<script>const COLOURS = {colours};</script>{additions}"
    app.view_functions["serve"] = lambda: page.replace("</body>", f"{additions}</body>")


def _for_own_pages(app: Any) -> Any:
    """MLflow trusts every page of localhost, whatever its port. A link from one may still be followed."""
    from starlette.datastructures import Headers
    from starlette.responses import PlainTextResponse

    async def guarded(scope: Any, receive: Any, send: Any) -> None:
        headers = Headers(scope=scope)
        own = {f"{scheme}://{headers.get('host')}" for scheme in ("http", "https")}
        is_link = scope.get("method") == "GET" and headers.get("sec-fetch-dest") == "document"
        is_own = headers.get("sec-fetch-site", "none") in ("none", "same-origin") or is_link
        if is_own and own.issuperset(headers.getlist("origin")):
            await app(scope, receive, send)
        else:
            await PlainTextResponse("Only the review's own pages may call it.", 403)(scope, receive, send)

    return guarded


def _watch_tags(store: Store, on_decision: Callable[[str], None]) -> None:
    from flask import Response, jsonify, request
    from mlflow.server import app

    def written() -> tuple[str, set[str]]:
        """The run, and the names of the tags that this request changes."""
        # A command of ours may be the client, and holds the lock that a report would wait for.
        is_library = request.user_agent.string.startswith("mlflow-python-client")
        body = (
            request.get_json(silent=True)
            if request.path.endswith(_SET_TAG if is_library else _TAG_CALLS)
            else None
        )
        with suppress(LookupError, TypeError, AttributeError):
            if body:
                return str(body.get("run_id") or body["run_uuid"]), {
                    t["key"] for t in body.get("tags", [body])
                }
        return "", set()

    def refusal(message: str, code: int) -> Response:
        response = jsonify(error_code="BAD_REQUEST", message=message)
        response.status_code = code
        return response

    @app.before_request
    def keep_the_description() -> Response | None:
        run, names = written()
        if NOTE_TAG in names:
            with suppress(FusemineError), store.client() as client:
                if ID_PARAM in client.get_run(run).data.params:
                    return refusal(_GENERATED, 400)
        return None

    @app.after_request
    def report_decisions(response: Response) -> Response:
        run, names = written()
        if REVIEW_TAG in names and response.status_code == 200:
            try:
                on_decision(run)
            except (FusemineError, OSError) as error:
                return refusal(f"The tag is set, and the next command picks it up: {error}", 500)
        return response
