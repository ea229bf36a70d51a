"""The exported modules in real onnxscript and TVM: their length, their groups, and the results."""

import subprocess
import sys
from collections import Counter
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from dataclasses import replace
from itertools import cycle
from multiprocessing import get_context
from pathlib import Path
from typing import Annotated

import numpy as np
import onnx
import typer

from benchmarks import export_groups
from benchmarks.common import command_line, scratch_folder
from fusemine.api import bench_tvm
from fusemine.workspace import shipped
from hostutil.errors import FusemineError
from opgraph.files.read_model import read_model
from opgraph.fusion.group import cut
from opgraph.onnx_io.importer import import_model
from ort_backend.check.differences import largest_error
from ort_backend.sessions import open_session, session_options
from rule_export.exporters.module.compilers import COMPILERS
from rule_export.exporters.module.load import module_of
from rule_export.exporters.registry import EXPORTERS
from rule_export.lint.check import load_rules
from rule_export.match.rule_match import pattern_of
from rule_export.planner.plan_graph import plan_by_rules

app = command_line(__doc__)

Models = Annotated[list[Path], typer.Argument(help="Models, or folders of them. By default the zoo.")]
Format = Annotated[str, typer.Option("--format", help="onnxscript or tvm.")]
TOLERANCE = 1e-4
STARTER = shipped.RULES / "cpu.rules"


@app.command()
def lines(rules: Path = STARTER, count: int = 40):
    """Of a module with `count` rules: those of the file, and then patterns of ops from the zoo."""
    own = load_rules(rules)[:count]
    graphs = (import_model(read_model(path)).graph for path in shipped.ZOO_CORE)
    groups = (cut(g, each.nodes).group for g in graphs for each in plan_by_rules(g, own, "cpu").groups)
    patterns = dict.fromkeys(pattern_of(group) for group in groups if 2 <= len(group.working_nodes) <= 8)
    guarded = cycle(rule for rule in own if rule.guard and rule.rewrite == "fuse")
    more = [replace(next(guarded), name=f"pattern_{at}", pattern=each) for at, each in enumerate(patterns)]
    for name in (name for name, compiler in COMPILERS.items() if not compiler.measured_in):
        writable = [rule for rule in more if not EXPORTERS[name]([rule], ()).left_out]
        for chosen in ([*own, *writable][:count], own, own[:1]):
            text = EXPORTERS[name](chosen, ()).text
            command = [sys.executable, "-m", "ruff", "check", "-q", "--stdin-filename", "module.py"]
            is_clean = not subprocess.run(command, input=text, text=True).returncode
            print(
                f"{name}, {len(chosen)} rules: {len(text.splitlines()):,} lines, clean under ruff: {is_clean}"
            )


@app.command()
def groups(models: Models = None, format_name: Format = "onnxscript", rules: Path = STARTER):
    """How many of the engine's groups the module forms too. An export has seen no model."""
    totals = _each_model(_groups, models, format_name, rules)
    print(f"{totals['same'] / totals['engine']:.1%} of the engine's groups (target 95%)")
    print(f"{totals['same'] / totals['module']:.1%} of the module's groups")
    if totals["shapeless"]:
        print(f"{totals['same'] / (totals['engine'] - totals['shapeless']):.1%} where Relax knows the shapes")


@app.command()
def outputs(models: Models = None, format_name: Format = "onnxscript", rules: Path = STARTER):
    """Runs each model before and after. For TVM, also counts the kernels."""
    _each_model(
        _onnxscript_outputs if format_name == "onnxscript" else _tvm_outputs, models, format_name, rules
    )


def _each_model(measure, models, format_name, rules):
    """Each in a process of its own, since TVM may crash."""
    text, totals = EXPORTERS[format_name](load_rules(rules), ()).text, Counter()
    module_of(text)  # So that its compiler is imported once.
    for path in (p for each in models or [shipped.ZOO] for p in sorted(each.glob("*.onnx")) or [each]):
        try:
            with ProcessPoolExecutor(1, get_context("fork")) as pool:
                found = pool.submit(measure, path, text, format_name, rules).result()
        except (FusemineError, BrokenProcessPool) as error:
            print(f"{path.stem:26} {error}", flush=True)
            totals[str(error).partition(":")[0]] += 1
            continue
        print(f"{path.stem:26}", *(f"{key} {value:.4g}," for key, value in found.items()), flush=True)
        totals.update({"models": 1} | {key: value for key, value in found.items() if key != "error"})
    print(*(f"{key} {value:,};" for key, value in totals.items()))
    return totals


