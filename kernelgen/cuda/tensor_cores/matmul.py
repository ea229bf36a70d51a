"""A matmul, or a convolution as an implicit one. The epilogue runs on the instructions' totals."""

from __future__ import annotations

from dataclasses import dataclass

from kernelgen.cuda.emit_matmul import ContractionWork, facing_stores
from kernelgen.cuda.emit_matmul_tile import POOL_FLOATS, TILE_THREADS, Piece, Side
from kernelgen.cuda.flatten_loops import power_of_two
from kernelgen.cuda.schedule import LaunchShape, Sizes
from kernelgen.cuda.tensor_cores.tile import (
    MMA_COLUMNS,
    MMA_ROWS,
    TYPE_NAMES,
    WARP_WIDTH,
    MmaPanel,
    MmaTile,
    depths,
    fit,
)
from kernelgen.ir.contraction import Contraction, Product
from opgraph.ops.dims import product, size_of

_WARPS = TILE_THREADS // WARP_WIDTH
_SMALLEST_TILE = _WARPS * MMA_ROWS * MMA_COLUMNS
"""One instruction for each warp."""
_LARGEST_TILE = 64 * TILE_THREADS
"""Over all products: a thread's totals stay in its registers."""


@dataclass(frozen=True)
class MmaContractionWork(ContractionWork):
    tile: MmaTile

    @property
    def description(self) -> str:
        tile, depth = self.tile, self.panels[0][0].depth
        shape = f"{tile.rows.size} x {tile.columns.size} x {depth.size}"
        return f"products on Tensor Cores in {TYPE_NAMES[tile.dtype]}, in tiles of {shape}"


def mma_tiled(
    contraction: Contraction, dtype: str, shape: LaunchShape, sizes: Sizes
) -> ContractionWork | None:
    """None where a side is a single row, or the products are too many."""
    most = _LARGEST_TILE // len(contraction.products)
    if not (contraction.m and contraction.n) or most < _SMALLEST_TILE:
        return None
    contraction = facing_stores(contraction)
    extents = [size_of(product(v.extent for v in loops), sizes) for loops in (contraction.m, contraction.n)]
    sides = [max(MMA_ROWS, min(shape.product_side, power_of_two(extent))) for extent in extents]
    while sides[0] * sides[1] > most:
        sides[sides[1] >= sides[0]] //= 2
    while sides[0] * sides[1] < _SMALLEST_TILE:
        sides[extents[1] * sides[0] >= extents[0] * sides[1]] *= 2
    rows, columns = Side("m", contraction.m, sides[0]), Side("n", contraction.n, sides[1])
    # The squarest share for a warp reads the least of shared memory.
    down = min(
        (n for n in (1, 2, 4, 8) if rows.size >= n * MMA_ROWS and columns.size * n >= _WARPS * MMA_COLUMNS),
        key=lambda n: rows.size // n + columns.size * n // _WARPS,
    )
    tile = MmaTile.of(rows, columns, down, _WARPS // down, dtype)
    return MmaContractionWork(contraction, tile, tuple(_panels(tile, x, sizes) for x in contraction.products))


def _panels(tile: MmaTile, one: Product, sizes: Sizes) -> tuple[MmaPanel, MmaPanel]:
    """The deepest that fit."""
    pairs = (
        (
            MmaPanel((Piece(one.left),), tile.rows, depth, tile.dtype, TILE_THREADS),
            MmaPanel((Piece(one.right),), tile.columns, depth, tile.dtype, TILE_THREADS),
        )
        for depth in depths("k", one.k, tile.dtype, sizes)
    )
    return next(pair for pair in pairs if fit(pair, POOL_FLOATS))
