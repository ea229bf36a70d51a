"""A candidate's page as plain text."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Mapping

from discovery.gates.result import GateResult
from discovery.review.page.markdown import visible
from discovery.review.page.model import Page
from discovery.review.page.sentence import sentence
from discovery.review.page.text import facts, headline
from discovery.review.page.text_drawings import pattern_lines, plot_lines
from rule_export.language.ast import Rule
from rule_export.language.printer import format_rule

_WIDTH, _NAME_WIDTH = 100, 12


def page_lines(
    rule: Rule, metrics: Mapping[str, float], page: Page | None, gates: Iterable[GateResult]
) -> list[str]:
    """Without a page, what the rule and its figures say by themselves."""
    figures = [figure.replace(" ", "\0") for figure in headline(metrics, str)]
    named = [*(facts(page, metrics, visible).items() if page else ()), *(("Gate", str(g)) for g in gates)]
    blocks = [
        textwrap.wrap(sentence(rule), _WIDTH),
        [line.replace("\0", " ") for line in textwrap.wrap("   ".join(figures), _WIDTH)],
        [f"    {line}" for line in pattern_lines(rule, page.example if page else None)],
        plot_lines(rule, page.plot) if page and page.plot else [],
        [line for name, text in named for line in _hanging(name, text)],
        format_rule(rule).splitlines(),
    ]
    return [line for block in blocks if block for line in ("", *block)]


def _hanging(name: str, text: str) -> list[str]:
    return textwrap.wrap(
        text,
        _WIDTH,
        initial_indent=name.ljust(_NAME_WIDTH),
        subsequent_indent=" " * _NAME_WIDTH,
        break_long_words=False,
        break_on_hyphens=False,
    )
