import json
import re
import signal
import socket
import urllib.request
from dataclasses import replace
from urllib.parse import urlsplit

import pytest

import fusemine
from discovery.review.queue import read_queue
from discovery.review.store import Store
from fusemine import rulebook
from fusemine.commands import export, rules
from fusemine.workspace import Workspace
from rule_export.library import Library
from rule_export.printer import format_rule, format_rules
from rule_export.rules import Condition
from tests.discovery.review.made_up import RULES, filled_store, set_tag
from tests.fusemine.running import error_of, run, start

FIRST, SECOND, THIRD = RULES


@pytest.fixture
def workspace(tmp_path):
    made = Workspace.at(tmp_path / "my wörk")
    made.create()
    filled_store(made.mlflow)
    return made


def statuses(workspace):
    return [item["status"] for item in rules.list_(workspace)]


def test_nothing_is_approved_until_someone_decides(workspace):
    assert rules.list_(workspace) == [
        {"id": r.id, "status": "pending", "text": format_rule(r)} for r in RULES
    ]
    assert fusemine.load_rules(workspace=workspace.root) == []


def test_approval_by_prefix_reaches_mlflow_and_both_exports(workspace, tmp_path):
    rules.approve(workspace, [FIRST.id[:6].upper(), THIRD.id])
    assert [entry.status for entry in read_queue(Store(workspace.mlflow))] == statuses(workspace)
    assert export.export(workspace, "rules", tmp_path / "out.rules") == {"rules": 2}
    assert fusemine.load_rules(tmp_path / "out.rules") == [FIRST, THIRD]
    export.export(workspace, "json", tmp_path / "out.json")
    exported = json.loads((tmp_path / "out.json").read_text())["rules"]
    assert [rule["id"] for rule in exported] == [FIRST.id, THIRD.id]
    assert rules.show(workspace, THIRD.id)["status"] == "approved"


@pytest.mark.parametrize("bad", ["nonsense", ""])
def test_one_bad_id_changes_nothing(workspace, bad):
    with pytest.raises(fusemine.FusemineError, match="no rule has the id"):
        rules.approve(workspace, [FIRST.id, bad])
    assert statuses(workspace) == ["pending"] * 3


def test_a_prefix_of_several_ids_is_refused():
    many = [replace(FIRST, guard=(Condition("recompute", "<", n),)) for n in range(17)]
    starts = [rule.id[0] for rule in many]
    with pytest.raises(fusemine.FusemineError, match="several ids"):
        rulebook.find_rules(
            [rulebook.Listed(r, "pending", {}, ()) for r in many], [max(starts, key=starts.count)]
        )


def test_the_library_follows_the_tags(workspace):
    store = Store(workspace.mlflow)
    set_tag(store, SECOND, "Approved")
    assert rulebook.rules_in_use(workspace, starter=False).rules == (SECOND,)
    set_tag(store, SECOND, "maybe")
    with pytest.warns(UserWarning, match="'maybe'"):
        assert fusemine.load_rules(workspace=workspace.root) == [SECOND]
    set_tag(store, SECOND, "rejected")
    assert fusemine.load_rules(workspace=workspace.root) == []
    assert Library(workspace.library).version() == 2


def test_a_library_without_a_store_is_listed_and_can_lose_a_rule(tmp_path):
    workspace = Workspace.at(tmp_path)
    workspace.library.write_text(format_rules(RULES))
    rules.reject(workspace, [FIRST.id])
    assert [item["id"] for item in rules.list_(workspace)] == [SECOND.id, THIRD.id]
    assert not workspace.mlflow.exists()


def test_check_places_an_error_and_fails_with_one_json_value(tmp_path):
    (tmp_path / "good.rules").write_text(format_rules([FIRST]))
    (tmp_path / "bad.rules").write_text(format_rules([FIRST]).replace("bytes_saved", "byte_saved"))
    assert run(tmp_path, "rules", "check", "good.rules").returncode == 0
    done = run(tmp_path, "rules", "check", "bad.rules", "--json")
    assert done.returncode == 1
    assert "bad.rules:5:12: unknown feature 'byte_saved'" in done.stderr
    assert [(p["line"], p["column"]) for p in json.loads(done.stdout)["problems"]] == [(5, 12)]


def test_a_busy_port_is_a_message(workspace):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        said = error_of(workspace.root, "review", "--workspace", ".", "--port", port)
    assert f"port {port}: address already in use" in said


def test_an_approval_on_the_served_queue_reaches_the_library(workspace, tmp_path):
    run_id = read_queue(Store(workspace.mlflow))[1].runs[0]
    server = start(tmp_path, "review", "--port", 0, FUSEMINE_WORKSPACE=str(workspace.root))
    try:
        address = urlsplit(next(filter(re.compile("http://").search, server.stdout)).strip())
        assert address.hostname == "127.0.0.1"
        assert "viewStateShareKey=review" in address.fragment
        request = urllib.request.Request(
            f"http://{address.netloc}/ajax-api/2.0/mlflow/runs/set-tag",
            json.dumps({"run_id": run_id, "key": "review", "value": "approved"}).encode(),
            {"Content-Type": "application/json"},
        )
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120).close()
    finally:
        server.send_signal(signal.SIGTERM)
        out, err = server.communicate(timeout=60)
    assert (server.returncode, err) == (0, "")
    assert "1 approved, 2 pending" in out
    assert f"export --workspace '{workspace.root}'" in out
    assert Library(workspace.library).rules() == [SECOND]
    assert list(tmp_path.iterdir()) == [workspace.root]
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((address.hostname, address.port))
