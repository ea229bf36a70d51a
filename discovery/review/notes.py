"""The Markdown that MLflow shows on a run's first page."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

from discovery.results import Candidate, Discovery
from discovery.review.queue import APPROVED, REJECTED, REVIEW_TAG, RULE_FILE
from rule_export.printer import format_rule

# MLflow keeps 8,000 characters of a note.
_MAX_RULE_CHARS = 4500
_MAX_SPAN_CHARS = 400


def percent(share: float | None) -> str:
    return "n/a" if share is None else f"{share:.1%}"


def times(speedup: float | None) -> str:
    return "n/a" if speedup is None else f"{speedup:.2f}x"


def candidate_note(candidate: Candidate, discovery: Discovery, discovery_page: str) -> str:
    rule = candidate.rule
    figures = {
        "Speedup": times(candidate.speedup),
        "Worst": times(candidate.worst_speedup),
        "Wins (precision)": percent(candidate.precision),
        "Losses": percent(candidate.loss_share),
        "Labels (support)": f"{candidate.support:,}",
        "Coverage": percent(candidate.coverage),
    }
    if candidate.op_by_op_speedup is not None:
        figures["Speedup over op by op"] = times(candidate.op_by_op_speedup)
    text = format_rule(rule)
    if len(text) > _MAX_RULE_CHARS:
        text = f"{text[:_MAX_RULE_CHARS]}\n# The rest is in the artifact {RULE_FILE}."
    return _paragraphs(
        f"**To decide,** add the tag `{REVIEW_TAG}` to this run, with the value `{APPROVED}` or "
        f"`{REJECTED}`, or run `fusemine rules approve {rule.id}`. Editing this note changes nothing.",
        _table(figures),
        f"Measured on {_span(discovery.device)}, against {candidate.baseline}. "
        f"Judged on {candidate.judged_on}. From [this discovery]({discovery_page}).",
        "\n".join(f"    {line}" for line in text.splitlines()),
        f"It matches in {_span(', '.join(candidate.models))}." if candidate.models else "",
    )


def discovery_note(discovery: Discovery, image_addresses: Iterable[str]) -> str:
    auc = discovery.training.auc
    figures = {
        "Labels": f"{discovery.samples:,}",
        "Wins": f"{discovery.wins:,}",
        "Ties": f"{discovery.ties:,}",
        "Losses": f"{discovery.losses:,}",
        "AUC": "n/a" if auc is None else f"{auc:.3f}",
        "Candidates": f"{len(discovery.candidates):,}",
        "Coverage": percent(discovery.coverage),
        "Precision": percent(discovery.precision),
        "Region speedup": times(discovery.speedup),
    }
    source = "came with fusemine, and describe" if discovery.shipped_labels else "describe"
    return _paragraphs(
        _table(figures),
        f"The labels {source} {_span(discovery.device)}. Region speedup is not a whole model's speedup.",
        " ".join(f"![plot]({address})" for address in image_addresses),
        *map(_span, discovery.notes[:10]),
    )


def _paragraphs(*paragraphs: str) -> str:
    return "\n\n".join(filter(None, paragraphs))


def _table(figures: Mapping[str, str]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (figures, ["---"] * len(figures), figures.values()))


def _span(value: object) -> str:
    """A code span, in which a name from a model stays text."""
    text = re.sub(r"[`\s]+", " ", str(value)).strip()
    return f"`{text if len(text) <= _MAX_SPAN_CHARS else text[:_MAX_SPAN_CHARS] + '...'}`"
