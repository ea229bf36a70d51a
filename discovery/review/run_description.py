"""The Markdown that MLflow shows on a run's first page."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import TYPE_CHECKING

from discovery.review.page.markdown import paragraphs, span
from discovery.review.page.model import Page
from discovery.review.page.sentence import sentence
from discovery.review.page.text import decimal, facts, headline, percent, percent_of, times
from discovery.review.queue import RULE_FILE
from discovery.review.run_tags import APPROVED, MAX_NOTE_CHARS, REJECTED, REVIEW_TAG
from rule_export.language.ast import Rule
from rule_export.language.printer import format_guard, format_pattern, format_rule

if TYPE_CHECKING:
    from discovery.metrics.results import Candidate, Discovery

PATTERN_FILE, PLOT_FILE = "pattern.svg", "speedup.svg"

_MAX_RULE_CHARS = 2500
_MAX_NOTES = 10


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


def prior_sentence(discovery: Discovery) -> str:
    if not discovery.prior_labels:
        return ""
    return (
        f"It learned from {discovery.training.training_labels:,} of these labels, and from a prior of "
        f"{discovery.prior_labels:,} shipped ones, which had {discovery.prior_share:.0%} of the weight."
    )


def _was(candidate: Candidate) -> str:
    olds = (f"{rule.id} ({format_guard(rule.guard) or 'no guard'})" for rule in candidate.replaces)
    return f"it replaces {' and '.join(olds)}"


def candidate_note(
    candidate: Candidate,
    page: Page,
    metrics: Mapping[str, float],
    files: Collection[str],
    run_page: str,
    discovery_page: str,
) -> str:
    """A team's MLflow folds all but the first few lines away, so those hold the most."""
    rule = candidate.rule
    text = format_rule(rule)
    if len(text) > _MAX_RULE_CHARS:
        text = f"{text[:_MAX_RULE_CHARS]}\n# The rest is in the artifact {RULE_FILE}."
    pictures = {PATTERN_FILE: "The pattern", PLOT_FILE: "Measured speedup"}
    run = run_page.rpartition("/")[2]
    figures = " · ".join(headline(metrics, "**{}**".format))
    lines = facts(page, metrics, span)
    if candidate.replaces:
        lines["Changed"] = f"{span(_was(candidate))}."
    if rule.evidence and rule.evidence.note:
        lines["Note"] = span(rule.evidence.note)
    links = [
        f"[{name}]({run_page}/artifacts/{name})" for name in files if name.startswith(("kernel", "labels"))
    ]
    lines["More"] = " · ".join([*links, *[f"[its discovery]({discovery_page})"] * bool(discovery_page)])
    return paragraphs(
        f"**{sentence(rule)}**\n{figures}\n{span(summary(rule))}",
        " ".join(f"![{alt}]({address_of(run, name)})" for name, alt in pictures.items() if name in files),
        "\n".join(f"- **{name}:** {line}" for name, line in lines.items() if line),
        f"**To decide,** add the tag `{REVIEW_TAG}` with the value `{APPROVED}` or `{REJECTED}`, or run "
        f"`fusemine rules approve {rule.id}`. To change the guard, add the tag `guard` with the new one.",
        "\n".join(f"    {line}" for line in text.splitlines()),
    )


def address_of(run: str, file: str) -> str:
    """Of an artifact, for a note on any server."""
    return f"get-artifact?path={file}&run_uuid={run}"


def discovery_note(discovery: Discovery, image_addresses: Iterable[str]) -> str:
    from discovery.evaluation.log_mlflow import comparison_note  # `rules list` must not load the plots.

    figures = {
        "wins": f"{discovery.wins:,}",
        "ties": f"{discovery.ties:,}",
        "losses": f"{discovery.losses:,}",
        "AUC": decimal(discovery.training.auc),
        "coverage": percent(discovery.coverage),
        "precision": percent_of(discovery.precision, discovery.support),
        "fidelity": percent(discovery.fidelity),
        "region speedup": times(discovery.speedup),
    }
    report = discovery.comparison
    source = "came with fusemine, and describe" if discovery.shipped_labels else "describe"
    return paragraphs(
        _figures(figures),
        f"The labels {source} {span(discovery.device)}. Region speedup is not a whole model's speedup.",
        prior_sentence(discovery),
        comparison_note(report) if report and report.plain and report.plain.is_telling else "",
        " ".join(f"![plot]({address})" for address in image_addresses),
        *map(span, [*discovery.notes[:_MAX_NOTES], *change_lines(discovery)[:_MAX_NOTES]]),
    )[:MAX_NOTE_CHARS]


def _figures(figures: Mapping[str, str]) -> str:
    return " · ".join(f"{name} **{value}**" for name, value in figures.items())
