"""The record of a review is true, and each decision belongs to one library."""

import subprocess

import pytest

from discovery.review.mlflow_store import Store
from fusemine.approval import rules_in_use
from fusemine.approval import run_gates as gating
from fusemine.approval.sync_decisions import notice_decision, update_library
from fusemine.cli import library
from rule_export.library.library import Library
from tests.discovery.gates.small import rule
from tests.fusemine.cli.test_rules import FIRST, SECOND, approve, cache, entry, held, statuses, workspace
from tests.programs import program

__all__ = ["cache", "workspace"]

slow = pytest.mark.slow


def type_in(workspace, chosen, served=False, **tags):
    """As MLflow's page does: a team's, or ours."""
    [run] = entry(workspace, chosen.id).runs
    for name, value in tags.items():
        with Store(workspace.mlflow).client() as client:
            client.delete_tag(run, name) if value is None else client.set_tag(run, name, value)
        if served and name == "review":
            notice_decision(workspace, run)


def record(workspace):
    return [(v["kind"], v["who"], v["why"]) for v in library.log(workspace)]


@pytest.fixture
def git(workspace):
    def run(*words):
        command = [program("git", "--version"), "-c", "user.name=Ada", "-c", "user.email=ada@example.invalid"]
        return subprocess.run([*command, *words], cwd=workspace.root, check=True, capture_output=True).stdout

    def commit():
        run("add", "--all", "--", ".", ":!cache")
        run("commit", "--no-gpg-sign", "--no-verify", "-m", "rules")

    run("init", "--initial-branch", "main")
    commit()
    run.commit = commit
    return run


@pytest.mark.parametrize("served", [False, True])
@pytest.mark.parametrize("order", [1, -1])
def test_a_rejection_is_logged_and_a_later_approval_is_not_credited_with_it(workspace, served, order):
    tags = {"reviewer": "Grace", "reason": "too few labels", "review": "rejected"}
    type_in(workspace, SECOND, served, **dict(list(tags.items())[::order]))
    if not served:
        assert library.log(workspace)[0]["rejected"] == (SECOND.id,)
        assert entry(workspace, SECOND.id).tags["decided"] == "rejected by Grace: too few labels"
    type_in(workspace, SECOND, served, review="approved")
    assert record(workspace) == [
        ("reject", "Grace", "too few labels"),
        ("approve", "MLflow, picked up by Ada", "approved in MLflow"),
    ]


def test_a_rejection_in_the_terminal_is_logged_and_a_rollback_looks_past_it(workspace):
    Library(workspace.library).change(add=[SECOND], who="Ada", why="a start")
    library.reject(workspace, [FIRST.id], "too wide")
    library.reject(workspace, [FIRST.id], "again")
    assert record(workspace)[1:] == [("reject", "Ada", "too wide")]
    assert library.rollback(workspace)["removed"] == (SECOND.id,)
    assert statuses(workspace) == ["rejected", "revoked", "pending"]


@pytest.mark.parametrize("value", [None, "pending", "revoked"])
def test_the_queue_never_calls_a_rule_of_the_library_pending(workspace, value):
    Library(workspace.library).change(add=[SECOND], who="Ada", why="a start")
    assert held(workspace) == [SECOND.id]
    type_in(workspace, SECOND, served=True, review=value)
    assert (entry(workspace, SECOND.id).status, entry(workspace, SECOND.id).is_finished) == ("approved", True)


@slow
def test_an_approval_beside_an_edited_guard_ships_that_guard(workspace):
    type_in(workspace, SECOND, guard="dtype = f32", reviewer="Grace", review="approved")
    assert held(workspace) == []
    type_in(workspace, SECOND, guard="dtype == f32")
    edited = rule("any", "Mul(x, Sigmoid(x))", "dtype == f32")
    assert held(workspace) == [edited.id]
    assert record(workspace) == [("approve", "Grace", "approved in MLflow")]
    assert entry(workspace, SECOND.id).status == "pending"
    again = rule("any", "Mul(x, Sigmoid(x))", "dtype == f32 and elements >= 64")
    type_in(workspace, edited, served=True, guard="dtype == f32 and elements >= 64", review="approved")
    assert held(workspace) == [again.id]


def test_a_rule_whose_description_shows_another_guard_does_not_enter(workspace):
    note = entry(workspace, FIRST.id).tags["mlflow.note.content"]
    type_in(workspace, FIRST, review="approved", **{"mlflow.note.content": note.replace("4 KiB", "1 MiB")})
    warnings = []
    assert rules_in_use.approved_rules(workspace, warnings.append) == []
    assert "its description was edited" in warnings[0]


def test_a_rejection_that_is_made_while_the_gates_run_stands(workspace, monkeypatch):
    run_gates = gating.run_gates

    def rejecting(*given):
        type_in(workspace, SECOND, served=True, review="rejected")
        return run_gates(*given)

    monkeypatch.setattr(gating, "run_gates", rejecting)
    type_in(workspace, SECOND, review="approved")
    assert held(workspace) == []
    assert [kind for kind, _, _ in record(workspace)] == ["reject"]


@slow
def test_an_approval_and_a_rejection_stay_on_their_branches(workspace, git):
    git("switch", "-c", "try")
    [approved] = approve(workspace, SECOND.id)
    git.commit()
    git("switch", "main")
    assert held(workspace) == [] and entry(workspace, SECOND.id).status == "pending"
    assert not git("status", "--porcelain", "--", ".", ":!cache")
    git("switch", "try")
    assert held(workspace) == [SECOND.id] and entry(workspace, SECOND.id).status == "approved"
    assert len(entry(workspace, SECOND.id).gates) == len(approved["gates"])

    git("switch", "-c", "without")
    library.reject(workspace, [SECOND.id])
    git.commit()
    for branch, status in (("try", "approved"), ("without", "rejected"), ("main", "pending")):
        git("switch", branch)
        assert statuses(workspace)[1] == entry(workspace, SECOND.id).status == status
        assert not git("status", "--porcelain", "--", ".", ":!cache")
    type_in(workspace, SECOND, review="approved")
    assert held(workspace) == [SECOND.id]
    git.commit()
    git("revert", "--no-edit", "--no-gpg-sign", "HEAD")
    assert held(workspace) == []


def test_a_decision_waits_for_the_branch_that_it_was_made_on(workspace, git):
    git("switch", "-c", "try")
    type_in(workspace, SECOND, served=True, review="approved", reviewer="Grace")
    git("switch", "main")
    warnings = []
    update_library(workspace, warnings.append)
    assert "approved on the branch try" in warnings[0] and not workspace.library.exists()
    type_in(workspace, SECOND, served=True, review="rejected")
    assert record(workspace) == [("reject", "MLflow, picked up by Ada", "rejected in MLflow")]
    git.commit()
    git("switch", "try")
    assert record(workspace) == [("approve", "Grace", "approved in MLflow")]


@slow
def test_a_team_s_approval_enters_one_branch_and_stays_on_the_server(workspace, git, monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/team.sqlite")
    git("switch", "-c", "try")
    type_in(workspace, SECOND, review="approved")
    assert held(workspace) == [SECOND.id]
    git.commit()
    git("switch", "main")
    assert held(workspace) == [] and entry(workspace, SECOND.id).status == "approved"
    approve(workspace, SECOND.id)
    assert held(workspace) == [SECOND.id]
