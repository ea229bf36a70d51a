"""How time and memory grow with the number of models, the size of a graph and the number of labels."""

import platform
import resource
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import pandas as pd
import typer

from benchmarks.common import command_line, run_fusemine, scratch_folder
from discovery.dataset.split import split_table
from discovery.dataset.table import decisions
from discovery.learning.classifier import train, training_report
from discovery.learning.distill import Distiller
from discovery.learning.learn_rules import learn_steps
from discovery.metrics.label_regret import fired
from discovery.starter import read_source
from featurize.features import FEATURES
from fusemine.workspace import shipped
from gpu_profiler.labels.label import TIE_MARGIN
from hostutil.cores import usable_cores
from opgraph.onnx_io.importer import load
from rule_export.language.parser import parse_rules
from rule_export.planner.plan_graph import plan_by_rules
from tests.made_models import LARGE, RULES, write_large, write_varied

app = command_line(__doc__)

VARIANTS = 10
"""Made-up architectures for each real one."""


@app.command()
def mining(models: int = 1000):
    """`fusemine mine` on many distinct models, fresh and unchanged, and on a tenth as many."""
    print(f"{usable_cores()} cores")
    fresh_s = []
    for count in (models // 10, models):
        with scratch_folder() as folder, scratch_folder() as workspace:
            nodes = write_varied(folder, count)
            fresh, again = (run_fusemine(workspace, "mine", folder) for _ in range(2))
        assert fresh.result == again.result and fresh.result["models"] == count
        fresh_s.append(fresh.seconds)
        print(
            f"{count:5} models of {nodes:.0f} nodes, {fresh.result['groups']:,} distinct groups: "
            f"{fresh.seconds:.1f} s and {fresh.peak_bytes / 2**20:.0f} MB; "
            f"unchanged, {again.seconds:.1f} s and {again.peak_bytes / 2**20:.0f} MB"
        )
    print(f"Ten times the models took {fresh_s[1] / fresh_s[0]:.1f} times as long.")


def engine_s(path):
    graph, rules = load(path).graph, parse_rules(RULES)
    start = time.process_time()
    plan_by_rules(graph, rules, "cpu")
    return time.process_time() - start


def mine_s(path):
    with scratch_folder() as workspace:
        return run_fusemine(workspace, "mine", path).seconds


@app.command()
def engine(
    nodes: int = 50_000,
    shapes: Annotated[list[str], typer.Option("--shape")] = tuple(LARGE),
    only: Literal["engine", "mine"] | None = None,
):
    """The engine and `fusemine mine` on a large graph, against one a tenth of its size."""
    timers = {"engine": engine_s, "mine": mine_s}
    print(f"Python {platform.python_version()}; {nodes // 10:,} and {nodes:,} nodes")
    for shape in shapes:
        with scratch_folder() as folder:
            paths = {folder / f"{count}.onnx": count for count in (nodes // 10, nodes)}
            for path, count in paths.items():
                write_large(path, shape, count)
            for name in [only] if only else timers:
                small, large = map(timers[name], paths)
                print(f"{shape:12} {name:7} {small:6.2f} s {large:6.2f} s {large / small:5.1f} times")


def made_up(table: pd.DataFrame, count: int) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    rows = table.iloc[rng.integers(len(table), size=count)].set_axis([f"{at:x}" for at in range(count)])
    scale, variants = 2 ** rng.uniform(-1, 1, count), rng.integers(VARIANTS, size=count)
    sizes = [name for name, f in FEATURES.items() if f.unit in ("bytes", "elements") and name != "alignment"]
    gain = (rows["gain"] + rng.normal(0, 0.02, count)).clip(None, 0.99)
    return rows.assign(
        **{name: np.ceil(rows[name] * scale) for name in sizes},
        gain=gain,
        speedup=1 / (1 - gain),
        saved_us=gain * rows["unfused_us"],
        verdict=np.select([gain > TIE_MARGIN, gain < -TIE_MARGIN], ["win", "loss"], "tie"),
        group_key=rows.index,
        structure=rows["structure"] + variants.astype(str),
        architectures=[
            frozenset(f"{name}{variant}" for name in names)
            for names, variant in zip(rows["architectures"], variants, strict=True)
        ],
    )


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10


@contextmanager
def timed(step: str) -> Iterator[None]:
    started = time.monotonic()
    yield
    print(f"{step}: {time.monotonic() - started:.1f} s")


@app.command()
def training(rows: int = 200_000, labels: Path = shipped.LABELS / "cpu.parquet"):
    """The time and memory of training and distilling on a large table.

    The rows are made up: they are real labels' rows, drawn again with their sizes and gains disturbed. So
    they show speed, and say nothing of any device. Reading and featurising is timed on the real labels.
    """
    source = read_source(labels)
    started, before = time.monotonic(), peak_bytes()
    real = source.table()
    each_ms = 1000 * (time.monotonic() - started) / len(real)
    each_kib = (peak_bytes() - before) / len(real) / 2**10
    print(f"reading and featurising {len(real):,} real labels: {each_ms:.2f} ms and {each_kib:.0f} KiB each")
    table = made_up(decisions(real), rows)
    with timed(f"all steps on {len(table):,} made-up rows"):
        with timed("  splitting"):
            split = split_table(table, 0)
        with timed(f"  training on {len(split.training):,}"):
            classifier = train(split.training, 0, training=split.training, held_out=split.held_out)
        with timed("  calibrating"):
            training_report(classifier, split, split.training, 0)
        with timed("  distilling"):
            rules = learn_steps(split.training, Distiller(classifier, source.info))
        with timed(f"  matching {len(rules)} rules with the held-out rows"):
            for rule in rules:
                fired([rule], split.held_out)
    print(f"peak memory: {peak_bytes() / 2**30:.2f} GiB")


if __name__ == "__main__":
    app()
