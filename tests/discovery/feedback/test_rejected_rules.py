"""What later labels and latencies do to rules that were decided on. The times are made up."""

from dataclasses import replace
from functools import cache

import pytest

from discovery.dataset.table import label_table
from discovery.feedback.production_labels import with_production
from discovery.feedback.rejected_rules import RejectedRule, filter_rejected
from discovery.feedback.retime import SAMPLES_A_RULE, costliest
from discovery.feedback.rule_record import RuleRecord, in_production
from discovery.sampling.label_source import Source
from gpu_profiler.labels.label import Origin, Timing
from gpu_profiler.labels.production_latency import Latency, named_device
from gpu_profiler.labels.store import LabelStore
from rule_export.language.parser import parse_rules
from rule_export.match.rule_match import matches
from tests.discovery.made_up import DEVICE, label_of, mining_of
from tests.gpu_profiler.labelled import chain

DECIDED_AT = 100.0
SAMPLES = [chain(64 * n) for n in range(1, 25)]
ORIGINS = {sample.key: [Origin("m", "a", 1, True)] for sample in SAMPLES}


@cache
def rule(guard="", pattern="pointwise -> pointwise", rewrite="fuse"):
    guard = f"guard {guard}" * bool(guard)
    return parse_rules(f"rule r for cpu {{ pattern {pattern} {guard} rewrite {rewrite} }}")[0]


def latency(speedup, imported_at=1.0, **changes):
    fields = {"device": DEVICE, "rule": rule().id, "source": "p.csv:2", "imported_at": imported_at}
    return Latency((10.0,), (10.0 * speedup,), **fields | changes)


def after_filter(learned, before, since, revoked=False, latencies=()):
    """`before` and `since` are the speedups of the labels on each side of the decision."""
    dated = [*((s, DECIDED_AT - 1) for s in before), *((s, DECIDED_AT + 1) for s in since)]
    labels = {
        sample.key: replace(label_of(sample, speedup), measured_at=at)
        for sample, (speedup, at) in zip(SAMPLES, dated, strict=False)
    }
    old = RejectedRule(rule(), revoked, DECIDED_AT, 1.2)
    return filter_rejected(learned, [old], label_table(labels.values(), ORIGINS), latencies)


def test_a_sum_loses_only_beyond_its_noise_and_counts_every_occurrence():
    slow, quick, shaky = Timing((12,), (10,)), Timing((1,), (2,)), Timing((12, 12, 12), (10, 10, 14))
    assert RuleRecord.of([(slow, 1), (quick, 1)]).verdict == "loss"
    assert RuleRecord.of([(slow, 1), (quick, 5)]).verdict == "win"
    assert RuleRecord.of([(shaky, 1)]).verdict == shaky.verdict == "tie"
    assert RuleRecord.of([(shaky, 1)] * 9).verdict == "loss"
    assert RuleRecord.of([(latency(0.8, stated_noise=0.3), 1)]).verdict == "tie"
    assert RuleRecord.of([(replace(label_of(chain(), 0.8), disturbance=0.5), 1)]).verdict == "tie"


def test_production_is_judged_by_device_and_by_its_last_import():
    other = named_device("cpu", "fleet", 1)
    found = in_production([latency(9), latency(0.5, 2.0), latency(2, device=other)])
    assert {device: each.verdict for (_, device), each in found.items()} == {DEVICE: "loss", other: "win"}


def test_more_of_the_same_brings_back_neither_a_rejected_rule_nor_a_near_copy():
    near, narrow, other = (
        rule("bytes_saved >= 1 KiB"),
        rule("bytes_saved >= 8 KiB"),
        rule("", "any -> reduce"),
    )
    filtered = after_filter([rule(), near, narrow, other], [1.2] * 8, [1.25] * 16)
    assert (filtered.allowed, filtered.reopened) == ((narrow, other), {})


@pytest.mark.parametrize(
    ("before", "since", "revoked", "latencies", "again"),
    [
        ([1.2] * 8, [2] * 8, False, [], True),
        ([1.2] * 8, [2] * 7, False, [], False),
        ([2] * 8, [2] * 8, False, [], False),
        ([0.5] * 8, [1.2] * 8, True, [], False),
        ([], [1.2] * 8, True, [], True),
        ([], [2] * 16, True, [latency(0.5)], False),
        ([1.2] * 8, [], True, [latency(0.5), latency(1.5, DECIDED_AT + 1)], True),
        ([1.2] * 8, [], False, [latency(1.5)], False),
    ],
)
def test_only_new_evidence_brings_a_rule_back(before, since, revoked, latencies, again):
    filtered = after_filter([rule()], before, since, revoked, latencies)
    assert (rule() in filtered.allowed, rule().id in filtered.reopened) == (again, again)


def test_a_guard_that_leaves_out_a_revoked_rule_s_losses_is_no_copy():
    repaired = rule("bytes_saved >= 2 KiB")
    assert after_filter([repaired], [0.1] * 3 + [1.2] * 21, [], revoked=True).allowed == (repaired,)
    assert not after_filter([repaired], [1.2] * 21 + [0.1] * 3, [], revoked=True).allowed


def test_a_node_s_latency_is_learned_from_on_its_own_device_alone():
    store = LabelStore()
    store.merge([label_of(sample, 2) for sample in SAMPLES[1:]], ORIGINS)
    latencies = [
        latency(0.5, sample=SAMPLES[0], device=named_device("cpu", DEVICE.name.upper(), 1)),
        latency(0.5, sample=SAMPLES[1]),
        latency(0.5, sample=SAMPLES[2], stated_noise=1.5),
        latency(0.5, sample=SAMPLES[3], device=named_device("cpu", "fleet", 1)),
        latency(0.5, sample=SAMPLES[4], device=replace(DEVICE, threads=2)),
    ]
    table, notes = with_production(Source(store, DEVICE), latencies, mining_of("lstm"))
    assert [table["verdict"][sample.key] for sample in SAMPLES[:5]] == [
        "loss",
        "loss",
        "tie",
        "win",
        "win",
    ]
    assert all(word in " ".join(notes) for word in ("fleet", "2 threads", "p.csv"))


def test_a_rule_is_timed_on_samples_that_it_matches():
    mining = mining_of("lstm")
    rules = [
        rule("ops <= 3"),
        rule("", "Mul(Sigmoid(x), y)"),
        rule("", rewrite="keep"),
        rule("", "attention"),
    ]
    merge, pattern, veto, absent = costliest(rules, (*mining.patterns, *mining.merges)).values()
    assert 3 <= len(merge) <= SAMPLES_A_RULE and all(matches(rules[0], mined.sample) for mined in merge)
    assert pattern and all(matches(rules[1], mined.sample) for mined in pattern)
    assert not veto and not absent
