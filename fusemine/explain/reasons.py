"""The one reason why an op stays unfused, of all the refusals that touch it, and what would change that."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from opgraph.graph import Node
from rule_export.language.ast import NEEDS, Rule
from rule_export.language.printer import format_pattern
from rule_export.match.rule_match import matches
from rule_export.planner.facts import Facts
from rule_export.planner.plan import Refusal

UNKNOWN_OP, ILLEGAL, NO_RULE, NEAREST_RULE = "unknown op", "illegal merge", "no rule", "nearest rule"
MODEL = "MODEL"
"""In a step, it stands for the model and its sizes."""

_KINDS = {"veto": "veto", "conflict": "conflict", "guard": NEAREST_RULE, "range": NEAREST_RULE}
_MOST_OPS_NAMED = 4


@dataclass(frozen=True)
class Step:
    words: tuple[str, ...]
    purpose: str


DISCOVER = Step(("discover", MODEL), "measures these places, and proposes rules where they gain")
BENCH = Step(("bench", MODEL), "measures what the plan gains on the whole model")
FUSE_ALL = Step(("explain", MODEL, "--fuse-all"), "shows all that rules could fuse")
_MINE = Step(("mine", MODEL), "counts the ops that no kernel runs; docs/contributing.md says how to add one")


@dataclass(frozen=True)
class Reason:
    kind: str
    text: str
    step: Step


class Reasons:
    def __init__(
        self, facts: Facts, refusals: Iterable[Refusal], library: Collection[Rule], pending: Sequence[Rule]
    ) -> None:
        """`pending` are the candidates that wait for a decision."""
        self._facts, self._library, self._pending = facts, {rule.id for rule in library}, pending
        self._touching: defaultdict[int, list[Refusal]] = defaultdict(list)
        for refusal in refusals:
            for part in (part for part in refusal.parts if len(part) == 1):
                self._touching[part[0]].append(refusal)

    def of(self, at: int, is_replaced: bool) -> Reason:
        """A legal merge goes first, the one that would save most. What is illegal, nobody can change."""
        node = self._facts.graph.nodes[at]
        if node.opaque:
            return Reason(UNKNOWN_OP, _why_opaque(node), _MINE)
        # Where no merge is possible, only a quicker kernel for the op alone can help.
        alone = BENCH if is_replaced else DISCOVER
        if not self._touching[at]:
            return Reason(NO_RULE, "it has no neighbour that a kernel can run", alone)
        refusal = max(
            self._touching[at],
            key=lambda r: (len(r.parts) > 1, not _is_illegal(r), r.bytes_saved, r.kind in _KINDS),
        )
        partner = self._partner(at, refusal)
        if _is_illegal(refusal):
            return Reason(ILLEGAL, f"{partner}, {refusal.reason}", alone)
        step = self._step(refusal)
        if refusal.kind not in _KINDS or not refusal.rule:
            pattern = f" ({format_pattern(refusal.pattern)})" if refusal.pattern else ""
            return Reason(NO_RULE, f"none fuses it {partner}{pattern}", step)
        first, *more = refusal.reason.split("; ") if refusal.kind == "guard" else [refusal.reason]
        text = f"{partner}, {first} ({refusal.rule.name}{f', which misses {len(more)} more' * bool(more)})"
        return Reason(_KINDS[refusal.kind], text, step)

    def _partner(self, at: int, refusal: Refusal) -> str:
        graph = self._facts.graph
        if not (others := [part for part in refusal.parts if part != (at,)]):
            return "alone"
        members = {each for part in others for each in part}
        is_before, is_after = (
            not members.isdisjoint(near) for near in (graph.predecessors[at], graph.successors[at])
        )
        side = (
            "around"
            if is_before and is_after
            else "before"
            if is_before
            else "after"
            if is_after
            else "beside"
        )
        ops = counted(graph.nodes[each].op for each in sorted(members)).split()
        return f"with the {' '.join(ops[:_MOST_OPS_NAMED])}{' ...' * bool(ops[_MOST_OPS_NAMED:])} {side} it"

    def _step(self, refusal: Refusal) -> Step:
        if refusal.kind == "conflict":
            return Step(("rules", "check"), "reports the rules that overlap or shadow each other")
        if refusal.kind == "veto" and refusal.rule and refusal.rule.id in self._library:
            return Step(("rules", "show", refusal.rule.id), "shows the veto, which `rules reject` takes out")
        sample = self._facts.sample(refusal.parts) if self._pending else None
        for rule in (rule for rule in self._pending if sample and rule.rewrite != "keep"):
            if sample and matches(rule, sample, self._facts.features(refusal.parts)):
                return Step(("rules", "show", rule.id), "shows a pending candidate that would fuse it")
        return DISCOVER


def counted(ops: Iterable[str]) -> str:
    return " ".join(op if count == 1 else f"{op}*{count}" for op, count in Counter(ops).items())


def _why_opaque(node: Node) -> str:
    return f"no kernel runs {node.op}" if node.opaque.startswith("unknown op") else node.opaque


def _is_illegal(refusal: Refusal) -> bool:
    """A merge that a rule cannot fold or batch is legal all the same. That rule is just about other ones."""
    rewrite = refusal.rule.rewrite if refusal.rule else ""
    return refusal.kind == "legality" and not (rewrite in NEEDS and NEEDS[rewrite][1] in refusal.reason)
