"""The samples that the classifier answers for without a label: the mined ones, and sweeps of them."""

from __future__ import annotations

import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

import pandas as pd

from discovery.dataset.table import decisions, mined_table
from discovery.mining.mine import Mined, Mining
from discovery.sampling.epilogues import with_epilogues
from discovery.sampling.family_sweeps import FAMILY_SWEEPS, sweeps_key
from discovery.sampling.queue import at_other_shapes, for_device
from discovery.sampling.shape_sweeps import SINGLE_OP_SWEEPS, SWEEPS, Sweep, swept
from featurize.group_class import PLAIN
from opgraph.targets import TARGETS

_MOST_SWEEPS, _MOST_SWEPT_NODES = 2500, 24
"""Sweeping takes longer than all of learning, and most of all on large groups."""
_MOST_EPILOGUES = 600


def unmeasured_table(mining: Mining, seed: int = 0) -> pd.DataFrame:
    sweeps = for_device(_sweeps(mining, seed), mining.target)
    made = (*sweeps, *islice(with_epilogues(mining.single_ops), _MOST_EPILOGUES))
    every = {mined.sample.key: mined for mined in (*made, *mining.merges, *mining.single_ops)}
    return decisions(mined_table([every[key] for key in sorted(every)]))


def _sweeps(mining: Mining, seed: int) -> Iterator[Mined]:
    """One for each of a draw of the mined samples."""
    draw, limits = random.Random(seed), TARGETS[mining.target].limits
    small = [
        m for m in (*mining.merges, *mining.single_ops) if len(m.sample.group.nodes) <= _MOST_SWEPT_NODES
    ]
    for mined in draw.sample(small, min(len(small), _MOST_SWEEPS)):
        sweeps: Sequence[Sweep] = SINGLE_OP_SWEEPS if mined.sample.is_single_op else SWEEPS
        if mined.sample.group.family not in PLAIN:
            sweeps = FAMILY_SWEEPS[sweeps_key(mined.sample)]
        if sample := swept(mined.sample, draw.choice(sweeps), limits):
            yield replace(at_other_shapes(mined), sample=sample)
