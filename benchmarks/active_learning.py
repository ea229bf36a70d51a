"""Plots regret against the number of labels, for active learning and for random sampling.

python benchmarks/active_learning.py POOL PLOT.png [--judge LABELS] [--seeds N] [--tuning]

POOL comes from random_pool.py. A discovery's own labels will not do: they were chosen actively, so a random
draw from them has had half the choosing done for it. The pool is replayed, with a label revealed once its
sample is chosen. Each seed deals the architectures into folds, and rules learned without a fold are scored on
its labels, one decision at a time. The intervals are 95%, over the seeds; all seeds share the one pool.
"""

import argparse
import random
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from scipy import stats

from discovery.dataset.table import decisions
from discovery.learning.sample_weights import is_dense
from discovery.metrics.label_regret import TUNING, fired, score
from discovery.mining.mine import Mined, Mining, mine
from discovery.sampling.active_learning import Chooser
from discovery.sampling.label_source import Source
from discovery.sampling.queue import in_order
from discovery.starter import read_source, starter_rules
from fusemine.workspace import shipped

FOLDS = 3
SHARES_OF_THE_POOL = {"active": (1 / 8, 1 / 4, 1 / 2), "random": (1 / 8, 1 / 4, 1 / 2, 1)}
SIDES = ("without matmuls and convs", "all samples")


@cache
def read(path: Path) -> tuple[Source, pd.DataFrame]:
    source = read_source(path)
    return source, decisions(source.table())


@cache
def some_mining() -> Mining:
    """The pool's samples take the place of its own."""
    return mine([shipped.ZOO / "lstm.onnx"])


def chosen_actively(pool: pd.DataFrame, source: Source, seed: int, count: int) -> list[str]:
    """As a discovery chooses, but without sweeps and hard cases, which the pool has no labels of."""
    mined = [Mined(row.sample, tuple(row.origins)) for row in pool.itertuples()]
    merges, takeovers = (tuple(m for m in mined if m.sample.is_takeover == kind) for kind in (False, True))
    mining = replace(
        some_mining(), target=source.info.target, merges=merges, patterns=(), takeovers=takeovers
    )
    offers = in_order(mining, seed, mined_only=True)
    chosen = Chooser(partial(source.store.label, source.info)).choose(offers)
    return [each.sample.key for each in islice(chosen, count)]


def replay(arguments: argparse.Namespace, seed: int) -> list[dict[str, object]]:
    (source, table), (_, judges) = read(arguments.pool), read(arguments.judge or arguments.pool)
    judges = judges[judges["frequency"] > 0]
    if arguments.tuning:
        judges = judges[judges["architectures"].map(TUNING.issuperset)]
    names = sorted(frozenset().union(*table["architectures"]))
    random.Random(seed).shuffle(names)
    fused: defaultdict[tuple[str, float], np.ndarray] = defaultdict(lambda: np.zeros(len(judges), bool))
    counts = defaultdict(list)
    for fold in range(FOLDS):
        is_seen = set(names[fold::FOLDS]).isdisjoint
        pool, unseen = table[table["architectures"].map(is_seen)], ~judges["architectures"].map(is_seen)
        orders = {
            "active": chosen_actively(
                pool, source, seed, round(max(SHARES_OF_THE_POOL["active"]) * len(pool))
            ),
            "random": random.Random(seed).sample(list(pool.index), len(pool)),
        }
        for way, keys in orders.items():
            for share in SHARES_OF_THE_POOL[way]:
                labelled = pool.loc[sorted(keys[: round(share * len(pool))])]
                fused[way, share][unseen] = fired(starter_rules(labelled, source, seed), judges[unseen])
                counts[share].append(len(labelled))
    return [
        {"seed": seed, "side": side, "way": way, "share": share, "labels": np.mean(counts[share])}
        | {"regret": score(judges[rows], chosen[rows]).regret}
        for side, rows in zip(SIDES, (~is_dense(judges), np.ones(len(judges), bool)), strict=True)
        for (way, share), chosen in fused.items()
    ]


def margin(values: pd.Series) -> float:
    return float(stats.t.ppf(0.975, len(values) - 1) * values.sem())


def print_halves(runs: pd.DataFrame) -> None:
    regret = runs.set_index(["side", "way", "share", "seed"])["regret"].sort_index()
    labels = runs.groupby("share")["labels"].first()
    print("Active learning from half the labels, less random sampling, seed by seed:")
    for side in SIDES:
        for share in SHARES_OF_THE_POOL["active"]:
            more = regret[side, "active", share] - regret[side, "random", 2 * share]
            low, high = more.mean() - margin(more), more.mean() + margin(more)
            word = "better" if high < 0 else "worse" if low > 0 else "tied"
            counts = f"{labels[share]:,} against {labels[2 * share]:,}"
            print(f"  {side}, {counts}: {more.mean():+.1%} ({low:+.1%} to {high:+.1%}), {word}")


def plot(curves: pd.DataFrame, path: Path) -> None:
    figure = Figure(figsize=(8, 3), layout="constrained")
    for side, axes in zip(SIDES, figure.subplots(1, 2), strict=True):
        for way in SHARES_OF_THE_POOL:
            curve = curves.loc[side, way]
            axes.plot(curve.index, curve["mean"], marker="o", label=way)
            low, high = curve["mean"] - curve["margin"], curve["mean"] + curve["margin"]
            axes.fill_between(curve.index, low, high, alpha=0.15)
        axes.set(title=side, xlabel="labels", ylabel="regret", xscale="log", ylim=(0, None))
        axes.set_xticks(curve.index, map(str, curve.index))
        axes.minorticks_off()
        axes.yaxis.set_major_formatter(PercentFormatter(1, 0))
        axes.legend()
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pool", type=Path)
    parser.add_argument("plot", type=Path)
    parser.add_argument(
        "--judge", type=Path, help="labels of the same device to score on, in place of the pool"
    )
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--tuning", action="store_true", help="score on the tuning architectures alone")
    parser.add_argument("--jobs", type=int, help="processes; by default one for each core")
    arguments = parser.parse_args()
    (source, table), (judge, _) = read(arguments.pool), read(arguments.judge or arguments.pool)
    if source.info != judge.info or arguments.seeds < 2:
        parser.error("it takes the labels of one device, and two seeds or more")
    with ProcessPoolExecutor(arguments.jobs, get_context("spawn")) as executor:
        replays = executor.map(partial(replay, arguments), range(arguments.seeds))
        runs = pd.DataFrame([row for rows in replays for row in rows])
    runs["labels"] = runs.groupby("share")["labels"].transform("mean").round().astype(int)
    curves = runs.groupby(["side", "way", "labels"])["regret"].agg(["mean", margin])
    print(f"A pool of {len(table):,} labels of {source.info}; regret over {arguments.seeds} seeds")
    print(curves.map("{:.1%}".format).to_string())
    print_halves(runs)
    plot(curves, arguments.plot)


if __name__ == "__main__":
    main()
