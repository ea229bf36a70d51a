"""Plots regret against the number of labels, for active learning and for random sampling.

python benchmarks/active_learning.py LABELS PLOT.png [--seeds N]

It replays the labels of a Parquet file or a workspace as a pool: a label is revealed once its sample is
chosen. The architectures are split into folds, and the rules are scored on the labels of the fold left out,
one decision at a time. Both ways get the pool in the same shuffled order; random sampling takes it as it is.
"""

import argparse
import random
from collections import defaultdict
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from discovery.choosing import Chooser
from discovery.dataset import decisions
from discovery.miner import Mined
from discovery.scoring import fired, score
from discovery.sources import Source
from discovery.starter import read_source, starter_rules
from discovery.worth import is_dense

FOLDS = 3
SHARES_OF_THE_POOL = (1 / 16, 1 / 8, 1 / 4, 1 / 2)
SIDES = ("without matmuls and convs", "all samples")


def orders(pool: pd.DataFrame, source: Source, seed: int) -> dict[str, list[str]]:
    offers = [Mined(row.sample, tuple(row.origins)) for row in pool.itertuples()]
    random.Random(seed).shuffle(offers)
    chosen = Chooser(lambda key: source.store.label(source.info, key)).choose(offers)
    return {
        "active": [mined.sample.key for mined in islice(chosen, round(max(SHARES_OF_THE_POOL) * len(pool)))],
        "random": [mined.sample.key for mined in offers],
    }


def replay(table: pd.DataFrame, source: Source, seed: int) -> list[dict[str, object]]:
    names = sorted(frozenset().union(*table["architectures"]))
    random.Random(seed).shuffle(names)
    fused: defaultdict[tuple[str, float], np.ndarray] = defaultdict(lambda: np.zeros(len(table), bool))
    counts = defaultdict(list)
    for fold in range(FOLDS):
        unseen = ~table["architectures"].map(set(names[fold::FOLDS]).isdisjoint).to_numpy(bool)
        pool = table[~unseen]
        for way, keys in orders(pool, source, seed).items():
            for share in (*SHARES_OF_THE_POOL, 1) if way == "random" else SHARES_OF_THE_POOL:
                labelled = pool.loc[keys[: round(share * len(pool))]]
                fused[way, share][unseen] = fired(starter_rules(labelled, source, seed), table[unseen])
                counts[share].append(len(labelled))
    return [
        {"side": side, "way": way, "share": share, "labels": np.mean(counts[share])}
        | {"regret": score(table[rows], chosen[rows]).regret}
        for side, rows in zip(SIDES, (~is_dense(table), np.ones(len(table), bool)), strict=True)
        for (way, share), chosen in fused.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("labels", type=Path)
    parser.add_argument("plot", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    source = read_source(arguments.labels)
    table = decisions(source.table())
    runs = pd.DataFrame([row for seed in range(arguments.seeds) for row in replay(table, source, seed)])
    runs["labels"] = runs.groupby("share")["labels"].transform("mean").round().astype(int)
    curves = runs.groupby(["side", "way", "labels"])["regret"].agg(["mean", "min", "max"])
    print(f"{len(table):,} labels of {source.info}; regret over {arguments.seeds} seeds")
    print(curves.map("{:.1%}".format).to_string())
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    for side, axes in zip(SIDES, figure.subplots(1, 2), strict=True):
        for way in ("active", "random"):
            curve = curves.loc[side, way]
            axes.plot(curve.index, curve["mean"], marker="o", label=way)
            axes.fill_between(curve.index, curve["min"], curve["max"], alpha=0.15)
        axes.set(title=side, xlabel="labels", ylabel="regret", xscale="log", ylim=(0, None))
        axes.set_xticks(curve.index, map(str, curve.index))
        axes.minorticks_off()
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.legend()
    figure.savefig(arguments.plot, dpi=110)


if __name__ == "__main__":
    main()
