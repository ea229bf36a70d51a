"""A rule's name says what it does, and when."""

from __future__ import annotations

from collections.abc import Collection
from itertools import count

from discovery.learning.match_table import Guard
from rule_export.language.ast import Condition

_WORDS_IN_A_NAME = 2
# fmt: off
_WORDS = {
    "bytes_moved": ("small", "large"), "bytes_saved": ("", "saving_bytes"),
    "saved_share": ("", "saving_much"), "live_values": ("few_values", ""),
    "max_op_cost": ("cheap", "costly"), "arithmetic_intensity": ("light", "heavy"),
    "transposes": ("few_transposes", ""), "inner_stride": ("short_strides", ""),
    "concat_pieces": ("few_pieces", ""), "reductions": ("few_reductions", ""),
    "edge_outputs": ("inner_values_stay", ""), "output_shapes": ("like_outputs", ""),
    "reduce_extent": ("short_rows", "long_rows"), "reduce_innermost": ("across_rows", "along_rows"),
    "inner_extent": ("", "long_loops"), "contiguous_run": ("", "contiguous"), "alignment": ("", "aligned"),
    "matmul_m": ("few_rows", "many_rows"), "matmul_n": ("narrow", "wide"), "matmul_k": ("shallow", "deep"),
    "constant_weights": ("no_weights", "weights"), "tail_share": ("", "long_tail"),
    "tensor_core_fit": ("unaligned", "on_tensor_cores"),
    "prologue_ops": ("short_prologue", ""), "sequence_length": ("few_keys", "many_keys"),
    "query_length": ("few_queries", "many_queries"), "head_size": ("small_heads", "large_heads"),
    "window_size": ("small_window", "large_window"), "window_overlap": ("little_overlap", ""),
    "blocked": ("planar", "blocked"), "bag_size": ("", "large_bags"), "table_bytes": ("small_table", ""),
    "row_width": ("narrow_rows", "wide_rows"), "siblings": ("few", "many"), "sibling_bytes": ("small", ""),
    "recompute": ("few_repeats", ""), "recompute_cost": ("few_repeats", ""),
    "recompute_per_byte": ("few_repeats", ""), "flops_per_saved_byte": ("memory_bound", "compute_bound"),
    "strided_work": ("little_strided_work", ""), "reduced_work": ("light_chain", "heavy_chain"),
    "shortened_work": ("loops_stay_long", ""), "wide_share": ("narrow_types", "wide_types"),
    "cuts": ("few_cuts", ""), "reduce_spread": ("no_spread", ""), "column_extent": ("short_columns", ""),
    "transposed_row": ("rows_untransposed", ""), "net_stride": ("short_strides", "long_strides"),
    "strided_reads": ("unstrided", "strided"), "strided_growth": ("no_new_strides", ""),
}
# fmt: on
"""For an upper bound on a feature, and for a lower one. A feature that is not here is named as it is."""


def name_for(stem: str, learned: Guard, taken: Collection[str]) -> str:
    words = list(dict.fromkeys(map(_word, learned)))[:_WORDS_IN_A_NAME]
    name = f"{stem}_if_{'_and_'.join(words)}" if words else stem
    return next(new for n in count(1) if (new := f"{name}_{n}" if n > 1 else name) not in taken)


def _word(condition: Condition) -> str:
    feature, comparison, value = condition.feature, condition.comparison, condition.value
    if isinstance(value, str):
        return value if comparison == "==" else f"not_{value}"
    is_lower_bound = comparison.startswith(">") or (comparison == "==" and value > 0)
    return _WORDS.get(feature, ("", ""))[is_lower_bound] or f"{'high' if is_lower_bound else 'low'}_{feature}"
