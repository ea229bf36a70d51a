import shutil
from dataclasses import replace

import pytest

from discovery.gates.result import GateResult
from discovery.review.log_runs import log_discovery, queue_candidate
from discovery.review.mlflow_store import CANDIDATES, DISCOVERIES, Store
from discovery.review.queue import read_queue, record_decision, record_gates, reopen, set_tags
from discovery.review.run_tags import runs_by_id, runs_of
from discovery.review.saved_view import WAITING, queue_path
from hostutil.errors import FusemineError
from rule_export.language.printer import format_rules
from tests.discovery.review.made_up import HOSTILE, RULES, discovery, filled_store, set_tag


@pytest.fixture
def store(tmp_path):
    return filled_store(tmp_path / "a störe? #1 %41")


def statuses(store):
    return [entry.status for entry in read_queue(store)]


def test_candidates_wait_in_order_with_their_figures(store):
    queue = read_queue(store)
    assert [(entry.id, entry.rule, entry.status) for entry in queue] == [(r.id, r, "pending") for r in RULES]
    figures = {"rank": 1, "speedup": 1.5, "precision": 0.9, "loss_share": 0, "support": 40, "coverage": 0.25}
    figures |= {"peak_memory": 0.75, "worst_case": 0.8, "coverage_added": 0.45}
    assert queue[0].metrics == figures


def test_a_plain_client_finds_the_discovery_with_its_curve_and_plots(store):
    from mlflow import MlflowClient

    read_queue(store)
    client = MlflowClient(store.tracking_uri)
    [run] = client.search_runs([client.get_experiment_by_name(DISCOVERIES).experiment_id])
    assert run.data.metrics["auc"] == 0.875
    assert "speedup" not in run.data.metrics
    assert "Made-up CPU" in run.data.params["device"]
    assert [m.value for m in client.get_metric_history(run.info.run_id, "training_loss")] == [0.6, 0.4, 0.3]
    plots = {file.path for file in client.list_artifacts(run.info.run_id)}
    assert plots == {"loss.png", "calibration.png", "importance.png"}


def test_the_note_shows_the_rule_and_keeps_model_names_as_text(store):
    with store.client() as client:
        note = runs_by_id(client)[RULES[1].id][0].data.tags["mlflow.note.content"]
    assert "\n      pattern  Mul(x, Sigmoid(x))\n" in note
    assert "`x <img src=x> [red]" in note


def test_decisions_ignore_case_and_spaces_and_other_values_are_reported(store):
    for rule, value in zip(RULES, [" Approved ", "REJECTED", "yes"], strict=True):
        set_tag(store, rule, value)
    approved, rejected, unclear = read_queue(store)
    assert (approved.status, rejected.status, unclear.status) == ("approved", "rejected", "pending")
    assert not approved.problems
    assert "'yes'" in unclear.problems[0]


def test_a_rerun_queues_nothing_twice_and_keeps_decisions(store):
    record_decision(store, read_queue(store)[0].runs, "rejected")
    log_discovery(store, discovery(speedup=2.0))
    found = [(entry.status, entry.metrics["speedup"], len(entry.runs)) for entry in read_queue(store)]
    assert found == [("rejected", 1.5, 1), ("pending", 2.0, 1), ("pending", 2.0, 1)]


def test_a_rejection_outweighs_an_approval_of_the_same_rule(store):
    set_tag(store, RULES[0], "approved")
    with store.client() as client:
        twin = client.create_run(store.experiment(client, CANDIDATES), tags={"review": "rejected"})
        client.log_param(twin.info.run_id, "rule_id", RULES[0].id)
    assert statuses(store) == ["rejected", "pending", "pending"]


@pytest.mark.parametrize(
    ("text", "cause"), [(format_rules(RULES[1:2]), "was changed"), ("{", "rule.txt:1:1")]
)
def test_a_text_that_does_not_hash_to_the_id_gives_no_rule(store, text, cause):
    [file] = store.folder.glob(f"artifacts/{read_queue(store)[0].runs[0]}/**/rule.txt")
    file.write_text(text)
    entry = read_queue(store)[0]
    assert entry.rule is None
    assert cause in entry.problems[0]


def test_a_moved_store_finds_its_files(store, tmp_path):
    read_queue(store)
    moved = Store(shutil.move(store.folder, tmp_path / "moved"))
    assert [entry.rule for entry in read_queue(moved)] == RULES
    assert not store.folder.exists()


def test_a_damaged_store_is_named(tmp_path):
    store = Store(tmp_path)
    store.database.write_text("not a database, though long enough to look like one" * 10)
    with pytest.raises(FusemineError, match=r"mlflow\.sqlite"):
        read_queue(store)


def test_an_outdated_rule_says_why_and_goes_last_until_it_is_found_again(store):
    [successor] = discovery([replace(RULES[0], guard=())]).candidates
    changed = replace(successor, change="changed", replaces=(RULES[0],))
    log_discovery(store, replace(discovery(), candidates=(changed,), unsupported=(RULES[1],)))
    reasons = [entry.outdated for entry in read_queue(store)]
    assert reasons[:2] == ["", ""]
    assert set(reasons[2:]) == {f"replaced by {changed.rule.id}", "no longer supported"}
    log_discovery(store, discovery())
    assert not any(entry.outdated for entry in read_queue(store))


def waiting(store):
    with store.client() as client:
        return [run.data.params["rule_id"] for run in runs_of(client, CANDIDATES, WAITING)]


def test_the_view_holds_what_is_pending_or_mistyped(store):
    set_tag(store, RULES[0], " APPROVED")
    set_tag(store, RULES[1], "aproved")
    queue_path(store)
    assert waiting(store) == [RULES[1].id, RULES[2].id]
    reopen(store, read_queue(store)[0].runs, "9 more labels")
    assert waiting(store) == [rule.id for rule in RULES]
    assert read_queue(store)[0].tags["mlflow.note.content"].startswith("> **New evidence:** `9 more labels`")


def test_a_failed_gate_keeps_a_rule_in_the_view_and_says_why_until_it_passes(store):
    before = read_queue(store)[0]
    failed = (GateResult("approval", True, "by ann"), GateResult("regression", False, "bert is 4% slower"))
    record_decision(store, before.runs, "approved")
    record_gates(store, before.runs, failed)
    entry = read_queue(store)[0]
    assert (entry.gates, entry.tags["gates"], entry.scored_at) == (
        failed,
        "regression failed",
        before.scored_at,
    )
    assert "bert is 4% slower" in entry.tags["mlflow.note.content"].partition("\n")[0]
    assert entry.id in waiting(store)
    set_tags(store, entry.runs, {"gates": None})
    assert read_queue(store)[0].gates == ()
    record_gates(store, entry.runs, [GateResult("regression", True, HOSTILE)])
    assert read_queue(store)[0].tags["mlflow.note.content"] == before.tags["mlflow.note.content"]
    assert entry.id not in waiting(store)


def test_one_rule_is_queued_once_and_first(store):
    [edited] = discovery([replace(RULES[0], guard=())]).candidates
    for _ in range(2):
        queue_candidate(store, edited, None, {"edited_from": RULES[0].id})
    first, *rest = read_queue(store)
    assert (first.rule, first.tags["edited_from"], len(first.runs)) == (edited.rule, RULES[0].id, 1)
    assert len(rest) == len(RULES)


def test_a_run_that_was_cut_short_is_cleared_away(store):
    with store.client() as client:
        client.create_run(store.experiment(client, CANDIDATES))
    log_discovery(store, discovery(RULES[:1]))
    assert waiting(store) == [rule.id for rule in RULES]
