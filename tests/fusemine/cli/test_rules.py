import json
import shutil
from dataclasses import replace

import pytest

import fusemine
from discovery.review.mlflow_store import Store
from discovery.review.queue import read_queue, set_tags
from fusemine.approval import rules_in_use
from fusemine.approval import run_gates as gating
from fusemine.cli import export, library, rules
from fusemine.workspace import shipped
from fusemine.workspace.starter_rules import starter_rules
from fusemine.workspace.workspace import Workspace
from rule_export.language.ast import Condition
from rule_export.language.printer import format_rule, format_rules
from rule_export.library.library import Library
from tests.discovery.gates.small import gate_on_a_small_model, rule
from tests.discovery.review.made_up import RULES, filled_store, set_tag
from tests.fusemine.running import run, start

FIRST, SECOND, THIRD = RULES


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def workspace(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(shipped, "LABELS", tmp_path)
    monkeypatch.setenv("GIT_AUTHOR_NAME", "Ada")
    made = Workspace.at(tmp_path / "my wörk")
    gate_on_a_small_model(made)
    (made.root / "cache").symlink_to(cache)
    filled_store(made.mlflow)
    return made


def approve(workspace, *ids, reason=""):
    [decided] = library.approve(workspace, list(ids), reason)
    return decided


def entry(workspace, rule_id):
    return next(each for each in read_queue(Store(workspace.mlflow)) if each.id == rule_id)


def tag(workspace, rule_id, **tags):
    set_tags(Store(workspace.mlflow), entry(workspace, rule_id).runs, tags)


def held(workspace):
    return [each.id for each in rules_in_use.approved_rules(workspace, lambda _: None)]


def exported(workspace):
    path = workspace.root.with_name("out.rules")
    export.export(workspace, "rules", path)
    return path.read_bytes()


def statuses(workspace):
    """In the order in which they were queued, since a rule's rank falls as others enter the library."""
    order = {each.id: at for at, each in enumerate(RULES)}
    return [
        item["status"]
        for item in sorted(rules.list_(workspace), key=lambda x: order.get(x["id"], len(order)))
    ]


def test_nothing_is_approved_until_someone_decides(workspace):
    listed = [(item["id"], item["status"], item["text"]) for item in rules.list_(workspace)]
    assert listed == [(r.id, "pending", format_rule(r)) for r in RULES]
    assert fusemine.load_rules(workspace=workspace.root) == []


@pytest.mark.slow
def test_approve_export_roll_back_export_gives_the_earlier_bytes(workspace):
    [first] = approve(workspace, SECOND.id[:6].upper(), reason="looks right")
    assert [(g["name"], g["passed"]) for g in first["gates"]] == [
        ("approval", True),
        ("regression", True),
        ("coverage", True),
    ]
    earlier = exported(workspace)
    approve(workspace, (later := edit(workspace, FIRST, "recompute <= 1")))
    assert exported(workspace) != earlier
    assert library.rollback(workspace, "1", "too soon")["removed"] == (later,)
    assert exported(workspace) == earlier
    assert statuses(workspace) == ["pending", "approved", "pending", "revoked"]
    log = library.log(workspace)
    assert [(v["version"], v["who"], v["why"]) for v in log] == [
        (1, "Ada", "looks right"),
        (2, "Ada", "approved on the command line"),
        (3, "Ada", "rolled back to version 1: too soon"),
    ]
    assert [v["run"] for v in log] == [entry(workspace, each).runs[0] for each in (SECOND.id, later, later)]


def edit(workspace, original, guard):
    return library.edit(workspace, original.id, guard)["id"]


@pytest.mark.parametrize("bad", ["nonsense", ""])
def test_one_bad_id_changes_nothing(workspace, bad):
    with pytest.raises(fusemine.FusemineError, match="no rule has the id"):
        approve(workspace, FIRST.id, bad)
    assert statuses(workspace) == ["pending"] * 3


def test_a_prefix_of_several_ids_is_refused():
    many = [replace(FIRST, guard=(Condition("recompute", "<", n),)) for n in range(17)]
    starts = [rule.id[0] for rule in many]
    with pytest.raises(fusemine.FusemineError, match="several ids"):
        rules_in_use.find_rules(
            [rules_in_use.Listed(r, "pending", {}, ()) for r in many], [max(starts, key=starts.count)]
        )


def test_the_library_follows_the_tags(workspace):
    store = Store(workspace.mlflow)
    set_tag(store, SECOND, "Approved")
    assert rules_in_use.rules_in_use(workspace, starter=False).rules == (SECOND,)
    set_tag(store, SECOND, "maybe")
    with pytest.warns(UserWarning, match="'maybe'"):
        assert fusemine.load_rules(workspace=workspace.root) == [SECOND]
    set_tag(store, SECOND, "rejected")
    assert fusemine.load_rules(workspace=workspace.root) == []
    assert Library(workspace.library).version() == 2


def test_old_tags_do_not_undo_a_rollback_and_new_ones_count(workspace):
    tag(workspace, SECOND.id, review="approved", reviewer="Grace", reason="seen in production")
    assert held(workspace) == [SECOND.id]
    # As a colleague's rollback arrives through git: nothing tells MLflow.
    Library(workspace.library).rollback("0", who="Grace")
    assert held(workspace) == []
    assert entry(workspace, SECOND.id).status == "revoked"
    tag(workspace, SECOND.id, review=" APPROVED ")
    assert held(workspace) == [SECOND.id]
    tag(workspace, SECOND.id, review="rejected")
    assert held(workspace) == []
    Library(workspace.library).rollback(None, who="Grace")
    assert held(workspace) == [SECOND.id]
    first, _, third, *_ = Library(workspace.library).versions()
    assert (first.who, first.why, third.why) == ("Grace", "seen in production", "approved in MLflow")


@pytest.mark.slow
def test_a_rule_that_is_deleted_by_hand_stays_out(workspace):
    approve(workspace, SECOND.id)
    workspace.library.write_text(format_rules([]))
    assert held(workspace) == []
    approve(workspace, SECOND.id)
    assert [version["kind"] for version in library.log(workspace)] == ["approve", "outside", "approve"]


@pytest.mark.slow
def test_a_failed_gate_says_why_in_mlflow_and_runs_again_only_when_asked(workspace, monkeypatch, capsys):
    idle = edit(workspace, SECOND, "dtype == f16")
    monkeypatch.setattr(shipped, "RULES", workspace.root.parent)
    runs, run_gates = [], gating.run_gates
    monkeypatch.setattr(gating, "run_gates", lambda *given: runs.append(1) or run_gates(*given))
    with pytest.raises(fusemine.FusemineError, match="no rule passed"):
        approve(workspace, idle)
    assert "coverage failed: it adds nothing" in capsys.readouterr().err
    assert "it adds nothing" in entry(workspace, idle).tags["mlflow.note.content"]
    assert (statuses(workspace), len(runs)) == (["pending"] * 4, 1)
    tag(workspace, idle, gates=None)
    assert (held(workspace), len(runs)) == ([], 2)


@pytest.mark.slow
def test_an_approval_waits_for_a_compiler(workspace, monkeypatch):
    set_tag(Store(workspace.mlflow), SECOND, "approved")
    with monkeypatch.context() as without, pytest.warns(UserWarning, match="(?s)set CC.*approval is kept"):
        without.setenv("CC", "no-such-compiler")
        assert fusemine.load_rules(workspace=workspace.root) == []
    assert held(workspace) == [SECOND.id]


@pytest.mark.slow
def test_an_edit_in_mlflow_needs_its_own_approval_and_then_replaces_the_rule(workspace, capsys):
    approve(workspace, SECOND.id)
    tag(workspace, SECOND.id, guard="dtype = f32")
    assert len(statuses(workspace)) == 3
    assert "The MLflow tag guard changed nothing" in capsys.readouterr().err
    tag(workspace, SECOND.id, guard="dtype == f32")
    edited = rule("any", "Mul(x, Sigmoid(x))", "dtype == f32").id
    assert held(workspace) == [SECOND.id]
    assert entry(workspace, edited).status == "pending"
    tag(workspace, edited, review="approved")
    assert held(workspace) == held(workspace) == [edited]
    assert entry(workspace, SECOND.id).status == "revoked"


@pytest.mark.slow
def test_a_revoked_rule_stays_out_until_it_is_approved_again(workspace):
    approve(workspace, SECOND.id)
    assert rules_in_use.revoke(workspace, {SECOND.id: "it lost 12 labels"}, pytest.fail) == 2
    assert statuses(workspace) == ["pending", "revoked", "pending"]
    assert "it lost 12 labels" in library.log(workspace)[-1]["why"]
    shutil.rmtree(workspace.mlflow)
    [item] = rules_in_use.list_rules(workspace, pytest.fail)
    assert (item.rule, item.status, item.revoked_at > 0) == (SECOND, "revoked", True)
    assert approve(workspace, SECOND.id)[0]["status"] == "approved"


@pytest.mark.slow
def test_two_commands_at_once_run_the_gates_once(workspace):
    set_tag(Store(workspace.mlflow), SECOND, "approved")
    both = [start(workspace.root, "export", "--json", "--workspace", ".") for _ in range(2)]
    outs, errs = zip(*(process.communicate() for process in both), strict=True)
    assert [json.loads(out)["rules"] for out in outs] == [1, 1]
    assert "".join(errs).count("Running the gates") == 1


def test_a_revoked_starter_rule_is_not_used_until_that_is_rolled_back(tmp_path):
    workspace, starter = Workspace.at(tmp_path), starter_rules()[0]
    rules_in_use.revoke(workspace, {starter.id: "it lost"}, pytest.fail)
    assert starter not in rules_in_use.rules_in_use(workspace).starter
    assert statuses(workspace) == ["revoked"]
    library.rollback(workspace)
    assert starter in rules_in_use.rules_in_use(workspace).starter
    assert statuses(workspace) == []


def test_a_library_without_a_store_is_listed_and_can_lose_a_rule(tmp_path):
    workspace = Workspace.at(tmp_path)
    workspace.library.write_text(format_rules(RULES))
    library.reject(workspace, [FIRST.id])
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
