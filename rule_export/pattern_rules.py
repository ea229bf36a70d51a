"""Applies the rules that name ops, on top of the plan that the merge rules gave."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import combinations

from rule_export.judge import Offer, Parts
from rule_export.merging import Draft, nodes_of
from rule_export.plans import Nodes, Refusal

_CLEARLY_LARGER = 1.25
"""How many times the gain of the merges that it undoes a pattern must bring."""


def plan_with_patterns(new_draft: Callable[[], Draft]) -> tuple[Draft, list[Refusal]]:
    """Merge rules, then patterns, then merge rules again, then takeovers. Also what patterns were refused.

    A match joins whole the groups that hold its ops, so nothing that was won is lost. Where it
    cannot, it is in conflict with the merges that formed them. If it wins, planning starts
    again with the match in place.
    """
    draft = new_draft()
    draft.merge_to_fixpoint()
    offers, refusals = _judge_matches(draft)
    lost, winners = _join(draft, offers, undoable=new_draft() if offers else None)
    if winners:
        draft = new_draft()
        lost, _ = _join(draft, winners)
        draft.merge_to_fixpoint()
        lost += _join(draft, [offer for offer in offers if offer not in winners], claimed=winners)[0]
    if offers:
        draft.merge_to_fixpoint()
    return draft, [*refusals, *lost, *_take_over(draft)]


def _judge_matches(draft: Draft) -> tuple[list[Offer], list[Refusal]]:
    verdicts = []
    for nodes, rules in draft.judge.matches.items():
        parts = tuple(tuple(at for at in group if at in nodes) for group in draft.planner.groups(nodes))
        if len(parts) > 1:
            verdicts.append(_veto(draft, parts) or draft.judge.best(rules, parts))
    offers = sorted(verdict for verdict in verdicts if isinstance(verdict, Offer))
    return offers, [verdict for verdict in verdicts if isinstance(verdict, Refusal)]


def _veto(draft: Draft, parts: Parts) -> Refusal | None:
    vetoes = (draft.judge.veto(pair) for pair in combinations(parts, 2))
    return next((replace(veto, parts=parts) for veto in vetoes if veto), None)


def _join(
    draft: Draft, offers: Sequence[Offer], undoable: Draft | None = None, claimed: Sequence[Offer] = ()
) -> tuple[list[Refusal], list[Offer]]:
    """Take the offers in turn. Gives the refusals, and the offers that are worth undoing merges for.

    `undoable` is a draft in which nothing has merged; without one, no merge is undone.
    """
    owners = {at: offer.rule for offer in claimed for at in nodes_of(offer.parts)}
    refusals, winners = [], []
    for offer in offers:
        nodes = nodes_of(offer.parts)
        if len(groups := tuple(draft.planner.groups(nodes))) == 1:
            continue
        if owner := next((owners[at] for at in nodes if at in owners), None):
            refusals.append(
                Refusal(groups, "conflict", f"{owner.name!r} took one of its ops first", offer.rule)
            )
            continue
        refusal = _why_not_joined(draft, offer, groups)
        if refusal is None:
            draft.take(offer)
        elif refusal.kind == "veto" or undoable is None or undoable.why_not(nodes):
            refusals.append(refusal)
            continue
        elif _outweighs(offer, [taken for group in groups for taken in draft.offers_in(group)]):
            winners.append(offer)
        else:
            reason = (
                f"it would undo merges that are worth about as much or more, since with them {refusal.reason}"
            )
            refusals.append(Refusal(groups, "conflict", reason, offer.rule))
            continue
        owners.update(dict.fromkeys(nodes, offer.rule))
    return refusals, winners


def _why_not_joined(draft: Draft, offer: Offer, groups: Parts) -> Refusal | None:
    if reason := draft.why_not(nodes_of(groups)):
        return Refusal(groups, "legality", reason, offer.rule)
    if nodes_of(groups) == nodes_of(offer.parts):
        return None
    if veto := _veto(draft, groups):
        return veto
    own, joined = draft.judge.features(offer.parts), draft.judge.features(groups)
    if own and joined and float(joined["recompute"]) <= float(own["recompute"]):
        return None
    return Refusal(groups, "conflict", "it would recompute ops that its pattern does not name", offer.rule)


def _outweighs(offer: Offer, undone: Sequence[Offer]) -> bool:
    """Gain decides where both sides were measured, and otherwise priority. In doubt nothing changes."""
    if all(side.rule.evidence for side in (offer, *undone)):
        return offer.gain_us > _CLEARLY_LARGER * sum(taken.gain_us for taken in undone)
    return all(offer.precedence < taken.precedence for taken in undone)


def _take_over(draft: Draft) -> list[Refusal]:
    refusals = []
    for nodes, rules in draft.judge.matches.items():
        if len(nodes) == 1 and draft.planner.group_of(nodes[0]) == nodes:
            parts: tuple[Nodes] = (nodes,)
            verdict = draft.judge.veto(parts) or draft.judge.best(rules, parts)
            if isinstance(verdict, Refusal):
                refusals.append(verdict)
            elif reason := draft.why_not(nodes):
                refusals.append(Refusal(parts, "legality", reason, verdict.rule))
            else:
                draft.take(verdict)
    return refusals
