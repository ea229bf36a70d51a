"""Sibling contractions as C.

for each block of rows in this part's share:    stage the left operands, unless they are read in place
    for each sibling, and each group of panels:     copy its right operands, unless they are packed
        for each product, block of the depth, panel and strip of rows:
            multiply; after the last product's last block, make the stores
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from kernelgen.cpu.loops.emit_stage import StageWriter
from kernelgen.cpu.loops.positions import Positions
from kernelgen.cpu.loops.schedule import guess, schedule
from kernelgen.cpu.matmul.emit_product import ProductWriter
from kernelgen.cpu.matmul.epilogue import Epilogue
from kernelgen.cpu.matmul.operands import Left, copying, fixed, merged
from kernelgen.cpu.matmul.schedule import Sibling, Siblings
from kernelgen.cpu.matmul.tiling import caches
from kernelgen.ir.contraction import indices_in
from kernelgen.ir.indices import Index, Var
from kernelgen.ir.loop_nest import Expr, Stage
from kernelgen.ir.render import Writer, render_dim, render_index
from kernelgen.ir.substitute import substituted
from opgraph.ops.dims import Dim, product, symbol, total

_STACK_BYTES = 32 << 10
_COPIED_COLUMNS = 64
"""A right operand is copied in pieces of a few cache lines of each of its rows."""


class ContractionWriter:
    def __init__(self, out: Writer, siblings: Siblings) -> None:
        self.out, self.siblings, self.tile, self.rows = out, siblings, siblings.tile, siblings.rows
        self.definitions: dict[str, None] = {}
        """The tiles that the source calls. They go before the function."""
        self.headers = ("matmul.h", "panels.h", *(["winograd.h"] if siblings.squares else []))
        self._scratch = self._scratch_sizes()
        self.scratch_bytes: Dim = total(size for _, size in self._scratch.values())

    def write(self) -> None:
        out, rows = self.out, self.rows
        batch, members = self.siblings.batch, self.siblings.members
        panels = [f"fm_ceil_div({member.columns}, {self.tile.width})" for member in members]
        blocks = (Var("batch", product(loop.extent for loop in batch)), *(cut.blocks for cut in rows.cuts))
        with out.block(f"if ({product(cut.loop.extent for cut in rows.cuts)} > 0)"):
            rows.write_cuts(out)
            if self.siblings.squares:
                self.siblings.squares.write_sizes(out)
            out.line(f"const int64_t panels = {' + '.join(panels)};")
            out.line(f"const int64_t shares = {render_dim(product(b.extent for b in blocks))} * panels;")
            out.line("const int64_t from = shares * part / parts, to = shares * (part + 1) / parts;")
            with out.block("if (from < to)"), self._allocated():
                for at, left in enumerate(self.siblings.lefts):
                    self._offsets(at, left)
                in_blocks, in_batch = Positions(out, blocks), Positions(out, batch)
                batches = [Positions(out, member.contraction.batch) for member in members]
                epilogues = [Epilogue(out, member.contraction, self.tile) for member in members]
                with out.block("for (int64_t block = from / panels; block * panels < to; block++)"):
                    in_blocks.write("block")
                    in_batch.write("batch")
                    self._block()
                    out.line("int64_t passed = block * panels;")
                    for member, own_batch, epilogue, count in zip(
                        members, batches, epilogues, panels, strict=True
                    ):
                        with out.block():
                            own_batch.write("batch")
                            self._sibling(member, epilogue, count)
                        out.line(f"passed += {count};")

    def _scratch_sizes(self) -> dict[str, tuple[str, Dim]]:
        """The element type and the bytes of each piece of scratch. Siblings take turns with theirs."""
        width, most = self.tile.width, self.rows.most
        sizes: dict[str, tuple[str, Dim]] = {}
        members = self.siblings.members
        group = max(map(self._group, members))
        for at, one in enumerate(members[0].products):
            sizes[f"sums{at}"] = "float", 4 * group * width * most
            if any(isinstance(member.products[at].right, Expr) for member in members):
                sizes[f"copied{at}"] = "float", 4 * group * width * one.left.depth
        for at, left in enumerate(self.siblings.lefts):
            if left.staging:
                sizes[left.buffer] = "float", 4 * left.size
            sizes[f"rows{at}"] = "const float *", 8 * most
            runs = left.depth // left.run if isinstance(left.depth, int) else left.depth
            sizes[f"offsets{at}"] = "int64_t", 8 * runs
        if squares := self.siblings.squares:
            sizes |= {name: ("float", 4 * floats) for name, floats in squares.scratch(width).items()}
        # Each piece starts at a cache line.
        return {name: (kind, size + 64) for name, (kind, size) in sizes.items()}

    def _group(self, member: Sibling) -> int:
        """How many panels go through each block of the depth together."""
        width = self.tile.width
        panels = -(-guess(member.columns) // width)
        if any(isinstance(one.right, Expr) for one in member.products):
            return min(max(_COPIED_COLUMNS // width, 1), panels)
        if all(one.is_one_block for one in member.products):
            return 1
        room = caches(self.tile.lanes).sums // (self.rows.height * width * len(member.products))
        return -(-panels // -(-panels // max(room, 1)))

    @contextmanager
    def _allocated(self) -> Iterator[None]:
        out, size = self.out, self.scratch_bytes
        on_stack = isinstance(size, int) and size <= _STACK_BYTES
        out.line(f"char scratch[{size}];" if on_stack else f"char *const scratch = malloc({size});")
        with out.block("" if on_stack else "if (scratch)"):
            out.line("char *unused = scratch;")
            for name, (kind, nbytes) in self._scratch.items():
                out.line(f"{kind} *const {name} = fm_carve(&unused, {nbytes});".replace("* *", "**"))
            yield
        if not on_stack:
            out.line("else status = 1;")
            out.line("free(scratch);")

    def _offsets(self, at: int, left: Left) -> None:
        loops, values = merged(left.k, [left.depth_index], "k")
        positions = Positions(self.out, loops)
        with self.out.block(f"for (int64_t k = 0; k < {left.depth}; k += {left.run})"):
            positions.write("k")
            self.out.line(
                f"offsets{at}[k / {left.run}] = {render_index(left.depth_index.substitute(values))};"
            )

    def _block(self) -> None:
        out, rows = self.out, self.rows
        rows.write_block(out)
        for at, left in enumerate(self.siblings.lefts):
            if left.staging:
                with out.block():
                    for margins in left.margins:
                        margins.write(out, left.buffer, left.size)
                    self._stage(left.staging)
            with out.block(), ExitStack() as stack:
                out.line(f"const float **row = rows{at};")
                for name, steps in ((cut.loop.name, cut.steps) for cut in rows.cuts if cut.most != 1):
                    stack.enter_context(out.block(f"for (int64_t {name} = 0; {name} < {steps}; {name}++)"))
                out.line(f"*row++ = {left.buffer} + ({render_index(left.row_index)});")
        if self.siblings.squares:
            self.siblings.squares.write_pixels(out)

    def _stage(self, stage: Stage) -> None:
        with self.out.block():
            self.out.line("const int64_t part = 0, parts = 1;")
            StageWriter(self.out, schedule(stage, self.tile.lanes), self.tile.lanes).write()

    def _sibling(self, member: Sibling, epilogue: Epilogue, panels: str) -> None:
        out, group = self.out, self._group(member)
        out.line("const int64_t start = from > passed ? from - passed : 0;")
        out.line(f"const int64_t stop = fm_least(to - passed, {panels});")
        with out.block(f"for (int64_t group = start; group < stop; group += {group})"):
            out.line(f"const int64_t group_stop = fm_least(group + {group}, stop);")
            for at, one in enumerate(member.products):
                if isinstance(one.right, Expr):
                    self._copy(member, one.right, one.left, f"copied{at}")
                with out.block():
                    product_writer = ProductWriter(out, self.siblings, member, at, epilogue)
                    product_writer.write()
                    self.definitions |= product_writer.definitions

    def _copy(self, member: Sibling, right: Expr, left: Left, buffer: str) -> None:
        """The group's whole panels, and then a last one that has columns to spare."""
        out, width, columns = self.out, self.tile.width, member.columns
        [n], values = merged(member.contraction.n, indices_in([right]), "n")
        right = substituted(right, values | fixed(member.contraction.batch))
        place = Index()
        for loop in left.k:
            place = place * loop.extent + Index.of(loop) * width

        def copy(first: Dim, panels: Var, lane: Var) -> None:
            moved = substituted(right, {n: (Index.of(panels) + first) * width + Index.of(lane)})
            index = (
                place + (Index.of(panels) + (first - symbol("group"))) * (left.depth * width) + Index.of(lane)
            )
            self._stage(copying(moved, buffer, index, (panels, *left.k, lane)))

        with out.block():
            out.line(f"const int64_t whole_stop = fm_least(group_stop, {render_dim(columns)} / {width});")
            if not isinstance(columns, int) or columns >= width:
                out.line("const int64_t whole = whole_stop - group;")
                copy(symbol("group"), Var("copy_panel", symbol("whole")), Var("copy_column", width))
            if not isinstance(columns, int) or columns % width:
                with out.block("if (whole_stop < group_stop)"):
                    size = render_dim(left.depth * width)
                    # What the spare lanes would else hold may be denormal, and slow.
                    out.line(f"memset({buffer} + (whole_stop - group) * {size}, 0, {size} * sizeof(float));")
                    rest = (
                        columns % width
                        if isinstance(columns, int)
                        else columns - symbol("whole_stop") * width
                    )
                    copy(symbol("whole_stop"), Var("copy_panel", 1), Var("copy_column", rest))
