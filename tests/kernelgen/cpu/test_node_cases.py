"""ONNX's own node cases, through our C kernels. `pytest -m slow -s` prints the counts."""

import re
import warnings
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from gpu_profiler.backends.cpu.run_numpy import compile_c_kernels, run_c_kernel
from kernelgen.lower.group import can_lower
from opgraph.fusion.group import Cut, cut
from opgraph.graph import Graph
from opgraph.onnx_io.normalize_ops import DOMAINS
from opgraph.ops.table import OPS
from opgraph.ops.tensors import DTYPES, FLOATS
from rule_export.planner.plan_graph import fuse_all
from tests.node_cases import as_arrays, node_cases, with_constants
from tests.opgraph.onnx_runs import graph_of

REASONS = {
    "^unknown type|^no kernel (gives|runs it on)": "an element type that no kernel has for the op",
    "empty|is not inside an axis": "an empty tensor",
    "^unknown attribute|do not widen|not matrices|is random": "a mode or form of the op that has no kernel",
    "disagree|rounding": "runtimes disagree, or it depends on rounding",
}


@dataclass(frozen=True)
class Run:
    case: Any
    graph: Graph
    cuts: list[Cut]
    given: dict
    wanted: list


def imported(model, feeds, outputs):
    """With as few constants as it takes, and the reason of its first opaque node."""
    later = list(feeds)[1:]
    for constants in ([], [name for name in later if feeds[name].dtype == np.int64], later):
        copy = with_constants(model, feeds, constants)
        del copy.graph.output[outputs:]
        for value in copy.graph.output:
            value.ClearField("type")
        graph = graph_of(copy)
        if not (reason := next((node.opaque for node in graph.nodes if node.opaque), "")):
            break
    return graph, reason


def by_reference(case, names, feeds):
    with warnings.catch_warnings(action="ignore"):
        return ReferenceEvaluator(case.model).run(names, feeds)


def run_of(case):
    """The case as kernels, with whatever is legal fused, or why it cannot be."""
    [(given, wanted)] = (map(as_arrays, data_set) for data_set in case.data_sets)
    if given is None or wanted is None:
        return "sequences and optionals"
    feeds = dict(zip((value.name for value in case.model.graph.input), given, strict=True))
    graph, reason = imported(case.model, feeds, len(wanted))
    if reason == "its extra outputs are read":  # LayerNormalization's mean, say. Few models read those.
        graph, reason = imported(case.model, feeds, 1)
    if reason:
        return next((kind for sign, kind in REASONS.items() if re.search(sign, reason)), reason)
    if not graph.nodes:
        return "only constants and shapes"
    known = {*feeds, *graph.producer, *graph.literals, ""}
    if computed := sorted({*graph.consumers, *graph.outputs} - known):
        results = by_reference(case, computed, feeds)
        feeds |= dict(zip(computed, results, strict=True))
    order = fuse_all(graph, "cpu", buildable=can_lower).order
    cuts = [cut(graph, nodes) for nodes in order if graph.nodes[nodes[0]].kind != "view"]
    return Run(case, graph, cuts, feeds, wanted)


def results_of(run, cache_dir):
    stored = {**run.graph.literals, **run.given}

    def value(name):
        array = np.asarray(stored[run.graph.storage(name)])
        return array.reshape(run.graph.types[name].extents) if name in run.graph.types else array

    for each in run.cuts:
        results = run_c_kernel(each.group, [value(name).copy() for name in each.inputs], cache_dir)
        stored.update(zip(each.outputs, (result.copy() for result in results), strict=True))
    return [value(name) for name in run.graph.outputs]


def fault_in(results, wanted, case):
    return "".join(difference(*pair, case) for pair in zip(results, wanted[: len(results)], strict=True))


def difference(got, wanted, case):
    """A case's own tolerance holds. Half types, which it rounds at each step, may be two last places off."""
    if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
        return f"{got.dtype}{got.shape} is not {wanted.dtype}{wanted.shape}"
    if got.dtype not in (DTYPES[name] for name in FLOATS):
        return "" if np.array_equal(got, wanted) else "its values differ"
    rtol = max(case.rtol, {DTYPES["f16"]: 2**-9, DTYPES["bf16"]: 2**-6}.get(got.dtype, 0))
    got, wanted = got.astype(np.float64), wanted.astype(np.float64)
    far = ~np.isclose(got, wanted, rtol, case.atol, equal_nan=True)
    return f"{far.sum()} of {far.size} differ: {got[far][0]} is not {wanted[far][0]}" if far.any() else ""


@pytest.mark.slow
def test_every_node_case_of_an_op_that_we_support_is_right(tmp_path):
    outcomes = list(map(run_of, node_cases()))
    runs = [outcome for outcome in outcomes if isinstance(outcome, Run)]
    groups = {each.group for run in runs for each in run.cuts}
    compile_c_kernels(groups, tmp_path)
    wrong, unreachable = {}, []
    for run in runs:
        results = results_of(run, tmp_path)
        if fault := fault_in(results, run.wanted, run.case):
            # Some expanded cases expect the op's accuracy from a graph that cannot give it in float32.
            reference = by_reference(run.case, None, run.given)
            if fault_in(reference, run.wanted, run.case) and not fault_in(results, reference, run.case):
                unreachable.append(run.case.name)
            else:
                wrong[run.case.name] = fault
    in_kernels = [run for run in runs if run.cuts]
    partly = sum(len(run.graph.outputs) < len(run.wanted) for run in in_kernels)
    print(f"\n{len(outcomes):5} cases")
    print(f"{len(in_kernels):5} ran as {len(groups)} distinct kernels, {partly} for their first output only")
    print(f"{len(wrong):5} are wrong")
    print(
        f"{len(unreachable):5} miss their outputs as ONNX's reference does, and agree with it: {unreachable}"
    )
    print(f"{len(runs) - len(in_kernels):5} are views, which need no kernel, and are right\nNot run:")
    for reason, count in Counter(outcome for outcome in outcomes if isinstance(outcome, str)).most_common():
        print(f"{count:5} {reason}")
    assert wrong == {}
    assert all("_expanded" in name for name in unreachable)
    met = {node.op for run in runs for node in run.graph.nodes}
    assert OPS.keys() - DOMAINS.keys() - met <= {"GatherAt", "SimplifiedLayerNormalization"}
    assert len(in_kernels) >= 750
