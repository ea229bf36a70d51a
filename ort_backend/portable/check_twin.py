"""Verifies a twin, though this CPU has the other block size.

Its kernels run on any CPU, and plain ops stand in for ONNX Runtime's blocked ones.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from copy import copy
from dataclasses import replace

from onnx import ModelProto

from ort_backend.check.checker import MAX_ISA, Checker
from ort_backend.check.kernel_checks import unfit_groups
from ort_backend.check.reference_runs import Original
from ort_backend.emit.emit_model import Emitted, Nodes
from ort_backend.emit.replace_groups import Fusion
from ort_backend.load.optimize_model import Optimised
from ort_backend.load.sample_inputs import Unchecked
from ort_backend.portable.branches import on_block
from ort_backend.portable.plain_ops import in_plain_ops
from ort_backend.portable.twin import Twin
from ort_backend.sessions import RuntimeRefusal

_NO_BLOCK = 0


def fit_fusions(
    twin: Twin, fusions: Sequence[Fusion], emitted: Emitted, isas: Sequence[str], checker: Checker
) -> tuple[list[Fusion], dict[Nodes, str]]:
    """Those of the twin's that may stay, and why the others may not. Raises `Unchecked`."""
    unfit = _unfit_kernels(twin, fusions, emitted, isas, checker)
    kept = [fusion for fusion in fusions if fusion.nodes not in unfit]
    if not (fault := _fault(twin, kept, emitted, checker)):
        return kept, unfit
    if unfused_fault := _fault(twin, [], emitted, checker):
        raise Unchecked(f"with an NCHWc block size of {twin.block}, {unfused_fault}")
    return [], {fusion.nodes: unfit.get(fusion.nodes, fault) for fusion in fusions}


def _unfit_kernels(
    twin: Twin, fusions: Sequence[Fusion], emitted: Emitted, isas: Sequence[str], checker: Checker
) -> dict[Nodes, str]:
    verified = {fusion.cut.group for fusion in emitted.fusions}
    new = [fusion for fusion in fusions if fusion.cut.group not in verified]
    if not new or not emitted.library:
        return {}
    fallbacks = {
        op: in_plain_ops(ModelProto.FromString(model), twin.block).SerializeToString()
        for op, model in emitted.library.fallbacks.items()
        if op.is_twin
    }
    trial = replace(emitted, fusions=new, library=replace(emitted.library, fallbacks=fallbacks))
    unfused = replace(twin.optimised, model=in_plain_ops(twin.unfused(), twin.block))
    return checker.with_original(_unfit_in_child, twin.home, unfused, trial, isas)


def _unfit_in_child(
    original: Original, _: Optimised, twin: Optimised, emitted: Emitted, isas: Sequence[str]
) -> dict[Nodes, str]:
    original = copy(original)
    original.optimised = twin
    unfit: dict[Nodes, str] = {}
    for isa in isas:
        os.environ[MAX_ISA] = isa
        try:
            unfit |= unfit_groups(original, emitted)
        except RuntimeRefusal as error:
            return {
                fusion.nodes: f"the values around it cannot be read: {error}" for fusion in emitted.fusions
            }
    return unfit


def _fault(twin: Twin, fusions: Sequence[Fusion], emitted: Emitted, checker: Checker) -> str:
    plain = in_plain_ops(twin.model(fusions, emitted), twin.block)
    return checker.fault(twin.home, replace(emitted, model=on_block(_NO_BLOCK, emitted.model, plain)))
