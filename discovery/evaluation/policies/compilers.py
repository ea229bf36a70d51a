"""Which compilers would make a fusion by themselves.

ONNX Runtime's own optimiser answers for it. For the others, our imitation of their heuristics answers.
"""

from __future__ import annotations

from functools import cached_property

import numpy as np
import onnx
import onnxruntime as ort

from discovery.evaluation.policies.inductor import inductor_plan
from discovery.evaluation.policies.plan_space import Plan, PlanSpace
from discovery.evaluation.policies.roofline import typical_roofline
from discovery.evaluation.policies.tvm import tvm_groups
from discovery.evaluation.policies.xla import xla_plan
from featurize.group_class import class_of
from hostutil.scratch import scratch_folder
from opgraph.fusion.families import family_of
from opgraph.fusion.group import Group
from opgraph.fusion.sample import Parts
from opgraph.onnx_io.exporter import to_onnx
from opgraph.ops.tensors import DTYPES
from ort_backend.sessions import RuntimeRefusal, open_session, session_options
from rule_export.language.ast import SIBLING_MATMULS
from rule_export.match.rule_match import classes_of
from rule_export.planner.plan import nodes_of

TVM, XLA, INDUCTOR, ORT = "TVM-style", "XLA-style", "Inductor-style", "ORT"

_LARGEST_WEIGHT_BYTES = 16 << 20
_HALVES = frozenset({"f16", "bf16"})


class Compilers:
    """What each makes of one group, at its sizes. It need not be a kernel that we could generate."""

    def __init__(self, group: Group, target: str, is_optimised: bool) -> None:
        """`is_optimised` says that the group is from a graph which ONNX Runtime has been over already."""
        self._group, self._target, self._is_optimised = group, target, is_optimised

    def would_fuse(self, parts: Parts) -> dict[str, bool]:
        """Whether one kernel would hold an op of each part. A compiler that cannot be asked is left out."""
        own = self._by_own_passes(parts)
        found = {
            name: name in own or any(all(set(part) & set(kernel) for part in parts) for kernel in plan)
            for name, plan in self._plans.items()
        }
        if (stored := self._stored_by_runtime) is not None:
            passed = (self._results(part) & self._operands(parts[at + 1 :]) for at, part in enumerate(parts))
            found[ORT] = not set().union(*passed) <= stored
        return found

    def _by_own_passes(self, parts: Parts) -> tuple[str, ...]:
        """Those that do as much before their heuristics run, by a pattern or in a call to a library."""
        group = self._group
        if family_of(group, nodes_of(parts)) == "attention":  # `fuse_attention`, at any strides.
            return (INDUCTOR,)
        if classes_of(group, parts) == SIBLING_MATMULS:  # `DotMerger`.
            return (XLA,)
        only_transposes = {group.nodes[at].op for at in parts[0]} == {"Transpose"}
        return (XLA, INDUCTOR) if only_transposes and class_of(group, parts[-1]) == "matmul" else ()

    @cached_property
    def _plans(self) -> dict[str, Plan]:
        space = PlanSpace(self._group, self._target)

        def allows(plan: Plan) -> bool:
            return bool(space.kernels(plan))

        return {
            TVM: tuple(tvm_groups(self._group)),
            XLA: xla_plan(space, allows, typical_roofline(self._target)),
            INDUCTOR: inductor_plan(space, allows),
        }

    @cached_property
    def _stored_by_runtime(self) -> set[str] | None:
        """The results that are left once it has optimised. On the CPU it would wrap half types in casts."""
        group = self._group
        if self._is_optimised:
            return set(group.producer)
        if any(tensor.dtype in _HALVES for tensor in group.types.values()):
            return None
        small = {x: group.types[x] for x in group.constants if group.types[x].nbytes <= _LARGEST_WEIGHT_BYTES}
        weights = {x: np.ones(tensor.extents, DTYPES[tensor.dtype]) for x, tensor in small.items()}
        options = session_options()
        # The next level only changes layouts, and with them the names.
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        with scratch_folder() as folder:
            options.optimized_model_filepath = str(folder / "optimised.onnx")
            try:
                open_session(to_onnx(group, weights).SerializeToString(), options)
            except RuntimeRefusal:
                return None
            return {name for node in onnx.load(folder / "optimised.onnx").graph.node for name in node.output}

    def _results(self, part: tuple[int, ...]) -> set[str]:
        return {value for at in part for value in self._group.nodes[at].outputs}

    def _operands(self, parts: Parts) -> set[str]:
        group = self._group
        return {group.storage(value) for part in parts for at in part for value in group.nodes[at].inputs}
