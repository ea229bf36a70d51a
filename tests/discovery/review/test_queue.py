import json
import shutil
from dataclasses import replace

import pytest

from discovery.gates.result import GateResult
from discovery.review.log_runs import log_discovery, queue_candidate
from discovery.review.mlflow_store import CANDIDATES, DISCOVERIES, Store
from discovery.review.page.model import Saving
from discovery.review.queue import read_queue, record_decision, record_gates, reopen, set_tags
from discovery.review.ranking import rank_queue, shared_text
from discovery.review.run_tags import runs_by_id, runs_of
from discovery.review.saved_view import WAITING, queue_path
from discovery.review.sites import Sites
from hostutil.errors import FusemineError
from rule_export.language.ast import Evidence
from rule_export.language.printer import format_rules
from tests.discovery.gates.small import rule
from tests.discovery.review.made_up import HOSTILE, RULES, discovery, filled_store, mined, set_tag


@pytest.fixture
def store(tmp_path):
    return filled_store(tmp_path / "a störe? #1 %41")


def statuses(store):
    return [entry.status for entry in read_queue(store)]


def test_candidates_wait_in_order_with_their_figures(store):
    queue = read_queue(store)
    assert [(entry.id, entry.rule, entry.status) for entry in queue] == [(r.id, r, "pending") for r in RULES]
    assert [entry.metrics["rank"] for entry in queue] == [1, 2, 3]
    assert [queue[0].metrics[name] for name in ("support", "worst_case", "coverage_added")] == [3, 0.8, 0.45]
    assert queue[0].tags["already_in"] == "~TVM, ~XLA, ~Inductor, ORT"


def test_fusions_go_first_by_what_they_add_to_the_library(tmp_path):
    lone = rule("lone", "Sigmoid(x)")
    short, long = (
        rule(name, "pointwise -> pointwise", guard)
        for name, guard in {"short": "elements == 65536", "long": "elements > 65536"}.items()
    )
    long = replace(long, evidence=Evidence(gain_us=15))
    both = rule("both", "pointwise -> pointwise", "elements >= 65536")
    store = filled_store(tmp_path / "store")
    for entry in read_queue(store):
        with store.client() as client:
            client.delete_run(entry.runs[0])
    log_discovery(store, discovery([lone, long, short, both]))

    def ranking():
        queue = read_queue(store)
        assert [entry.metrics["rank"] for entry in queue] == [1, 2, 3, 4]
        return [(entry.rule.name, entry.metrics["saved_ms"]) for entry in queue]

    assert ranking() == [("both", 0.04), ("short", 0.02), ("long", 0.015), ("lone", 0)]
    assert rank_queue(store, read_queue(store), {both.id})
    assert [saved for _, saved in ranking()] == [0.04, 0, 0, 0]
    assert "about **0 ms** beyond" in read_queue(store)[1].tags["mlflow.note.content"]
    assert not rank_queue(store, read_queue(store), {both.id})


def test_a_list_of_shares_that_is_too_long_for_a_tag_keeps_its_sum():
    saving = Saving(1, 1, 1, 1, {}, {f"{n:012x} {n + 1:012x}": n for n in range(500)})
    assert len(shared_text(saving)) <= 8000
    assert sum(json.loads(shared_text(saving)).values()) == sum(range(500))


def test_each_state_has_a_sign_and_a_colour_of_its_own(store):
    passed, failed = GateResult("regression", True, "fine"), GateResult("regression", False, "slow")
    steps = [(None, ()), ("approved", ()), ("approved", [failed]), ("approved", [passed])]
    looks = []
    for decision, gates in [*steps, ("rejected", ()), ("revoked", ())]:
        set_tags(store, read_queue(store)[0].runs, {"review": decision})
        record_gates(store, read_queue(store)[0].runs, gates)
        tags = read_queue(store)[0].tags
        assert tags["mlflow.note.content"].lower().startswith(f"> **{tags['state']}.**")
        looks.append((tags["state"][0], tags["mlflow.runColor"]))
    assert [len(set(each)) for each in zip(*looks, strict=True)] == [6, 6]


def test_a_plain_client_finds_the_discovery_with_its_curve_and_plots(store):
    from mlflow import MlflowClient

    read_queue(store)
    client = MlflowClient(store.tracking_uri)
    [run] = client.search_runs([client.get_experiment_by_name(DISCOVERIES).experiment_id])
    assert run.data.metrics["auc"] == 0.875
    assert "speedup" not in run.data.metrics
    assert run.data.tags["mlflow.note.content"].startswith("**Found** in 1 model")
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
    for each, value in zip(RULES, [" Approved ", "REJECTED", "yes"], strict=True):
        set_tag(store, each, value)
    approved, rejected, unclear = read_queue(store)
    assert (approved.status, rejected.status, unclear.status) == ("approved", "rejected", "pending")
    assert not approved.problems
    assert "'yes'" in unclear.problems[0]


def test_a_rerun_queues_nothing_twice_and_keeps_decisions(store):
    record_decision(store, read_queue(store)[0].runs, "rejected")
    log_discovery(store, discovery(speedup=2.0))
    found = [(entry.status, entry.metrics["unseen_speedup"], len(entry.runs)) for entry in read_queue(store)]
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
    assert "\n> **New evidence:** `9 more labels`\n" in read_queue(store)[0].tags["mlflow.note.content"]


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
    assert "bert is 4% slower" in entry.tags["mlflow.note.content"].partition("\n\n")[0]
    assert entry.id in waiting(store)
    set_tags(store, entry.runs, {"gates": None})
    assert read_queue(store)[0].gates == ()
    record_gates(store, entry.runs, [GateResult("regression", True, HOSTILE)])
    bodies = (
        each.tags["mlflow.note.content"].partition("\n\n")[2] for each in (read_queue(store)[0], before)
    )
    assert len(set(bodies)) == 1
    assert entry.id not in waiting(store)


def test_one_rule_is_queued_once_and_in_its_place(store):
    [edited] = discovery([rule("edit", "pointwise -> pointwise", "elements >= 4096")]).candidates
    for _ in range(2):
        queue_candidate(store, edited, None, {"edited_from": RULES[0].id}, Sites(mined(), [], [edited.rule]))
    first, *rest = read_queue(store)
    assert (first.rule, first.tags["edited_from"], len(first.runs)) == (edited.rule, RULES[0].id, 1)
    assert len(rest) == len(RULES)


def test_a_run_that_was_cut_short_is_cleared_away(store):
    with store.client() as client:
        client.create_run(store.experiment(client, CANDIDATES))
    log_discovery(store, discovery(RULES[:1]))
    assert waiting(store) == [rule.id for rule in RULES]
