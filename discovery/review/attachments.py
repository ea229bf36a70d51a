"""The files of a candidate's run: its rule, page, pictures, kernel source and labels."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from discovery.review.page.build import Built, case_of
from discovery.review.page.markdown import visible
from discovery.review.page.model import PAGE_FILE, Page
from discovery.review.page.pattern_figure import pattern_svg
from discovery.review.page.speedup_plot import plot_svg
from discovery.review.queue import RULE_FILE
from discovery.review.run_description import PATTERN_FILE, plot_file
from gpu_profiler.backends.kernel_body import body_of
from gpu_profiler.backends.registry import backend_of
from kernelgen.ir.loop_nest import Unsupported
from opgraph.fusion.group import Group
from rule_export.language.ast import Rule
from rule_export.language.printer import format_rules

LABELS_FILE = "labels.csv"


def page_and_files(rule: Rule, built: Built) -> tuple[Page, dict[str, str]]:
    page, files = built.page, {}
    if source := built.example and _source(rule, built.example, page.device):
        page = replace(page, kernel=body_of(source, built.example))
        # MLflow shows a file only if it knows its suffix.
        suffix = f"{backend_of(rule.target).source_suffix}.txt"
        files = {f"kernel.{suffix}": source, f"body.{suffix}": page.kernel}
    if len(built.labels):
        files[LABELS_FILE] = _labels_text(built.labels, [plot.feature for plot in page.plots])
    return page, {
        RULE_FILE: format_rules([rule]),
        PAGE_FILE: page.to_text(),
        PATTERN_FILE: pattern_svg(rule, page.example),
        **{plot_file(number): plot_svg(rule, plot) for number, plot in enumerate(page.plots)},
        **files,
    }


def judging_keys(labels_file: str) -> set[str]:
    """From a run's `labels.csv`, the labels that its rule was not learned from, or does not match."""
    rows = csv.DictReader(io.StringIO(labels_file))
    return {row["sample_key"] for row in rows if (row["matched"], row["unseen"]) != ("1", "0")}


def _source(rule: Rule, group: Group, device: str) -> str:
    """Empty for a rule that makes no kernel."""
    if rule.rewrite == "fold" or (rule.rewrite == "keep" and not rule.overrules):
        return ""
    try:
        return backend_of(rule.target).source(group, device)
    except Unsupported:
        return ""


def _labels_text(labels: pd.DataFrame, features: Sequence[str]) -> str:
    """The matched labels first, and of those the worst."""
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
    return text.getvalue()
