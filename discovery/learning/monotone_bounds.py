"""The bounds that have a reason to make fusing pay. Others can fit the labels, but not a new model."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from discovery.dataset.decision_kind import DecisionKind
from opgraph.ops.table import OPS

Bounds = Mapping[str, tuple[str, ...]]
"""For each feature that a guard may use, the comparisons that it may use."""


def _bounds(at_most: str = "", at_least: str = "", either: str = "") -> Bounds:
    return {
        **dict.fromkeys(at_most.split(), ("<=",)),
        **dict.fromkeys(at_least.split(), (">=",)),
        **dict.fromkeys(either.split(), ("<=", ">=")),
    }


RECOMPUTING = _bounds("recompute_cost recompute recompute_per_byte")
"""In the order of preference."""
_ALWAYS: Bounds = {**RECOMPUTING, "dtype": ("==", "!=")}
_STREAMING = _bounds(
    at_most="inner_stride transposes concat_pieces reductions arithmetic_intensity edge_outputs "
    "output_shapes live_values register_pressure",
    at_least="bytes_saved saved_share reduce_innermost inner_extent contiguous_run alignment",
    either="bytes_moved reduce_extent",
)
_BY_CLASS = {
    "matmul": _bounds("transposes prologue_ops", "tail_share constant_weights", "matmul_m matmul_n matmul_k"),
    "conv": _bounds(
        "transposes prologue_ops",
        "tail_share window_overlap",
        "matmul_m matmul_n matmul_k window_size blocked",
    ),
    "attention": _bounds(
        "transposes concat_pieces prologue_ops", "", "sequence_length query_length head_size"
    ),
    "gather": _bounds("table_bytes", "bag_size", "row_width"),
    "window": _bounds("window_overlap", "", "window_size blocked"),
    "siblings": _bounds("sibling_bytes buffers", "", "siblings"),
}
MARKS: Mapping[str, Sequence[float]] = {
    "inner_extent": (4, 16, 64),
    "contiguous_run": (4, 16, 64),
    "recompute_cost": (0.02, 0.2, 1, 5, 50),
    "max_op_cost": sorted({op.cost for op in OPS.values()}),
}
"""The only thresholds of some features. Finer ones would follow the noise, and a loop of a few vectors is
long enough: a larger bound would only stand in for a size."""
_SINGLE_OP = _bounds(either="max_op_cost")
_SIZES = {
    "matmul": ("matmul_m", "matmul_n", "matmul_k"),
    "conv": ("matmul_m", "matmul_k", "window_size"),
    "attention": ("sequence_length", "query_length", "head_size"),
    "gather": ("row_width",),
    "window": ("window_size",),
    "siblings": ("siblings",),
}


def causes_for(decision_kinds: Collection[DecisionKind]) -> Bounds:
    """Memory traffic decides for a kernel that streams, and not for a matmul or conv."""
    tables = [_ALWAYS, *(_BY_CLASS[name] for name in _classes(decision_kinds))]
    if not any(decision_kind.is_dense for decision_kind in decision_kinds):
        tables += [
            _STREAMING,
            _SINGLE_OP
            if all(decision_kind.rule_kind == "takeover" for decision_kind in decision_kinds)
            else {},
        ]
    return {feature: comparisons for table in tables for feature, comparisons in table.items()}


def sizes_for(decision_kinds: Collection[DecisionKind]) -> list[str]:
    """The extents that the decision kinds' kernels are shaped by."""
    return [feature for name in _classes(decision_kinds) for feature in _SIZES[name]]


def _classes(decision_kinds: Collection[DecisionKind]) -> list[str]:
    return sorted({name for decision_kind in decision_kinds for name in decision_kind.classes})
