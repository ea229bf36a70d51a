"""Adds this CPU's labels to the shipped ones. Run it as `python -m discovery.shipped_labels STEP FOLDER`.

`choose` writes a queue of the zoo's samples, by the labels so far and the starter rules. `measure` goes on
through the queues, the latest first, and needs the machine to itself. `ship` writes the labels' file.
Any step may be cut short and run again. FOLDER may be a workspace, whose timed plans then count too.
"""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import astuple
from itertools import islice
from pathlib import Path
from typing import Any

from gpu_profiler.backends.registry import open_device
from gpu_profiler.labels.label import Origin
from gpu_profiler.labels.parquet import export_labels, read_labels
from gpu_profiler.labels.store import LabelStore
from gpu_profiler.measure.device import Device
from gpu_profiler.measure.staleness import generator_hash, versions_of
from gpu_profiler.profile import profile
from hostutil.errors import FusemineError
from opgraph.fusion.sample import Sample
from opgraph.targets import DEFAULT_TARGET

_DATA = Path(__file__).parents[1] / "data"


def choose(options: argparse.Namespace, store: LabelStore, device: Device[Any]) -> str:
    # Measuring starts seconds sooner without these.
    from discovery.dataset.table import decisions, label_table
    from discovery.evaluation.missed_decisions import missed_decisions
    from discovery.evaluation.timing_store import PlanStore
    from discovery.learning.classifier import train
    from discovery.mining.mine import mine
    from discovery.sampling.active_learning import most_useful
    from discovery.sampling.label_budget import with_rivals
    from discovery.sampling.queue import distinct
    from rule_export.lint.check import load_rules

    shipped, origins = read_labels(options.labels)
    store.merge((x for x in shipped if (x.device, x.versions) == (device.info, versions_of(device))), origins)
    own, seed = store.labels(device.info), len(_queues(options.folder))
    labelled = {label.sample.key for label in own}
    others = [label for label in shipped if label.sample.key not in labelled]
    classifier = train(decisions(label_table([*own, *others], store.origins())), seed)
    mining, rules = mine([options.models], cache_dir=options.folder / "cache"), load_rules(options.rules)
    queue, count = options.folder / f"queue{seed:03}.jsonl", 0
    with PlanStore(options.folder / "plans.sqlite") as plans, queue.open("w", buffering=1) as file:
        missed = missed_decisions(mining.models, rules, plans, device.info)
        chosen = most_useful(mining, classifier.risks, rules, labelled, missed, seed)
        for mined in islice(distinct(with_rivals(chosen, mining)), options.count):
            entry = mined.sample.key, mined.sample.to_json(), list(map(astuple, mined.origins))
            file.write(json.dumps(entry) + "\n")
            count += 1
    return f"{queue} holds {count:,} samples."


def measure(options: argparse.Namespace, store: LabelStore, device: Device[Any]) -> str:
    done = store.keys_made_with(device.info, versions_of(device), generator_hash())
    done -= store.noisy_keys(device.info)

    def samples() -> Iterator[Sample]:
        for queue in reversed(_queues(options.folder)):
            # A line without its end is one that `choose` did not finish.
            entries = [json.loads(line) for line in queue.read_text().split("\n")[:-1]]
            store.add_origins({key: [Origin(*fields) for fields in origins] for key, _, origins in entries})
            yield from (Sample.from_json(sample) for key, sample, _ in entries if key not in done)

    counts = profile(samples(), device, store, options.budget)
    return f"{counts}; {store.devices().get(device.info, 0):,} labels in all."


def ship(options: argparse.Namespace, store: LabelStore, device: Device[Any]) -> str:
    """The folder's labels take the place of all that the file had of this device."""
    shipped, origins = read_labels(options.labels)
    if not (own := store.labels(device.info)):
        raise FusemineError(
            f"{options.folder}: it has no label of {device.info}. Run `choose` and `measure`."
        )
    with LabelStore() as both:
        both.merge((label for label in shipped if label.device != device.info), origins)
        both.merge(own, store.origins())
        return f"{options.labels} holds {export_labels(both, options.labels):,} labels."


def _queues(folder: Path) -> list[Path]:
    return sorted(folder.glob("queue*.jsonl"))


def main(arguments: Sequence[str]) -> str | None:
    """Gives what went wrong, if anything did."""
    steps = {step.__name__: step for step in (choose, measure, ship)}
    parser = argparse.ArgumentParser("python -m discovery.shipped_labels", description=__doc__)
    parser.add_argument("step", choices=steps)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--count", type=int, default=5000, help="samples to choose")
    parser.add_argument("--budget", type=float, default=600, help="seconds to measure for")
    parser.add_argument("--models", type=Path, default=_DATA / "zoo")
    parser.add_argument("--rules", type=Path, default=_DATA / "rules" / "cpu.rules")
    parser.add_argument("--labels", type=Path, default=_DATA / "labels" / "cpu.parquet")
    options = parser.parse_args(arguments)
    try:
        with LabelStore(options.folder / "labels.sqlite") as store:
            device = open_device(DEFAULT_TARGET, 1, 0, options.folder / "cache")
            print(steps[options.step](options, store, device))
    except FusemineError as error:
        return str(error)
    return None


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
