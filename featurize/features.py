"""The feature table. Every feature follows from ops, shapes and types, so a guard may use any."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from featurize import family_features, slower_loops
from featurize.analysis import Analysis
from featurize.group_class import GROUP_CLASSES
from featurize.op_counts import Work
from opgraph.fusion.families import FAMILIES
from opgraph.fusion.sample import Sample
from opgraph.ops.table import OPS
from opgraph.ops.tensors import DTYPES

Value = float | str


@dataclass(frozen=True)
class Feature:
    name: str
    unit: str
    """`category`; `share` or `ratio`, which are real numbers; or `bytes`, `elements`, `count` or `flag`."""
    meaning: str
    function: Callable[[Analysis], Value]
    least: float = 0
    choices: tuple[str, ...] = ()
    """The values of a category."""
    direction: int = 0
    """1 if more of it, all else equal, can only make fusing pay more, and -1 if only less."""

    @property
    def most(self) -> float:
        return 1 if self.unit in ("share", "flag") else math.inf

    @property
    def has_thresholds(self) -> bool:
        """False if it says what kind of group this is, which no other sizes would change."""
        return self.unit not in ("category", "flag") and self.name != "vendor_parts"

    @property
    def is_whole(self) -> bool:
        return self.unit not in ("category", "share", "ratio")


def _part_features(role: str, position: str, part: Callable[[Analysis], Work]) -> list[Feature]:
    def intensity(a: Analysis) -> float:
        return part(a).flops / max(part(a).bytes_moved, 1)

    whose = f"the {position} part"
    return [
        Feature(
            f"{role}_class", "category", f"Class of {whose}", lambda a: part(a).group_class, 0, GROUP_CLASSES
        ),
        Feature(f"{role}_ops", "count", f"Ops in {whose}", lambda a: len(part(a).evaluations), 1),
        Feature(f"{role}_bytes", "bytes", f"Read and written by {whose}", lambda a: part(a).bytes_moved),
        Feature(f"{role}_intensity", "ratio", f"Flops of {whose} for each byte that it moves", intensity),
    ]


# fmt: off
_TABLE = [
    Feature("dtype", "category", "Element type of the largest input or output, floats first",
            lambda a: a.main_type.dtype, choices=tuple(DTYPES)),
    Feature("family", "category", "The family of the fused group",
            lambda a: a.group.family, choices=tuple(FAMILIES)),
    Feature("ops", "count", "Ops in the group, views apart",
            lambda a: len(a.group.working_nodes), least=1),
    Feature("inputs", "count", "Tensors that the fused kernel reads",
            lambda a: len(a.group.inputs)),
    Feature("outputs", "count", "Tensors that the fused kernel writes",
            lambda a: len(a.group.outputs), least=1),
    Feature("buffers", "count", "`inputs` and `outputs` together",
            lambda a: len(a.buffers), least=1),
    Feature("output_shapes", "count", "Different shapes among the outputs",
            lambda a: len({a.group.types[value].shape for value in a.group.outputs}), least=1),
    Feature("free_sizes", "count", "Sizes that the kernel is given at run time; 0 if all are fixed",
            lambda a: len(a.sample.shipped.symbols)),
    Feature("free_inner", "flag", "1 if the last extent of an input or output is given at run time",
            lambda a: int(a.has_free_rows)),
    Feature("elements", "elements", "Size of the largest value in the group, a gather's table apart",
            lambda a: a.elements, least=1),
    Feature("bytes_moved", "bytes", "Read and written by the fused kernel",
            lambda a: a.fused.bytes_moved),
    Feature("working_set", "bytes", "Size of the tensors, or gathered rows, that the unfused side touches",
            lambda a: a.bytes_of({value for part in a.parts for value in (*part.inputs, *part.outputs)})),
    Feature("bytes_saved", "bytes", "Read and written by the parts, less `bytes_moved`",
            lambda a: a.bytes_saved, direction=1),
    Feature("saved_share", "share", "`bytes_saved` over what the parts read and write",
            lambda a: a.bytes_saved / max(a.unfused_bytes, 1), direction=1),
    Feature("peak_bytes_saved", "bytes", "Most that the parts hold at once, less what the fused kernel does",
            lambda a: a.peak_bytes_saved, direction=1),
    Feature("launches_saved", "count", "Parts, less one",
            lambda a: len(a.sample.parts) - 1),
    Feature("edge_bytes", "bytes", "Size of the values that pass between the parts; 0 for siblings",
            lambda a: a.bytes_of(a.edge_values)),
    Feature("edge_outputs", "count", "Values between the parts that the fused kernel must still write",
            lambda a: len(a.edge_values.intersection(a.group.outputs)), direction=-1),
    Feature("flops", "count", "Arithmetic instructions of the fused kernel, by the op table's costs",
            lambda a: a.fused.flops),
    Feature("arithmetic_intensity", "ratio", "`flops` over `bytes_moved`",
            lambda a: a.fused.flops / max(a.fused.bytes_moved, 1)),
    Feature("max_op_cost", "count", "Instructions for each element of the costliest op: Add is 1, Exp 16",
            lambda a: max(OPS[node.op].cost for node in a.group.nodes)),
    Feature("recompute", "ratio", "Most times that an op runs fused for each time that it runs unfused",
            lambda a: a.recompute, least=1, direction=-1),
    Feature("recompute_cost", "ratio", "Instructions that fusing repeats, over those of the unfused side",
            lambda a: a.recompute_cost, direction=-1),
    Feature("recompute_per_byte", "ratio", "Instructions that fusing repeats, over `bytes_saved`",
            lambda a: a.repeated_instructions / max(a.bytes_saved, 1), direction=-1),
    Feature("flops_per_saved_byte", "ratio", "`flops` over `bytes_saved`",
            lambda a: a.fused.flops / max(a.bytes_saved, 1)),
    Feature("strided_work", "ratio", "Instructions that join a kernel with strided reads, over `bytes_saved`",
            slower_loops.strided_work, direction=-1),
    Feature("reduced_work", "ratio", "Instructions that join a kernel with a reduction, over `bytes_saved`",
            slower_loops.reduced_work),
    Feature("shortened_work", "ratio", "Instructions that shorter inner loops add, over `bytes_saved`",
            slower_loops.shortened_work, direction=-1),
    Feature("wide_share", "share", "Instructions that pointwise ops spend on 64-bit values",
            slower_loops.wide_share),
    Feature("reductions", "count", "Reduce ops; a composite such as Softmax is one",
            lambda a: len(a.nodes("reduce"))),
    Feature("reduce_extent", "elements", "Length of each reduced row; 0 without a reduction",
            lambda a: a.reduction_extent(reduced=True)),
    Feature("reduce_rows", "count", "Rows that are reduced; 0 without a reduction",
            lambda a: a.reduction_extent(reduced=False)),
    Feature("reduce_innermost", "flag", "1 if a reduction runs along the innermost axis",
            lambda a: int(a.reduces_innermost)),
    Feature("reduce_spread", "ratio", "Size of the largest output over that of what is reduced",
            slower_loops.reduce_spread, direction=-1),
    Feature("column_extent", "elements", "`reduce_extent`, if it is not innermost and is gone over again",
            slower_loops.column_extent, direction=-1),
    Feature("transposed_row", "elements", "`reduce_extent`, if fusing brings strided reads to a reduction",
            slower_loops.transposed_row, direction=-1),
    Feature("broadcasts", "count", "Operands that are broadcast, literals apart",
            lambda a: sum(access.indexing is not None for access in a.accesses_by("pointwise", "reduce"))),
    Feature("layout_ops", "count", "Layout ops",
            lambda a: len(a.nodes("layout"))),
    Feature("transposes", "count", "Results of layout ops whose innermost loop skips or reverses elements",
            lambda a: sum(access.is_strided for access in a.accesses_by("layout"))),
    Feature("strided_reads", "ratio", "Elements read with a stride once layout ops compose, over `elements`",
            lambda a: round(a.strided_elements[0] / max(a.elements, 1), 2)),
    Feature("strided_growth", "ratio", "Those over the parts'; 0 if transposes cancel, and 1 without any",
            lambda a: round((a.strided_elements[0] + 1) / (a.strided_elements[1] + 1), 2)),
    Feature("cuts", "count", "Slices, Pads, and pieces of Splits and Concats, which each cut the loops",
            slower_loops.cuts),
    Feature("net_stride", "elements", "Longest step of those reads; 1 without any",
            lambda a: max(a.net_strides[0].values(), default=1), least=1),
    Feature("concat_pieces", "count", "Operands of all the Concats",
            lambda a: sum(len(node.inputs) for node in a.group.nodes if node.op == "Concat")),
    Feature("inner_stride", "elements", "Longest step of a layout op's innermost loop; 1 without one",
            lambda a: max([1, *(abs(x.stride) for x in a.accesses_by("layout"))]), least=1),
    Feature("contiguous_run", "elements", "Fewest neighbours that a layout op reads in a row, or `elements`",
            lambda a: min([a.elements, *(1 if x.is_strided else x.run for x in a.accesses_by("layout"))]),
            least=1),
    Feature("inner_extent", "elements", "Shortest innermost loop of a broadcast, layout op or reduction",
            lambda a: a.inner_extent, least=1),
    Feature("alignment", "bytes", "Largest power of two, up to 64, that divides inner loops and offsets",
            lambda a: a.alignment, least=1),
    Feature("live_values", "count", "Most values that are held at once",
            lambda a: a.live_values, least=1, direction=-1),
    Feature("register_pressure", "count", "Estimated CUDA registers a thread, from live values and buffers",
            lambda a: a.register_pressure, direction=-1),
    Feature("siblings", "count", "Matmuls of a batch, or else pieces of the group that no edge joins",
            family_features.siblings, least=1),
    Feature("sibling_bytes", "bytes", "`bytes_moved` over `siblings`",
            lambda a: a.fused.bytes_moved // family_features.siblings(a)),
    Feature("vendor_parts", "count", "Parts that are a fold, or a lone matmul, conv, window or gather",
            family_features.vendor_parts),
    Feature("foldable", "flag", "1 if the group folds into its conv's weights",
            lambda a: int(family_features.is_foldable(a.group))),
    Feature("matmuls", "count", "Matmul ops",
            lambda a: len(a.nodes("matmul"))),
    Feature("matmul_m", "elements", "Rows of the largest matmul, or a conv's output positions",
            lambda a: family_features.largest(a, "matmul", "conv").m),
    Feature("matmul_n", "elements", "Its columns, or a conv's output channels in each of its groups",
            lambda a: family_features.largest(a, "matmul", "conv").n),
    Feature("matmul_k", "elements", "Products that it sums for each result",
            lambda a: family_features.largest(a, "matmul", "conv").k),
    Feature("matmul_batch", "count", "Matrices that it holds with operands of their own, or a conv's groups",
            lambda a: family_features.largest(a, "matmul", "conv").batch),
    Feature("constant_weights", "flag", "1 if each matmul and conv has a constant operand to pack beforehand",
            lambda a: int(family_features.has_constant_weights(a))),
    Feature("tensor_core_fit", "flag", "1 if each matmul's or conv's depth and columns are 16-byte multiples",
            lambda a: int(family_features.fits_tensor_cores(a))),
    Feature("tail_share", "share", "Instructions that are spent beside matmuls and convs, not in them",
            family_features.tail_share),
    Feature("prologue_ops", "count", "Ops that compute an operand of a matmul, conv, window or gather",
            family_features.prologue_ops),
    Feature("sequence_length", "elements", "Keys that a query of attention meets",
            lambda a: family_features.scores(a).n),
    Feature("query_length", "elements", "Queries of attention that meet the same keys; 1 in decoding",
            lambda a: family_features.scores(a).m),
    Feature("head_size", "elements", "Length of a query of attention",
            lambda a: family_features.scores(a).k),
    Feature("window_size", "elements", "Positions in the window of a conv, pool or resize",
            lambda a: family_features.largest(a, "conv", "window").taps),
    Feature("window_overlap", "ratio", "How many of its windows hold each element of their input",
            family_features.window_overlap),
    Feature("depthwise", "flag", "1 if a conv has several groups, each of one input channel",
            lambda a: int(family_features.is_depthwise(a))),
    Feature("blocked", "flag", "1 if an op reads or writes ONNX Runtime's blocked channels",
            lambda a: int(any("block" in node.attrs for node in a.group.nodes))),
    Feature("bag_size", "count", "Gathered rows that are reduced into one; 1 if they stay apart",
            family_features.bag_size),
    Feature("row_width", "elements", "Neighbours that a gather reads for each index",
            family_features.row_width),
    Feature("table_bytes", "bytes", "Size of the tensors that gathers pick from",
            family_features.table_bytes),
    *_part_features("producer", "first", lambda a: a.parts[0]),
    *_part_features("consumer", "last", lambda a: a.parts[-1]),
]
# fmt: on

FEATURES: Mapping[str, Feature] = {feature.name: feature for feature in _TABLE}


class _LazyFeatures(Mapping[str, Value]):
    def __init__(self, sample: Sample) -> None:
        self._analysis = Analysis(sample)
        self._values: dict[str, Value] = {}

    def __getitem__(self, name: str) -> Value:
        if name not in self._values:
            self._values[name] = FEATURES[name].function(self._analysis)
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(FEATURES)

    def __len__(self) -> int:
        return len(FEATURES)


def features_of(sample: Sample) -> Mapping[str, Value]:
    """Every feature of a sample, at its sizes. Each is computed when it is first read."""
    return _LazyFeatures(sample)
