"""The share of the zoo's mined groups on which two discoveries' rules make the same decision.

python benchmarks/agreement.py FIRST SECOND [--workspace DIR]

Each is a rule file, or else a Parquet file or a workspace, whose labels give starter rules under a seed of
their own. Only the merges and takeovers that `apply` meets count. `--workspace` caches the optimised models.
"""

import argparse
from collections import Counter
from pathlib import Path

import numpy as np

from discovery.dataset.decision_kind import topic_of
from discovery.metrics.label_regret import fired
from discovery.mining.mine import mine
from discovery.starter import read_source, starter_rules
from featurize.table import feature_table
from fusemine.workspace import shipped
from fusemine.workspace.workspace import Workspace
from rule_export.language.ast import Rule
from rule_export.lint.check import load_rules

SHOWN_TOPICS = 8


def rules_of(path: Path, seed: int) -> list[Rule]:
    if path.suffix == ".rules":
        return load_rules(path)
    source = read_source(path)
    return starter_rules(source.table(), source, seed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("discoveries", type=Path, nargs=2)
    parser.add_argument("--workspace", type=Path)
    arguments = parser.parse_args()
    first, second = (rules_of(path, seed) for seed, path in enumerate(arguments.discoveries))
    workspace = Workspace.at(arguments.workspace)
    workspace.create()
    with workspace.cache() as cache:
        mining = mine([shipped.ZOO], cache_dir=cache)
    both = {rule.id for rule in first} & {rule.id for rule in second}
    print(f"{len(first)} and {len(second)} rules, of which {len(both)} are the same")
    for kind, every in (("merges", mining.merges), ("takeovers", mining.takeovers)):
        mined = [each for each in every if each.applied]
        topics = [topic_of(each.sample) for each in mined]
        table = feature_table(each.sample for each in mined).assign(topic=topics)
        same = fired(first, table) == fired(second, table)
        weighted = np.average(same, weights=[each.frequency for each in mined])
        print(f"{kind}: one decision on {same.mean():.1%} of {len(same):,}, and {weighted:.1%} by frequency")
        differing = Counter(topic.name for topic, agreed in zip(topics, same, strict=True) if not agreed)
        print("  they differ on", ", ".join(f"{n} {name}" for name, n in differing.most_common(SHOWN_TOPICS)))


if __name__ == "__main__":
    main()
