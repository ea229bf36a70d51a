"""A page's facts in words, the same for MLflow and for the terminal."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from discovery.intervals import MIN_CASES, share_interval
from discovery.review.page.markdown import shortened
from discovery.review.page.model import Case, Page
from discovery.review.page.sentence import listing

Quote = Callable[[str], str]
"""Keeps a name as text."""

_MODELS, _OVERLAPS, _INPUTS = 6, 3, 2
_NAME_CHARS, _OPS_CHARS = 60, 70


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


def headline(metrics: Mapping[str, float], stress: Quote) -> list[str]:
    """The figures that a decision turns on. One that was not measured is left out."""
    forms: dict[str, tuple[str, Callable[[float], str]]] = {
        "speedup": ("speedup {}", times),
        "op_by_op_speedup": ("{} over op by op", times),
        "precision": ("precision {}", lambda share: percent_of(share, metrics.get("support", 0))),
        "support": ("support {}", lambda n: f"{n:,.0f}"),
        "worst_case": ("worst case {}", times),
        "coverage_added": ("coverage added {}", percent),
    }
    return [
        words.format(stress(form(metrics[key]))) for key, (words, form) in forms.items() if key in metrics
    ]


def facts(page: Page, metrics: Mapping[str, float], quote: Quote) -> dict[str, str]:
    def name(text: str) -> str:
        return quote(shortened(text, _NAME_CHARS))

    found = {"Worst case": "No label matches it."}
    if worst := page.worst:
        verdict = "a tie, within the noise" if worst.verdict == "tie" else f"a {worst.verdict}"
        found["Worst case"] = (
            f"{times(worst.speedup)}, {verdict}: {_us(worst.unfused_us)} became {_us(worst.fused_us)} "
            f"for {_case(worst.case, quote)}, from {name(worst.case.model)}."
        )
        if worst.verdict == "loss" and worst.most_lost_us > worst.fused_us - worst.unfused_us:
            found["Worst case"] += f" The most time that a match lost is {_us(worst.most_lost_us)}."
    models = [name(model) + f" {places:,}" * bool(places) for model, places in page.models.items()]
    places = f"{sum(page.models.values()):,} places in " * any(page.models.values())
    found["Models"] = (
        f"{places}{len(models):,} model{'s' * (len(models) > 1)}: {_some(models, _MODELS)}."
        if models
        else "It matches in none of the mined models."
        if "coverage" in metrics
        else "None was at hand to match it in."
    )
    if page.coverage_added is not None:
        # The metrics are rounded already, and a part that was rounded once could show as more than its whole.
        added = metrics.get("coverage_added", page.coverage_added)
        found["Coverage"] = (
            f"{percent(metrics.get('coverage'))} in all. It adds {percent(added)} "
            "to the approved rules and the better candidates."
        )
        overlaps = [
            f"{name(o.name)} ({o.id[:6]}{', approved' * o.approved}) on {o.share:.0%}" for o in page.overlaps
        ]
        found["Overlaps"] = f"{_some(overlaps, _OVERLAPS)} of its matches." if overlaps else "None."
        if overlaps[_OVERLAPS:]:
            found["Overlaps"] = f"{', '.join(overlaps[:_OVERLAPS])} of its matches; {len(overlaps)} in all."
    counts = ", ".join(f"{page.verdicts.get(v, 0):,} {v}" for v in ("win", "tie", "loss"))
    measured = [*[counts] * bool(page.verdicts), *[f"on {quote(page.device)}"] * bool(page.device)]
    found["Labels"] = f"{', '.join(measured)}. " * bool(measured) + f"Judged on: {page.judged_on}."
    found["Baseline"] = f"{page.baseline[:1].upper()}{page.baseline[1:]}."
    if "peak_memory" in metrics:
        found["Baseline"] += f" Peak memory is {times(metrics['peak_memory'])} of that."
    if page.resources:
        listed = ", ".join(f"{key} {value:,.10g}" for key, value in page.resources.items())
        found["Kernels"] = f"At worst {quote(listed)}."
    return found


def _case(case: Case, quote: Quote) -> str:
    ops = shortened(" | ".join(" ".join(part) for part in case.parts), _OPS_CHARS)
    inputs = " ".join([*case.inputs[:_INPUTS], *["..."] * bool(case.inputs[_INPUTS:])])
    return quote(ops) + f" on {quote(inputs)}" * bool(inputs)


def _some(items: list[str], most: int) -> str:
    return listing([*items[:most], *[f"{len(items) - most:,} more"] * (len(items) > most)])


def _us(time_us: float) -> str:
    return f"{time_us:,.0f} us" if time_us >= 100 else f"{time_us:.3g} us"
