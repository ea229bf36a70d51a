import http.client
import json
import re
import signal
import socket
from contextlib import closing, contextmanager
from urllib.parse import urlsplit

import pytest

from discovery.review.mlflow_store import Store
from discovery.review.queue import read_queue
from fusemine.cli import rules
from fusemine.workspace.workspace import Workspace
from tests.discovery.gates.small import gate_on_a_small_model
from tests.discovery.review.made_up import RULES, filled_store, set_tag
from tests.fusemine.running import error_of, start


@pytest.fixture
def workspace(tmp_path):
    made = Workspace.at(tmp_path / "my wörk")
    gate_on_a_small_model(made)
    filled_store(made.mlflow)
    return made


@pytest.mark.slow
def test_show_prints_the_page_and_keeps_names_as_text(workspace, capsys):
    shown = rules.show(workspace, RULES[0].id)
    said = capsys.readouterr().out
    for part in (
        "Fuse a pointwise kernel and another that reads its result, when that saves at least 4 KiB",
        " +-< [pointwise]  such as Sigmoid",
        "against bytes_saved, | at bytes_saved >= 4 KiB",
        "Worst case  0.80x, a loss: 8 us became 10 us",
        r"[red]\x1b[2J",
        "the nodes a_gate and a_mul",
        "the classifier: Y or n",
        "It adds 45.0%",
        "Overlaps    silu",
        "guard    bytes_saved >= 4 KiB",
    ):
        assert part in said
    assert json.loads(json.dumps(shown))["page"]["coverage_added"] == 0.45


def test_show_does_without_the_page_that_an_older_run_lacks(workspace, capsys):
    for page in workspace.mlflow.rglob("page.json"):
        page.unlink()
    assert rules.show(workspace, RULES[1].id)["page"] is None
    assert "unseen_speedup 1.5" in capsys.readouterr().out


def test_a_busy_port_is_a_message_and_loses_no_decision(workspace):
    set_tag(Store(workspace.mlflow), RULES[0], "rejected")
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        said = error_of(workspace.root, "review", "--workspace", ".", "--port", port)
    assert f"port {port}: address already in use" in said
    assert read_queue(Store(workspace.mlflow))[0].status == "rejected"


@contextmanager
def served(workspace, last_words):
    server = start(workspace.root.parent, "review", "--port", 0, FUSEMINE_WORKSPACE=str(workspace.root))
    try:
        address = next(filter(re.compile("http://").search, server.stdout)).strip()
        yield address
    finally:
        server.send_signal(signal.SIGTERM)
        out, err = server.communicate(timeout=120)
    assert server.returncode == 0 and "Traceback" not in err, err
    assert last_words in out
    assert urlsplit(address).hostname == "127.0.0.1"
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", urlsplit(address).port))


@pytest.mark.slow
def test_only_the_review_s_own_pages_can_call_it(workspace):
    store = Store(workspace.mlflow)
    [run] = read_queue(store)[0].runs
    with served(workspace, "1 rejected") as address:
        own = urlsplit(address).netloc

        def answer(headers, path="runs/set-tag", **tag):
            connection = http.client.HTTPConnection(own, timeout=120)
            body = json.dumps({"run_id": run, **tag}) if tag else None
            headers = {"Content-Type": "application/json", **headers}
            connection.request("POST" if tag else "GET", f"/ajax-api/2.0/mlflow/{path}", body, headers)
            with closing(connection):
                return connection.getresponse().status

        for origin in ("http://127.0.0.1:1", "http://localhost:8000", "null"):
            assert answer({"Origin": origin}, key="review", value="approved") == 403
            assert answer({"Origin": origin}, f"runs/get?run_id={run}") == 403
        assert answer({"Sec-Fetch-Site": "same-site"}, key="review", value="approved") == 403
        assert (
            answer({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}, f"runs/get?run_id={run}")
            == 200
        )
        assert read_queue(store)[0].status == "pending"
        page = {"Origin": f"http://{own}", "Sec-Fetch-Site": "same-origin"}
        assert answer(page, key="mlflow.note.content", value="another guard") == 400
        assert answer(page, key="review", value="rejected") == 200
