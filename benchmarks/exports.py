"""What the exports keep of the time that the engine saves."""

from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.common import command_line, scratch_folder
from featurize import features_of
from fusemine.workspace import shipped
from gpu_profiler.backends.cpu.backend import BACKEND, has_kernel
from gpu_profiler.backends.registry import open_device
from gpu_profiler.labels.store import LabelStore
from gpu_profiler.profile import profile
from opgraph.fusion.group import cut
from opgraph.fusion.sample import op_by_op
from rule_export.exporters.registry import COMPILERS, read_graphs
from rule_export.lint.check import load_rules
from rule_export.planner.plan_graph import plan_by_rules

app = command_line(__doc__)

ENGINE = "engine"


def samples_of(graph, groups):
    """A group that has no kernel stays as it is, and saves nothing."""
    own = (cut(graph, group.nodes).group.sized() for group in groups)
    pairs = zip(own, groups, strict=True)
    return [op_by_op(each) for each, group in pairs if group.rewrite == "fold" or has_kernel(each)]


def plans_of(rules, paths):
    """By model and then by planner, the samples of its groups."""
    graphs = {
        symbolic: read_graphs([(path, {}) for path in paths], symbolic, print) for symbolic in (False, True)
    }
    plans = {}
    for model, graph in graphs[False].items():
        plan = plan_by_rules(graph, rules, "cpu", buildable=BACKEND.can_build)
        plans[model] = {ENGINE: samples_of(graph, plan.groups)}
    for name, compiler in COMPILERS.items():
        own = graphs[compiler.keeps_shape_arithmetic]
        for model, matches in compiler.form(rules, "cpu", own).matches.items():
            plans[model][name] = samples_of(own[model], [match.group for match in matches])
    return plans


def in_order(plans):
    """First the groups on which planners differ, model by model. Then the others, most bytes first."""
    differing, shared, samples = {}, Counter(), {}
    for model, own in plans.items():
        counts = [Counter(sample.key for sample in plan) for plan in own.values()]
        samples |= {sample.key: sample for plan in own.values() for sample in plan}
        keys = dict.fromkeys(key for count in counts for key in count)
        differing[model] = [key for key in keys if len({count[key] for count in counts}) > 1]
        shared.update({key: counts[0][key] * features_of(samples[key])["working_set"] for key in keys})
    first = (key for keys in differing.values() for key in keys)
    return [samples[key] for key in dict.fromkeys([*first, *dict(shared.most_common())])], differing


def report(plans, differing, saved_us):
    totals, planners = Counter(), [ENGINE, *COMPILERS]
    print(f"{'saved, us':24}", *(f"{name:>11}" for name in planners))
    for model, own in plans.items():
        if missing := sum(key not in saved_us for key in differing[model]):
            print(f"{model:24} left out: {missing} groups on which the planners differ have no timing")
            continue
        saved = {name: sum(saved_us.get(sample.key, 0) for sample in own[name]) for name in planners}
        totals.update(saved)
        print(f"{model:24}", *(f"{saved[name]:11,.0f}" for name in planners))
    for name in COMPILERS if totals[ENGINE] > 0 else ():
        print(f"{name} keeps {totals[name] / totals[ENGINE]:.1%} of the saved time (target 90%)")


@app.command()
def main(
    models: Annotated[list[str], typer.Option(help="Of the zoo; may be repeated. By default its core.")] = (),
    rules: Path = shipped.RULES / "cpu.rules",
    keep: Annotated[
        Path | None, typer.Option(help="A folder for the timings, so that a rerun measures what is missing.")
    ] = None,
    budget: Annotated[float, typer.Option(help="Seconds of compiling and timing.")] = 140,
):
    """Measures, with our kernels, the share of the saved time that each export keeps on the zoo as exported.

    A group's saving is its time op by op less its time as one kernel. An export's groups are those that
    `export` foresees, which the slow tests hold equal to the real compilers'.
    """
    paths = sorted(path for name in models for path in shipped.ZOO.glob(f"{name}.onnx")) or shipped.ZOO_CORE
    plans = plans_of(load_rules(rules), paths)
    samples, differing = in_order(plans)
    with scratch_folder() as temporary:
        folder = keep or temporary
        (folder / "cache").mkdir(parents=True, exist_ok=True)
        device = open_device("cpu", 1, 0, folder / "cache")
        with LabelStore(folder / "labels.sqlite") as store:
            print(device.info, profile(samples, device, store, budget))
            labels = [label for sample in samples if (label := store.label(device.info, sample.key))]
    print(f"{len(labels)} of {len(samples)} distinct groups have a timing; the others count for no planner")
    report(plans, differing, {label.sample.key: label.unfused_us - label.fused_us for label in labels})


if __name__ == "__main__":
    app()
