"""What is learned from stored labels. Nothing is timed.

LABELS is a Parquet file or a workspace.
"""

import statistics
import time
from collections import Counter
from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
import typer

from benchmarks.common import command_line
from discovery.dataset.decision_kind import decision_kind_of
from discovery.dataset.split import folds_of
from discovery.dataset.table import decisions, without
from discovery.learning.sample_weights import is_dense
from discovery.metrics import label_regret
from discovery.metrics.label_regret import fired, score
from discovery.mining.mine import Mining, mine
from discovery.review.run_description import summary
from discovery.sampling.unmeasured import unmeasured_table
from discovery.starter import learn_starter, read_source, starter_rules
from featurize.table import feature_table
from fusemine.workspace import shipped
from fusemine.workspace.workspace import Workspace
from opgraph.fusion.families import FAMILIES
from rule_export.exporters.registry import export
from rule_export.language.ast import Rule
from rule_export.lint.check import load_rules

app = command_line(__doc__)

SHOWN_DECISION_KINDS = 8
_Cache = Annotated[Path | None, typer.Option("--workspace", help="Caches the optimised models.")]


def mined_zoo(folder: Path | None) -> Mining:
    workspace = Workspace.at(folder)
    workspace.create()
    with workspace.cache() as cache:
        return mine([shipped.ZOO], cache_dir=cache)


@app.command()
def held_out_rules(labels: Path, folder: Path, workspace: _Cache = None):
    """Writes `<architecture>.rules` for each architecture, learned without any label mined from it."""
    started = time.monotonic()
    source = read_source(labels)
    table, unmeasured = source.table(), unmeasured_table(mined_zoo(workspace))
    folder.mkdir(parents=True, exist_ok=True)
    print(f"{len(table):,} labels of {source.info}")
    for fold in folds_of(frozenset().union(*table["architectures"])):
        rules, _ = learn_starter(others := without(table, fold), source, 0, without(unmeasured, fold))
        for architecture in fold:
            export(rules, "rules", folder / f"{architecture}.rules")
        print(f"{', '.join(fold)}: {len(rules)} rules from {len(others):,} labels")
    print(f"{time.monotonic() - started:.0f} s")


@app.command()
def scores(labels: Path, folder: _Cache = None):
    """Scores starter rules on the labels of architectures that they were learned without, in folds.

    Each decision is scored alone, and a label that several folds share counts in each.
    """
    source = read_source(labels)
    table, unmeasured, judged = decisions(source.table()), unmeasured_table(mined_zoo(folder)), []
    for fold in folds_of(frozenset().union(*table["architectures"])):
        rules, classifier = learn_starter(without(table, fold), source, 0, without(unmeasured, fold))
        own = table.loc[[not names.isdisjoint(fold) for names in table["architectures"]]]
        judged.append(own.assign(rules=fired(rules, own), classifier=classifier.would_fuse(own)))
    every = pd.concat(judged).assign(always=True, never=False, no_recompute=lambda t: t["recompute"] <= 1)
    print(f"{len(table):,} labels of {source.info}, in {len(judged)} folds of architectures")
    print(f"fidelity: {label_regret.agreement(every, every['rules'], every['classifier']):.1%}")
    print("| Samples | Decided by | Regret | Harmful | Win coverage |\n| --- | --- | ---: | ---: | ---: |")
    for samples, rows in (("no matmul or conv", every[~is_dense(every)]), ("with", every[is_dense(every)])):
        for name in ("rules", "classifier", "always", "no_recompute", "never"):
            got = score(rows, rows[name].to_numpy())
            print(f"| {samples} | {name} | {got.regret:.1%} | {got.harmful:.1%} | {got.win_coverage:.2f} |")


@app.command()
def families(labels: Path, rule_file: Annotated[Path | None, typer.Argument()] = None):
    """Prints each family's labels, wins, losses and best rule, as a Markdown table.

    Without a rule file, starter rules are learned from the labels. The best rule is the one that saves the
    most time on the family's labels at the models' own shapes.
    """
    source = read_source(labels)
    table = decisions(source.table())
    rules = load_rules(rule_file) if rule_file else starter_rules(table, source)
    print(f"{len(table):,} merges and takeovers on {source.info}\n")
    print("| Family | Labels | Wins | Losses | Best rule | Its labels | Their speedup |")
    print("| --- | ---: | ---: | ---: | --- | ---: | ---: |")
    for family in FAMILIES:
        rows = table[table["family"] == family]
        matched = {rule: own for rule in rules if len(own := rows[fired([rule], rows)])}
        saved = {
            rule: ((own["frequency"] * own["saved_us"]).sum(), own["saved_us"].sum())
            for rule, own in matched.items()
        }
        best = "None: the rules leave it alone | | "
        if saved:
            rule = max(saved, key=saved.__getitem__)
            text = summary(rule).replace("|", r"\|")
            speedups = matched[rule]["speedup"]
            best = f"`{text}` | {len(speedups)} | {statistics.geometric_mean(speedups):.2f}x"
        wins, losses = ((rows["verdict"] == verdict).sum() for verdict in ("win", "loss"))
        print(f"| `{family}` | {len(rows):,} | {wins:,} | {losses:,} | {best} |")


def rules_of(path: Path, seed: int) -> list[Rule]:
    if path.suffix == ".rules":
        return load_rules(path)
    source = read_source(path)
    return starter_rules(source.table(), source, seed)


@app.command()
def agreement(
    discoveries: tuple[Path, Path],
    folder: _Cache = None,
):
    """The share of the zoo's mined groups on which two discoveries' rules decide alike.

    Each is a rule file, or else labels, which give starter rules under a seed of their own. Only the
    decisions that `apply` meets count.
    """
    first, second = (rules_of(path, seed) for seed, path in enumerate(discoveries))
    mining = mined_zoo(folder)
    both = {rule.id for rule in first} & {rule.id for rule in second}
    print(f"{len(first)} and {len(second)} rules, of which {len(both)} are the same")
    for kind, every in (("merges", mining.merges), ("single_ops", mining.single_ops)):
        mined = [each for each in every if each.applied]
        decision_kinds = [decision_kind_of(each.sample) for each in mined]
        table = feature_table(each.sample for each in mined).assign(decision_kind=decision_kinds)
        same = fired(first, table) == fired(second, table)
        weighted = np.average(same, weights=[each.frequency for each in mined])
        print(f"{kind}: one decision on {same.mean():.1%} of {len(same):,}, and {weighted:.1%} by frequency")
        differing = Counter(
            decision_kind.name
            for decision_kind, agreed in zip(decision_kinds, same, strict=True)
            if not agreed
        )
        print(
            "  they differ on",
            ", ".join(f"{n} {name}" for name, n in differing.most_common(SHOWN_DECISION_KINDS)),
        )


if __name__ == "__main__":
    app()
