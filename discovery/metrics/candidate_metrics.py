"""Each rule against labels that neither the classifier nor a surrogate saw, and against the mined models."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import pandas as pd

from discovery.dataset.decision_kind import DecisionKind, decision_kind_of
from discovery.dataset.split import Split
from discovery.dataset.table import as_seen_by, decisions
from discovery.intervals import MIN_CASES
from discovery.learning.learn_rules import Learned
from discovery.learning.pattern_labels import against_plans
from discovery.metrics.against_default import against_default
from discovery.metrics.basis import Basis
from discovery.metrics.label_regret import fired
from discovery.metrics.results import Candidate
from discovery.mining.mine import Mined, Mining
from featurize import features_of
from opgraph.targets import TARGETS
from rule_export.language.ast import OpPattern, Rule
from rule_export.match.rule_match import Features, fires, matches

_BASELINES = {
    "merge": "its parts, each as one kernel: the library kernel, for a lone matmul, conv, window or gather",
    "takeover": "ONNX Runtime's own op",
    "pattern": "the merge rules' plan, or the last merge where they form the whole group too",
}


@dataclass(frozen=True)
class Judgement:
    candidates: tuple[Candidate, ...]
    """Best first."""
    coverage: float
    precision: float | None
    loss_share: float | None
    support: int


def judge(learned: Learned, split: Split, mining: Mining) -> Judgement:
    """No rule is dropped or changed for how it does here, or the figures would flatter those that stay."""
    unseen = {"held_out": split.held_out, "reserved": split.reserved}
    steps = {side: decisions(table) for side, table in unseen.items()}
    wholes = {
        side: against_plans(table, learned.decision_kinds, learned.planned) for side, table in unseen.items()
    }
    wholes = {
        side: rows[~rows["group_key"].isin(split.training["group_key"])] for side, rows in wholes.items()
    }
    every = pd.concat([split.training, split.held_out, split.reserved])
    every_step, every_whole = decisions(every), against_plans(every, learned.decision_kinds, learned.planned)
    merges = hits_of(learned.rules, mining.merges)
    single_ops = hits_of(learned.rules, mining.single_ops)
    candidates = []
    for rule in learned.rules:
        kind = kind_of(rule)
        hits, mined = (single_ops, mining.single_ops) if kind == "takeover" else (merges, mining.merges)
        judged_on, rows = _judging_rows(rule, split, **(wholes if kind == "pattern" else steps))
        op_by_op = _matching(rule, _op_by_op(pd.concat(unseen.values()))) if kind == "pattern" else rows[:0]
        candidates.append(
            Candidate(
                rule=rule,
                kind=kind,
                judged_on=judged_on,
                baseline=f"what {TARGETS[rule.target].compiler} does by default"
                if rule.overrules
                else _BASELINES[kind],
                support=len(rows),
                precision=_share(rows, "win"),
                loss_share=_share(rows, "loss"),
                speedup=_speedup(rows),
                worst_speedup=min(rows["speedup"], default=None),
                peak_memory=_peak_memory(rows),
                coverage=_coverage(hits[rule.id].values(), mined),
                op_by_op_speedup=_speedup(op_by_op),
                against_default=against_default(rule, hits[rule.id].values()),
                basis=Basis(
                    every_whole if kind == "pattern" else every_step,
                    frozenset(rows.index),
                    hits[rule.id],
                    sum(each.frequency for each in mined),
                    learned.answers,
                ),
                models=tuple(sorted({o.model for hit in hits[rule.id].values() for o in hit.origins})),
            )
        )
    candidates.sort(key=lambda c: (-(c.coverage or 0) * min((c.speedup or 1) - 1, 1), -c.rule.priority))
    covered = {key: hit for hits in merges.values() for key, hit in hits.items()}
    taken = pd.concat(
        [steps["held_out"][:0], *(_matching(rule, steps["held_out"]) for rule in learned.rules)]
    )
    taken = taken[~taken.index.duplicated()]
    coverage = _coverage(covered.values(), mining.merges)
    return Judgement(tuple(candidates), coverage, _share(taken, "win"), _share(taken, "loss"), len(taken))


def kind_of(rule: Rule) -> str:
    if not isinstance(rule.pattern, OpPattern):
        return "merge"
    return "takeover" if len(rule.pattern.steps) == 1 else "pattern"


def _judging_rows(
    rule: Rule, split: Split, held_out: pd.DataFrame, reserved: pd.DataFrame
) -> tuple[str, pd.DataFrame]:
    """Where too few held-out labels match, the reserved shapes judge the rule too."""
    far, near = _matching(rule, held_out), _matching(rule, reserved)
    if len(far) >= MIN_CASES or near.empty:
        return f"held-out {split.by}s" if len(far) else "no unseen label matches", far
    if far.empty:
        return f"unseen shapes from the training {split.by}s", near
    both = pd.concat([far, near])
    return f"held-out {split.by}s ({len(far)}) and unseen shapes from the others ({len(near)})", both


def _matching(rule: Rule, table: pd.DataFrame) -> pd.DataFrame:
    return as_seen_by(rule, table[fired([rule], table)])


def _op_by_op(table: pd.DataFrame) -> pd.DataFrame:
    return table[table["launches_saved"] == table["ops"] - 1]


def hits_of(rules: Sequence[Rule], samples: Sequence[Mined]) -> Mapping[str, Mapping[str, Mined]]:
    """By rule id, and then by sample key, the mined samples that each rule matches."""
    by_decision_kind: defaultdict[DecisionKind, list[tuple[Mined, Features]]] = defaultdict(list)
    for mined in samples:
        by_decision_kind[decision_kind_of(mined.sample)].append((mined, features_of(mined.sample)))

    def hits(rule: Rule) -> Iterator[Mined]:
        if kind_of(rule) == "pattern":
            # A merge that completes the pattern counts, whatever its decision kind.
            every = (entry for entries in by_decision_kind.values() for entry in entries)
            return (mined for mined, features in every if matches(rule, mined.sample, features))
        spoken = (
            entry
            for decision_kind, entries in by_decision_kind.items()
            if decision_kind.falls_under(rule)
            for entry in entries
        )
        return (mined for mined, features in spoken if fires(rule, features))

    return {rule.id: {mined.sample.key: mined for mined in hits(rule)} for rule in rules}


def _coverage(hits: Iterable[Mined], mined: Iterable[Mined]) -> float:
    return sum(hit.frequency for hit in hits) / max(sum(each.frequency for each in mined), 1)


def _share(rows: pd.DataFrame, verdict: str) -> float | None:
    return float((rows["verdict"] == verdict).mean()) if len(rows) >= MIN_CASES else None


def _speedup(rows: pd.DataFrame) -> float | None:
    return statistics.geometric_mean(rows["speedup"]) if len(rows) else None


def _peak_memory(rows: pd.DataFrame) -> float | None:
    known = rows[rows["unfused_peak_bytes"] > 0]
    shares = known["fused_peak_bytes"] / known["unfused_peak_bytes"]
    return statistics.geometric_mean(shares) if len(known) else None
