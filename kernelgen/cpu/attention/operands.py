"""Attention's queries, keys and values, as C: computed into scratch, or read where they lie."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from kernelgen.cpu.attention.schedule import MOST_TILE_QUERIES, TAKES_DOTS, Tiling, in_place
from kernelgen.cpu.loops.emit_loops import Lanes, Span
from kernelgen.cpu.loops.vector_values import leaf_text
from kernelgen.ir.attention import Attention, Patch
from kernelgen.ir.indices import Var
from kernelgen.ir.loop_nest import Expr
from kernelgen.ir.render import Writer, render_dim, render_index
from opgraph.ops.dims import Dim

_CLOSE_PITCH = 64
"""In floats. Rows further apart than this use too few of a cache's sets."""


def value_of(out: Writer, root: Expr, lanes: Lanes, leaves: Mapping[Expr, str] | None = None) -> str:
    out.compute([root], lambda expr: (leaves or {}).get(expr) or leaf_text(expr, lanes))
    return out.names[root]


def each_vector(out: Writer, var: Var, span: Span, left: int | None, body: Callable[[Lanes], None]) -> None:
    """Whole vectors, and then what is left: nothing or `left` elements, or with None any number."""
    (start, stop), name = span, var.name
    with out.block():
        out.line(f"int64_t {name} = {start};")
        out.line("#pragma GCC unroll 2")
        with out.block(f"for (; {name} + FM_LANES <= {stop}; {name} += FM_LANES)"):
            body(Lanes(var))
        if left != 0:
            with out.block(f"if ({name} < {stop})"):
                out.line(f"const int left = {left or f'{stop} - {name}'};")
                body(Lanes(var, "left"))


@dataclass(frozen=True)
class Operands:
    """The block is `count` keys from `block`. It becomes the C variables `k` and `v`, both `fm_panels`."""

    out: Writer
    one: Attention
    tiling: Tiling
    lanes: int

    def each_vector(self, var: Var, span: tuple[Dim, Dim], body: Callable[[Lanes], None]) -> None:
        length = span[1] - span[0]
        left = length % self.lanes if isinstance(length, int) else None
        each_vector(self.out, var, (str(span[0]), str(span[1])), left, body)

    def hoist(self, root: Expr, ready: Callable[[Expr], bool]) -> None:
        self.out.compute([root], partial(leaf_text, lanes=Lanes()), ready)

    def pack_query(self) -> None:
        at = f"q_tile + row * {render_dim(self.tiling.depth_pitch)} + {self.one.depth.name}"
        for patch in self.one.q:
            self.each_vector(self.one.depth, patch.spans[self.one.depth], partial(self._keep, patch, at))

    def pack_keys(self) -> None:
        out, one, key, depth = self.out, self.one, self.one.key, self.one.depth
        if self.tiling.keys_across:
            with self._unless_in_place("k", one.k, depth, key, "depths"):
                at = f"k_block + fm_panel_offset(k, {depth.name}, {key.name} - block)"
                left = key.extent % self.lanes if isinstance(key.extent, int) else None
                for patch in one.k:
                    start, stop = patch.spans[depth]
                    with out.block(
                        f"for (int64_t {depth.name} = {start}; {depth.name} < {stop}; {depth.name}++)"
                    ):
                        each_vector(
                            out, key, ("block", "block + count"), left, partial(self._keep, patch, at)
                        )
            return
        if in_place(one.k, key, depth):
            out.line(f"fm_panels k = {self._where_it_lies(one.k, key, depth)};")
        else:
            pitch = render_dim(self.tiling.depth_pitch)
            out.line(f"fm_panels k = {{k_rows, {pitch}, FM_KEY_PANEL}};")
            at = f"k_rows + ({key.name} - block) * {pitch} + {depth.name}"
            for patch in one.k:
                with self._keys_of(patch):
                    self.each_vector(depth, patch.spans[depth], partial(self._keep, patch, at))
        out.line(f"if (!({TAKES_DOTS})) k = fm_attention_transpose(k_block, k, count, depths);")

    def pack_values(self) -> None:
        one, key, width = self.one, self.one.key, self.one.width
        with self._unless_in_place("v", one.v, key, width, str(self.tiling.block_keys)):
            at = f"v_block + fm_panel_offset(v, {key.name} - block, {width.name})"
            for patch in one.v:
                with self._keys_of(patch):
                    self.each_vector(width, (0, width.extent), partial(self._keep, patch, at))

    @contextmanager
    def _unless_in_place(
        self, name: str, patches: tuple[Patch, ...], rows: Var, columns: Var, most_rows: str
    ) -> Iterator[None]:
        """Rows of whole vectors are not worth packing if they lie close together, or one tile reads them."""
        self.out.line(f"fm_panels {name} = {{{name}_block, FM_KEY_PANEL, {most_rows} * FM_KEY_PANEL}};")
        head = ""
        if in_place(patches, rows, columns):
            pitch = patches[0].loads[0].index.stride(rows)
            test = f"{render_dim(columns.extent)} % FM_LANES == 0"
            if not (isinstance(pitch, int) and abs(pitch) <= _CLOSE_PITCH):
                test += f" && queries <= {MOST_TILE_QUERIES}"
            self.out.line(f"if ({test}) {name} = {self._where_it_lies(patches, rows, columns)};")
            head = "else"
        with self.out.block(head):
            yield

    def _where_it_lies(self, patches: tuple[Patch, ...], rows: Var, columns: Var) -> str:
        [access] = patches[0].loads
        corner = render_index(access.index, {rows: "0", columns: "0", self.one.key: "block"})
        return f"(fm_panels){{&{access.buffer}[{corner}], {access.index.stride(rows)}, FM_KEY_PANEL}}"

    @contextmanager
    def _keys_of(self, patch: Patch) -> Iterator[None]:
        key = self.one.key
        start, stop = patch.spans[key]
        first = "block" if start == 0 else f"block > {start} ? block : {start}"
        end = "block + count" if stop == key.extent else f"fm_least(block + count, {stop})"
        with self.out.block(f"for (int64_t {key.name} = {first}; {key.name} < {end}; {key.name}++)"):
            yield

    def _keep(self, patch: Patch, at: str, lanes: Lanes) -> None:
        self.out.line(f"fm_store_f32({at}, {value_of(self.out, patch.value, lanes)});")
