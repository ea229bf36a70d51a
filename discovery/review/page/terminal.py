"""A candidate's page as plain text."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Mapping

from discovery.gates.result import GateResult
from discovery.review.page.markdown import shortened, visible
from discovery.review.page.model import Page
from discovery.review.page.sentence import sentence
from discovery.review.page.text import evidence_facts, example_words, verdict_facts
from discovery.review.page.text_drawings import pattern_lines, plot_lines
from rule_export.language.ast import Rule
from rule_export.language.printer import format_rule

_WIDTH, _NAME_WIDTH, _KERNEL_LINES = 100, 12, 24


def page_lines(
    rule: Rule, metrics: Mapping[str, float], page: Page | None, gates: Iterable[GateResult]
) -> list[str]:
    """Without a page, what the rule and its figures say by themselves."""
    if not page:
        figures = ", ".join(f"{name} {value:g}" for name, value in metrics.items())
        verdict, evidence, plots = {"Figures": f"{figures}."} if figures else {}, {}, []
    else:
        verdict, evidence = verdict_facts(page, metrics, visible, str), evidence_facts(page, metrics, visible)
        evidence |= {"Example": example_words(page.example, visible)} if page.example else {}
        plots = [plot_lines(rule, plot) for plot in page.plots]
    blocks = [
        textwrap.wrap(sentence(rule), _WIDTH),
        _hanging([*verdict.items(), *(("Gate", str(gate)) for gate in gates)]),
        [f"    {line}" for line in pattern_lines(rule, page.example if page else None)],
        *plots,
        _hanging(evidence.items()),
        _first_lines(page.kernel) if page else [],
        format_rule(rule).splitlines(),
    ]
    return [line for block in blocks if block for line in ("", *block)]


def _hanging(named: Iterable[tuple[str, str]]) -> list[str]:
    return [
        line
        for name, text in named
        for line in textwrap.wrap(
            text,
            _WIDTH,
            initial_indent=name.ljust(_NAME_WIDTH),
            subsequent_indent=" " * _NAME_WIDTH,
            break_long_words=False,
            break_on_hyphens=False,
        )
    ]


def _first_lines(kernel: str) -> list[str]:
    lines = [shortened(f"    {line}", _WIDTH) for line in kernel.splitlines()]
    return lines[:_KERNEL_LINES] + ["    ... --json has the rest."] * (len(lines) > _KERNEL_LINES)
