"""The order in which the rules that name classes are asked.

Where an op could go to either of two neighbours, the earlier stage gets it. Within a stage, offers go
by priority and gain.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cache, partial

from featurize.group_class import PLAIN
from opgraph.fusion.find_attention import attention_cores
from opgraph.graph import Graph
from opgraph.ops.kinds import CONTRACTIONS, VENDORED
from rule_export.language.ast import MergePattern
from rule_export.match.rule_match import tensors_read
from rule_export.planner.merge_loop import Draft, nodes_of
from rule_export.planner.plan import Refusal
from rule_export.planner.rule_policy import Judge, Offer, Parts
from rule_export.planner.siblings import batch_matmuls


class Stage(IntEnum):
    """A stage also makes the merges of earlier stages that have become possible."""

    BAGS = 0
    """A sum of gathered rows saves more than whatever else could take the sum."""
    TAILS = 1
    """Our matmul must beat the vendor's and a whole fused tail, so the tail forms first."""
    REDUCTIONS = 2
    """Arithmetic hides behind a layout op's moves, and not in a reduction, which has enough of its own."""
    FORKS = 3
    """Merges of tails over a value that must be written anyway, for another reader.

    They save only a read. Made early, they would tie up ops that can save a write too, or fill a kernel.
    """
    ATTENTION = 4
    """It copies its operands into tiles anyway, so a transpose costs it less than the matmul before."""
    EPILOGUES = 5
    LEFT_TAILS = 6
    """Reductions of what a matmul, conv, window or gather could have taken as its epilogue.

    There a tail saves a write and a read. In the reduction it saves no more, and only the read if it forks.
    """
    BATCHES = 7
    PROLOGUES = 8
    """Last, so that what several matmuls read joins their batch, and not one of them."""


_PLAIN_STAGES = (Stage.TAILS, Stage.REDUCTIONS, Stage.FORKS)


@dataclass(frozen=True)
class _Tails:
    """Pointwise and layout ops that a reduction gets only once an epilogue has been asked.

    The vendor's op is not given up for a tail that a reduction would take for nothing. So these follow
    an op that a rule takes over anyway, or they fork and follow a conv or window.
    """

    forking: set[int]
    straight: set[int]
    """No value on the way to them is read elsewhere."""


def merge_in_stages(draft: Draft) -> None:
    """Attention and folds go first, since any other merge could take one of their ops away."""
    _merge_attention(draft)
    _fold(draft)
    all_plain = all(node.kind in (*PLAIN, "view", "opaque") for node in draft.judge.graph.nodes)
    tails = _left_tails(draft.judge)
    for stage in _PLAIN_STAGES if all_plain else Stage:
        if stage == Stage.BATCHES:
            batch_matmuls(draft)
        draft.merge_to_fixpoint(partial(_is_due, draft.judge, tails, stage))


def _is_due(judge: Judge, tails: _Tails, stage: Stage, parts: Parts) -> bool:
    merge = judge.pattern(parts)
    if not isinstance(merge, MergePattern) or _stage_of(merge) > stage:
        return False
    if stage >= Stage.LEFT_TAILS or _stage_of(merge) not in _PLAIN_STAGES:
        return True
    forks = _forks(judge.graph, parts)
    is_tail = merge.first != "reduce" and not (tails.forking if forks else tails.straight).isdisjoint(
        parts[0]
    )
    if is_tail and merge.second == "reduce":
        return False
    return stage >= Stage.FORKS or not forks


def _forks(graph: Graph, parts: Parts) -> bool:
    """Whether a value that passes between the two parts is read elsewhere too."""
    members = set(nodes_of(parts))
    edges = (value for value in tensors_read(graph, parts[1]) if graph.producer.get(value) in parts[0])
    return any(value in graph.stored_outputs or not graph.readers[value] <= members for value in edges)


def _left_tails(judge: Judge) -> _Tails:
    graph = judge.graph
    heads = [at for at, node in enumerate(graph.nodes) if node.kind in VENDORED]
    ours = {at for at in heads if isinstance(judge.best(judge.matches.get((at,), ()), ((at,),)), Offer)}
    bound = {at for at in heads if graph.nodes[at].kind in ("conv", "window")}
    return _Tails(_tails_of(graph, ours | bound, forking=True), _tails_of(graph, ours, forking=False))


def _tails_of(graph: Graph, heads: set[int], forking: bool) -> set[int]:
    def is_passed_on(value: str) -> bool:
        return forking or (value not in graph.stored_outputs and len(graph.readers[value]) == 1)

    reached = set(heads)
    for at in graph.working_nodes if heads else ():
        if graph.nodes[at].kind in ("pointwise", "layout") and any(
            graph.producer.get(value) in reached and is_passed_on(value)
            for value in tensors_read(graph, [at])
        ):
            reached.add(at)
    return reached - heads


@cache
def _stage_of(merge: MergePattern) -> Stage:
    if merge == MergePattern("gather", "reduce"):
        return Stage.BAGS
    if merge.first in PLAIN and merge.second in PLAIN:
        return Stage.REDUCTIONS if "reduce" in (merge.first, merge.second) else Stage.TAILS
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
