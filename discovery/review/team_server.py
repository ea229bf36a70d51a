"""A team's MLflow, which `MLFLOW_TRACKING_URI` names: whether it answers, and what to say if not."""

from __future__ import annotations

import os
import re
import textwrap

from hostutil.errors import FusemineError

VARIABLE = "MLFLOW_TRACKING_URI"

_FIRST_ANSWER_S = 5
_CAUSE_CHARS = 200
_QUICK_AND_QUIET = {
    # MLflow's own defaults retry a dead server for over four minutes.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
}


class Unreachable(FusemineError):
    def __init__(self, uri: str, cause: str) -> None:
        super().__init__(
            f"cannot use the MLflow server {without_secrets(uri)}, which {VARIABLE} names: {cause}. "
            f"No label or decision is lost. Try again once it answers, or unset {VARIABLE} "
            "to use the workspace's own queue."
        )


def named_uri() -> str:
    """Empty if there is no team's MLflow."""
    return os.environ.get(VARIABLE, "").strip().rstrip("/")


def is_served(uri: str) -> bool:
    """Whether it is a server with pages of its own, and not a bare database."""
    return uri.lower().startswith(("http://", "https://"))


def without_secrets(text: str) -> str:
    return re.sub(r"(?<=://)[^/\s]*@", "", text)


def reach(uri: str) -> None:
    """Raises `Unreachable` within seconds, unless `uri` answers as MLflow does."""
    for name, value in _QUICK_AND_QUIET.items():
        os.environ.setdefault(name, value)
    if "://" not in uri and not uri.startswith(("databricks", "file:")):
        # MLflow would take `host:5000` for a folder.
        raise Unreachable(uri, "that is not an address; give one such as http://HOST:5000")
    if not is_served(uri):
        return
    from mlflow.exceptions import MlflowException
    from mlflow.utils.credentials import get_default_host_creds
    from mlflow.utils.rest_utils import http_request

    try:
        answer = http_request(  # type: ignore[no-untyped-call]
            get_default_host_creds(uri),  # type: ignore[no-untyped-call]
            "/api/2.0/mlflow/experiments/search",
            "POST",
            json={"max_results": 1},
            max_retries=0,
            raise_on_status=False,
            timeout=_FIRST_ANSWER_S,
        )
    except (MlflowException, ValueError) as error:
        raise Unreachable(uri, cause_of(error)) from error
    if answer.status_code in (401, 403):
        raise Unreachable(
            uri,
            f"it refuses access (HTTP {answer.status_code}); set MLFLOW_TRACKING_USERNAME and "
            "MLFLOW_TRACKING_PASSWORD, or MLFLOW_TRACKING_TOKEN, and check its --allowed-hosts",
        )
    if not answer.ok or "json" not in answer.headers.get("Content-Type", ""):
        raise Unreachable(uri, f"it does not answer as MLflow does (HTTP {answer.status_code})")


def cause_of(error: BaseException) -> str:
    """The system's own words, which three libraries have wrapped, or else the start of the message."""
    inner: BaseException | None = error
    while inner:
        if isinstance(inner, TimeoutError):
            return "it does not answer in time"
        if isinstance(inner, OSError) and isinstance(inner.strerror, str):
            return inner.strerror.lower()
        inner = inner.__cause__ or inner.__context__
    return textwrap.shorten(without_secrets(str(error)), _CAUSE_CHARS).rstrip(".")
