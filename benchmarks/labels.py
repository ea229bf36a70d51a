"""How far a label can be trusted, and which samples are worth one."""

import random
import statistics
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from multiprocessing import get_context
from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
import typer
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from scipy import stats

from benchmarks.common import command_line, scratch_device
from discovery.dataset.table import decisions
from discovery.learning.sample_weights import is_dense
from discovery.metrics.label_regret import fired, score
from discovery.mining.mine import Mined, Mining, mine
from discovery.sampling.active_learning import Chooser
from discovery.sampling.label_source import Source
from discovery.sampling.queue import MAX_ELEMENTS, elements_in, in_order
from discovery.starter import read_source, starter_rules
from fusemine.workspace import shipped
from fusemine.workspace.workspace import Workspace
from gpu_profiler.backends.registry import open_device
from gpu_profiler.labels.parquet import export_labels, read_labels
from gpu_profiler.labels.store import LabelStore
from gpu_profiler.profile import profile
from kernelgen.lower.group import lowers_to_strides

app = command_line(__doc__)

DEFAULT_RUN = 2000
"""Samples are drawn from the first this many, about what a default discovery labels."""
FOLDS = 3
SHARES_OF_THE_POOL = {"active": (1 / 8, 1 / 4, 1 / 2), "random": (1 / 8, 1 / 4, 1 / 2, 1)}
SIDES = ("without matmuls and convs", "all samples")
TUNING = frozenset({"bert", "llama", "swin", "mobilenet", "unet", "dlrm", "lstm"})
"""The architectures whose scores may have a say in active learning's constants."""


def labelled(samples, device, title):
    with LabelStore() as store:
        counts = profile(samples, device, store)
        print(f"{title}: {counts.measured / counts.elapsed_s:.1f} labels a second; {counts}")
        return {label.sample.key: label for label in store.labels(device.info)}


def first_labels(path, count, seed, device):
    draw = random.Random(seed).sample
    if path:
        labels = [label for label in read_labels(path)[0] if label.device == device.info]
        if not labels:
            raise SystemExit(f"{path} holds no label of {device.info}")
        return {label.sample.key: label for label in draw(labels, min(count, len(labels)))}
    samples = [
        m.sample for m in islice(in_order(mine([shipped.ZOO], target=device.info.target)), DEFAULT_RUN)
    ]
    return labelled(draw(samples, count), device, "first run, compiling included")


def print_changes(pairs):
    changes = Counter((first.verdict, again.verdict) for first, again in pairs)
    kept = sum(count for (before, after), count in changes.items() if before == after)
    moves = sorted(abs(again.speedup / first.speedup - 1) for first, again in pairs)
    print(f"verdicts at first: {dict(Counter(first.verdict for first, _ in pairs))}")
    print(f"kept their verdict: {kept} of {len(pairs)}, {kept / len(pairs):.1%} (target 95%)")
    print(f"between win and loss: {changes['win', 'loss'] + changes['loss', 'win']} (target 0)")
    print(f"median noise: {statistics.median(again.noise for _, again in pairs):.2%} (target under 3%)")
    print(f"speedups moved by: median {statistics.median(moves):.2%}, at most {moves[-1]:.1%}")
    for first, again in pairs:
        if first.verdict != again.verdict:
            ops = " ".join(node.op for node in first.sample.group.nodes)
            both = (
                f"{x.verdict} {x.speedup:.3f}x ±{x.noise:.1%} {x.fused_us:.4g} us" for x in (first, again)
            )
            print(f"  {' -> '.join(both)}: {ops[:60]} on {first.sample.group.types['v0']}")


@app.command()
def repeatability(
    labels: Annotated[
        Path | None,
        typer.Option(help="A label store or a Parquet file; by default the zoo is labelled first."),
    ] = None,
    count: int = 200,
    seed: int = 0,
    target: str = "cpu",
    threads: int = 1,
):
    """Measures labels again, and counts how many keep their verdict."""
    with scratch_device(threads, target) as device:
        first = first_labels(labels, count, seed, device)
        again = labelled([label.sample for label in first.values()], device, "measured again")
    print_changes([(first[key], label) for key, label in again.items()])


