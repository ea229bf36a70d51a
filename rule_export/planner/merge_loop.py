"""A plan in the making, and the loop that makes a policy's merges on it to a fixpoint."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

from opgraph.fusion.group import Group, cut
from opgraph.fusion.legality import why_illegal, why_too_wide
from opgraph.fusion.partition import Planner
from rule_export.planner.facts import Facts
from rule_export.planner.plan import Nodes, Parts, PlannedGroup, Refusal, nodes_of
from rule_export.planner.policy import Offer, Policy

_MAX_EAGER_PAIRS = 16
"""A group with more neighbours is not judged against them all again after each merge."""


class Draft:
    """Groups, each with the offers that formed it."""

    def __init__(
        self, facts: Facts, policy: Policy, buildable: Callable[[Group], bool] = lambda group: True
    ) -> None:
        self.facts, self.policy = facts, policy
        self._limits, self._buildable = facts.limits, buildable
        self.verdicts: dict[Parts, Offer | Refusal] = {}
        """All that the policy has said of merges."""
        self.suspects: Collection[int] = ()
        """`buildable` is asked at each merge that touches one of these nodes."""
        self.restart()

    def restart(self) -> None:
        """Undoes every merge."""
        self.planner = Planner(self.facts.graph)
        self._taken: dict[Nodes, list[Offer]] = {}
        self._judged: set[Parts] = set()
        self.refusals: list[Refusal] = []
        """Of what no edge between the final groups would show: attention, folds, matches and siblings."""

    def on_merge(self, parts: Parts) -> Offer | Refusal:
        if parts not in self.verdicts:
            self.verdicts[parts] = self.policy.veto(self.facts, parts) or self.policy.merge(self.facts, parts)
        return self.verdicts[parts]

    def on_match(self, parts: Parts) -> Offer | Refusal:
        return self.policy.veto(self.facts, parts) or self.policy.match(self.facts, parts)

    def why_not(self, nodes: Collection[int], rewrite: str = "fuse") -> str:
        """Why the groups that hold `nodes` cannot become one, or "" if they can."""
        if reason := why_illegal(self.planner, nodes, self._limits):
            return reason
        if rewrite != "fold" and not self._builds(self.planner.nodes_with(nodes)):
            return "no kernel can be generated for it"
        return ""

    def can_stand_alone(self, nodes: Nodes) -> bool:
        """Whether they could be one kernel, without the rest of their groups."""
        return not self.facts.why_illegal(nodes) and self._builds(nodes)

    def could_fit(self, nodes: Nodes) -> bool:
        """Legality would refuse the others too, but only after their features had been worked out."""
        return len(nodes) <= self._limits.max_ops and not why_too_wide(self.facts.graph, nodes, self._limits)

    def take(self, offer: Offer) -> Nodes:
        """Merge the groups that hold the offer's nodes. The caller has asked `why_not`."""
        nodes = nodes_of(offer.parts)
        earlier = [taken for group in self.planner.groups(nodes) for taken in self._taken.pop(group, [])]
        merged = self.planner.merge(nodes)
        self._taken[merged] = [*earlier, offer]
        return merged

    def regroup(self, pieces: Mapping[Nodes, list[Offer]]) -> None:
        """Whole groups become `pieces`, given in run order. The caller has asked `why_not` of their union."""
        nodes = nodes_of(tuple(pieces))
        for group in self.planner.groups(nodes):
            self._taken.pop(group, None)
        self.planner.merge(nodes)
        self.planner.split(list(pieces))
        self._taken |= pieces
        self._judged.clear()

    def propose(self, parts: Parts) -> Refusal | None:
        """Merge whole groups if they may be and the policy wants it, or else say why not."""
        verdict = self.on_merge(parts)
        if reason := self.why_not(nodes_of(parts)):
            return Refusal(parts, "legality", reason, verdict.rule)
        if isinstance(verdict, Refusal):
            return verdict
        self.take(verdict)
        return None

    def offers_in(self, group: Nodes) -> list[Offer]:
        return self._taken.get(group, [])

    def planned_groups(self) -> tuple[PlannedGroup, ...]:
        return tuple(
            PlannedGroup(
                group,
                tuple({offer.rule.id: offer.rule for offer in offers if offer.rule}.values()),
                sum(offer.gain_us for offer in offers),
                _rewrite_after(offers),
                tuple(offer.parts for offer in offers),
            )
            for group in self.planner.groups()
            if (offers := self.offers_in(group))
        )

    def pairs_around(self, group: Nodes) -> list[Parts]:
        """The group with each fusable producer and consumer, in run order."""
        nodes = self.facts.graph.nodes
        if nodes[group[0]].opaque:
            return []
        before = [(other, group) for other in self.planner.producers(group[0]) if not nodes[other[0]].opaque]
        return [*before, *self._pairs_from(group)]

    def pairs(self) -> Iterator[Parts]:
        """Each fusable producer and consumer, once."""
        nodes = self.facts.graph.nodes
        groups = (group for group in self.planner.groups() if not nodes[group[0]].opaque)
        return (pair for group in groups for pair in self._pairs_from(group))

    def merge_to_fixpoint(self, is_due: Callable[[Parts], bool] = lambda parts: True) -> None:
        """Ends, since a pair of groups is judged once and each merge leaves one group fewer."""
        queue = self._offers(self.pairs(), is_due)
        while queue:
            heapq.heapify(queue)
            changed = []
            while queue:
                offer = self._refreshed(heapq.heappop(queue), queue, is_due)
                if offer is None or self.why_not(nodes_of(offer.parts), offer.rewrite):
                    continue
                merged = self.take(offer)
                if self.planner.degree(merged[0]) > _MAX_EAGER_PAIRS:
                    changed.append(merged[0])
                    continue
                for new in self._offers(self.pairs_around(merged), is_due):
                    heapq.heappush(queue, new)
            around = (pair for group in self.planner.groups(changed) for pair in self.pairs_around(group))
            queue = self._offers(around, is_due)

    def _pairs_from(self, group: Nodes) -> list[Parts]:
        nodes = self.facts.graph.nodes
        return [(group, other) for other in self.planner.consumers(group[0]) if not nodes[other[0]].opaque]

    def _refreshed(self, offer: Offer, queue: list[Offer], is_due: Callable[[Parts], bool]) -> Offer | None:
        """The offer for its groups as they now are. If that has lost precedence, it queues again."""
        parts = tuple(self.planner.groups(part[0] for part in offer.parts))
        if sorted(parts) == sorted(offer.parts):
            return offer
        for new in self._offers([parts] if len(parts) == 2 else [], is_due):
            if new.precedence <= offer.precedence:
                return new
            heapq.heappush(queue, new)
        return None

    def _offers(self, pairs: Iterable[Parts], is_due: Callable[[Parts], bool]) -> list[Offer]:
        offers = []
        for parts in pairs:
            if parts not in self._judged and self.could_fit(parts[0] + parts[1]) and is_due(parts):
                self._judged.add(parts)
                offers.append(self.on_merge(parts))
        return [offer for offer in offers if isinstance(offer, Offer)]

    def _builds(self, nodes: Nodes) -> bool:
        in_doubt = any(at in self.suspects for at in nodes)
        return not in_doubt or self._buildable(cut(self.facts.graph, nodes).group)


def _rewrite_after(offers: Sequence[Offer]) -> str:
    """A fold that goes on to take other ops is a kernel like any other."""
    if offers[-1].rewrite == "fold":
        return "fold"
    return "batch" if any(offer.rewrite == "batch" for offer in offers) else "fuse"
