"""The time and memory of training and distilling on a large table.

python benchmarks/training.py [--rows 200000] [--labels data/labels/cpu.parquet]

The rows are made up: they are real labels' rows, drawn again with their sizes and gains disturbed. So they
show speed, and say nothing of any device. Reading and featurising is timed apart, on the real labels.
"""

import argparse
import resource
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd

from discovery.dataset.split import split_table
from discovery.dataset.table import decisions
from discovery.learning.classifier import train, training_report
from discovery.learning.distill import Distiller
from discovery.learning.learn_rules import learn_steps
from discovery.learning.sample_weights import USUAL
from discovery.metrics.label_regret import fired
from discovery.starter import read_source
from featurize.features import FEATURES
from fusemine.workspace import shipped
from gpu_profiler.labels.label import TIE_MARGIN

VARIANTS = 10
"""Made-up architectures for each real one."""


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=200_000)
    parser.add_argument("--labels", type=Path, default=shipped.LABELS / "cpu.parquet")
    arguments = parser.parse_args()
    source = read_source(arguments.labels)
    started, before = time.monotonic(), peak_bytes()
    real = source.table()
    each_ms = 1000 * (time.monotonic() - started) / len(real)
    each_kib = (peak_bytes() - before) / len(real) / 2**10
    print(f"reading and featurising {len(real):,} real labels: {each_ms:.2f} ms and {each_kib:.0f} KiB each")
    table = made_up(decisions(real), arguments.rows)
    with timed(f"all steps on {len(table):,} made-up rows"):
        with timed("  splitting"):
            split = split_table(table, 0)
        with timed(f"  training on {len(split.training):,}"):
            classifier = train(split.training, 0, training=split.training, held_out=split.held_out)
        with timed("  calibrating"):
            training_report(classifier, split, 0)
        with timed("  distilling"):
            rules = learn_steps(split.training, Distiller(classifier, source.info, USUAL))
        with timed(f"  matching {len(rules)} rules with the held-out rows"):
            for rule in rules:
                fired([rule], split.held_out)
    print(f"peak memory: {peak_bytes() / 2**30:.2f} GiB")


if __name__ == "__main__":
    main()
