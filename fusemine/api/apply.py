"""Applies rules to a model: the engine plans, and the backend builds, compares and writes."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from fusemine.api.plan import describe, plan_for
from fusemine.approval.rules_in_use import RulesInUse, rules_in_use
from fusemine.terminal.console import size_notes
from fusemine.workspace.workspace import Workspace
from gpu_profiler.backends.cpu.compiler import CompileError, find_compiler
from hostutil.errors import FusemineError
from opgraph.files.external_data import data_files
from ort_backend.check.compare import Comparer, comparing
from ort_backend.emit.write_files import Files, check_destination, staging
from ort_backend.fuse_model import Nodes, copy_unfused, fuse
from ort_backend.load.load_model import Prepared, prepared_model
from ort_backend.load.optimize import read_proto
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
    return apply_rules(Path(model), Path(output), chosen, space, dims or {}, raw, portable, given)


def apply_rules(
    path: Path,
    output: Path,
    rules: RulesInUse | None,
    workspace: Workspace,
    dims: Mapping[str, int],
    raw: bool = False,
    portable: bool = False,
    inputs: Path | None = None,
) -> Applied:
    """No `rules` means fusing all that is legal."""
    original = read_proto(path)
    data = data_files(original, path.parent)
    files = Files(output.absolute())
    check_destination(files, [path, *data, *filter(None, [inputs])])
    if data:
        files.require_free(files.data)
    compiler = find_compiler(portable)
    level: Level = "none" if raw else "portable" if portable else "all"
    with workspace.cache() as cache_dir, staging(files, [path, *data]) as staged:
        try:
            with (
                prepared_model(path, original, staged.data, level, dims, inputs) as prepared,
                comparing(prepared) as comparer,
            ):
                prepared, groups = _planned(prepared, rules, comparer)
                if set(groups.values()) - {"fold"}:
                    files.require_free(files.library)
                fused = fuse(prepared, groups, comparer, compiler, cache_dir, staged, external=bool(data))
        except Unchecked as why:
            copy_unfused(original, path.parent, staged, external=bool(data))
            nodes, note = len(original.graph.node), f"The model was left as it is, because {why}"
            return Applied(files.model, None, None, 0, nodes, nodes, (), None, (note,))
        except (CompileError, RuntimeRefusal) as error:
            stage = (
                "building its kernels" if isinstance(error, CompileError) else "comparing the result with it"
            )
            raise FusemineError(f"{path}: nothing was written, because {stage} failed: {error}") from error
    notes = [
        *size_notes(dims, prepared.dims, prepared.defaulted),
        *(f"Left unfused: {describe(prepared.graph, nodes)}: {why}" for nodes, why in fused.unfused.items()),
        *fused.comparison.notes,
    ]
    return Applied(
        model=files.model,
        library=files.library if fused.domain else None,
        domain=fused.domain,
        groups=fused.groups,
        nodes_before=len(prepared.model.graph.node),
        nodes_after=fused.nodes,
        compared_at=tuple(fused.comparison.sizes),
        max_error=fused.comparison.max_error,
        notes=tuple(notes),
    )


def _planned(
    prepared: Prepared, rules: RulesInUse | None, comparer: Comparer
) -> tuple[Prepared, dict[Nodes, str]]:
    """Each group's rewrite, for sizes at which the model runs. Those are known only once it has."""
    plan = plan_for(prepared.graph, rules)
    if prepared.free and (sizes := comparer.sizes()) != prepared.inputs.sizes:
        prepared = prepared.at(sizes)
        plan = plan_for(prepared.graph, rules)
    return prepared, {group.nodes: group.rewrite for group in plan.groups}
