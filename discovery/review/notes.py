"""The Markdown that MLflow shows on a run's first page."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

from discovery.results import Candidate, Discovery
from discovery.review.queue import APPROVED, REJECTED, REVIEW_TAG, RULE_FILE
from rule_export.printer import format_guard, format_pattern, format_rule
from rule_export.rules import Rule

_MAX_NOTE_CHARS = 8000
"""What MLflow keeps."""
_MAX_RULE_CHARS = 4500
_MAX_SPAN_CHARS = 400
_MAX_NOTES = 10


def percent(share: float | None) -> str:
    return "n/a" if share is None else f"{share:.1%}"


def decimal(number: float | None) -> str:
    return "n/a" if number is None else f"{number:.3f}"


def times(speedup: float | None) -> str:
    return "n/a" if speedup is None else f"{speedup:.2f}x"


def summary(rule: Rule) -> str:
    """The rule on one line."""
    rewrite = "" if rule.rewrite == "fuse" else f"{rule.rewrite} "
    return rewrite + " if ".join(filter(None, [format_pattern(rule.pattern), format_guard(rule.guard)]))


def change_lines(discovery: Discovery) -> list[str]:
    """How the rules differ from earlier discoveries'. Nothing if this is the first."""
    by_change = {
        change: [c for c in discovery.candidates if c.change == change]
        for change in ("new", "changed", "kept")
    }
    if len(by_change["new"]) == len(discovery.candidates) and not discovery.unsupported:
        return []
    counts = ", ".join(f"{len(found)} {change}" for change, found in by_change.items())
    return [
        f"Since the earlier discoveries: {counts}, {len(discovery.unsupported)} no longer supported.",
        *(f"no longer supported: {rule.id} {summary(rule)}" for rule in discovery.unsupported),
        *(f"changed: {c.rule.id} {summary(c.rule)}; {_was(c)}" for c in by_change["changed"]),
        *(f"new: {c.rule.id} {summary(c.rule)}" for c in by_change["new"]),
    ]


def _was(candidate: Candidate) -> str:
    olds = (f"{rule.id} ({format_guard(rule.guard) or 'no guard'})" for rule in candidate.replaces)
    return f"it replaces {' and '.join(olds)}"


def candidate_note(candidate: Candidate, discovery: Discovery, discovery_page: str) -> str:
    """MLflow folds all but the first few lines away, so those hold what a decision takes."""
    rule = candidate.rule
    figures = {
        "speedup": times(candidate.speedup),
        "worst": times(candidate.worst_speedup),
        "peak memory": times(candidate.peak_memory),
        "precision": percent(candidate.precision),
        "losses": percent(candidate.loss_share),
        "support": f"{candidate.support:,}",
        "coverage": percent(candidate.coverage),
    }
    if candidate.op_by_op_speedup is not None:
        figures["speedup over op by op"] = times(candidate.op_by_op_speedup)
    text = format_rule(rule)
    if len(text) > _MAX_RULE_CHARS:
        text = f"{text[:_MAX_RULE_CHARS]}\n# The rest is in the artifact {RULE_FILE}."
    return _paragraphs(
        f"**Rule:** {_span(summary(rule))}",
        _figures(figures),
        f"**To decide,** add the tag `{REVIEW_TAG}` under Tags, with the value `{APPROVED}` or `{REJECTED}`.",
        f"Changed: {_span(_was(candidate))}." if candidate.replaces else "",
        f"Measured on {_span(discovery.device)}, against {candidate.baseline}. "
        f"Judged on {candidate.judged_on}. From [this discovery]({discovery_page}).",
        _span(rule.evidence.note) if rule.evidence and rule.evidence.note else "",
        "\n".join(f"    {line}" for line in text.splitlines()),
        f"It matches in {_span(', '.join(candidate.models))}." if candidate.models else "",
        f"In a terminal: `fusemine rules approve {rule.id}`. Editing this note does not change the rule.",
    )


def discovery_note(discovery: Discovery, image_addresses: Iterable[str]) -> str:
    from discovery.evaluation.tracking import comparison_note  # `rules list` must not load the plots.

    figures = {
        "wins": f"{discovery.wins:,}",
        "ties": f"{discovery.ties:,}",
        "losses": f"{discovery.losses:,}",
        "AUC": decimal(discovery.training.auc),
        "coverage": percent(discovery.coverage),
        "precision": percent(discovery.precision),
        "region speedup": times(discovery.speedup),
    }
    source = "came with fusemine, and describe" if discovery.shipped_labels else "describe"
    return _paragraphs(
        _figures(figures),
        f"The labels {source} {_span(discovery.device)}. Region speedup is not a whole model's speedup.",
        comparison_note(discovery.comparison) if discovery.comparison else "",
        " ".join(f"![plot]({address})" for address in image_addresses),
        *map(_span, [*discovery.notes[:_MAX_NOTES], *change_lines(discovery)[:_MAX_NOTES]]),
    )[:_MAX_NOTE_CHARS]


def _paragraphs(*paragraphs: str) -> str:
    return "\n\n".join(filter(None, paragraphs))


def _figures(figures: Mapping[str, str]) -> str:
    return " · ".join(f"{name} **{value}**" for name, value in figures.items())


def _span(value: object) -> str:
    """A code span, in which a name from a model stays text."""
    text = re.sub(r"[`\s]+", " ", str(value)).strip()
    return f"`{text if len(text) <= _MAX_SPAN_CHARS else text[:_MAX_SPAN_CHARS] + '...'}`"
