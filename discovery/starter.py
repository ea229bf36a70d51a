"""Starter rules: what a file of labels teaches, keeping only wins so clear that they should hold elsewhere.

python -m discovery.starter LABELS.parquet OUT.rules
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from discovery.classifier import train
from discovery.dataset import decisions
from discovery.guards import CLEAR_WINS
from discovery.learning import learn_rules
from discovery.sources import Source
from gpu_profiler.parquet import import_labels
from gpu_profiler.store import LabelStore
from opgraph.errors import FusemineError
from rule_export.exporters import export
from rule_export.rules import Rule


def read_source(path: Path) -> Source:
    store = LabelStore()
    import_labels(store, path)
    if len(devices := list(store.devices())) != 1:
        raise FusemineError(f"{path}: it holds the labels of {len(devices)} devices. Give those of one.")
    return Source(store, devices[0])


def starter_rules(table: pd.DataFrame, source: Source, seed: int = 0) -> list[Rule]:
    """Learns from every row: these rules are for use, and a discovery has already judged the method."""
    learned = learn_rules(table, table, train(decisions(table), seed), source, CLEAR_WINS, seed)
    return sorted(learned.rules, key=lambda rule: (-rule.priority, rule.name))


def main(arguments: Sequence[str]) -> str | None:
    """Gives what went wrong, if anything did."""
    if len(arguments) != 2:
        return "usage: python -m discovery.starter LABELS.parquet OUT.rules"
    try:
        source = read_source(Path(arguments[0]))
        export(starter_rules(source.table(), source), "rules", Path(arguments[1]))
    except FusemineError as error:
        return str(error)
    return None


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
