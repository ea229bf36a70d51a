"""Writes a matmul, or a convolution as an implicit one: a tile to a block, with its epilogue in registers."""

from __future__ import annotations

import math
from dataclasses import dataclass

from kernelgen.cuda.accumulators import TeamPass
from kernelgen.cuda.emit_element import CudaWriter
from kernelgen.cuda.emit_matmul_tile import (
    TILE_THREADS,
    Panel,
    Piece,
    Side,
    Tile,
    accumulate,
    enter_block,
    pitch,
)
from kernelgen.cuda.flatten_loops import Count, contiguous, count_of, power_of_two, times
from kernelgen.cuda.schedule import LaunchShape, Sizes
from kernelgen.ir.contraction import Contraction, Product
from opgraph.ops.dims import product, size_of

_SHORTEST_SIDE = 4
_LONG_SIDE = 128
"""Along a side as long as this, a thread takes eight totals and not four."""
_THIN_SIDE = 16
_MOST_TOTALS = 64
"""For one thread, over all products."""
_PANEL_ELEMENTS = 2048
_PANEL_ROOM_FLOATS = 9 << 10


@dataclass(frozen=True)
class ContractionWork:
    contraction: Contraction
    tile: Tile
    panels: tuple[tuple[Panel, Panel], ...]
    """The left and the right of each product."""
    threads: int = TILE_THREADS

    @property
    def blocks(self) -> Count:
        batch = (count_of(var.extent) for var in self.contraction.batch)
        return times(*batch, self.tile.rows.tiles, self.tile.columns.tiles)

    def blocks_at(self, sizes: Sizes) -> int:
        batch = math.prod(max(1, size_of(var.extent, sizes)) for var in self.contraction.batch)
        return batch * self.tile.rows.tiles_at(sizes) * self.tile.columns.tiles_at(sizes)

    @property
    def pool_floats(self) -> int:
        tile = self.tile
        merged = TILE_THREADS // 2 * tile.own_rows * tile.own_columns * (tile.slices > 1)
        return max(merged, *(2 * (left.floats + right.floats) for left, right in self.panels))

    @property
    def is_thin(self) -> bool:
        return min(self.tile.rows.size, self.tile.columns.size) <= _THIN_SIDE

    @property
    def description(self) -> str:
        tile = self.tile
        return (
            f"products in tiles of {tile.rows.size} x {tile.columns.size} x {self.panels[0][0].depth.size}, "
            f"{tile.own_rows} x {tile.own_columns} to a thread"
            + f", depth in {tile.slices} slices"
            * (tile.slices > 1)
        )

    def write(self, out: CudaWriter) -> None:
        """Within a scope that has declared `block`."""
        tile, places = self.tile, {}
        enter_block(out, self.contraction.batch, (tile.rows, tile.columns))
        for one, (left, right) in zip(self.contraction.products, self.panels, strict=True):
            name = out.fresh("totals")
            tile.declare(out, name)
            accumulate(out, name, left, right)
            if tile.slices > 1:
                out.line(f"{name}.merge_slices(pool);")
            places[one.total] = f"{name}.at{{}}"
        tile.visit(out, name, TeamPass((), (), self.contraction.stores, restores=tuple(places)), places)


def tiled(contraction: Contraction, shape: LaunchShape, sizes: Sizes) -> ContractionWork | None:
    """None where a side is a single row, which a reduction streams better, or the totals are too many."""
    if not (contraction.m and contraction.n) or len(contraction.products) * _SHORTEST_SIDE**2 > _MOST_TOTALS:
        return None
    contraction = facing_stores(contraction)
    extents = [size_of(product(v.extent for v in loops), sizes) for loops in (contraction.m, contraction.n)]
    longest = shape.product_side
    if longest == _LONG_SIDE and min(extents) <= _THIN_SIDE:
        # A thin product is short of blocks, and not of reuse.
        longest = _THIN_SIDE
    sides = [max(_SHORTEST_SIDE, min(longest, power_of_two(extent))) for extent in extents]
    for at in range(2):
        if len(contraction.products) * math.prod(map(_own, sides)) > _MOST_TOTALS:
            sides[at] = min(sides[at], _LONG_SIDE // 2)
    rows, columns = Side("m", contraction.m, sides[0]), Side("n", contraction.n, sides[1])
    tile = Tile(rows, columns, _own(rows.size), _own(columns.size))
    return ContractionWork(
        contraction, tile, tuple(_panels(tile, one, sizes) for one in contraction.products)
    )


def facing_stores(contraction: Contraction) -> Contraction:
    """With n as the side along which most results are contiguous."""
    stores = [store.access for store in contraction.stores]
    along_m, along_n = (len(contiguous(loops[-1], stores)) for loops in (contraction.m, contraction.n))
    return contraction.swapped() if along_m > along_n else contraction


def _own(side: int) -> int:
    return 8 if side == _LONG_SIDE else 4


def _panels(tile: Tile, one: Product, sizes: Sizes) -> tuple[Panel, Panel]:
    """The deepest panels that fit. A thread with many totals has fewer registers left to fetch them into."""
    size = _PANEL_ELEMENTS // max(tile.rows.size, tile.columns.size)
    if tile.own_rows * tile.own_columns > _SHORTEST_SIDE**2 or _panel_floats(tile, size) > _PANEL_ROOM_FLOATS:
        size //= 2
    extent = size_of(product(loop.extent for loop in one.k), sizes)
    depth = Side("k", one.k, max(tile.slices, min(size, power_of_two(extent))))
    return Panel((Piece(one.left),), tile.rows, depth), Panel((Piece(one.right),), tile.columns, depth)


def _panel_floats(tile: Tile, depth: int) -> int:
    return 2 * depth * (pitch(tile.rows) + pitch(tile.columns))
