"""The phases that go before any edge is merged: attention, and folds into convolutions."""

from __future__ import annotations

from dataclasses import replace

from opgraph.fusion.find_attention import attention_cores
from rule_export.planner.merge_loop import Draft
from rule_export.planner.plan import Refusal, nodes_of
from rule_export.planner.policy import Offer


def merge_attention(draft: Draft) -> None:
    """It is judged against the best that could be had without it: one kernel between the matmuls."""
    for core in attention_cores(draft.facts.graph):
        nodes = draft.planner.nodes_with(core.nodes)
        if len(draft.planner.groups(nodes)) == len(nodes):
            between = tuple(at for at in nodes if at not in (core.scores, core.mix))
            parts = ((core.scores,), between, (core.mix,))
            # A veto may also speak for two of the ops between.
            veto = draft.policy.veto(draft.facts, tuple((at,) for at in nodes))
            if refusal := veto or draft.propose(parts):
                draft.refusals.append(replace(refusal, parts=parts))


def fold_convs(draft: Draft) -> None:
    """The policy's own matches that fold, and then merges that do, an op at a time."""
    graph, planner = draft.facts.graph, draft.planner
    verdicts = (
        draft.on_match(tuple((at,) for at in nodes)) for nodes in draft.policy.matches(draft.facts, "fold")
    )
    for offer in sorted(verdict for verdict in verdicts if isinstance(verdict, Offer)):
        if tuple(sorted(planner.groups(nodes_of(offer.parts)))) == offer.parts:
            _take_fold(draft, offer)
    for at in graph.working_nodes:
        while graph.nodes[at].kind == "conv" and _fold_next(draft, at):
            pass


def _fold_next(draft: Draft, conv: int) -> bool:
    readers = draft.planner.consumers(conv)
    if len(readers) != 1 or any(draft.facts.graph.nodes[at].kind != "pointwise" for at in readers[0]):
        return False
    parts = (draft.planner.group_of(conv), readers[0])
    if not ((features := draft.facts.features(parts)) and features["foldable"]):
        return False
    verdict = draft.on_merge(parts)
    if isinstance(verdict, Refusal):
        draft.refusals.append(verdict)
        return False
    return _take_fold(draft, verdict)


def _take_fold(draft: Draft, offer: Offer) -> bool:
    """An offer to fuse the same ops waits for its phase, when its epilogue will have formed."""
    if offer.rewrite != "fold" or draft.why_not(nodes_of(offer.parts), "fold"):
        return False
    draft.take(offer)
    return True
