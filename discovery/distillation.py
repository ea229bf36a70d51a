"""Guards become rules, with a name, their evidence and a priority."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import count

import pandas as pd

from discovery.causes import RECOMPUTING, causes_for
from discovery.classifier import Classifier
from discovery.dataset import typical_row
from discovery.guards import MAX_CONDITIONS, USUAL, Guard, Search, Standard, find_guards, tightest
from discovery.topics import Topic
from featurize.registry import FEATURES
from gpu_profiler.labels import DeviceInfo
from rule_export.priority import priority
from rule_export.rules import COMPARISONS, Evidence, Range, Rule

_TIE_WORTH = {"merge": 0.1, "pattern": 0.0, "takeover": -0.03}
"""A merge that ties may lead on to one that wins. A takeover that ties only adds a kernel to ship."""
_SIZE = "bytes_moved"
_RANGED_BY_IMPORTANCE = 3
_LEAST_WEIGHT = 0.05
_NO_TENSOR_CORES = "The fused side ran without Tensor Cores, while cuBLAS was free to use them."
_WORDS = {"<=": "low_{feature}", ">=": "high_{feature}", "==": "{value}", "!=": "not_{value}"}
_FLAG_WORDS = {"<=": "not_{feature}", ">=": "{feature}"}


@dataclass(frozen=True)
class Distiller:
    """All that rules are learned with."""

    classifier: Classifier
    device: DeviceInfo
    standard: Standard
    seed: int
    mined_merges: int
    """How many places the training merges stand for, which a rule's frequency is a share of."""


def distil(table: pd.DataFrame, distiller: Distiller) -> list[Rule]:
    """Rules for each topic of the table."""
    topics = sorted(set(table["topic"]), key=lambda topic: (topic.kind, topic.name, topic.pattern.key))
    streaming = [topic for topic in topics if topic.is_streaming_edge]
    shared = _shared_guard(table[table["topic"].isin(streaming)], distiller)
    rules: list[Rule] = []
    for topic in topics:
        given = (*topic.given, *shared) if topic.is_streaming_edge else topic.given
        rows = _where(given, table[table["topic"] == topic])
        standard = distiller.standard.for_dense_ops() if topic.is_dense else distiller.standard
        room = MAX_CONDITIONS - len(given)
        search = Search(standard, causes_for(topic), room, _tie_worth(topic), distiller.seed)
        guards = find_guards(rows, distiller.classifier, search)
        for at, guard in enumerate(guards):
            name = f"{topic.name}_{_distinction(guard, guards[0])}" if at else topic.name
            unused = _unused(name, (rule.name for rule in rules))
            rules.append(_rule(unused, topic, tightest([*given, *guard]), rows, distiller))
    return rules


def _tie_worth(topic: Topic) -> float:
    """Nothing follows a merge of siblings, so a tie there leads nowhere."""
    return _TIE_WORTH["pattern" if "siblings" in topic.classes else topic.kind]


def _shared_guard(merges: pd.DataFrame, distiller: Distiller) -> Guard:
    """The bound on recomputing, if any, that most helps all merges together.

    Recomputing ruins a merge of any class, but one class may have too few labels to show it.
    """
    wary = replace(USUAL, loss_weight=2 * distiller.standard.loss_weight, max_loss_share=1)
    search = Search(wary, RECOMPUTING, 1, _TIE_WORTH["merge"], distiller.seed)
    # No such bound can prevent the other losses, and they must not make every bound look worthless.
    rows = merges[(merges["recompute"] > 1) | (merges["speedup"] >= 1)]
    return next(iter(find_guards(rows, distiller.classifier, search)), ())


def _where(guard: Guard, rows: pd.DataFrame) -> pd.DataFrame:
    for condition in guard:
        rows = rows[COMPARISONS[condition.comparison](rows[condition.feature], condition.value)]
    return rows


def _rule(name: str, topic: Topic, guard: Guard, topic_rows: pd.DataFrame, distiller: Distiller) -> Rule:
    rows = _where(guard, topic_rows)
    scale = _scale(topic)
    typical = typical_row(rows, scale)
    evidence = Evidence(
        device=str(distiller.device),
        labels=len(rows),
        gain_us=_two_digits(float((rows["saved_us"] / rows[scale]).median() * typical[scale])),
        scales_with=scale,
        measured_at=float(typical[scale]),
        ranges=_ranges(guard, rows, distiller.classifier.importance),
        note=_NO_TENSOR_CORES if rows["without_tensor_cores"].any() else "",
        unfused_peak_bytes=int(typical["unfused_peak_bytes"]),
        fused_peak_bytes=int(typical["fused_peak_bytes"]),
    )
    frequency = rows["frequency"].sum() / max(distiller.mined_merges, 1)
    rank = priority(topic.pattern, guard, frequency, rows["speedup"].median())
    return Rule(name, distiller.device.target, topic.pattern, guard, topic.rewrite, rank, evidence)


def _scale(topic: Topic) -> str:
    """The feature that a saving is in proportion to. It is never 0."""
    return "launches_saved" if topic.classes == {"siblings"} else _SIZE


def _ranges(guard: Guard, rows: pd.DataFrame, importance: Mapping[str, float]) -> tuple[Range, ...]:
    """Of the size, the guard's features, and those that the classifier leans on most."""
    leading = list(importance)[:_RANGED_BY_IMPORTANCE]
    names = {_SIZE, *leading, *(condition.feature for condition in guard)}
    return tuple(
        Range(
            name,
            math.floor(100 * rows[name].min()) / 100,
            math.ceil(100 * rows[name].max()) / 100,
            max(round(importance.get(name, 0), 2), _LEAST_WEIGHT),
        )
        for name, feature in FEATURES.items()
        if name in names and not feature.choices
    )


def _distinction(guard: Guard, first: Guard) -> str:
    """Words for what sets a topic's further rule apart from its first."""
    condition = next((c for c in guard if c not in first), None)
    if condition is None:
        return "wider"
    words = _FLAG_WORDS if FEATURES[condition.feature].unit == "flag" else _WORDS
    return words[condition.comparison].format(**vars(condition))


def _unused(name: str, taken: Iterable[str]) -> str:
    used = set(taken)
    return next(new for n in count(1) if (new := f"{name}_{n}" if n > 1 else name) not in used)


def _two_digits(number: float) -> float:
    return float(f"{number:.2g}")
