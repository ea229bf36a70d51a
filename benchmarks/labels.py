"""How far a label can be trusted, and which samples are worth one."""

import random
import statistics
from collections import Counter
from collections.abc import Iterator
from itertools import islice, zip_longest
from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
import typer
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from scipy import stats

from benchmarks.common import command_line, scratch_device
from discovery.dataset.table import decisions, label_table
from discovery.learning.classifier import train
from discovery.learning.sample_weights import pays, sample_weights
from discovery.mining.mine import mine
from discovery.sampling.queue import in_order
from fusemine.workspace import shipped
from gpu_profiler.labels.parquet import read_labels
from gpu_profiler.labels.store import LabelStore
from gpu_profiler.profile import profile
from hostutil.scratch import scratch_folder
from opgraph.fusion.sample import library_parts

app = command_line(__doc__)

DEFAULT_RUN = 2000
"""Samples are drawn from the first this many, about what a default discovery labels."""
LABELS = (250, 500, 1000, 2000, 4000)
WAYS = ("active", "random")


def labelled(samples, device, title):
    """Each against the same baseline as in a discovery: the quicker kernel of each lone library op."""
    with LabelStore() as store:
        counts = profile((x for s in samples for x in (*library_parts(s).values(), s)), device, store)
        print(f"{title}: {counts.measured / counts.elapsed_s:.1f} labels a second; {counts}")
        return {s.key: label for s in samples if (label := store.label(device.info, s.key))}


def first_labels(path, count, seed, device):
    draw = random.Random(seed).sample
    if path:
        labels = [label for label in read_labels(path)[0] if label.device == device.info]
        if not labels:
            raise SystemExit(f"{path} holds no label of {device.info}")
        return {label.sample.key: label for label in draw(labels, min(count, len(labels)))}
    with scratch_folder() as cache:
        mining = mine([shipped.ZOO], target=device.info.target, cache_dir=cache)
    samples = [mined.sample for mined in islice(in_order(mining), DEFAULT_RUN)]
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
    cache: Annotated[Path | None, typer.Option(help="Keep the compiled kernels here.")] = None,
):
    """Measures labels again, and counts how many keep their verdict. Stored ones are measured twice."""
    with scratch_device(threads, target, cache) as device:
        first = first_labels(labels, count, seed, device)
        for _ in range(2 if labels else 1):
            again = labelled([label.sample for label in first.values()], device, "measured again")
            print_changes([(first[key], label) for key, label in again.items()])
            first = again


def regret(classifier, table) -> float:
    """The weight of the labels that it decides wrongly, over that of all."""
    weights = sample_weights(table)
    return float(weights[classifier.would_fuse(table) != pays(table)].sum() / weights.sum())


def replay(table: pd.DataFrame, seed: int) -> Iterator[dict[str, object]]:
    names = sorted(frozenset().union(*table["architectures"]))
    is_seen = table["architectures"].map(set(random.Random(seed).sample(names, len(names) // 4)).isdisjoint)
    pool, unseen = table[is_seen].sample(frac=1, random_state=seed), table[~is_seen]
    for way in WAYS:
        keys = list(pool.index[: LABELS[0]])
        for count, following in zip_longest(LABELS, LABELS[1:]):
            classifier, rest = train(pool.loc[keys], seed), pool.drop(keys)
            yield {"seed": seed, "way": way, "labels": count, "regret": regret(classifier, unseen)}
            if following:
                order = np.argsort(-classifier.risks(rest)) if way == "active" else np.arange(len(rest))
                keys += list(rest.index[order[: following - count]])


def margin(values: pd.Series) -> float:
    return float(stats.t.ppf(0.975, len(values) - 1) * values.sem())


def plot(curves: pd.DataFrame, path: Path) -> None:
    figure = Figure(figsize=(5, 3), layout="constrained")
    axes = figure.subplots()
    for way in WAYS:
        curve = curves.loc[way]
        axes.plot(curve.index, curve["mean"], marker="o", label=way)
        low, high = curve["mean"] - curve["margin"], curve["mean"] + curve["margin"]
        axes.fill_between(curve.index, low, high, alpha=0.15)
    axes.set(xlabel="labels", ylabel="wrong decisions, by weight", xscale="log", ylim=(0, None))
    axes.set_xticks(LABELS, map(str, LABELS))
    axes.minorticks_off()
    axes.yaxis.set_major_formatter(PercentFormatter(1, 0))
    axes.legend()
    figure.savefig(path, dpi=90)


@app.command()
def active_learning(labels: Path, picture: Path, seeds: Annotated[int, typer.Option(min=2)] = 4):
    """Plots the classifier's mistakes against the number of its labels, chosen by its risk or at random.

    It replays the labels of the file's main device, each revealed once its sample is chosen. Each seed holds
    out a quarter of the architectures to score on. The intervals are 95%, over the seeds. Labels that were
    themselves chosen actively flatter the random draw.
    """
    found, origins = read_labels(labels)
    [(device, _)] = Counter(label.device for label in found).most_common(1)
    table = decisions(label_table([label for label in found if label.device == device], origins))
    runs = pd.DataFrame([row for seed in range(seeds) for row in replay(table, seed)])
    curves = runs.groupby(["way", "labels"])["regret"].agg(["mean", margin])
    print(f"{len(table):,} labels of {device}; the share of weight that is decided wrongly")
    print(curves.map("{:.1%}".format).to_string())
    plot(curves, picture)


if __name__ == "__main__":
    app()
