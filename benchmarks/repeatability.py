"""Measures labels again, and counts how many keep their verdict.

python benchmarks/repeatability.py                      # labels the zoo first, and reports the rate
python benchmarks/repeatability.py --labels FILE        # a workspace's label store, or a Parquet file
"""

import argparse
import random
import statistics
import tempfile
from collections import Counter
from itertools import islice
from pathlib import Path

from discovery.mining.mine import mine
from discovery.sampling.queue import in_order
from gpu_profiler.backends.registry import TARGETS, open_device
from gpu_profiler.labels.parquet import read_labels
from gpu_profiler.labels.store import LabelStore
from gpu_profiler.profile import profile

ZOO = Path(__file__).parents[1] / "data" / "zoo"
DEFAULT_RUN = 2000
"""Samples are drawn from the first this many, about what a default discovery labels."""


def labelled(samples, device, title):
    with LabelStore() as store:
        counts = profile(samples, device, store)
        print(f"{title}: {counts.measured / counts.elapsed_s:.1f} labels a second; {counts}")
        return {label.sample.key: label for label in store.labels(device.info)}


def first_labels(options, device):
    draw = random.Random(options.seed).sample
    if options.labels:
        labels = [label for label in read_labels(options.labels)[0] if label.device == device.info]
        if not labels:
            raise SystemExit(f"{options.labels} holds no label of {device.info}")
        return {label.sample.key: label for label in draw(labels, min(options.count, len(labels)))}
    samples = [m.sample for m in islice(in_order(mine([ZOO], target=device.info.target)), DEFAULT_RUN)]
    return labelled(draw(samples, options.count), device, "first run, compiling included")


def report(pairs):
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


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--labels", type=Path)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--target", choices=TARGETS, default="cpu")
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache_dir:
        device = open_device(options.target, options.threads, 0, Path(cache_dir))
        print(device.info)
        first = first_labels(options, device)
        again = labelled([label.sample for label in first.values()], device, "measured again")
    report([(first[key], label) for key, label in again.items()])


if __name__ == "__main__":
    main()
