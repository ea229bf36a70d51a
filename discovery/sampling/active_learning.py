"""Active learning: of the samples on offer, those whose labels settle the most time that is in doubt."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice

from discovery.dataset.decision_kind import DecisionKind, decision_kind_of
from discovery.mining.mine import Mined
from discovery.sampling.gaussian_process import Floats, Posterior, point_of
from discovery.sampling.queue import cost_s
from featurize import features_of
from featurize.features import Value
from gpu_profiler.labels.label import TIE_MARGIN, Label

ROUND = 32
_OFFERS_A_CHOICE = 3
_MOST_OFFERS_A_ROUND = 8 * ROUND

_SHARES = {"in_order": 0.15, "dense": 0.38, "streaming": 0.47}
"""Of the time. The first goes by no label, so a wrong belief cannot hide a whole kind of sample.

Matmuls and convs have a share of their own, since by time at stake alone they would take all of it.
"""
_USUAL_GAIN = {"dense": 0.1, "streaming": 0.2}
_SWEPT_WEIGHT, _NOT_APPLIED_WEIGHT = 0.5, 0.3
_SINGLE_OP_WEIGHT = 2.5
"""An op has one single-op replacement, while its time is counted in each of the merges that hold it."""
_WEIGHT_POWER = 0.6
"""A root of the time, since a label speaks for other models' samples too."""
_OWN_WEIGHT_POWER = 0.3
"""Rules are learned with each label weighted by about this root of its own stake."""
_COST_POWER = 2
"""Above 1, since a sample that is in doubt also takes the timer more rounds, and a rule needs many labels."""
_BYTES_A_US, _FLOPS_A_US = 3e4, 4e4


@dataclass(frozen=True)
class _Offer:
    mined: Mined
    decision_kind: DecisionKind
    point: Floats
    cost_s: float
    weight: float


class Chooser:
    def __init__(self, label_of: Callable[[str], Label | None], labels: Iterable[Label] = ()) -> None:
        """`label_of` gives, by its key, the label of a chosen sample once it has one."""
        self._label_of = label_of
        self._known: set[str] = set()
        self._labelled: defaultdict[DecisionKind, list[tuple[Floats, float]]] = defaultdict(list)
        self._awaited: dict[str, _Offer] = {}
        self._open: dict[str, _Offer] = {}
        self._spent_s = dict.fromkeys(_SHARES, 0.0)
        for label in labels:
            self._known.add(label.sample.key)
            self._learn(decision_kind_of(label.sample), point_of(features_of(label.sample)), label)

    def choose(self, offers: Iterable[Mined]) -> Iterator[Mined]:
        """Every offer once, in the end. One that has a label already passes straight through."""
        source = iter(offers)
        while True:
            wanted = (_OFFERS_A_CHOICE - 1) * len(self._known) + _OFFERS_A_CHOICE * ROUND - len(self._open)
            drawn = list(islice(source, min(max(wanted, ROUND), _MOST_OFFERS_A_ROUND)))
            for mined in drawn:
                if mined.sample.key in self._known:
                    yield mined
                else:
                    self._open[mined.sample.key] = _offer(mined)
            if not (drawn or self._open):
                return
            yield from self._round()

    def _learn(self, decision_kind: DecisionKind, point: Floats, label: Label) -> None:
        bound = 1 + TIE_MARGIN if label.verdict == "tie" else math.inf
        self._labelled[decision_kind].append((point, min(max(label.speedup, 1 / bound), bound)))

    def _round(self) -> list[Mined]:
        for key, offer in list(self._awaited.items()):
            if label := self._label_of(key):
                self._learn(offer.decision_kind, offer.point, label)
                del self._awaited[key]
        fields = {
            decision_kind: _Field(offers, self._posterior(decision_kind, offers))
            for decision_kind, offers in self._by_decision_kind()
        }
        chosen = []
        for _ in range(min(ROUND, len(self._open))):
            lane = min(_SHARES, key=lambda lane: self._spent_s[lane] / _SHARES[lane])
            own = (
                field
                for decision_kind, field in fields.items()
                if _lane_of(decision_kind) == lane and field.offers_left
            )
            best = max(own, key=lambda field: field.best_utility, default=None)
            offer = best.best if best else next(iter(self._open.values()))
            fields[offer.decision_kind].take(offer)
            self._spent_s[lane] += offer.cost_s
            self._known.add(key := offer.mined.sample.key)
            self._awaited[key] = self._open.pop(key)
            chosen.append(offer.mined)
        return chosen

    def _by_decision_kind(self) -> Iterable[tuple[DecisionKind, list[_Offer]]]:
        offers = defaultdict(list)
        for offer in self._open.values():
            offers[offer.decision_kind].append(offer)
        return offers.items()

    def _posterior(self, decision_kind: DecisionKind, offers: list[_Offer]) -> Posterior:
        awaited = [offer.point for offer in self._awaited.values() if offer.decision_kind == decision_kind]
        points = [offer.point for offer in offers]
        weights = [offer.weight for offer in offers]
        return Posterior(
            self._labelled[decision_kind],
            awaited,
            points,
            weights,
            _USUAL_GAIN.get(_lane_of(decision_kind), 1),
        )


class _Field:
    """One decision kind's open offers during a round."""

    def __init__(self, offers: list[_Offer], posterior: Posterior) -> None:
        self._offers, self._posterior = offers, posterior
        self._position = {offer.mined.sample.key: at for at, offer in enumerate(offers)}
        self._rates = [offer.weight**_OWN_WEIGHT_POWER / offer.cost_s**_COST_POWER for offer in offers]
        self.offers_left = len(offers)
        self._rank()

    def take(self, offer: _Offer) -> None:
        at = self._position[offer.mined.sample.key]
        self._posterior.await_label(at)
        self._rates[at] = -1
        self.offers_left -= 1
        self._rank()

    def _rank(self) -> None:
        utilities = (self._posterior.utility() + 1e-12) * self._rates
        self.best, self.best_utility = self._offers[utilities.argmax()], float(utilities.max())


def _lane_of(decision_kind: DecisionKind) -> str:
    """No rule is learned from a whole pattern's label, so doubt about it is worth nothing."""
    return "" if decision_kind.rule_kind == "pattern" else "dense" if decision_kind.is_dense else "streaming"


def estimated_us(features: Mapping[str, Value]) -> float:
    """About how long a sample runs. This only says which ones to measure first."""
    return float(features["bytes_moved"]) / _BYTES_A_US + float(features["flops"]) / _FLOPS_A_US


def _offer(mined: Mined) -> _Offer:
    features, decision_kind = features_of(mined.sample), decision_kind_of(mined.sample)
    weight = (mined.frequency * estimated_us(features)) ** _WEIGHT_POWER
    weight *= _SINGLE_OP_WEIGHT if mined.sample.is_single_op or decision_kind.is_dense_op_itself else 1
    weight *= 1 if mined.origins[0].own_shapes else _SWEPT_WEIGHT
    weight *= 1 if mined.applied else _NOT_APPLIED_WEIGHT
    return _Offer(mined, decision_kind, point_of(features), cost_s(mined), weight)
