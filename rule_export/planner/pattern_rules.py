"""Applies the rules that name ops, on top of the plan that the merge rules gave."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from rule_export.planner.merge_loop import Draft, nodes_of
from rule_export.planner.merge_order import merge_in_stages
from rule_export.planner.plan import Nodes, Refusal
from rule_export.planner.rule_policy import Offer, Parts, outweighs
from rule_export.planner.siblings import merge_horizontally


def plan_with_patterns(new_draft: Callable[[], Draft]) -> tuple[Draft, list[Refusal]]:
    """Merge rules, patterns, merge rules again, horizontal merges and takeovers. Also what was refused.

    A match joins whole the groups that hold its ops, so nothing that was won is lost. Where it
    cannot, it is in conflict with the merges that formed them. If it wins, planning starts
    again with the match in place.
    """
    draft = new_draft()
    merge_in_stages(draft)
    offers, refusals = _judge_matches(draft)
    lost, winners = _join(draft, offers, undoable=new_draft() if offers else None)
    if winners:
        draft = new_draft()
        lost, _ = _join(draft, winners)
        merge_in_stages(draft)
        won = {offer.parts for offer in winners}
        lost += _join(draft, [offer for offer in offers if offer.parts not in won], claimed=winners)[0]
    if offers:
        draft.merge_to_fixpoint()
    merge_horizontally(draft)
    return draft, [*draft.refusals, *refusals, *lost, *_take_over(draft)]


def _judge_matches(draft: Draft) -> tuple[list[Offer], list[Refusal]]:
    verdicts = []
    for nodes, rules in draft.judge.matches.items():
        parts = tuple(tuple(at for at in group if at in nodes) for group in draft.planner.groups(nodes))
        if len(parts) > 1:
            verdicts.append(draft.judge.veto(parts) or draft.judge.best(rules, parts))
    offers = sorted(verdict for verdict in verdicts if isinstance(verdict, Offer))
    return offers, [verdict for verdict in verdicts if isinstance(verdict, Refusal)]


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
        elif refusal.kind == "veto" or undoable is None or undoable.why_not(nodes, offer.rule.rewrite):
            refusals.append(refusal)
            continue
        elif outweighs(offer, [taken for group in groups for taken in draft.offers_in(group)]):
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
    if reason := draft.why_not(nodes_of(groups), offer.rule.rewrite):
        return Refusal(groups, "legality", reason, offer.rule)
    if nodes_of(groups) == nodes_of(offer.parts):
        return None
    if veto := draft.judge.veto(groups):
        return veto
    own, joined = draft.judge.features(offer.parts), draft.judge.features(groups)
    if offer.rule.rewrite == "fold" and not (joined and joined["foldable"]):
        return Refusal(groups, "conflict", "it would hold ops that do not fold", offer.rule)
    if own and joined and float(joined["recompute"]) <= float(own["recompute"]):
        return None
    return Refusal(groups, "conflict", "it would recompute ops that its pattern does not name", offer.rule)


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
