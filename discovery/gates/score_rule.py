"""Scores a rule that a person wrote or edited, on the labels at hand."""

from __future__ import annotations

import math
import statistics
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from discovery.dataset.table import label_table
from discovery.gates.matched_labels import Labelled
from discovery.metrics.against_default import against_default
from discovery.metrics.basis import Basis
from discovery.metrics.candidate_metrics import hits_of, kind_of
from discovery.metrics.results import Candidate
from discovery.mining.mine import Mined, Mining
from featurize import features_of
from featurize.features import FEATURES
from gpu_profiler.labels.label import Label
from hostutil.errors import FusemineError
from rule_export.language.ast import Evidence, Range, Rule
from rule_export.language.diagnostics import RuleError
from rule_export.language.printer import format_rule
from rule_export.lint.check import require_valid
from rule_export.match.rule_match import types_among

NO_GUARD = "none"

_SIZE = "bytes_moved"
_LEAST_WEIGHT = 0.05
_SAME_SHARE = 1e-4


def with_guard(rule: Rule, guard: str) -> Rule:
    """Raises `FusemineError` unless `guard` is a guard for this rule and nothing more. It may be `none`."""
    bare = replace(rule, guard=(), evidence=None)
    words = guard.split()
    if words[:1] == ["guard"]:
        del words[0]
    if " ".join(words).lower() in ("", NO_GUARD):
        return replace(rule, guard=())
    try:
        found = require_valid(
            f"{format_rule(bare).removesuffix('}')}guard {' '.join(words)}\n}}", "the guard"
        )
    except RuleError as error:
        raise FusemineError("\n".join(f"{p.message}\n{p.excerpt}" for p in error.problems)) from error
    if [replace(each, guard=()) for each in found] != [bare]:
        raise FusemineError("it holds more than a guard; give only conditions, joined by 'and'")
    return replace(rule, guard=found[0].guard)


@dataclass(frozen=True)
class Original:
    """The rule that an edit is read beside. The edit's figures are counted over the same things."""

    rule: Rule
    coverage: float | None
    judging: Collection[str] | None
    """The keys of its labels, less those that it matches and was learned from."""


def scored(
    rule: Rule, labelled: Labelled, mining: Mining | None = None, original: Original | None = None
) -> Candidate:
    """With the evidence of the labels that it matches. A veto, or a rule that matches none, has none."""
    rule = _with_evidence(rule, labelled, original.rule if original else None)
    matched, judged_on = labelled.matched(rule), "all the labels, since it was not learned from some of them"
    if original and original.judging is not None:
        matched = {key: label for key, label in matched.items() if key in original.judging}
        judged_on = f"the labels that judged rule {original.rule.id}, and those that its guard turned away"
    labels, fuses = list(matched.values()), rule.rewrite != "keep"
    speedups = [_speedup(label) if fuses else 1 / _speedup(label) for label in labels]
    peaks = [
        x.fused_peak_bytes / x.unfused_peak_bytes
        for x in labels
        if x.fused_peak_bytes and x.unfused_peak_bytes
    ]
    hits, places = _mined_matches(rule, mining, original)
    either_side = labelled.matched(replace(rule, guard=(), evidence=None)).values()
    table = label_table(either_side, labelled.origins) if either_side else None
    return Candidate(
        rule=rule,
        kind=kind_of(rule),
        judged_on=judged_on if labels else "no label",
        baseline="the kernels that it replaces",
        support=len(labels),
        precision=statistics.fmean(speedup > 1 for speedup in speedups) if labels else None,
        loss_share=statistics.fmean(speedup < 1 for speedup in speedups) if labels else None,
        speedup=statistics.geometric_mean(speedups) if labels else None,
        worst_speedup=min(speedups, default=None),
        peak_memory=statistics.geometric_mean(peaks) if peaks and fuses else None,
        coverage=sum(hit.frequency for hit in hits.values()) / places if places else None,
        op_by_op_speedup=None,
        models=tuple(sorted({origin.model for hit in hits.values() for origin in hit.origins})),
        against_default=against_default(rule, hits.values()),
        basis=None if table is None else Basis(table, frozenset(matched), hits, places),
    )


def _with_evidence(rule: Rule, labelled: Labelled, original: Rule | None) -> Rule:
    """A narrower guard keeps the original's ranges, or it could fire where the original abstains."""
    matched = labelled.matched(replace(rule, evidence=None))
    if not matched or rule.rewrite == "keep":
        return replace(rule, evidence=None)
    evidence = _evidence(rule, list(matched.values()))
    if (
        original
        and original.evidence
        and matched.keys() <= labelled.matched(replace(original, evidence=None)).keys()
    ):
        evidence = replace(evidence, ranges=original.evidence.ranges)
    return replace(rule, evidence=evidence)


def _mined_matches(
    rule: Rule, mining: Mining | None, original: Original | None
) -> tuple[Mapping[str, Mined], int]:
    """And how often all of their kind occur, or 0 if the original's figure is of other models."""
    mined = () if mining is None else mining.single_ops if kind_of(rule) == "takeover" else mining.merges
    hits = hits_of([rule, original.rule] if original else [rule], mined)
    places = sum(each.frequency for each in mined)
    if places and original and original.coverage is not None:
        again = sum(hit.frequency for hit in hits[original.rule.id].values()) / places
        places *= math.isclose(again, original.coverage, abs_tol=_SAME_SHARE)
    return hits[rule.id], places


def _speedup(label: Label) -> float:
    return 1 if label.verdict == "tie" else label.speedup


def _evidence(rule: Rule, labels: Sequence[Label]) -> Evidence:
    """It keeps from the rule's earlier evidence what the gain scales with, and what has a range."""
    old = rule.evidence or Evidence(scales_with=_SIZE, ranges=(Range(_SIZE, 0, 0, _LEAST_WEIGHT),))
    features = [features_of(label.sample) for label in labels]
    sizes = [max(float(each[old.scales_with]), 1) if old.scales_with else 1 for each in features]
    typical_size, typical = sorted(zip(sizes, labels, strict=True), key=lambda each: each[0])[
        len(labels) // 2
    ]
    saved_us = [label.unfused_us * (1 - 1 / _speedup(label)) for label in labels]
    gain_us = statistics.median(us / size for us, size in zip(saved_us, sizes, strict=True)) * typical_size
    weights = {c.feature: _LEAST_WEIGHT for c in rule.guard} | {r.feature: r.weight for r in old.ranges}
    values = {
        name: [float(each[name]) for each in features] for name in weights if not FEATURES[name].choices
    }
    return replace(
        old,
        device=str(typical.device),
        labels=len(labels),
        gain_us=float(f"{gain_us:.2g}"),
        measured_at=typical_size,
        ranges=tuple(
            Range(name, math.floor(100 * min(found)) / 100, math.ceil(100 * max(found)) / 100, weights[name])
            for name, found in values.items()
        ),
        unfused_peak_bytes=typical.unfused_peak_bytes or 0,
        fused_peak_bytes=typical.fused_peak_bytes or 0,
        types=types_among(each["dtype"] for each in features),
    )