@app.command()
def random_pool(
    folder: Annotated[Path, typer.Argument(metavar="WORKSPACE")], parquet: Path, budget: float = 400
):
    """Labels mined samples that are drawn at random, as a pool that favours no way of choosing.

    The draw is the same on every run, so a rerun goes on with it. A fresh label of the workspace is reused,
    and the new ones are added to the workspace.
    """
    workspace = Workspace.at(folder)
    workspace.create()
    with workspace.cache() as cache, LabelStore(workspace.labels) as store, LabelStore() as pool:
        device = open_device("cpu", 1, 0, cache)
        mining = mine([shipped.ZOO], cache_dir=cache)
        drawn = [m for m in (*mining.merges, *mining.single_ops) if elements_in(m.sample) <= MAX_ELEMENTS]
        drawn.sort(key=lambda mined: random.Random(mined.sample.key).random())
        origins = {mined.sample.key: mined.origins for mined in drawn}
        store.add_origins(origins)
        reached = []

        def samples():
            for mined in drawn:
                if lowers_to_strides(mined.sample.group):
                    reached.append(mined.sample.key)
                    yield mined.sample

        counts = profile(samples(), device, store, budget)
        # Of the batch that the budget cut short, the labels that a discovery chose would be too many.
        labels = [store.label(device.info, key) for key in reached]
        last_new = max(range(len(labels)), key=lambda at: labels[at].measured_at if labels[at] else 0)
        whole = counts.elapsed_s < budget
        pool.merge(filter(None, labels if whole else labels[: last_new + 1]), origins)
        print(f"{export_labels(pool, parquet):,} of {len(drawn):,} samples, on {device.info}; {counts}")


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
    merges, single_ops = (tuple(m for m in mined if m.sample.is_single_op == kind) for kind in (False, True))
    mining = replace(
        some_mining(), target=source.info.target, merges=merges, patterns=(), single_ops=single_ops
    )
    offers = in_order(mining, seed, mined_only=True)
    chosen = Chooser(partial(source.store.label, source.info)).choose(offers)
    return [each.sample.key for each in islice(chosen, count)]


def replay(pool_path: Path, judge_path: Path, tuning: bool, seed: int) -> list[dict[str, object]]:
    (source, table), (_, judges) = read(pool_path), read(judge_path)
    judges = judges[judges["frequency"] > 0]
    if tuning:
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


@app.command()
def active_learning(
    pool: Path,
    picture: Path,
    judge: Annotated[
        Path | None, typer.Option(help="Labels of the same device to score on, in place of the pool.")
    ] = None,
    seeds: Annotated[int, typer.Option(min=2)] = 10,
    tuning: Annotated[bool, typer.Option(help="Score on the tuning architectures alone.")] = False,
    jobs: Annotated[int | None, typer.Option(help="Processes; by default one for each core.")] = None,
):
    """Plots regret against the number of labels, for active learning and for random sampling.

    POOL comes from `random-pool`. A discovery's own labels will not do: they were chosen actively, so a
    random draw from them has had half the choosing done for it. The pool is replayed, with a label revealed
    once its sample is chosen. Each seed deals the architectures into folds, and rules learned without a fold
    are scored on its labels, one decision at a time. The intervals are 95%, over the seeds.
    """
    (source, table), (judges, _) = read(pool), read(judge or pool)
    if source.info != judges.info:
        raise typer.BadParameter(f"{pool} and {judge} hold the labels of different devices")
    with ProcessPoolExecutor(jobs, get_context("spawn")) as executor:
        replays = executor.map(partial(replay, pool, judge or pool, tuning), range(seeds))
        runs = pd.DataFrame([row for rows in replays for row in rows])
    runs["labels"] = runs.groupby("share")["labels"].transform("mean").round().astype(int)
    curves = runs.groupby(["side", "way", "labels"])["regret"].agg(["mean", margin])
    print(f"A pool of {len(table):,} labels of {source.info}; regret over {seeds} seeds")
    print(curves.map("{:.1%}".format).to_string())
    print_halves(runs)
    plot(curves, picture)


if __name__ == "__main__":
    app()
