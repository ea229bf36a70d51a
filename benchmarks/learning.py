"""What is learned from stored labels. Nothing is timed.

LABELS is a Parquet file or a workspace.
"""

import statistics
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import typer

from benchmarks.common import command_line
from discovery.dataset.decision_kind import decision_kind_of
from discovery.dataset.table import decisions
from discovery.learning.sample_weights import PORTABLE, is_dense
from discovery.metrics.label_regret import TUNING, fired, score
from discovery.mining.mine import mine
from discovery.review.run_description import summary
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


@app.command()
def held_out_rules(labels: Path, folder: Path):
    """Writes `<architecture>.rules` for each architecture, learned without any label mined from it."""
    started = time.monotonic()
    source = read_source(labels)
    table = source.table()
    folder.mkdir(parents=True, exist_ok=True)
    print(f"{len(table):,} labels of {source.info}")
    for architecture in sorted(frozenset().union(*table["architectures"])):
        others = table[[architecture not in names for names in table["architectures"]]]
        rules = starter_rules(others, source)
        export(rules, "rules", folder / f"{architecture}.rules")
        print(f"{architecture}: {len(rules)} rules from {len(others):,} labels")
    print(f"{time.monotonic() - started:.0f} s")


@app.command()
def scores(
    labels: Path,
    on: Literal["tuning", "others", "all"] = "others",
    settings: Annotated[
        list[str], typer.Option("--set", help="A field of the standard, as NAME=NUMBER.")
    ] = (),
):
    """Scores starter rules on the labels of architectures that they were learned without.

    Each decision is scored alone. The learning's constants were settled on the tuning architectures, so
    quote the figures of the others.
    """
    changes = {name: float(value) for name, value in (given.split("=") for given in settings)}
    source = read_source(labels)
    table = decisions(source.table())
    names = frozenset().union(*table["architectures"])
    judged = {"tuning": names & TUNING, "others": names - TUNING, "all": names}[on]
    fused = {name: np.zeros(len(table), bool) for name in ("rules", "classifier", "never")}
    fused["always"], seen = ~fused["never"], np.zeros(len(table), bool)
    for architecture in sorted(judged):
        own = np.array([architecture in owners for owners in table["architectures"]])
        rules, classifier = learn_starter(table[~own], source, standard=replace(PORTABLE, **changes))
        fused["rules"][own] = fired(rules, table[own])
        fused["classifier"][own] = classifier.would_fuse(table[own])
        seen |= own
    print(f"{len(table):,} labels of {source.info}, with each of {', '.join(sorted(judged))} left out")
    print("| Samples | Decided by | Regret | Harmful | Win coverage |\n| --- | --- | ---: | ---: | ---: |")
    for samples, side in (("no matmul or conv", ~is_dense(table)), ("matmul and conv", is_dense(table))):
        for name, chosen in fused.items():
            got = score(table[seen & side], chosen[seen & side])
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
    folder: Annotated[Path | None, typer.Option("--workspace", help="Caches the optimised models.")] = None,
):
    """The share of the zoo's mined groups on which two discoveries' rules decide alike.

    Each is a rule file, or else labels, which give starter rules under a seed of their own. Only the
    decisions that `apply` meets count.
    """
    first, second = (rules_of(path, seed) for seed, path in enumerate(discoveries))
    workspace = Workspace.at(folder)
    workspace.create()
    with workspace.cache() as cache:
        mining = mine([shipped.ZOO], cache_dir=cache)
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
