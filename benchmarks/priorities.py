"""The regret of the starter rules under each of a grid of priority weights.

python benchmarks/priorities.py WORKSPACE [--budget SECONDS]

Rules come from the workspace's labels, and plan the zoo's tuning architectures. Priorities only order
merges that compete, so most weights share most plans, and each distinct plan is timed once.
"""

import argparse
from pathlib import Path

from discovery.dataset.table import decisions
from discovery.evaluation.evaluator import Referee
from discovery.evaluation.policies.registry import rules_policy
from discovery.evaluation.timing_store import PlanStore
from discovery.learning.distill import ranked
from discovery.learning.match_table import Matcher
from discovery.metrics.label_regret import TUNING
from discovery.mining.mine import mine
from discovery.starter import read_source, starter_rules
from fusemine.workspace import shipped
from fusemine.workspace.workspace import Workspace
from gpu_profiler.backends.registry import open_device

GRID = ((60, 20, 20), (30, 20, 50), (20, 60, 20), (10, 10, 80), (0, 0, 100))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workspace", type=Path)
    parser.add_argument("--budget", type=float, default=120, help="seconds for plans that have no timing yet")
    arguments = parser.parse_args()
    source, workspace = read_source(arguments.workspace), Workspace.at(arguments.workspace)
    table = decisions(source.table())
    matcher, places = Matcher(table), int(table["frequency"].sum())
    labelled = {rule: table.iloc[matcher.rows_of(rule)] for rule in starter_rules(table, source)}
    entrants = {
        str(weights): rules_policy([ranked(rule, rows, places, weights) for rule, rows in labelled.items()])
        for weights in GRID
    }
    with workspace.cache() as cache, PlanStore(workspace.plans) as plans:
        models = [m for m in mine([shipped.ZOO], cache_dir=cache).models if m.architecture in TUNING]
        device = open_device("cpu", 1, 0, cache)
        referee = Referee(models, plans, device.info, device if arguments.budget else None)
        referee.judge(entrants, arguments.budget)
        regrets = [referee.regrets(entrants, dense=dense) for dense in (False, True)]
    print("| Alpha, beta, gamma | Regret | With matmul and conv regions |\n| --- | ---: | ---: |")
    for name in entrants:
        cells = ("n/a" if side[name] is None else f"{side[name]:.2%}" for side in regrets)
        print(f"| {name.strip('()')} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
