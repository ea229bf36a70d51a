"""A page's facts in words, the same for MLflow and for the terminal."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from discovery.intervals import MIN_CASES, share_interval
from discovery.review.page.markdown import shortened
from discovery.review.page.model import Case, Page
from discovery.review.page.sentence import listing

Quote = Callable[[str], str]
"""Keeps a name as text."""

SAVED_METRIC = "saved_ms"
DISCOVERY = "★ discovery"

_MODELS, _OVERLAPS, _INPUTS, _NODES = 6, 3, 2, 6
_NAME_CHARS, _OPS_CHARS = 60, 70
_NEXT_TO_NONE = 0.05


def percent(share: float | None) -> str:
    return "n/a" if share is None else f"{share:.1%}"


def percent_of(share: float | None, cases: float) -> str:
    """With its 95% interval."""
    if share is None or cases < MIN_CASES:
        return "n/a"
    low, high = share_interval(share, cases)
    return f"{share:.1%} ({100 * low:.0f} to {100 * high:.0f})"


def decimal(number: float | None) -> str:
    return "n/a" if number is None else f"{number:.3f}"


def times(speedup: float | None) -> str:
    return "n/a" if speedup is None else f"{speedup:.2f}x"


def milliseconds(time_ms: float | None) -> str:
    return "n/a" if time_ms is None else f"{time_ms:,.0f} ms" if abs(time_ms) >= 100 else f"{time_ms:.3g} ms"


def already_in(compilers: Mapping[str, float]) -> str:
    """For a column: the compilers that make a rule's fusions. A tilde marks an imitation."""
    names = {f"~{name.removesuffix('-style')}" if "-" in name else name: x for name, x in compilers.items()}
    having = [name + f" {x:.0%}" * (x < 1 - _NEXT_TO_NONE) for name, x in names.items() if x > _NEXT_TO_NONE]
    return ", ".join(having) or (DISCOVERY if compilers else "")


def verdict_facts(page: Page, metrics: Mapping[str, float], quote: Quote, stress: Quote) -> dict[str, str]:
    """What a decision turns on: the gain, over what, and the worst loss."""
    found = {}
    if (saving := page.saving) and not saving.is_known:
        found["Gain"] = (
            f"Not known: it acts at {count(saving.places, 'place')}, but nothing like them was timed."
        )
    elif saving and SAVED_METRIC in metrics:
        places = count(saving.places, "place")
        source = f"of its {places}, {saving.timed_places:,} have a label"
        if not page.verdicts:
            source = f"its {places} are scaled from the labels of other devices"
        found["Gain"] = (
            f"about {stress(milliseconds(metrics[SAVED_METRIC]))} beyond what the library saves, summed "
            f"over {count(saving.planned_models, 'mined model')}, at one run each. "
        ) + (f"An estimate: {source}." if saving.places else "It takes no decision in their plans.")
    if "speedup" in metrics:
        counts = ", ".join(f"{page.verdicts.get(v, 0):,} {v}" for v in ("win", "tie", "loss"))
        labels = count(sum(page.verdicts.values()), "label")
        if "unseen_support" not in metrics:  # A run of 0.1.0 has the speedup of the unseen labels alone.
            labels = f"{metrics.get('support', 0):,.0f} unseen of {labels}"
        over = page.baseline.partition(":")[0]
        found["Speedup"] = f"{stress(times(metrics['speedup']))} over {over}, on {labels}: {counts}."
    found["Worst case"] = _worst_case(page, quote, stress)
    if page.against_default:
        found["Default"] = quote(page.against_default)
    if page.compilers:
        shares = ", ".join(f"{name} {share:.0%}" for name, share in page.compilers.items())
        verdict = f"none, so a {stress(DISCOVERY)}: " * (already_in(page.compilers) == DISCOVERY)
        found["Already in"] = f'{verdict}{shares} of its gain. "-style" is our imitation of their heuristics.'
    return found


