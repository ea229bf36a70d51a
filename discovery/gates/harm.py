"""Whether some changed places do harm, and how to say so."""

from __future__ import annotations

import textwrap
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from discovery.gates.plan_diff import Change, Model, Place
from discovery.gates.timer import Effect, Timer
from rule_export.language.ast import Rule

MODEL_NOISE = 0.02
"""Two timings of a whole model differ by about this share."""
CLEAR_LOSS = 0.25
"""Places that together get slower by this share have not just met in an unlucky order."""

_OPS_CHARS = 60

Effects = Mapping[Change, Effect]


@dataclass(frozen=True)
class Harm:
    lost_us: float
    reason: str


def harm_of(
    places: Sequence[Place], rules: Collection[Rule], timer: Timer, over_starter: bool = False
) -> Harm | None:
    """Whatever looks harmful is timed again before it counts.

    Over the starter rules a sound rule only reorders merges, which may cost a little. There it takes both
    a slower model and a clear loss. Otherwise either will do.
    """
    changes, harms = [place.change for place in places], []
    for confirmed in (False, True):
        effects = timer.effects(changes, confirmed)
        harms = list(_slower_models(places, effects, timer, over_starter))
        if not (harms or over_starter):
            harms = list(_slower_matches(places, rules, effects))
        if not harms:
            return None
    return max(harms, key=lambda harm: harm.lost_us)


def wrong_results(places: Sequence[Place], effects: Effects) -> str:
    for place in places:
        if why := effects[place.change].wrong:
            return f"wrong results on {ops_of(place.change)}{_in(place)}: {why}"
    return ""


def loss_of(places: Sequence[Place], effects: Effects) -> tuple[float, float]:
    """The time that they lose together, and the time that they took before."""
    found = [effects[place.change] for place in places]
    return -sum(effect.saved_us for effect in found), sum(effect.before_us for effect in found)


def ops_of(change: Change) -> str:
    group = change.group
    ops = textwrap.shorten(" ".join(group.nodes[at].op for at in group.working_nodes), _OPS_CHARS)
    return f"{ops} of shape {list(group.types[group.outputs[-1]].shape)}"


def _slower_models(
    places: Sequence[Place], effects: Effects, timer: Timer, over_starter: bool
) -> Iterator[Harm]:
    by_model: defaultdict[Model | None, list[Place]] = defaultdict(list)
    for place in places:
        by_model[place.model].append(place)
    for model, found in by_model.items():
        lost_us, changed_us = loss_of(found, effects)
        if model and lost_us > (CLEAR_LOSS if over_starter else MODEL_NOISE) * changed_us:
            share = lost_us / max(timer.model_us(model), changed_us)
            if share > MODEL_NOISE:
                than = " than under the starter rules" * over_starter
                worst = _worst(found, effects, with_model=False)
                yield Harm(lost_us, f"{model.name} gets {share:.1%} slower{than}, most of all in {worst}")


def _slower_matches(places: Sequence[Place], rules: Collection[Rule], effects: Effects) -> Iterator[Harm]:
    ids = {rule.id for rule in rules}
    matched = [place for place in places if place.rules & ids]
    lost_us, changed_us = loss_of(matched, effects)
    if lost_us > CLEAR_LOSS * changed_us:
        worst = _worst(matched, effects, with_model=True)
        yield Harm(lost_us, f"its matches get {lost_us / changed_us:.0%} slower in sum, most of all {worst}")


def _worst(places: Sequence[Place], effects: Effects, with_model: bool) -> str:
    counts = Counter(place.change for place in places)
    place = min(places, key=lambda each: counts[each.change] * effects[each.change].saved_us)
    effect = effects[place.change]
    times = f"{effect.before_us:,.1f} us to {effect.before_us - effect.saved_us:,.1f} us"
    return f"{ops_of(place.change)}{_in(place) * with_model}, which goes from {times}"


def _in(place: Place) -> str:
    return f" in {place.model.name}" if place.model else ""
