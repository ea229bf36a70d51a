"""How a candidate's matches overlap those of other rules."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from discovery.metrics.basis import Basis
from discovery.metrics.results import Candidate
from discovery.review.page.model import Overlap
from featurize import features_of
from rule_export.language.ast import Rule
from rule_export.match.rule_match import matches


class Rivals:
    """The rules that a candidate may overlap: the approved ones, and the other candidates."""

    def __init__(self, candidates: Sequence[Candidate], approved: Iterable[Rule]) -> None:
        """`candidates` are best first."""
        target = {candidate.rule.target for candidate in candidates}
        self._approved = {r.id: r for r in approved if r.target in target and r.rewrite != "keep"}
        self._rules = {c.rule.id: c.rule for c in candidates} | self._approved
        self._hits = {c.rule.id: set(c.basis.hits) for c in candidates if c.basis}
        if unjudged := [rule for rule in self._approved.values() if rule.id not in self._hits]:
            samples = {key: hit.sample for c in candidates if c.basis for key, hit in c.basis.hits.items()}
            features = {key: features_of(sample) for key, sample in samples.items()}
            for rule in unjudged:
                self._hits[rule.id] = {k for k, s in samples.items() if matches(rule, s, features[k])}

    def of(self, rule: Rule, basis: Basis) -> tuple[float, tuple[Overlap, ...]]:
        """The coverage that the rule adds, and its overlaps, largest first."""

        def places(keys: Iterable[str]) -> int:
            return sum(basis.hits[key].frequency for key in keys)

        own, ranked = set(basis.hits), list(self._rules)
        ahead = {*self._approved, *ranked[: ranked.index(rule.id) if rule.id in ranked else None]}
        shared = {other: own & keys for other, keys in self._hits.items() if other != rule.id}
        added = own.difference(*(keys for other, keys in shared.items() if other in ahead))
        overlaps = (
            Overlap(other, self._rules[other].name, other in self._approved, places(keys) / places(own))
            for other, keys in shared.items()
            if places(keys)
        )
        return places(added) / max(basis.places, 1), tuple(sorted(overlaps, key=lambda o: -o.share))