def _groups(path, text, format_name, rules):
    imported = import_model(read_model(path), symbolic=format_name == "onnxscript", bodies=False)
    graph, module = imported.graph, module_of(text)
    wanted, shapeless = export_groups.engine_groups(graph, load_rules(rules)), set()
    if format_name == "onnxscript":
        model = onnx.load(path, load_external_data=False)
        with bench_tvm.step("FAILED with the rules"):
            got = export_groups.onnxscript_groups(graph, model, module.rewrite(model, dims=imported.dims))
    else:
        model, feeds = export_groups.with_weights(path, imported.dims, drawn=False)
        with bench_tvm.step("TVM's importer cannot read it"):
            before, node_of = export_groups.traced_import(model, {k: list(v.shape) for k, v in feeds.items()})
        with bench_tvm.step("FAILED with the rules"):
            got = export_groups.tvm_groups(graph, before, node_of, module.partition(before))
        shapeless = export_groups.shapeless_in_relax(before, node_of)
    found = {"engine": len(wanted), "module": len(got), "same": len(wanted & got)}
    return found | {"shapeless": sum(not shapeless.isdisjoint(group) for group in wanted - got)}


def _with_weights(path):
    return export_groups.with_weights(path, import_model(read_model(path), symbolic=True).dims)


def _onnxscript_outputs(path, text, *_):
    """ONNX Runtime's optimiser is off, so that the same kernels run and the bits must be the same."""
    model, feeds = _with_weights(path)
    results = []
    for each, failure in ((model, "ONNX Runtime cannot run it"), (None, "FAILED with the rules")):
        with bench_tvm.step(failure), scratch_folder() as folder:
            onnx.save(each or module_of(text).rewrite(model), folder / "model.onnx")
            results.append(open_session(folder / "model.onnx", session_options("none")).run(None, feeds))
    same = all(np.array_equal(a, b, equal_nan=True) for a, b in zip(*results, strict=True))
    return {"same bits": int(same)}


def _tvm_outputs(path, text, *_):
    """Against ONNX Runtime. Where they differ TVM may be at fault, so its own fusion is built as well."""
    model, feeds = _with_weights(path)
    with bench_tvm.step("TVM's importer cannot read it"):
        module = bench_tvm.imported(model, feeds)
    with bench_tvm.step("TVM cannot build it even without the rules"):
        unfused = bench_tvm.lowered(module)
        own = bench_tvm.with_own_fusion(unfused)
    try:
        with bench_tvm.step("FAILED with the rules"):
            fused = module_of(text).fuse(module)
            got = _run_in_tvm(fused, feeds)
    except FusemineError:
        with bench_tvm.step("TVM cannot build it even without the rules"):
            _run_in_tvm(own, feeds)
        raise
    stock = open_session(model.SerializeToString(), session_options("none")).run(None, feeds)
    error = _relative_error(got, stock)
    is_stock = error <= TOLERANCE
    error = error if is_stock else _relative_error(got, _run_in_tvm(own, feeds))
    sides = {"unfused": unfused, "FuseOps": own, "rules": fused}
    kernels = {name: bench_tvm.kernel_count(side) for name, side in sides.items()}
    checks = {"unchanged": error <= TOLERANCE, "as ONNX Runtime": is_stock}
    return {"error": error, **checks, "fewer": kernels["rules"] < kernels["unfused"], **kernels}


def _run_in_tvm(module, feeds):
    return bench_tvm.arrays_of(bench_tvm.built(module, feeds)()())


def _relative_error(got, wanted):
    """The largest difference in an output, over that output's largest magnitude."""
    pairs = zip(got, wanted, strict=True)
    return max(
        largest_error({"y": a}, {"y": b}, ["y"]) / max(float(np.abs(b * 1.0).max()), 1e-30) for a, b in pairs
    )


if __name__ == "__main__":
    app()
