"""Labels mined samples that are drawn at random, as a pool that favours no way of choosing.

python benchmarks/random_pool.py WORKSPACE POOL.parquet [--budget SECONDS]

The draw is from all the zoo's merges and takeovers, and is the same on every run, so a rerun goes on with it.
A fresh label of the workspace is reused, and the new ones are added to the workspace.
"""

import argparse
import random
from pathlib import Path

from discovery.mining.mine import mine
from discovery.sampling.queue import MAX_ELEMENTS, elements_in
from fusemine.workspace import shipped
from fusemine.workspace.workspace import Workspace
from gpu_profiler.backends.registry import open_device
from gpu_profiler.labels.parquet import export_labels
from gpu_profiler.labels.store import LabelStore
from gpu_profiler.profile import profile
from kernelgen.lower.group import lowers_to_strides


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workspace", type=Path)
    parser.add_argument("pool", type=Path)
    parser.add_argument("--budget", type=float, default=400)
    arguments = parser.parse_args()
    workspace = Workspace.at(arguments.workspace)
    workspace.create()
    with workspace.cache() as cache, LabelStore(workspace.labels) as store, LabelStore() as pool:
        device = open_device("cpu", 1, 0, cache)
        mining = mine([shipped.ZOO], cache_dir=cache)
        drawn = [m for m in (*mining.merges, *mining.takeovers) if elements_in(m.sample) <= MAX_ELEMENTS]
        drawn.sort(key=lambda mined: random.Random(mined.sample.key).random())
        origins = {mined.sample.key: mined.origins for mined in drawn}
        store.add_origins(origins)
        reached = []

        def samples():
            for mined in drawn:
                if lowers_to_strides(mined.sample.group):
                    reached.append(mined.sample.key)
                    yield mined.sample

        counts = profile(samples(), device, store, arguments.budget)
        # Of the batch that the budget cut short, the labels that a discovery chose would be too many.
        labels = [store.label(device.info, key) for key in reached]
        last_new = max(range(len(labels)), key=lambda at: labels[at].measured_at if labels[at] else 0)
        whole = counts.elapsed_s < arguments.budget
        pool.merge(filter(None, labels if whole else labels[: last_new + 1]), origins)
        print(
            f"{export_labels(pool, arguments.pool):,} of {len(drawn):,} samples, on {device.info}; {counts}"
        )


if __name__ == "__main__":
    main()
