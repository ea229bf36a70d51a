"""The features of `featurize`, on a module's own ops. An export keeps only the rows that its rules reach.

A row reaches another as `m.NAME`, so a merge is always called `m`.
"""

# fmt: off
from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

from rule_export.exporters.standalone.graph import (
    Group,
    Op,
    Tensor,
    class_of,
    downstream,
    family_of,
    joined,
    of_kind,
    pieces_of,
    rows_of,
    written_by,
)
from rule_export.exporters.standalone.tables import ITEM_BYTES, LOOPED, OPS, PLAIN
from rule_export.exporters.standalone.work import Loops, Work, accesses_of, instructions, loops_of


class Merge:
    """The proposal to run `parts`, given in run order, as one kernel. Features are computed when read."""

    def __init__(self, parts: Sequence[Group]) -> None:
        self.parts, self.members = parts, joined(parts)

    def __getattr__(self, name: str) -> Any:
        return vars(self).setdefault(name, FEATURES[name](self))


FEATURES: dict[str, Callable[[Merge], Any]] = {
    "dtype": lambda m: max(m.tensors, key=lambda t: ("f" in t.dtype, t.elements)).dtype,
    "family": lambda m: family_of(m.members),
    "ops": lambda m: len(m.members),
    "inputs": lambda m: len(m.fused.inputs),
    "outputs": lambda m: len(m.fused.outputs),
    "buffers": lambda m: len(m.tensors),
    "output_shapes": lambda m: len({t.shape for t in m.fused.outputs}),
    "free_sizes": lambda m: len({extent for t in m.fused.inputs for extent in t.free.values()}),
    "free_inner": lambda m: int(any(-1 in t.free for t in m.tensors)),
    "elements": lambda m: max(t.elements for op in m.members for t in (*op.inputs, *op.outputs)
                              if t not in m.rows_read),
    "bytes_moved": lambda m: m.fused.bytes,
    "working_set": lambda m: bytes_of(m, [t for part in m.apart for t in (*part.inputs, *part.outputs)]),
    "bytes_saved": lambda m: max(sum(part.bytes for part in m.apart) - m.fused.bytes, 0),
    "saved_share": lambda m: m.bytes_saved / max(sum(part.bytes for part in m.apart), 1),
    "peak_bytes_saved": lambda m: peak_bytes(m) - bytes_of(m, m.fused.outputs),
    "launches_saved": lambda m: len(m.parts) - 1,
    "edge_bytes": lambda m: bytes_of(m, m.passed),
    "edge_outputs": lambda m: len(set(m.passed) & set(m.fused.outputs)),
    "flops": lambda m: m.fused.flops,
    "arithmetic_intensity": lambda m: m.fused.flops / max(m.fused.bytes, 1),
    "max_op_cost": lambda m: max(OPS[op.kind][op.name] for op in m.members),
    "recompute": lambda m: round(max([1, *(m.fused.evaluations[x] / n for x, n in m.runs.items() if n)]), 6),
    "recompute_cost": lambda m: round(instructions(costly_repeats(m))) / max(instructions(m.runs), 1),
    "recompute_per_byte": lambda m: round(instructions(m.repeats)) / max(m.bytes_saved, 1),
    "flops_per_saved_byte": lambda m: m.fused.flops / max(m.bytes_saved, 1),
    "strided_work": lambda m: per_saved_byte(m, lambda w: bool(m.strides[m.fused]) and not m.strides[w]),
    "reduced_work": lambda m: per_saved_byte(m, lambda w: m.reductions > 0 and not of_kind(w.ops, "reduce")),
    "shortened_work": lambda m: per_saved_byte(m, lambda w: 16 * max(m.turns[m.fused] - m.turns[w], 0)),
    "wide_share": lambda m: instructions({op: n for op, n in m.fused.evaluations.items() if op.kind ==
        "pointwise" and "i64" in [t.dtype for t in (*op.inputs, *op.outputs)]}) / max(m.inlined[m.fused], 1),
    "reductions": lambda m: len(of_kind(m.members, "reduce")),
    "reduce_extent": lambda m: math.prod(n for is_reduced, n in m.rows if is_reduced) * (m.reductions > 0),
    "reduce_rows": lambda m: math.prod(n for is_reduced, n in m.rows if not is_reduced) * (m.reductions > 0),
    "reduce_innermost": lambda m: int(any(is_reduced for is_reduced, _ in m.rows[-1:])),
    "reduce_spread": lambda m: m.reductions and round(max(t.elements for t in m.fused.outputs) / max(
        op.inputs[0].elements for op in of_kind(m.members, "reduce")), 2),
    "column_extent": lambda m: m.reduce_extent * (
        bool(m.rows) and not m.reduce_innermost and (m.reductions > 1 or m.reduce_spread >= 1)),
    "transposed_row": lambda m: m.reduce_extent * (
        m.strided[m.fused] > sum(m.strided[w] for w in m.apart if of_kind(w.ops, "reduce"))),
    "broadcasts": lambda m: sum(bool(a.indexing) for a in m.operands),
    "layout_ops": lambda m: len(of_kind(m.members, "layout")),
    "transposes": lambda m: sum(a.stride not in (0, 1) for a in m.moves),
    "strided_reads": lambda m: round(m.strided[m.fused] / m.elements, 2),
    "strided_growth": lambda m: round((m.strided[m.fused] + 1) / (sum(map(m.strided.get, m.apart)) + 1), 2),
    "cuts": lambda m: sum(max(len(op.inputs), len(op.outputs)) for op in m.members
                          if op.name in ("Slice", "Pad", "Split", "Concat")),
    "net_stride": lambda m: max(m.strides[m.fused].values(), default=1),
    "concat_pieces": lambda m: sum(len(op.inputs) for op in m.members if op.name == "Concat"),
    "inner_stride": lambda m: max([1, *(abs(a.stride) for a in m.moves)]),
    "contiguous_run": lambda m: min([1 if m.transposes else m.elements, *(a.run for a in m.moves)]),
    "inner_extent": lambda m: min([*(n for _, n in m.rows[-1:]), *(
        a.run for a in (*m.operands, *m.moves) if a.indexing and a.run > 1)], default=m.elements),
    "alignment": lambda m: math.gcd(
        64, ITEM_BYTES[m.dtype] * math.gcd(m.inner_extent, *(a.offset for a in m.moves))),
    "live_values": lambda m: most_alive(m),
    "register_pressure": lambda m: 16 + 16 // ITEM_BYTES[m.dtype] * m.live_values + 2 * m.buffers,
    "siblings": lambda m: m.matmuls if m.family == "batched_matmul" else len(pieces_of(m.members)),
    "sibling_bytes": lambda m: m.fused.bytes // m.siblings,
    "vendor_parts": lambda m: sum(p[0].kind in LOOPED if len(p) == 1 else is_foldable(p) for p in m.parts),
    "foldable": lambda m: int(is_foldable(m.members)),
    "matmuls": lambda m: len(of_kind(m.members, "matmul")),
    "matmul_m": lambda m: largest(m, "matmul", "conv").m,
    "matmul_n": lambda m: largest(m, "matmul", "conv").n,
    "matmul_k": lambda m: largest(m, "matmul", "conv").k,
    "matmul_batch": lambda m: largest(m, "matmul", "conv").batch,
    "constant_weights": lambda m: int({any(t.is_constant for t in op.inputs[:2])
                                       for op in of_kind(m.members, "matmul", "conv")} == {True}),
    "tensor_core_fit": lambda m: int({
        math.gcd((x := loops_of(op)).n, x.k // max(x.taps, 1)) * ITEM_BYTES[op.inputs[0].dtype] % 16 == 0
        and "f" in op.inputs[0].dtype for op in of_kind(m.members, "matmul", "conv")} == {True}),
    "tail_share": lambda m: (1 - instructions({x: m.runs[x] for x in of_kind(m.members, "matmul", "conv")})
                             / max(instructions(m.runs), 1)) % 1,
    "prologue_ops": lambda m: len(prologue_of(m.members)),
    "sequence_length": lambda m: m.scores.n,
    "query_length": lambda m: m.scores.m,
    "head_size": lambda m: m.scores.k,
    "window_size": lambda m: largest(m, "conv", "window").taps,
    "window_overlap": lambda m: max((round(x.batch * x.m * x.k / op.inputs[0].elements, 6) for op in
                                     of_kind(m.members, "conv", "window") if (x := loops_of(op))), default=0),
    "depthwise": lambda m: int(largest(m, "conv").batch > 1 and largest(m, "conv").k == m.window_size),
    "blocked": lambda m: 0,
    "bag_size": lambda m: m.row_width and (
        1 if m.reduce_innermost and m.row_width > 1 else max(m.reduce_extent, 1)),
    "row_width": lambda m: min((math.prod(op.inputs[0].shape[op.attrs["axis"] + 1 :])
                                for op in of_kind(m.members, "gather")), default=0),
    "table_bytes": lambda m: sum(t.nbytes for t in {op.inputs[0] for op in of_kind(m.members, "gather")}),
    "producer_class": lambda m: class_of(m.parts[0]),
    "producer_ops": lambda m: len(m.parts[0]),
    "producer_bytes": lambda m: m.apart[0].bytes,
    "producer_intensity": lambda m: m.apart[0].flops / max(m.apart[0].bytes, 1),
    "consumer_class": lambda m: class_of(m.parts[-1]),
    "consumer_ops": lambda m: len(m.parts[-1]),
    "consumer_bytes": lambda m: m.apart[-1].bytes,
    "consumer_intensity": lambda m: m.apart[-1].flops / max(m.apart[-1].bytes, 1),
    "accesses": lambda m: {op: [a._replace(operand=x) if (x := a.operand.storage).producer in m.members else a
                                for a in accesses_of(op, m.family == "attention")] for op in m.members},
    "operands": lambda m: [a for op in of_kind(m.members, "pointwise", "reduce") for a in m.accesses[op]],
    "moves": lambda m: [a for op in of_kind(m.members, "layout") for a in m.accesses[op]],
    "fused": lambda m: Work(m.members, m.accesses),
    "apart": lambda m: [Work(part, m.accesses) for part in m.parts],
    "strides": lambda m: {work: net_strides(m, work) for work in (m.fused, *m.apart)},
    "strided": lambda m: {work: sum(t.elements for t in own) for work, own in m.strides.items()},
    "inlined": lambda m: {w: instructions({op: w.evaluations[op] for op in of_kind(w.ops, *PLAIN)})
                          for w in (m.fused, *m.apart)},
    "turns": lambda m: {w: 1 / min([math.inf, *(
        a.run for op in of_kind(w.ops, *PLAIN) for a in m.accesses[op] if a.indexing and a.run > 1
    ), *(m.reduce_extent for _ in of_kind(w.ops, "reduce") if m.reduce_innermost)]) for w in m.inlined},
    "tensors": lambda m: [*m.fused.inputs, *m.fused.outputs],
    "passed": lambda m: [t for part in m.apart for t in part.inputs if t.producer in m.members],
    "runs": lambda m: {op: n for part in m.apart for op, n in part.evaluations.items()},
    "repeats": lambda m: {op: max(m.fused.evaluations[op] - n, 0) for op, n in m.runs.items()},
    "rows": lambda m: next(map(rows_of, of_kind(m.members, "reduce")), []),
    "rows_read": lambda m: sum((Counter({op.inputs[0]: op.outputs[0].nbytes}) for op in m.members if op.kind
                                == "gather" and op.inputs[0].storage.producer not in m.members), Counter()),
    "scores": lambda m: loops_of(of_kind(m.members, "matmul")[0]) if m.family == "attention" else Loops(),
}
"""What guards read, and what those share. `fused` is the kernel's work, and `apart` that of each part."""


def largest(m: Merge, *kinds: str) -> Loops:
    return max(map(loops_of, of_kind(m.members, *kinds)), key=lambda x: math.prod(x[:4]), default=Loops())


def per_saved_byte(m: Merge, share: Callable[[Work], float]) -> float:
    return float(sum(share(part) * m.inlined[part] for part in m.apart) / max(m.bytes_saved, 1))


def bytes_of(m: Merge, tensors: Sequence[Tensor]) -> int:
    """Of a gather's table, only the rows that are read."""
    return sum(min(m.rows_read.get(t, t.nbytes), t.nbytes) for t in set(tensors))


def peak_bytes(m: Merge) -> int:
    """The most that the results of the parts take at once."""
    last_read = {t: step for step, part in enumerate(m.apart) for t in part.inputs}
    changes = [0] * (len(m.parts) + 1)
    for step, t in ((step, t) for step, part in enumerate(m.apart) for t in part.outputs):
        changes[step] += t.nbytes
        changes[last_read.get(t, step) + 1] -= t.nbytes * (t not in m.fused.outputs)
    return max(accumulate(changes))


def costly_repeats(m: Merge) -> dict[Op, float]:
    """A layout op that is not stored and reads neighbours is only its readers' loads, at other addresses."""
    stored = {t.producer for t in m.fused.outputs}
    strided = {a.result.producer for a in m.moves if a.stride not in (0, 1)}
    return {op: n for op, n in m.repeats.items() if op.kind != "layout" or op in stored | strided}


def net_strides(m: Merge, work: Work) -> dict[Tensor, int]:
    """Follows the step between two neighbours back through the ops, so that two transposes may cancel."""
    inlined = of_kind(work.ops, "pointwise", "layout")
    staged = (a.operand for op in work.ops if op not in inlined for a in m.accesses[op])
    visits = [(t, 1) for t in (*work.outputs, *staged) if m.layout_ops]
    for t, step in visits:
        for access in (a for a in m.accesses[t.producer] if a.result is t) if t.producer in inlined else ():
            left, moved = step, 0 if access.loops else step
            for extent, stride in reversed(access.loops):
                left, moved = left // extent, moved + left % extent * stride
            if moved and (access.operand, abs(moved)) not in visits:
                visits.append((access.operand, abs(moved)))
    return {t: max(n for x, n in visits if x is t) for t, n in visits if n > 1 and t.producer not in inlined}


def most_alive(m: Merge) -> int:
    """With each operand computed just before its reader."""
    order: dict[Op, list[Tensor]] = {}

    def visit(op: Op | None) -> None:
        if op in m.accesses and op and op not in order:
            for access in m.accesses[op]:
                visit(access.operand.producer)
            order[op] = [*(access.operand for access in m.accesses[op]), *op.outputs]

    for op in (op for op in m.members if op.after.isdisjoint(m.members)):
        visit(op)
    held = list(order.values())
    return max(len(set().union(*held[: at + 1]) & set().union(*held[at:])) for at in range(len(held)))


def prologue_of(ops: Group) -> set[Op]:
    feeds = set(of_kind(ops, *LOOPED))
    follows = feeds | downstream(ops, *LOOPED)
    for op in reversed(ops):
        feeds |= {op} if op.after & feeds and op not in follows else set()
    return feeds - follows


def is_foldable(ops: Group) -> bool:
    """Whether it is a conv with constant weights, and then only constant scales and shifts of channels."""
    for x, op in ((earlier.outputs[0], op) for earlier, op in pairwise(ops)):
        is_scale = op.name in ("Div", "Neg", "BatchNormalization") and op.inputs[0] is x
        shapes = [t.shape for t in op.inputs if t is not x and op.name != "BatchNormalization"]
        on_channels = all(n == 1 or a == 1 for s in shapes for a, n in enumerate(s, len(x.shape) - len(s)))
        is_affine = (is_scale or op.name in ("Add", "Sub", "Mul")) and op.outputs[0].shape == x.shape
        is_inner = [t for t in op.inputs if not t.is_constant] == [x] and x not in written_by(ops)
        if not (is_affine and on_channels and is_inner):
            return False
    return len(ops) > 1 and ops[0].name == "Conv" and all(t.is_constant for t in ops[0].inputs[1:])
