"""A candidate's kernel source and labels, as files for its run."""

from __future__ import annotations

import csv
import io
import re

import pandas as pd

from discovery.review.evidence import case_of
from discovery.review.markdown import visible
from kernelgen.c_kernel import c_kernel, c_source
from kernelgen.cuda_kernel import cuda_kernel
from kernelgen.nest import Unsupported
from opgraph.group import Group
from rule_export.rules import Rule

LABELS_FILE = "labels.csv"
KERNEL_FILES = {"cpu": "kernel.c.txt", "cuda": "kernel.cu.txt"}
"""MLflow shows a file only if it knows its suffix."""

_AVX2_BITS = 256


def kernel_file(rule: Rule, group: Group, device: str) -> dict[str, str]:
    """Empty for a rule that makes no kernel."""
    if rule.rewrite in ("fold", "keep"):
        return {}
    try:
        if rule.target == "cuda":
            source = cuda_kernel(group, tuned=False).source
        else:
            bits = re.search(r"(128|256|512)-bit vectors", device)
            lanes = (int(bits[1]) if bits else _AVX2_BITS) // 32
            source = c_source([c_kernel(group, lanes)], lanes)
    except Unsupported:
        return {}
    return {KERNEL_FILES[rule.target]: source}


def labels_file(rule: Rule, labels: pd.DataFrame, plotted: str) -> dict[str, str]:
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
