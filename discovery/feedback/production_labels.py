"""What latencies from production add to a discovery's labels."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from discovery.dataset.table import label_table
from discovery.mining.mine import Mining
from discovery.sampling.label_source import Source
from gpu_profiler.labels.label import Origin
from gpu_profiler.labels.production_latency import Latency


def with_production(
    source: Source, latencies: Sequence[Latency], mining: Mining
) -> tuple[pd.DataFrame, list[str]]:
    """The source's table, and notes. A node's latency on its device goes before its own label."""
    nodes = sorted((each for each in latencies if each.sample), key=lambda each: each.imported_at)
    own = {each.sample.key: each for each in nodes if each.sample and each.is_on(source.info)}
    others = Counter(
        str(e.device) for e in nodes if e.device.target == mining.target and not e.is_on(source.info)
    )
    notes = [
        f"Latencies from production on {device} were left out ({count:,}): devices are never mixed."
        for device, count in others.items()
    ]
    table = source.table()
    if not own:
        return table, notes
    files = ", ".join(sorted({each.source.rpartition(":")[0] for each in own.values()}))
    notes.append(f"Production measured {len(own):,} of the labels, which came from {files}.")
    origins = {
        **{key: [Origin(Path(each.model).stem, "", 1, own_shapes=True)] for key, each in own.items()},
        **{m.sample.key: list(m.origins) for m in (*mining.patterns, *mining.merges, *mining.single_ops)},
        **source.store.origins(),
    }
    labels = table["label"].to_dict() | {key: each.as_label() for key, each in own.items()}
    return label_table(labels.values(), origins), notes
