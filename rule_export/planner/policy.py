"""The question that the planner asks of rules, the classifier and each baseline: does this fusion pay?"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from opgraph.fusion.sample import Sample
from opgraph.ops.kinds import VENDORED
from rule_export.language.ast import NEEDS, SIBLING_MATMULS, ClassPattern, MergePattern, Rule
from rule_export.planner.facts import Facts
from rule_export.planner.plan import Nodes, Parts, Refusal, nodes_of

_CLEARLY_LARGER = 1.25
"""How many times the gain of what it displaces an offer must bring."""


@dataclass(frozen=True)
class Offer:
    """A policy's wish to run `parts` as one kernel."""

    parts: Parts
    rewrite: str
    gain_us: float
    precedence: tuple[int, int] = (0, 0)
    """Lower goes first, and then the larger gain."""
    rule: Rule | None = None

    @property
    def name(self) -> str:
        """Of whoever makes it."""
        return self.rule.name if self.rule else "the policy"

    def __lt__(self, other: Offer) -> bool:
        return (self.precedence, -self.gain_us, self.parts) < (other.precedence, -other.gain_us, other.parts)


def outweighs(offer: Offer, others: Sequence[Offer]) -> bool:
    """Gain decides where both sides were measured, and otherwise precedence. In doubt nothing changes."""
    if all(side.rule is None or side.rule.evidence for side in (offer, *others)):
        return offer.gain_us > _CLEARLY_LARGER * sum(other.gain_us for other in others)
    return all(offer.precedence < other.precedence for other in others)


class Policy(ABC):
    """Says what pays. The planner says what is legal, and in which order it is asked."""

    @abstractmethod
    def merge(self, facts: Facts, parts: Parts) -> Offer | Refusal:
        """Of a producer and its consumer, of siblings, or of an attention. Parts come in run order."""

    def considers(self, pattern: ClassPattern) -> bool:
        """False spares the planner its search for such merges."""
        return True

    def veto(self, facts: Facts, parts: Parts) -> Refusal | None:
        """What forbids the parts to share a kernel, whoever proposes it."""
        return None

    def matches(self, facts: Facts, rewrite: str = "") -> Collection[Nodes]:
        """The sets of ops that it proposes itself, for that rewrite or for any. One op is to be replaced."""
        return ()

    def match(self, facts: Facts, parts: Parts) -> Offer | Refusal:
        """Of one of its `matches`, as the plan has grouped those ops so far."""
        return self.merge(facts, parts)


@dataclass(frozen=True, eq=False)
class GainPolicy(Policy):
    """Fuses whatever a function expects a gain of, the largest first."""

    gain: Callable[[Sample], float]
    replaces_ops: bool = False
    """Whether it is asked about a lone matmul, conv, window or gather against the library's kernel, too."""

    def merge(self, facts: Facts, parts: Parts) -> Offer | Refusal:
        if reason := facts.why_illegal(nodes_of(parts)):
            return Refusal(parts, "legality", reason)
        sample, rewrite = facts.sample(parts), rewrite_for(facts, parts)
        if sample is None or not rewrite:
            return Refusal(parts, "uncovered", "it is no decision that has samples")
        if (gain := self.gain(sample)) <= 0:
            return Refusal(parts, "guard", "it would not pay")
        return Offer(parts, rewrite, gain, (0, -(rewrite == "fold")))

    def matches(self, facts: Facts, rewrite: str = "") -> Collection[Nodes]:
        nodes = facts.graph.nodes if self.replaces_ops and rewrite in ("", "fuse") else ()
        return [(at,) for at, node in enumerate(nodes) if node.kind in VENDORED]


def rewrite_for(facts: Facts, parts: Parts) -> str:
    """The cheapest way to run the parts together, or "" if there is none."""

    def can_take(rewrite: str) -> bool:
        features = facts.features(parts)
        return features is not None and NEEDS[rewrite][0].holds(features)

    pattern = facts.pattern(parts)
    if pattern == SIBLING_MATMULS:
        return "batch" if can_take("batch") else ""
    if pattern == MergePattern("conv", "pointwise") and can_take("fold"):
        return "fold"
    return "fuse" if pattern or len(parts) == 1 else ""
