import http.server
import socket
import threading
import urllib.request
from dataclasses import replace

import pytest

from discovery.review import team_server as team
from discovery.review.log_runs import log_discovery
from discovery.review.mlflow_store import Store
from discovery.review.page.model import read_page
from discovery.review.queue import read_queue, record_decision
from hostutil.errors import FusemineError
from tests.discovery.review.made_up import RULES, discovery, filled_store, set_tag
from tests.discovery.review.servers import free_port, team_server
from tests.fusemine.running import error_of, run_json


def statuses(store):
    return {entry.rule.name: entry.status for entry in read_queue(store)}


def test_the_variable_may_name_the_workspaces_own_store(tmp_path, monkeypatch):
    own = Store(tmp_path / "a störe? %41")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", own.tracking_uri)
    assert Store(own.folder) == own


def test_a_closed_port_is_named_without_the_password(tmp_path):
    with pytest.raises(FusemineError, match=r"http://127.*MLFLOW_TRACKING_URI.*connection refused") as caught:
        read_queue(Store(tmp_path, f"http://ann:secret@127.0.0.1:{free_port()}"))
    assert "secret" not in str(caught.value)


def test_an_address_without_a_scheme_makes_no_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FusemineError, match="not an address"):
        Store(tmp_path, "127.0.0.1:5000").check()
    assert not list(tmp_path.iterdir())


def test_a_silent_server_is_given_up_on(tmp_path, monkeypatch):
    monkeypatch.setattr(team, "_FIRST_ANSWER_S", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(FusemineError, match="in time"):
        Store(tmp_path, f"http://127.0.0.1:{silent.getsockname()[1]}").check()


@pytest.mark.parametrize(("code", "cause"), [(200, "as MLflow"), (401, "TRACKING_TOKEN"), (503, "HTTP 503")])
def test_another_kind_of_server_is_told_apart(tmp_path, code, cause):
    class Answer(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(code)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Answer) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        with pytest.raises(FusemineError, match=cause):
            Store(tmp_path, f"http://127.0.0.1:{server.server_port}").check()


@pytest.mark.slow
def test_a_team_shares_one_queue_and_an_outage_loses_nothing(tmp_path):
    port = free_port()
    address = f"http://127.0.0.1:{port}"
    ann = replace(filled_store(tmp_path / "ann"), team=address)
    bob = Store(tmp_path / "bob" / "mlflow", address)
    late = replace(RULES[0], name="late", guard=())
    set_tag(ann.own, RULES[0], "approved")

    with pytest.raises(FusemineError, match="candidates are in the workspace's own queue"):
        log_discovery(ann, discovery([late]))
    assert "connection refused" in error_of(tmp_path, "export", MLFLOW_TRACKING_URI=address)

    with team_server(tmp_path / "server", port):
        expected = {"chain": "approved", "silu": "pending", "into_reduce": "pending", "late": "pending"}
        assert statuses(ann) == statuses(bob) == expected
        log_discovery(bob, discovery([replace(RULES[1], target="cuda", name="bobs")]))
        assert not bob.own.exists()

        for entry in (entry for entry in read_queue(bob) if entry.rule.name in ("chain", "bobs")):
            assert read_page(bob, entry.runs[0]).models
            picture = f"get-artifact?path=pattern.svg&run_uuid={entry.runs[0]}"
            assert picture in entry.tags["mlflow.note.content"]
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                f"{address}/{picture}"
            ) as got:
                assert got.read().startswith(b"<svg")

        # Each side decides while the other cannot see it.
        set_tag(bob, RULES[0], "rejected")
        set_tag(bob, RULES[1], "approved")
        set_tag(ann.own, RULES[1], "rejected")
        set_tag(ann.own, late, "approved")
        expected |= {"chain": "rejected", "silu": "rejected", "late": "approved"}
        assert statuses(ann) == expected | {"bobs": "pending"}
        assert statuses(ann.own) == expected
        # A decision that was handed over once does not undo a later one.
        record_decision(bob, next(e.runs for e in read_queue(bob) if e.rule == RULES[1]), "approved")
        assert statuses(ann)["silu"] == statuses(ann.own)["silu"] == "approved"

        said = run_json(tmp_path, "review", MLFLOW_TRACKING_URI=f"{address}/")
        assert said["url"].startswith(f"{address}/#/experiments/")
        assert (said["tracking_uri"], said["pending"]) == (address, 2)
