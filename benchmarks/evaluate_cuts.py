"""How much of what is fused in whole models lies inside the regions that `evaluate` judges.

python benchmarks/evaluate_cuts.py [--rules FILE] [--cache FOLDER]
"""

import argparse
import tempfile
from collections import Counter
from pathlib import Path

from discovery.evaluation.regions import pieces_of
from fusemine.workspace import shipped
from kernelgen.lower.group import lowers_to_strides
from opgraph.files.find_models import find_models
from ort_backend.load.optimize_cache import optimised_graph
from rule_export.lint.check import load_rules
from rule_export.planner.plan_graph import fuse_all, plan_graph


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rules", type=Path, default=shipped.RULES / "cpu.rules")
    parser.add_argument("--cache", type=Path, help="a workspace's cache, which has the optimised graphs")
    arguments = parser.parse_args()
    rules = load_rules(arguments.rules)
    merges: Counter[str] = Counter()
    across: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as scratch:
        for path in find_models([shipped.ZOO]):
            graph = optimised_graph(path, {}, arguments.cache or Path(scratch))
            region_of = {at: nodes for nodes in pieces_of(graph, dense=True) for at in nodes}
            plans = {
                "rules": plan_graph(graph, rules, "cpu", buildable=lowers_to_strides),
                "always": fuse_all(graph, "cpu", buildable=lowers_to_strides),
            }
            for name, plan in plans.items():
                merges[name] += sum(len(nodes) - 1 for nodes in plan.order)
                across[name] += sum(len({region_of[at] for at in nodes}) - 1 for nodes in plan.order)
    for name, count in merges.items():
        print(f"{name}: {1 - across[name] / count:.1%} of {count:,} merges lie inside a region")


if __name__ == "__main__":
    main()
