"""Applies rules to a model: load, optimise, plan, emit, verify, save.

The stages hand on one protobuf model, since ONNX Runtime reads that, and it is quick to copy and to send to
the child that verifies. onnx-ir only gives the importer a view of each file that is read.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from fusemine.api.plan import describe, plan_for
from fusemine.approval.rules_in_use import RulesInUse, rules_in_use
from fusemine.terminal.console import size_notes
from fusemine.workspace.workspace import Workspace
from gpu_profiler.backends.cpu.compiler import CompileError, find_compiler
from hostutil.errors import FusemineError
from opgraph.files.protos import node_count
from opgraph.graph import Graph
from ort_backend.check.checker import checking
from ort_backend.check.compare import Comparison
from ort_backend.emit.emit_model import Emitted, Rewrites, emit_model
from ort_backend.emit.write_files import Files, destination, save_model, save_unfused, staging
from ort_backend.load.load_model import Source, load_model
from ort_backend.load.optimize_model import Optimised, optimise_model
from ort_backend.load.sample_inputs import Unchecked
from ort_backend.sessions import Level, RuntimeRefusal
from rule_export.language.ast import Rule

_PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Applied:
    model: Path
    library: Path | None
    """What to give `SessionOptions.register_custom_ops_library`. None if nothing was fused."""
    domain: str | None
    """Of the fused nodes. The library sets a session config entry by this name."""
    groups: int
    nodes_before: int
    """After ONNX Runtime's own optimisations, unless those were skipped."""
    nodes_after: int
    compared_at: tuple[Mapping[str, int], ...]
    """The sizes of the symbolic dimensions in each comparison with the original. None was made of a copy."""
    max_error: float | None
    """None if no output was compared."""
    notes: tuple[str, ...]


def apply(
    model: _PathLike,
    output: _PathLike,
    *,
    rules: Sequence[Rule] | None = None,
    fuse_all: bool = False,
    raw: bool = False,
    dims: Mapping[str, int] | None = None,
    portable: bool = False,
    inputs: _PathLike | None = None,
    workspace: _PathLike | None = None,
    measure: bool = True,
) -> Applied:
    """Write `model` with fused kernels to `output`, and its kernel library beside it.

    Without `rules`, the workspace's approved rules apply, over the starter rules. The other
    arguments are those of `fusemine apply`. Raises `FusemineError`, and then writes nothing.
    """
    if fuse_all and rules is not None:
        raise FusemineError("fuse_all takes no rules; give one or the other")
    space = Workspace.at(workspace)
    chosen = None if fuse_all else rules_in_use(space) if rules is None else RulesInUse(tuple(rules), (), "")
    given = Path(inputs) if inputs else None
    return apply_rules(Path(model), Path(output), chosen, space, dims or {}, raw, portable, given, measure)


def apply_rules(
    path: Path,
    output: Path,
    rules: RulesInUse | None,
    workspace: Workspace,
    dims: Mapping[str, int],
    raw: bool = False,
    portable: bool = False,
    inputs: Path | None = None,
    measure: bool = True,
) -> Applied:
    """No `rules` means fusing all that is legal."""
    level: Level = "none" if raw else "portable" if portable else "all"
    source = load_model(path, level, dims, inputs)
    files = destination(output, source, inputs)
    compiler = find_compiler(portable)
    with (
        workspace.cache() as cache_dir,
        staging(files, [path, *source.data_files]) as staged,
        checking(staged.data) as checker,
        _naming_failures(path),
    ):
        try:
            optimised = optimise_model(source, staged.data, checker)
            rewrites = _plan(optimised.graph, rules, files)
            while True:
                emitted = emit_model(optimised, rewrites, compiler, cache_dir)
                comparison = checker.verify(optimised, emitted)
                if not comparison.unfit:
                    break
                rewrites = emitted.rewrites.without(comparison.unfit, optimised.graph)
            save_model(emitted, source, staged)
        except Unchecked as why:
            save_unfused(source, staged)
            return _left_unfused(files, source, why)
    return _applied(files, source, optimised, emitted, comparison)


def _plan(graph: Graph, rules: RulesInUse | None, files: Files) -> Rewrites:
    """Refuses, before anything is compiled, a plan whose library would replace another's file."""
    groups = {group.nodes: group.rewrite for group in plan_for(graph, rules).groups}
    if set(groups.values()) - {"fold"}:
        files.require_free(files.library)
    return Rewrites(groups)


@contextmanager
def _naming_failures(path: Path) -> Iterator[None]:
    try:
        yield
    except (CompileError, RuntimeRefusal) as error:
        stage = "building its kernels" if isinstance(error, CompileError) else "comparing the result with it"
        raise FusemineError(f"{path}: nothing was written, because {stage} failed: {error}") from error


def _left_unfused(files: Files, source: Source, why: Unchecked) -> Applied:
    nodes, note = node_count(source.model), f"The model was left as it is, because {why}"
    return Applied(files.model, None, None, 0, nodes, nodes, (), None, (note,))


def _applied(
    files: Files, source: Source, optimised: Optimised, emitted: Emitted, comparison: Comparison
) -> Applied:
    unfused = emitted.rewrites.unfused
    notes = [
        *size_notes(source.dims, optimised.dims, optimised.defaulted),
        *(f"Left unfused: {describe(optimised.graph, nodes)}: {why}" for nodes, why in unfused.items()),
        *comparison.notes,
    ]
    return Applied(
        model=files.model,
        library=files.library if emitted.library else None,
        domain=emitted.library.domain if emitted.library else None,
        groups=len(emitted.fusions),
        nodes_before=node_count(optimised.model),
        nodes_after=node_count(emitted.model),
        compared_at=tuple(comparison.sizes),
        max_error=comparison.max_error,
        notes=tuple(notes),
    )
