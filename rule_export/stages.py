"""The order in which the rules that name classes are asked.

Where an op could go to either of two neighbours, the earlier stage gets it. Within a stage, offers go
by priority and gain.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from enum import IntEnum
from functools import partial

from featurize.classes import CONTRACTIONS, PLAIN
from opgraph.attention import attention_cores
from opgraph.families import producers_of
from opgraph.graph import Graph
from rule_export.judge import Judge, Offer, Parts
from rule_export.matching import tensors_read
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
    LEFT_TAILS = 4
    """Reductions of a conv's or window's tail that must be written anyway.

    In the reduction it would save a read, and in the epilogue a write too, which counts where the
    kernel is bound by memory.
    """
    BATCHES = 5
    PROLOGUES = 6
    """Last, so that what several matmuls read joins their batch, and not one of them."""


def merge_in_stages(draft: Draft) -> None:
    """Attention and folds go first, since any other merge could take one of their ops away."""
    _merge_attention(draft)
    _fold(draft)
    all_plain = all(node.kind in (*PLAIN, "view", "opaque") for node in draft.judge.graph.nodes)
    window_tails = _window_tails(draft.judge.graph)
    for stage in [Stage.TAILS] if all_plain else Stage:
        if stage == Stage.BATCHES:
            batch_matmuls(draft)
        draft.merge_to_fixpoint(partial(_is_due, draft.judge, window_tails, stage))


def _is_due(judge: Judge, window_tails: Collection[int], stage: Stage, parts: Parts) -> bool:
    merge = judge.pattern(parts)
    if not isinstance(merge, MergePattern) or _stage_of(merge) > stage:
        return False
    if (
        stage >= Stage.LEFT_TAILS
        or merge.second != "reduce"
        or any(at not in window_tails for at in parts[0])
    ):
        return True
    graph, members = judge.graph, set(nodes_of(parts))
    edges = (value for value in tensors_read(graph, parts[1]) if graph.producer.get(value) in parts[0])
    return all(value not in graph.stored_outputs and graph.readers[value] <= members for value in edges)


def _window_tails(graph: Graph) -> set[int]:
    """The pointwise and layout ops that only such ops separate from a conv or window before them."""
    heads = {at for at, node in enumerate(graph.nodes) if node.kind in ("conv", "window")}
    reached = set(heads)
    for at in graph.working_nodes if heads else ():
        if graph.nodes[at].kind in ("pointwise", "layout") and not reached.isdisjoint(
            producers_of(graph, at)
        ):
            reached.add(at)
    return reached - heads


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
            parts = ((core.scores,), between, (core.mix,))
            # A veto may also speak for two of the ops between.
            veto = draft.judge.veto(tuple((at,) for at in nodes))
            if refusal := veto or draft.propose(parts):
                draft.refusals.append(replace(refusal, parts=parts))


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
