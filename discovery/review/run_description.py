"""The Markdown that MLflow shows on a candidate's first page."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Collection, Mapping
from dataclasses import replace
from itertools import accumulate
from typing import TYPE_CHECKING

from discovery.review.page.markdown import escaped, paragraphs, span
from discovery.review.page.model import Page
from discovery.review.page.sentence import sentence
from discovery.review.page.text import (
    DISCOVERY,
    SAVED_METRIC,
    already_in,
    evidence_facts,
    example_words,
    milliseconds,
    times,
    verdict_facts,
)
from discovery.review.queue import RULE_FILE
from discovery.review.run_tags import APPROVED, REJECTED, REVIEW_TAG
from rule_export.language.ast import Rule
from rule_export.language.printer import format_guard, format_pattern, format_rule

if TYPE_CHECKING:
    from discovery.metrics.results import Candidate, Discovery

PATTERN_FILE = "pattern.svg"

_MAX_RULE_CHARS = 2500
_BODY_CHARS = 6400
"""What the rule's state and its gates leave of a tag."""
_MAX_KERNEL_LINES, _CODE_COLUMNS = 60, 78
_PLOTS_KEY = (
    "Each plot has the labels that meet the rule's other conditions, and is shaded where its own holds. The "
    "blue line is what the rule was fitted to: the classifier's answer for mined and swept samples."
)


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


def plot_file(number: int) -> str:
    return f"speedup{f'-{number + 1}' * bool(number)}.svg"


def candidate_note(
    candidate: Candidate,
    page: Page,
    metrics: Mapping[str, float],
    files: Collection[str],
    run_page: str,
    discovery_page: str,
) -> str:
    """A team's MLflow folds all but the first few lines away, so those hold the most."""
    rule, run = candidate.rule, run_page.rpartition("/")[2]
    # Its evidence counts the labels that it was learned from, which are not the page's.
    text = format_rule(replace(rule, evidence=None)).replace(" and ", f"\n{'and':>10} ")
    if len(text) > _MAX_RULE_CHARS:
        text = f"{text[:_MAX_RULE_CHARS]}\n# The rest is in the artifact {RULE_FILE}."
    pictures = [PATTERN_FILE, *map(plot_file, range(len(page.plots)))]
    evidence = evidence_facts(page, metrics, span)
    if candidate.replaces:
        evidence["Changed"] = f"{span(_was(candidate))}."
    if rule.evidence and rule.evidence.note:
        evidence["In training"] = span(rule.evidence.note)
    linked = (name for name in files if name.startswith(("body", "kernel", "labels", "rule")))
    links = [f"[{name}]({run_page}/artifacts/{name})" for name in sorted(linked)]
    evidence["More"] = " · ".join([*links, *[f"[its discovery]({discovery_page})"] * bool(discovery_page)])
    verdict = verdict_facts(page, metrics, span, "**{}**".format)
    if page.against_default:
        verdict["Default"] = escaped(page.against_default)
    before = paragraphs(
        f"{_headline(page, metrics)}\n**{sentence(rule)}**".strip(),
        _bullets(verdict),
        " ".join(f"![{name}]({address_of(run, name)})" for name in pictures),
        _PLOTS_KEY if any(plot.answers for plot in page.plots) else "",
        _bullets(evidence),
        f"**Example.** {example_words(page.example, span)}" if page.example else "",
        "This is the kernel that the rule would split." * bool(page.kernel and rule.overrules),
    )
    after = paragraphs(
        f"**To decide,** add the tag `{REVIEW_TAG}` with the value `{APPROVED}` or `{REJECTED}`, and the tag "
        f"`reason`, or run `fusemine rules approve {rule.id}`. To change the guard, add the tag `guard`.",
        "\n".join(f"    {line}" for line in text.splitlines()),
    )
    return paragraphs(before, _excerpt(page.kernel, _BODY_CHARS - len(before) - len(after)), after)


def with_gain(note: str, gain_ms: float) -> str:
    return re.sub(r"(?m)^((Gain|- \*\*Gain:\*\*) about \*\*)[^*]*", rf"\g<1>{milliseconds(gain_ms)}", note)


def address_of(run: str, file: str) -> str:
    """Of an artifact, for a note on any server."""
    return f"get-artifact?path={file}&run_uuid={run}"


def _headline(page: Page, metrics: Mapping[str, float]) -> str:
    """All that fits above a team's fold."""
    figures = {
        f"Gain about **{milliseconds(metrics.get(SAVED_METRIC))}**": SAVED_METRIC in metrics,
        f"speedup **{times(metrics.get('speedup'))}**": "speedup" in metrics,
        f"worst **{times(metrics.get('worst_case'))}**": "worst_case" in metrics,
        f"a **{DISCOVERY}**": already_in(page.compilers) == DISCOVERY,
    }
    return " · ".join(words for words, is_known in figures.items() if is_known)


def _bullets(lines: Mapping[str, str]) -> str:
    return "\n".join(f"- **{name}:** {line}" for name, line in lines.items() if line)


def _excerpt(source: str, chars: int) -> str:
    """As a code block. Its indents are halved to fit the page."""
    lines = re.sub(r"(?m)^( *)\1", r"\1", source.replace("`", "'")).splitlines()
    every = [piece for line in lines for piece in _wrapped(line)]
    fitting = sum(end <= chars for end in accumulate(len(line) + 1 for line in every[:_MAX_KERNEL_LINES]))
    rest = [f"... and {len(every) - fitting:,} lines: see the file body above"] * (fitting < len(every))
    return "\n".join(["```", *every[:fitting], *rest, "```"]) if every else ""


def _wrapped(line: str) -> list[str]:
    """A long line would push MLflow's panel off the screen."""
    indent = " " * min(len(line) - len(line.lstrip()) + 4, _CODE_COLUMNS // 2)
    return textwrap.wrap(line, _CODE_COLUMNS, subsequent_indent=indent, break_on_hyphens=False)
