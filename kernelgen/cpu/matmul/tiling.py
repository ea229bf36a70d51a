"""How a contraction runs on a CPU: which side fills the lanes, the register tile, and the cache blocks."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace

from kernelgen.cpu.loops.schedule import guess
from kernelgen.cpu.matmul.operands import Left, is_plain
from kernelgen.ir.contraction import Contraction, Loops, indices_in, runs_of
from kernelgen.ir.loop_nest import Expr


@dataclass(frozen=True)
class Tile:
    height: int
    vectors: int
    lanes: int

    @property
    def width(self) -> int:
        """Of a panel, in columns."""
        return self.vectors * self.lanes

    def cycles(self, rows: int, columns: int) -> float:
        """For one step of the depth, on a core with two multiply-add units and two load units."""

        def panel(vectors: int) -> float:
            tiles = -(-rows // self.height)
            height = rows / tiles
            return tiles * max(height * vectors / 2, (height + vectors) / 2, _FMA_LATENCY)

        rest = -(-(columns % self.width) // self.lanes)
        return columns // self.width * panel(self.vectors) + (panel(rest) if rest else 0)


@dataclass(frozen=True)
class Caches:
    """What may stay in the second-level cache together, in floats."""

    left: int
    """A block of rows, over one block of the depth."""
    scattered_left: int
    """The same, if its rows come in short pieces: the hardware cannot fetch those again in time."""
    panel: int
    """One panel over one block of the depth. The next is there too, on its way in."""
    sums: int
    """The partial sums that wait for the next block of the depth."""


SHALLOW = 64
"""Up to this depth a tile is so quick that what comes before and after it shows."""
_FMA_LATENCY = 4.5
"""Four cycles, and a margin: a tile with just enough sums to cover them loses to any delay."""
_TILES = {4: ((6, 2), (4, 3), (2, 4)), 8: ((4, 3), (6, 2), (2, 4)), 16: ((8, 3), (6, 4), (8, 2))}
"""Rows and vectors. They fill 16 registers, or 32 with 16 lanes. The first wins a tie."""
_SMALL_CACHES = Caches(left=128 << 10, scattered_left=24 << 10, panel=24 << 10, sums=48 << 10)
_LARGE_CACHES = Caches(left=128 << 10, scattered_left=48 << 10, panel=32 << 10, sums=64 << 10)
"""CPUs with AVX-512 have 1 MiB or more, and the others about half of that."""
_MOST_ROWS = 256
_FEWEST_ROWS = 96
_TRANSPOSE_CYCLES = 0.5
"""For each element."""
_THIN_ROWS = 2
"""With no more rows than this, copying the right operand would cost as much as the product."""


def caches(lanes: int) -> Caches:
    return _LARGE_CACHES if lanes == 16 else _SMALL_CACHES


def count(loops: Loops) -> int:
    """With a guess for what is known only at run time."""
    total = 1
    for loop in loops:
        total *= guess(loop.extent)
    return total


def best_tile(rows: int, columns: Sequence[int], lanes: int, is_shallow: bool = False) -> Tile:
    """A shallow product waits for its stores, and a tall tile makes them in fewer places at once."""
    shapes = sorted(_TILES[lanes], reverse=True) if is_shallow else _TILES[lanes]
    tiles = [Tile(height, vectors, lanes) for height, vectors in shapes]
    best = min(sum(tile.cycles(rows, n) for n in columns) for tile in tiles)
    return next(tile for tile in tiles if sum(tile.cycles(rows, n) for n in columns) <= 1.005 * best)


def is_weight(value: Expr, weights: Container[str]) -> bool:
    return is_plain(value) and value.detail.buffer in weights


def oriented(contraction: Contraction, weights: Container[str], lanes: int) -> Contraction | None:
    """With the cheaper side in the lanes. None where tiles cannot beat the ordinary schedules."""
    loops = [*contraction.batch, *contraction.m, *contraction.n]
    if any(loop.extent == 0 for one in contraction.products for loop in (*loops, *one.k)):
        return None
    if any(not one.k for one in contraction.products):
        return None
    packs = all(is_weight(one.right, weights) for one in contraction.products)
    if not packs and count(contraction.m) <= _THIN_ROWS:
        return None
    options = [_with_one_column_loop(contraction, weights)]
    if contraction.m:
        options.append(_with_one_column_loop(contraction.swapped(), weights))
    return min(options, key=lambda option: _cycles(option, weights, lanes))


def _with_one_column_loop(contraction: Contraction, weights: Container[str]) -> Contraction:
    """A right side that is copied at run time needs its columns to be one loop. Others join the batch."""
    rights = [one.right for one in contraction.products if not is_weight(one.right, weights)]
    inner = tuple(runs_of(contraction.n, indices_in(rights))[-1])
    batch = contraction.batch + contraction.n[: -len(inner)]
    return replace(contraction, batch=batch, n=inner)


def _cycles(contraction: Contraction, weights: Container[str], lanes: int) -> float:
    rows, columns = count(contraction.m), count(contraction.n)
    cycles = 0.0 if stores_along(contraction.n, contraction) else rows * columns * _TRANSPOSE_CYCLES
    for one in contraction.products:
        step = best_tile(rows, [columns], lanes).cycles(rows, columns)
        if not is_weight(one.right, weights):
            in_step = all(index.stride(contraction.n[-1]) in (0, 1) for index in indices_in([one.right]))
            step += columns * (1.5 / lanes if in_step else _TRANSPOSE_CYCLES) * -(-rows // _MOST_ROWS)
        cycles += step * count(one.k)
    return cycles * count(contraction.batch)


def stores_along(loops: Loops, contraction: Contraction) -> int:
    """How many of the stores are contiguous along the last of `loops`."""
    return sum(store.access.index.stride(loop) == 1 for store in contraction.stores for loop in loops[-1:])


def block_rows(depth: int, columns: int, lanes: int) -> int:
    """Each block of rows reads all the weights again, so large weights get large blocks."""
    room = caches(lanes).left
    return _MOST_ROWS if depth * columns > room else min(max(room // 2 // depth, _FEWEST_ROWS), _MOST_ROWS)


def block_depth(left: Left, rows: int, tile: Tile) -> int:
    """The most steps of the depth for a tile to take at once, a multiple of the run."""
    room, depth = caches(tile.lanes), left.depth
    most = min((room.left if left.has_long_rows else room.scattered_left) // rows, room.panel // tile.width)
    if not isinstance(depth, int):
        return max(most // left.run, 1) * left.run
    if rows <= tile.height or depth <= 1.5 * most:
        return depth
    return -(-depth // (left.run * -(-depth // most))) * left.run
