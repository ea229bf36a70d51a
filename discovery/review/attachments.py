"""The files of a candidate's run: its rule, page, pictures, kernel source and labels."""

from __future__ import annotations

import csv
import io
import re

import pandas as pd

from discovery.metrics.results import Candidate
from discovery.review.page.build import Rivals, case_of, labels_of, page_of, typical_match
from discovery.review.page.markdown import visible
from discovery.review.page.model import PAGE_FILE, Page
from discovery.review.page.pattern_figure import pattern_svg
from discovery.review.page.speedup_plot import plot_svg
from discovery.review.queue import RULE_FILE
from discovery.review.run_description import PATTERN_FILE, PLOT_FILE
from gpu_profiler.backends.registry import backend_of
from kernelgen.ir.loop_nest import Unsupported
from opgraph.fusion.group import Group
from rule_export.language.ast import Rule
from rule_export.language.printer import format_rules

LABELS_FILE = "labels.csv"


def page_and_files(candidate: Candidate, device: str, rivals: Rivals) -> tuple[Page, dict[str, str]]:
    rule = candidate.rule
    labels = labels_of(rule, candidate.basis) if candidate.basis else None
    page = page_of(candidate, labels, device, rivals)
    files = {
        RULE_FILE: format_rules([rule]),
        PAGE_FILE: page.to_text(),
        PATTERN_FILE: pattern_svg(rule, page.example),
    }
    if typical := typical_match(candidate, labels):
        files |= _kernel_file(rule, typical[0].group, device)
    if page.plot:
        files |= {PLOT_FILE: plot_svg(rule, page.plot), **_labels_file(rule, labels, page.plot.feature)}
    return page, files


def judging_keys(labels_file: str) -> set[str]:
    """From a run's `labels.csv`, the labels that its rule was not learned from, or does not match."""
    rows = csv.DictReader(io.StringIO(labels_file))
    return {row["sample_key"] for row in rows if (row["matched"], row["unseen"]) != ("1", "0")}


def _kernel_file(rule: Rule, group: Group, device: str) -> dict[str, str]:
    """Empty for a rule that makes no kernel."""
    if rule.rewrite in ("fold", "keep"):
        return {}
    backend = backend_of(rule.target)
    try:
        # MLflow shows a file only if it knows its suffix.
        return {f"kernel.{backend.source_suffix}.txt": backend.source(group, device)}
    except Unsupported:
        return {}


def _labels_file(rule: Rule, labels: pd.DataFrame, plotted: str) -> dict[str, str]:
    """The matched labels first, and of those the worst."""
    features = list(dict.fromkeys([plotted, *(condition.feature for condition in rule.guard)]))
    text = io.StringIO()
    table = csv.writer(text, lineterminator="\n")
    table.writerow(
        [
            *("matched", "unseen", "verdict", "speedup", "noise", "fused_us", "unfused_us"),
            *(*features, "ops", "inputs", "model", "sample_key"),
        ]
    )
    columns = ("matched", "label", "unseen", "origins", *features)
    rows = zip(*(labels[name] for name in columns), strict=True)
    for matched, label, unseen, origins, *values in sorted(rows, key=lambda x: (not x[0], x[1].speedup)):
        case = case_of(label.sample, origins)
        figures = (label.speedup, label.noise, label.fused_us, label.unfused_us)
        table.writerow(
            [
                *(int(matched), int(unseen), label.verdict, *(round(x, 3) for x in figures)),
                *(x if isinstance(x, str) else f"{x:.12g}" for x in values),
                " | ".join(" ".join(part) for part in case.parts),
                " ".join(case.inputs),
                # A spreadsheet would run a name that starts as a formula does.
                re.sub(r"^(?=\s*[-+=@])", "'", visible(case.model)),
                label.sample.key,
            ]
        )
    return {LABELS_FILE: text.getvalue()}
