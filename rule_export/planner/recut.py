"""Asks where to cut, for the plans that merging cannot reach.

A merge is judged once, on the groups as they were then. So an op may go to the worse of two neighbours, a
kernel may outgrow what pays, and three groups may stay apart that pay only together. Here a few groups in a
row become one, which is then cut wherever the policy would not merge the two sides.

Doing so from the largest legal groups, in place of merging, made the zoo's plans slower: among so many cuts
the rules nearly always refuse one wrongly.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain, islice, product

from opgraph.fusion.families import connected_parts
from opgraph.graph import Graph
from opgraph.ops.kinds import CONTRACTIONS
from rule_export.language.ast import MergePattern
from rule_export.planner.merge_loop import Draft
from rule_export.planner.plan import Nodes, Parts, nodes_of
from rule_export.planner.policy import Offer

_MAX_ROWS = 8
"""That are tried around one group."""
_MAX_PIECES = 3
"""That one group is cut into. Rules that want more contradict the merges that they made, which then stay."""


def recut_groups(draft: Draft) -> None:
    """Each group alone, then with a consumer, and then between a producer and a consumer."""
    has_changed = False
    for at, *_ in sorted(draft.planner.groups()):
        rows = islice(_rows_around(draft, draft.planner.group_of(at)), _MAX_ROWS)
        has_changed |= any(_recut(draft, row) for row in rows)
    if has_changed:  # A piece may now join another neighbour.
        draft.merge_to_fixpoint()


def _rows_around(draft: Draft, group: Nodes) -> Iterator[Parts]:
    if _is_open(draft, group):
        before, after = (
            [other for other in side(group[0]) if _is_open(draft, other)]
            for side in (draft.planner.producers, draft.planner.consumers)
        )
        yield from chain([(group,)], product([group], after), product(before, [group], after))


def _is_open(draft: Draft, group: Nodes) -> bool:
    """A pattern's match stays whole, and the order of the phases has settled what a matmul or conv gets."""
    nodes = draft.facts.graph.nodes
    if any(nodes[at].opaque or nodes[at].kind in CONTRACTIONS for at in group):
        return False
    return all(offer is draft.verdicts.get(offer.parts) for offer in draft.offers_in(group))


def _recut(draft: Draft, row: Parts) -> bool:
    """Several groups change only for as few kernels that move fewer bytes."""
    whole, is_one = nodes_of(row), len(row) == 1
    if len(whole) < 3 or not (is_one or (draft.could_fit(whole) and not draft.why_not(whole))):
        return False
    pieces = _pieces(draft, whole, _MAX_PIECES if is_one else len(row))
    if pieces in ((), row) or not (is_one or _cost_bytes(draft, pieces) < _cost_bytes(draft, row)):
        return False
    offers = {piece: _offers_for(draft, piece) for piece in pieces}
    if not all(offers[piece] and draft.can_stand_alone(piece) for piece in pieces if len(piece) > 1):
        return False
    draft.regroup(offers)
    return True


def _pieces(draft: Draft, whole: Nodes, most: int) -> Parts:
    """In run order, with the cheapest of the refused cuts made first. None if that takes over `most`."""
    done: list[Nodes] = []
    left = [whole]
    while left and len(done) + len(left) <= most:
        piece = left.pop(0)
        if refused := [parts for parts in _cuts(draft.facts.graph, piece) if _is_refused(draft, parts)]:
            left[:0] = min(refused, key=lambda parts: _cost_bytes(draft, parts))
        else:
            done.append(piece)
    return () if left else tuple(done)


def _cuts(graph: Graph, nodes: Nodes) -> Iterator[Parts]:
    """Each op with all that it depends on, against the rest if edges join that."""
    heads: dict[int, set[int]] = {}
    for at in nodes:
        heads[at] = {at}.union(*(heads.get(before, ()) for before in graph.predecessors[at]))
        rest = tuple(other for other in nodes if other not in heads[at])
        if len(connected_parts(graph, rest)) == 1:
            yield tuple(sorted(heads[at])), rest


def _is_refused(draft: Draft, parts: Parts) -> bool:
    """A policy that has no rule for such a merge does not undo what its other rules made."""
    pattern = draft.facts.pattern(parts)
    has_a_say = isinstance(pattern, MergePattern) and draft.policy.considers(pattern)
    is_new = len(draft.planner.groups(nodes_of(parts))) > 1
    return (has_a_say or is_new) and not isinstance(draft.on_merge(parts), Offer)


def _cost_bytes(draft: Draft, parts: Parts) -> float:
    """What they move beyond one kernel that held them all."""
    features = draft.facts.features(parts) if len(parts) > 1 else None
    return float(features["bytes_saved"]) if features else 0


def _offers_for(draft: Draft, piece: Nodes) -> list[Offer]:
    """Merges that the policy wants and that end in the piece."""
    for parts in _cuts(draft.facts.graph, piece):
        if isinstance(offer := draft.on_merge(parts), Offer):
            return [*_offers_for(draft, parts[0]), *_offers_for(draft, parts[1]), offer]
    return []
