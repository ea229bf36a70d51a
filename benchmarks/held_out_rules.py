"""Writes `<architecture>.rules` for each architecture: starter rules learned without any label mined from it.

python benchmarks/held_out_rules.py data/labels/cpu.parquet OUT_FOLDER
"""

import argparse
import time
from pathlib import Path

from discovery.starter import read_source, starter_rules
from rule_export.exporters.registry import export


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("labels", type=Path)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    started = time.monotonic()
    source = read_source(arguments.labels)
    table = source.table()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    print(f"{len(table):,} labels of {source.info}")
    for architecture in sorted(frozenset().union(*table["architectures"])):
        others = table[[architecture not in names for names in table["architectures"]]]
        rules = starter_rules(others, source)
        export(rules, "rules", arguments.folder / f"{architecture}.rules")
        print(f"{architecture}: {len(rules)} rules from {len(others):,} labels")
    print(f"{time.monotonic() - started:.0f} s")


if __name__ == "__main__":
    main()
