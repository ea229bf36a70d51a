"""Scores starter rules on the stored labels of architectures that they were learned without.

python benchmarks/label_scores.py LABELS [--on tuning|others|all] [--set loss_weight=4 ...]

LABELS is a Parquet file or a workspace. Each merge and takeover is scored alone, which takes no timing.
The learning's constants are settled on the architectures of `TUNING`, so quote the figures of the others.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np

from discovery.dataset.table import decisions
from discovery.learning.sample_weights import PORTABLE, is_dense
from discovery.metrics.label_regret import TUNING, fired, score
from discovery.starter import learn_starter, read_source


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("labels", type=Path)
    parser.add_argument("--on", choices=("tuning", "others", "all"), default="others")
    parser.add_argument("--set", action="append", default=[], help="a field of the standard, as NAME=NUMBER")
    arguments = parser.parse_args()
    changes = {name: float(value) for name, value in (given.split("=") for given in arguments.set)}
    source = read_source(arguments.labels)
    table = decisions(source.table())
    names = frozenset().union(*table["architectures"])
    judged = {"tuning": names & TUNING, "others": names - TUNING, "all": names}[arguments.on]
    fused = {name: np.zeros(len(table), bool) for name in ("rules", "classifier", "never")}
    fused["always"], seen = ~fused["never"], np.zeros(len(table), bool)
    for architecture in sorted(judged):
        own = np.array([architecture in owners for owners in table["architectures"]])
        rules, classifier = learn_starter(table[~own], source, standard=replace(PORTABLE, **changes))
        fused["rules"][own] = fired(rules, table[own])
        fused["classifier"][own] = classifier.would_fuse(table[own])
        seen |= own
    print(f"{len(table):,} labels of {source.info}, with each of {', '.join(sorted(judged))} left out")
    print("| Samples | Decided by | Regret | Harmful | Win coverage |\n| --- | --- | ---: | ---: | ---: |")
    for samples, side in (("no matmul or conv", ~is_dense(table)), ("matmul and conv", is_dense(table))):
        for name, chosen in fused.items():
            got = score(table[seen & side], chosen[seen & side])
            print(f"| {samples} | {name} | {got.regret:.1%} | {got.harmful:.1%} | {got.win_coverage:.2f} |")


if __name__ == "__main__":
    main()
