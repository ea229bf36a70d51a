"""The stage of `apply --portable` that follows the choice of groups.

The library gets kernels for every instruction set. A model in the NCHWc layout gets a twin for the other
block size, so each CPU runs about what `apply` would have made there.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from onnx import ModelProto

from gpu_profiler.backends.cpu.compiler import ISAS, Compiler
from hostutil.errors import FusemineError
from opgraph.files.protos import all_nodes
from ort_backend.check.checker import Checker
from ort_backend.check.compare import Comparison
from ort_backend.emit.emit_model import Emitted, build_kernels, emit_model
from ort_backend.emit.replace_groups import rewritten
from ort_backend.load.load_model import Source
from ort_backend.load.optimize_model import Optimised
from ort_backend.load.sample_inputs import Unchecked
from ort_backend.portable.branches import on_block
from ort_backend.portable.check_twin import fit_fusions
from ort_backend.portable.reblock import with_declared_padding
from ort_backend.portable.twin import twin_of
from ort_backend.sessions import NCHWC_DOMAIN, nchwc_block


def require_plain_layout(source: Source) -> None:
    """Nothing tells the block size of a model that came with blocked ops."""
    if _is_blocked(source.model):
        raise FusemineError(
            f"{source.path}: it is already laid out for one kind of CPU; start from the original model"
        )


def make_portable(
    optimised: Optimised,
    emitted: Emitted,
    comparison: Comparison,
    compiler: Compiler,
    cache_dir: Path,
    checker: Checker,
) -> tuple[Emitted, Comparison]:
    """`emitted` was built by `compiler`, and verified. Raises `Unchecked`."""
    block = nchwc_block() if _is_blocked(optimised.model) else None
    twin = twin_of(optimised, block) if block else None
    if block:
        optimised = replace(
            optimised, model=with_declared_padding(optimised.model, optimised.graph.types, block)
        )
    isas = list(ISAS)[: list(ISAS).index(compiler.isa) + 1]
    while True:
        twins = twin.fusions(emitted.fusions, compiler.lanes) if twin else []
        sides = [(optimised, emitted.fusions), *([(twin.optimised, twins)] if twin else [])]
        library, unfit = build_kernels(sides, compiler, cache_dir, every_isa=True)
        if not unfit:
            model = rewritten(optimised, emitted.fusions, emitted.weights.values(), library)
            emitted = replace(emitted, model=model, library=library)
            comparison = _verified(optimised, emitted, comparison, isas[:-1], checker)
            if not (unfit := dict(comparison.unfit)):
                break
        emitted = emit_model(optimised, emitted.rewrites.without(unfit, optimised.graph), compiler, cache_dir)
        comparison = replace(comparison, unfit={})
    notes = list(comparison.notes)
    if library and (others := [isa for isa in ISAS if isa not in isas]):
        notes.append(
            f"This CPU cannot run the kernels for {' or '.join(others)}, so those were not verified."
        )
    if twin and block:
        twins, unfit = fit_fusions(twin, twins, emitted, isas, checker)
        if unfit:
            notes.append(
                f"With an NCHWc block size of {twin.block}, {len(unfit)} of the groups stay unfused. "
                f"For the first, {next(iter(unfit.values()))}"
            )
        emitted = replace(emitted, with_twin=on_block(block, emitted.model, twin.model(twins, emitted)))
    if fault := checker.fault(optimised, replace(emitted, model=emitted.with_twin or emitted.model)):
        raise Unchecked(f"once it is portable, {fault}")
    return emitted, replace(comparison, notes=notes)


def _is_blocked(model: ModelProto) -> bool:
    return any(node.domain == NCHWC_DOMAIN for node in all_nodes(model))


def _verified(
    optimised: Optimised, emitted: Emitted, comparison: Comparison, isas: Sequence[str], checker: Checker
) -> Comparison:
    for isa in isas if emitted.library else ():
        found = checker.verify(optimised, emitted, isa)
        if found.unfit:
            return replace(
                comparison, unfit={nodes: f"for {isa}, {why}" for nodes, why in found.unfit.items()}
            )
        if found.max_error is not None:
            comparison = replace(comparison, max_error=max(found.max_error, comparison.max_error or 0))
    return comparison
