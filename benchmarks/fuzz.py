"""Damaged models and rule files, through mining, planning, kernel generation and the first half of `apply`.

python benchmarks/fuzz.py [COUNT [FIRST_SEED]]

A fault is a traceback, a crash, a minute without an answer, a gigabyte of memory, or an error that names no
file. The seeds are the test cases, small zoo models, ONNX's node cases, and the rules that we ship
or document.
"""

import shutil
import sys
import tempfile
import time
from pathlib import Path

from tests.fuzzing.trials import damaged_file, fuzz, seed_models, seed_rules
from tests.node_cases import as_arrays, node_cases, with_constants

ZOO = ("preprocessing", "lstm", "unet_block")
LARGEST_SEED_BYTES, MOST_SEED_NODES = 1 << 16, 20


def node_case_models() -> list:
    """With their parameters as constants, so that those are read, and get damaged."""
    models = []
    for case in node_cases():
        given = as_arrays(case.data_sets[0][0]) or []
        feeds = dict(zip((value.name for value in case.model.graph.input), given, strict=False))
        models.append(with_constants(case.model, feeds, list(feeds)[1:]))
    return [m for m in models if m.ByteSize() < LARGEST_SEED_BYTES and len(m.graph.node) < MOST_SEED_NODES]


def main(count: int = 2000, first_seed: int = 0) -> int:
    own, cases, rules = seed_models(ZOO), node_case_models(), seed_rules()
    seeds = range(first_seed, first_seed + count)
    folder, started = Path(tempfile.mkdtemp(prefix="fuzz-")), time.monotonic()
    files = ((seed, damaged_file(seed, cases if seed % 2 else own, rules)) for seed in seeds)
    outcomes, faults = fuzz(files, folder)
    for path, fault in faults.items():
        print(f"{path}\n{fault}\n")
    for (suffix, outcome), number in sorted(outcomes.items()):
        print(f"{number:6,} {suffix} {outcome}")
    print(f"{len(faults)} faults in {count:,} damaged files, in {time.monotonic() - started:.0f} s")
    if not faults:
        shutil.rmtree(folder)
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
