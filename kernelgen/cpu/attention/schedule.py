"""How attention runs on a CPU: the sizes of its blocks, and the scratch that they take."""

from __future__ import annotations

from dataclasses import dataclass

from kernelgen.cpu.loops.schedule import guess
from kernelgen.ir.attention import Attention, Patch
from kernelgen.ir.indices import Var
from kernelgen.ir.loop_nest import Expr, operands_first
from opgraph.ops.dims import Dim, product, total

# Sizes are in floats.
_LINE = 16
_BLOCK_SIZE = 65536
"""A block's keys and values together, which every tile reads again from the second-level cache."""
_FEW_QUERIES_BLOCK_SIZE = 16384
"""With one tile to a block, what is packed is read at once, and so should stay in the first level."""
_MOST_KEYS = 512
_KEY_MULTIPLE = 64
"""The widest panel."""
_RUN_QUERIES = 528
"""They share the packing of each block."""
TILE_QUERIES = 12
MOST_TILE_QUERIES = TILE_QUERIES + 3
"""A run's last tile takes in what would be too low a tile of its own."""
TAKES_DOTS = f"queries <= (keys < 8 ? {MOST_TILE_QUERIES} : 3)"
"""In C, when adding across lanes is cheaper than transposing the keys. Under eight transpose slowly."""


@dataclass(frozen=True)
class Tiling:
    block_keys: int
    run_queries: int
    is_one_block: bool
    keys_across: bool
    """`k` is read along its keys, and so needs no transpose."""
    skips: bool
    """Keys at the end of a block are left out where their weights are sure to be 0."""
    depth_pitch: Dim
    score_pitch: int
    mixed_pitch: Dim
    scratch: dict[str, Dim]
    """The floats of each array, in the order in which they lie in the one allocation."""

    @property
    def scratch_bytes(self) -> Dim:
        return 4 * (total(self.scratch.values()) + _LINE)


def tiling(one: Attention, lanes: int) -> Tiling:
    keys, depth, width = one.key.extent, one.depth.extent, one.width.extent
    queries = product(loop.extent for loop in one.queries)
    few = isinstance(queries, int) and queries <= MOST_TILE_QUERIES
    fitting = (_FEW_QUERIES_BLOCK_SIZE if few else _BLOCK_SIZE) // (guess(depth) + guess(width))
    block = min(_round_up(fitting + (fitting == 0), _KEY_MULTIPLE), _MOST_KEYS)
    is_one_block = isinstance(keys, int) and keys <= block * 5 // 4
    if isinstance(keys, int):
        block = _round_up(-(-keys // (1 if is_one_block else -(-keys // block))), _KEY_MULTIPLE)
    run = min(queries, _RUN_QUERIES) if isinstance(queries, int) else _RUN_QUERIES
    kept_rows = MOST_TILE_QUERIES if is_one_block else run
    # A patch that starts within a row is stored in whole vectors too, which may pass the row's end.
    is_patched = any(patch.spans[one.depth][0] != 0 for patch in one.q + one.k)
    depth_pitch = _padded(depth, _LINE) + _LINE * is_patched
    score_pitch, mixed_pitch = block + _LINE, _padded(width, _LINE)
    keys_across = all(_runs_along(patch, one.key, one.depth) for patch in one.k)
    scratch = {
        "q_tile": MOST_TILE_QUERIES * depth_pitch,
        "scores": MOST_TILE_QUERIES * score_pitch,
        "k_block": block * depth,
        "k_rows": 0 if keys_across or in_place(one.k, one.key, one.depth) else block * depth_pitch,
        "v_block": block * _padded(width, _KEY_MULTIPLE if lanes == 16 else _LINE),
        "mixed": kept_rows * mixed_pitch,
        "softmaxes": _round_up(3 * kept_rows, _LINE),
    }
    skips = not few and one.weighting != "general" and _is_masked(one) and guess(keys) >= 4 * lanes
    return Tiling(
        block, queries if is_one_block and isinstance(queries, int) else run, is_one_block, keys_across,
        skips, depth_pitch, score_pitch, mixed_pitch, scratch,
    )  # fmt: skip


def in_place(patches: tuple[Patch, ...], rows: Var, columns: Var) -> bool:
    """Whether the operand is a float32 matrix in memory, with its columns side by side."""
    value = patches[0].value
    if len(patches) > 1 or value.op != "load" or value.detail.dtype != "f32" or value.detail.guards:
        return False
    return value.detail.index.stride(columns) == 1 and value.detail.index.stride(rows) is not None


def _runs_along(patch: Patch, key: Var, depth: Var) -> bool:
    strides = [(load.index.stride(key), load.index.stride(depth)) for load in patch.loads]
    contiguous = sum((along == 1) - (across == 1) for along, across in strides)
    return patch.spans[key] == (0, key.extent) and contiguous > 0


def _is_masked(one: Attention) -> bool:
    """Whether the score varies with the key other than by the dot, and never falls as the dot rises.

    Rounding keeps the order of numbers, so the scores of a dot's bounds then bound its score.
    """
    expr, varies = one.score, False
    while expr is not one.dot:
        carriers = [arg for arg in expr.args if _reads(arg, one.dot)]
        if len(carriers) != 1 or not _keeps_order(expr, carriers[0]):
            return False
        varies |= any(one.key in arg.vars for arg in expr.args if arg is not carriers[0])
        expr = carriers[0]
    return varies


def _keeps_order(expr: Expr, arg: Expr) -> bool:
    is_scaled = any(other.op == "const" and 0 < other.value < float("inf") for other in expr.args)
    if expr.op in ("sub", "div") and arg is not expr.args[0]:
        return False
    if expr.op in ("mul", "div"):
        return is_scaled
    return arg.kind == "float" and expr.op in ("add", "sub", "max", "where", "round_f16", "round_bf16")


def _reads(expr: Expr, leaf: Expr) -> bool:
    return leaf in operands_first([expr])


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def _padded(extent: Dim, multiple: int) -> Dim:
    return _round_up(extent, multiple) if isinstance(extent, int) else extent + multiple
