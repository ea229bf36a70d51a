"""The order in which the rules that name classes are asked.

Where an op could go to either of two neighbours, the earlier stage gets it. Within a stage, offers go
by priority and gain.
"""

from __future__ import annotations

from enum import IntEnum
from functools import partial

from featurize.classes import CONTRACTIONS, PLAIN
from opgraph.attention import attention_cores
from rule_export.judge import Judge, Offer, Parts
from rule_export.merging import Draft, nodes_of
from rule_export.plans import Refusal
from rule_export.rules import MergePattern
from rule_export.siblings import batch_matmuls


class Stage(IntEnum):
    """A stage also makes the merges of earlier stages that have become possible."""

    BAGS = 0
    """A sum of gathered rows saves more than whatever else could take the sum."""
    TAILS = 1
    """Our matmul must beat the vendor's and a whole fused tail, so the tail forms first."""
    ATTENTION = 2
    """It copies its operands into tiles anyway, so a transpose costs it less than the matmul before."""
    EPILOGUES = 3
    BATCHES = 4
    PROLOGUES = 5
    """Last, so that what several matmuls read joins their batch, and not one of them."""


def merge_in_stages(draft: Draft) -> None:
    """Attention and folds go first, since any other merge could take one of their ops away."""
    _merge_attention(draft)
    _fold(draft)
    all_plain = all(node.kind in (*PLAIN, "view", "opaque") for node in draft.judge.graph.nodes)
    for stage in [Stage.TAILS] if all_plain else Stage:
        if stage == Stage.BATCHES:
            batch_matmuls(draft)
        draft.merge_to_fixpoint(partial(_is_due, draft.judge, stage))


def _is_due(judge: Judge, stage: Stage, parts: Parts) -> bool:
    merge = judge.pattern(parts)
    return isinstance(merge, MergePattern) and _stage_of(merge) <= stage


def _stage_of(merge: MergePattern) -> Stage:
    if merge == MergePattern("gather", "reduce"):
        return Stage.BAGS
    if merge.first in PLAIN and merge.second in PLAIN:
        return Stage.TAILS
    if "attention" in (merge.first, merge.second):
        return Stage.ATTENTION
    if merge.siblings:
        return Stage.BATCHES
    return Stage.PROLOGUES if merge.second in CONTRACTIONS else Stage.EPILOGUES


def _merge_attention(draft: Draft) -> None:
    """It is judged against the best that could be had without it: one kernel between the matmuls."""
    for core in attention_cores(draft.judge.graph):
        nodes = draft.planner.nodes_with(core.nodes)
        if len(draft.planner.groups(nodes)) == len(nodes):
            between = tuple(at for at in nodes if at not in (core.scores, core.mix))
            if refusal := draft.propose(((core.scores,), between, (core.mix,))):
                draft.refusals.append(refusal)


def _fold(draft: Draft) -> None:
    """Pattern rules that fold, and then merge rules that do, an op at a time."""
    judge, planner = draft.judge, draft.planner
    proposed = [
        tuple((at,) for at in nodes)
        for nodes, rules in judge.matches.items()
        if any(rule.rewrite == "fold" for rule in rules)
    ]
    verdicts = (judge.veto(parts) or judge.best(judge.matches[nodes_of(parts)], parts) for parts in proposed)
    for offer in sorted(verdict for verdict in verdicts if isinstance(verdict, Offer)):
        if tuple(sorted(planner.groups(nodes_of(offer.parts)))) == offer.parts:
            _take_fold(draft, offer)
    for at in judge.graph.working_nodes:
        while judge.graph.nodes[at].kind == "conv" and _fold_next(draft, at):
            pass


def _fold_next(draft: Draft, conv: int) -> bool:
    readers = draft.planner.consumers(conv)
    if len(readers) != 1 or any(draft.judge.graph.nodes[at].kind != "pointwise" for at in readers[0]):
        return False
    parts = (draft.planner.group_of(conv), readers[0])
    if not ((features := draft.judge.features(parts)) and features["foldable"]):
        return False
    verdict = draft.judge.merge(parts)
    if isinstance(verdict, Refusal):
        draft.refusals.append(verdict)
        return False
    return _take_fold(draft, verdict)


def _take_fold(draft: Draft, offer: Offer) -> bool:
    """An offer to fuse the same ops waits for its stage, when its tail will have formed."""
    if offer.rule.rewrite != "fold" or draft.why_not(nodes_of(offer.parts), "fold"):
        return False
    draft.take(offer)
    return True