def evidence_facts(page: Page, metrics: Mapping[str, float], quote: Quote) -> dict[str, str]:
    """Where the figures come from, and where the rule matches."""
    device = f" on {quote(page.device)}" * bool(page.device)
    found = {"Labels": f"None that was timed{device} matches it."}
    if matched := sum(page.verdicts.values()):
        found["Labels"] = (
            f"The figures, plots and example share one set: all labels timed{device}. It matches {matched:,}."
        )
    if unseen := metrics.get("unseen_support"):
        precision = percent_of(metrics.get("unseen_precision"), unseen)
        found["Unseen"] = (
            f"{unseen:,.0f} of those had no part in learning it: {page.judged_on}. On them the speedup is "
            f"{times(metrics.get('unseen_speedup'))}{f', and {precision} win' * (precision != 'n/a')}."
        )
    elif matched and "unseen_support" in metrics:
        found["Unseen"] = "None of those was held out, so they may flatter it."
    found["Baseline"] = f"{page.baseline[:1].upper()}{page.baseline[1:]}."
    if "peak_memory" in metrics:
        found["Baseline"] += f" Peak memory is {times(metrics['peak_memory'])} of that."
    if "op_by_op_speedup" in metrics:
        found["Baseline"] += f" Over one kernel for each op it is {times(metrics['op_by_op_speedup'])}."
    found["Models"] = _models(page, metrics, quote)
    if page.coverage_added is not None:
        # The metrics are rounded already, and a part that was rounded once could show as more than its whole.
        added = metrics.get("coverage_added", page.coverage_added)
        found["Coverage"] = (
            f"{percent(metrics.get('coverage'))} in all. It adds {percent(added)} "
            "to the approved rules and the better candidates."
        )
        overlaps = [
            f"{_name(o.name, quote)} ({o.id[:6]}{', approved' * o.approved}) on {o.share:.0%}"
            for o in page.overlaps
        ]
        found["Overlaps"] = f"{_some(overlaps, _OVERLAPS)} of its matches." if overlaps else "None."
        if overlaps[_OVERLAPS:]:
            found["Overlaps"] = f"{', '.join(overlaps[:_OVERLAPS])} of its matches; {len(overlaps)} in all."
    if page.resources:
        listed = ", ".join(f"{key} {value:,.10g}" for key, value in page.resources.items())
        found["Kernels"] = f"At worst {quote(listed)}."
    return found


def example_words(example: Case, quote: Quote) -> str:
    nodes = [
        quote(name if len(name) <= _NAME_CHARS else f"...{name[-_NAME_CHARS:]}") for name in example.nodes
    ]
    named = f", the node{'s' * (len(nodes) > 1)} {_some(nodes, _NODES)}" * bool(nodes)
    timed = "{} became {}.".format(*map(_us, example.times_us)) if example.times_us else "It has no label."
    return f"In {_name(example.model, quote)}{named}: {_case(example, quote)}. {timed}"


def _worst_case(page: Page, quote: Quote, stress: Quote) -> str:
    if not (worst := page.worst):
        return "Not known, since no label of this device matches it."
    verdict = "a tie, within the noise" if worst.verdict == "tie" else f"a {worst.verdict}"
    words = (
        f"{stress(times(worst.speedup))}, {verdict}: {_us(worst.unfused_us)} became {_us(worst.fused_us)} "
        f"for {_case(worst.case, quote)}, from {_name(worst.case.model, quote)}."
    )
    if worst.verdict == "loss" and worst.most_lost_us > worst.fused_us - worst.unfused_us:
        words += f" The most time that a match lost is {_us(worst.most_lost_us)}."
    return words


def _models(page: Page, metrics: Mapping[str, float], quote: Quote) -> str:
    if page.saving and page.saving.shared_us:
        most = [f"{_name(model, quote)} ({_us(us)})" for model, us in page.saving.most_us.items()]
        total = milliseconds(sum(page.saving.shared_us.values()) / 1000)
        where = f"in {count(page.saving.models, 'model')}, most in {listing(most)}"
        return f"Without a library it saves about {total} {where}."
    if not page.models:
        return (
            "It matches in none of the mined models."
            if "coverage" in metrics
            else "None was at hand to match it in."
        )
    models = [_name(model, quote) + f" {places:,}" * bool(places) for model, places in page.models.items()]
    places = f"{sum(page.models.values()):,} places in " * any(page.models.values())
    return f"{places}{count(len(models), 'model')}: {_some(models, _MODELS)}."


def _name(text: str, quote: Quote) -> str:
    return quote(shortened(text, _NAME_CHARS))


def _case(case: Case, quote: Quote) -> str:
    ops = shortened(" | ".join(" ".join(part) for part in case.parts), _OPS_CHARS)
    inputs = " ".join([*case.inputs[:_INPUTS], *["..."] * bool(case.inputs[_INPUTS:])])
    return quote(ops) + f" on {quote(inputs)}" * bool(inputs)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _some(items: list[str], most: int) -> str:
    return listing([*items[:most], *[f"{len(items) - most:,} more"] * (len(items) > most)])


def _us(time_us: float) -> str:
    return f"{time_us:,.0f} us" if abs(time_us) >= 100 else f"{time_us:.3g} us"
