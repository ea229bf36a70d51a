"""How long the engine and `fusemine mine` take on a large graph, against one a tenth of its size.

Run from the repository root: python -m benchmarks.engine [--nodes N] [--shape NAME] [--only engine|mine]
"""

import argparse
import platform
import tempfile
import time
from pathlib import Path

from benchmarks.made_models import LARGE, write_large
from benchmarks.mining import mine
from opgraph.onnx_io.importer import load
from rule_export.language.parser import parse_rules
from rule_export.planner.plan_graph import plan_graph

RULES = """
rule merge for cpu { pattern any -> any  guard recompute <= 1 and bytes_saved >= 1 KiB  rewrite fuse }
rule gate for cpu { pattern Mul(Mul(x, Sigmoid(x)), y)  guard dtype == f32  rewrite fuse }
rule attention for cpu { pattern attention  guard sequence_length >= 64  rewrite fuse }
rule batch for cpu { pattern matmul || matmul  guard constant_weights == 1  rewrite batch }
rule beside for cpu { pattern any || any  guard sibling_bytes <= 64 KiB and siblings <= 16  rewrite fuse }
"""


def engine_s(path):
    graph, rules = load(path).graph, parse_rules(RULES)
    start = time.process_time()
    plan_graph(graph, rules, "cpu")
    return time.process_time() - start


def mine_s(path):
    with tempfile.TemporaryDirectory() as workspace:
        return mine(path, workspace)[1]


def main():
    timers = {"engine": engine_s, "mine": mine_s}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=50_000)
    parser.add_argument("--shape", choices=LARGE, action="append")
    parser.add_argument("--only", choices=timers)
    given = parser.parse_args()
    print(f"Python {platform.python_version()}; {given.nodes // 10:,} and {given.nodes:,} nodes")
    for shape in given.shape or LARGE:
        with tempfile.TemporaryDirectory() as folder:
            paths = {Path(folder, f"{nodes}.onnx"): nodes for nodes in (given.nodes // 10, given.nodes)}
            for path, nodes in paths.items():
                write_large(path, shape, nodes)
            for name in [given.only] if given.only else timers:
                small, large = map(timers[name], paths)
                print(f"{shape:12} {name:7} {small:6.2f} s {large:6.2f} s {large / small:5.1f} times")


if __name__ == "__main__":
    main()
