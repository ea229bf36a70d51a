"""Prints, for each family, its labels, wins, losses and best starter rule, as a Markdown table.

python benchmarks/family_table.py LABELS [RULES]

LABELS is a Parquet file or a workspace. Without a rule file, starter rules are learned from the labels.
The best rule is the one that saves the most time on the family's labels at the models' own shapes.
"""

import argparse
import statistics
from pathlib import Path

from discovery.dataset.table import decisions
from discovery.metrics.label_regret import fired
from discovery.review.run_description import summary
from discovery.starter import read_source, starter_rules
from opgraph.fusion.families import FAMILIES
from rule_export.lint.check import load_rules


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("labels", type=Path)
    parser.add_argument("rules", type=Path, nargs="?")
    arguments = parser.parse_args()
    source = read_source(arguments.labels)
    table = decisions(source.table())
    rules = load_rules(arguments.rules) if arguments.rules else starter_rules(table, source)
    print(f"{len(table):,} merges and takeovers on {source.info}\n")
    print("| Family | Labels | Wins | Losses | Best rule | Its labels | Their speedup |")
    print("| --- | ---: | ---: | ---: | --- | ---: | ---: |")
    for family in FAMILIES:
        rows = table[table["family"] == family]
        matched = {rule: own for rule in rules if len(own := rows[fired([rule], rows)])}
        saved = {
            rule: ((own["frequency"] * own["saved_us"]).sum(), own["saved_us"].sum())
            for rule, own in matched.items()
        }
        best = "None: the rules leave it alone | | "
        if saved:
            rule = max(saved, key=saved.__getitem__)
            text = summary(rule).replace("|", r"\|")
            speedups = matched[rule]["speedup"]
            best = f"`{text}` | {len(speedups)} | {statistics.geometric_mean(speedups):.2f}x"
        wins, losses = ((rows["verdict"] == verdict).sum() for verdict in ("win", "loss"))
        print(f"| `{family}` | {len(rows):,} | {wins:,} | {losses:,} | {best} |")


if __name__ == "__main__":
    main()
