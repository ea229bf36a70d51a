"""The phases for a policy's own matches, such as those of rules that name ops, on top of the merges."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import copy

from rule_export.planner.merge_loop import Draft
from rule_export.planner.plan import Parts, Refusal, nodes_of
from rule_export.planner.policy import Offer, outweighs


def join_matches(draft: Draft, merge: Callable[[Draft], None]) -> None:
    """A match joins whole the groups that hold its ops, so nothing that was won is lost.

    Where it cannot, it is in conflict with the merges that formed them. If it wins, the draft starts again
    with the match in place, and `merge` makes the merges anew.
    """
    offers, refusals = _verdicts(draft)
    unmerged = copy(draft)
    if offers:
        unmerged.restart()
    lost, winners = _join(draft, offers, undoable=unmerged)
    if winners:
        draft.restart()
        lost, _ = _join(draft, winners)
        merge(draft)
        won = {offer.parts for offer in winners}
        lost += _join(draft, [offer for offer in offers if offer.parts not in won], claimed=winners)[0]
    if offers:
        draft.merge_to_fixpoint()
    draft.refusals += [*refusals, *lost]


def replace_single_ops(draft: Draft) -> None:
    """Ops that are still alone. Every other op stays with the runtime."""
    for nodes in draft.policy.matches(draft.facts):
        if len(nodes) == 1 and draft.planner.group_of(nodes[0]) == nodes:
            verdict = draft.on_match((nodes,))
            if isinstance(verdict, Refusal):
                draft.refusals.append(verdict)
            elif reason := draft.why_not(nodes):
                draft.refusals.append(Refusal((nodes,), "legality", reason, verdict.rule))
            else:
                draft.take(verdict)


def _verdicts(draft: Draft) -> tuple[list[Offer], list[Refusal]]:
    verdicts = []
    for nodes in draft.policy.matches(draft.facts):
        parts = tuple(tuple(at for at in group if at in nodes) for group in draft.planner.groups(nodes))
        if len(parts) > 1:
            verdicts.append(draft.on_match(parts))
    offers = sorted(verdict for verdict in verdicts if isinstance(verdict, Offer))
    return offers, [verdict for verdict in verdicts if isinstance(verdict, Refusal)]


def _join(
    draft: Draft, offers: Sequence[Offer], undoable: Draft | None = None, claimed: Sequence[Offer] = ()
) -> tuple[list[Refusal], list[Offer]]:
    """Take the offers in turn. Gives the refusals, and the offers that are worth undoing merges for.

    `undoable` is a draft in which nothing has merged; without one, no merge is undone.
    """
    owners = {at: offer for offer in claimed for at in nodes_of(offer.parts)}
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
        elif refusal.kind == "veto" or undoable is None or undoable.why_not(nodes, offer.rewrite):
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
        owners.update(dict.fromkeys(nodes, offer))
    return refusals, winners


def _why_not_joined(draft: Draft, offer: Offer, groups: Parts) -> Refusal | None:
    if reason := draft.why_not(nodes_of(groups), offer.rewrite):
        return Refusal(groups, "legality", reason, offer.rule)
    if nodes_of(groups) == nodes_of(offer.parts):
        return None
    if veto := draft.policy.veto(draft.facts, groups):
        return veto
    own, joined = draft.facts.features(offer.parts), draft.facts.features(groups)
    if offer.rewrite == "fold" and not (joined and joined["foldable"]):
        return Refusal(groups, "conflict", "it would hold ops that do not fold", offer.rule)
    if own and joined and float(joined["recompute"]) <= float(own["recompute"]):
        return None
    return Refusal(groups, "conflict", "it would recompute ops that its pattern does not name", offer.rule)
