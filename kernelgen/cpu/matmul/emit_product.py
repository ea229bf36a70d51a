"""One product of a contraction, as C: a block of rows against a group of panels, and then the stores."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from itertools import pairwise

from kernelgen.cpu.loops.schedule import guess
from kernelgen.cpu.matmul.epilogue import Epilogue
from kernelgen.cpu.matmul.operands import Packed
from kernelgen.cpu.matmul.schedule import Sibling, Siblings
from kernelgen.cpu.matmul.tiling import SHALLOW
from kernelgen.ir.render import Writer, render_dim, render_index
from opgraph.ops.dims import product

_TURNED_STRIP = 48
"""Rows whose sums are transposed together: whole tiles of every height, and whole vectors of every width."""
_LONGEST_STRIP = 64
"""The last strip takes in what would be too short for one of its own."""
_FEWEST_INLINE_ROWS = 48
_FEWEST_UNFETCHED_ROWS = 80
"""With so many, it costs little that the first tile waits for the weights."""
_CHEAP_EPILOGUE = 8
"""Instructions for a vector. A longer one crowds the sums out of their registers, and gains less inline."""
_LONE_HEIGHT = 2
"""A tile this short is rarely one of many."""
_FEW_BLOCKS = 4
"""With more blocks of rows, shallow weights are nearly always in the cache."""


class ProductWriter:
    def __init__(self, out: Writer, siblings: Siblings, member: Sibling, at: int, epilogue: Epilogue) -> None:
        self.out, self.member, self.at, self.epilogue = out, member, at, epilogue
        self.tile, self.rows, self.squares = siblings.tile, siblings.rows, siblings.squares
        self.factors = member.products[at]
        self.side = siblings.lefts.index(self.factors.left)
        self.dtype = self.factors.right.dtype if isinstance(self.factors.right, Packed) else "f32"
        self.definitions: dict[str, None] = {}

    def write(self) -> None:
        out, left, right, width = self.out, self.factors.left, self.factors.right, self.tile.width
        depth, block = render_dim(left.depth), self.factors.block_depth
        out.line("fm_panel panel = {0};")
        if isinstance(right, Packed):
            start = f"{right.buffer} + ({render_index(right.first_panel)}) * {depth} * {width}"
            out.line(f"const fm_{self.dtype}_element *const matrix = {start};")
            tiles = f"fm_ceil_div(row_count, {self.tile.height})"
            if self.squares:
                tiles = f"16 * fm_ceil_div(fm_square_count(&squares), {self.tile.height}) / 9"
            out.line(f"fm_plan_fetches(&panel, {tiles}, {block}, {left.run}, {width} * sizeof *matrix);")
        with out.block(f"for (int64_t k = 0; k == 0 || k < {depth}; k += {block})"):
            out.line(f"const int64_t k_stop = fm_least(k + {block}, {depth});")
            out.line(f"panel.offsets = offsets{self.side} + k / {left.run};")
            out.line(f"panel.offsets_end = offsets{self.side} + k_stop / {left.run};")
            out.line("panel.adds = k > 0;")
            with out.block("for (int64_t at = group; at < group_stop; at++)"):
                out.line(f"const int64_t column = at * {width};")
                out.line(f"const int64_t column_stop = fm_least(column + {width}, {self.member.columns});")
                if isinstance(right, Packed):
                    following = f"fm_next_panel(at, group, group_stop, start, stop, k, k_stop, {depth})"
                    out.line(f"panel.right = matrix + (at * {depth} + k) * {width};")
                    out.line(f"panel.ahead = (uintptr_t)(matrix + {following} * {width});")
                else:
                    out.line(f"panel.right = copied{self.at} + ((at - group) * {depth} + k) * {width};")
                    out.line("panel.ahead = (uintptr_t)panel.right;")
                self._panel()

    def _panel(self) -> None:
        if self.at < len(self.member.products) - 1:
            self._multiply(self.rows.counts, "0", "row_count", self._sums(self.at, "0"))
            return
        epilogue, depth, counts = self.epilogue, self.factors.left.depth, self.rows.counts
        deepest = 2 * SHALLOW if epilogue.cost <= _CHEAP_EPILOGUE else SHALLOW
        is_shallow = isinstance(depth, int) and depth <= deepest and len(self.member.products) == 1
        if not (is_shallow and epilogue.fits_tiles) or (counts and min(counts) < _FEWEST_INLINE_ROWS):
            self._strips(epilogue)
        elif counts:
            blocks = product(cut.blocks.extent for cut in self.rows.cuts if cut.most != 1)
            self._inline(epilogue, isinstance(self.factors.right, Packed) and guess(blocks) < _FEW_BLOCKS)
        else:
            is_one_line = epilogue.write_origin()
            with self.out.block(f"if (FM_LIKELY(row_count >= {_FEWEST_UNFETCHED_ROWS} && {is_one_line}))"):
                self._inline(epilogue, fetches=False)
            with self.out.block("else"):
                self._strips(epilogue)

    def _inline(self, epilogue: Epilogue, fetches: bool) -> None:
        """No call, and no sums in memory. The last tile backs up, and stores some rows a second time."""
        out, tile = self.out, self.tile
        shape = f"{tile.height}, {tile.vectors}, {tile.width}, {self.factors.left.run}, {self.dtype}"
        with out.block(f"for (int64_t top = 0; top < row_count; top += {tile.height})"):
            out.line(f"const int64_t row = fm_least(top, row_count - {tile.height});")
            out.line("fm_sums sums;")
            out.line(f"FM_TILE_SUMS(sums, &panel, rows{self.side} + row, {shape}, {int(fetches)})")
            epilogue.write_from_registers("sums", has_origin=not self.rows.counts)

    def _strips(self, epilogue: Epilogue) -> None:
        """A strip is one tile, so that its stores overlap the next tile's work, unless it is transposed."""
        out, tile, counts = self.out, self.tile, self.rows.counts
        strips = [self._sums(at, "row") for at in range(self.at + 1)]
        height = f"fm_share(row_count - row, {tile.height})"
        if epilogue.turned:
            height = f"row_count - row <= {_LONGEST_STRIP} ? row_count - row : {_TURNED_STRIP}"
        elif self.squares:
            height = "row_count"
        if self.squares:
            tiles = f"{self._tiles(None)}, {tile.height}, {tile.width}"
            out.line(f"fm_multiply_squares({tiles}, &panel, rows0, &squares, column_stop - column, sums0);")
        with out.block("for (int64_t row = 0, height; row < row_count; row += height)"):
            out.line(f"height = {height};")
            if not self.squares:
                if self.factors.is_one_block:
                    strips[-1] = f"sums{self.at}"
                cut = _turned_strips if epilogue.turned else partial(_shares, most=tile.height)
                heights = {n for rows in counts or () for n in cut(rows)}
                self._multiply(heights, "row", "height", strips[-1])
                out.line(f"if (k_stop < {self.factors.left.depth}) continue;")
            epilogue.write(strips, _LONGEST_STRIP, counts)

    def _sums(self, at: int, row: str) -> str:
        return f"sums{at} + ((at - group) * row_count + {row}) * {self.tile.width}"

    def _multiply(self, counts: Iterable[int] | None, row: str, count: str, sums: str) -> None:
        tiles = f"{self._tiles(counts)}, {self.tile.height}, {self.tile.width}"
        self.out.line(f"fm_multiply({tiles}, &panel, rows{self.side} + {row}, {count}, {sums});")

    def _tiles(self, counts: Iterable[int] | None) -> str:
        """Declare tables of the tiles that `counts` rows need, by height. Gives the panel's table."""
        tile, columns = self.tile, self.member.columns
        heights = {n for count in counts or range(1, tile.height + 1) for n in _shares(count, tile.height)}
        widths = [tile.vectors]
        if not isinstance(columns, int):
            widths = [*range(tile.vectors, 0, -1)]
        elif rest := -(-(columns % tile.width) // tile.lanes):
            widths = [rest] if columns < tile.width else [*dict.fromkeys([tile.vectors, rest])]
        for vectors in widths:
            entries = (f"[{height}] = {self._tile(height, vectors)}" for height in sorted(heights))
            self.out.line(f"static fm_tile *const tiles{vectors}[] = {{{', '.join(entries)}}};")
        wider = (f"column_stop - column > {less * tile.lanes} ? tiles{n} : " for n, less in pairwise(widths))
        last = f"tiles{widths[-1]}"
        return "".join([*wider, last])

    def _tile(self, height: int, vectors: int) -> str:
        kind = "lone_tile" if height <= _LONE_HEIGHT or self.rows.counts == {height} else "tile"
        left = self.factors.left
        if left.run == 1 and left.is_straight and not isinstance(self.factors.right, Packed):
            kind = "straight_tile"
        shape = (height, vectors, self.tile.width, self.factors.left.run, self.dtype)
        name = "fm_{}_{}x{}_{}_{}_{}".format(kind, *shape)
        self.definitions[f"FM_DEFINE_TILE({name}, FM_{kind.upper()}_SUMS, {', '.join(map(str, shape))})"] = (
            None
        )
        return name


def _shares(count: int, most: int) -> set[int]:
    """What `fm_share` cuts `count` into."""
    if count <= most or count % most == 0:
        return {min(count, most)}
    last_two = most + count % most
    return {last_two // 2, -(-last_two // 2)} | ({most} if count > last_two else set())


def _turned_strips(count: int) -> set[int]:
    whole = max(-(-(count - _LONGEST_STRIP) // _TURNED_STRIP), 0)
    return {count - whole * _TURNED_STRIP} | ({_TURNED_STRIP} if whole else set())
