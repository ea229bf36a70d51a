"""Writes attention: a block takes a tile of queries past the keys, with an online softmax.

Only one tile of scores exists at a time. It is made in registers, and its weights go through shared memory
into the product with the values.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import reduce
from typing import ClassVar

from kernelgen.cuda.accumulators import TeamPass
from kernelgen.cuda.emit_element import CudaWriter
from kernelgen.cuda.emit_matmul_tile import (
    POOL_FLOATS,
    TILE_THREADS,
    Panel,
    Piece,
    Side,
    Tile,
    accumulate,
    enter_block,
    pitch,
)
from kernelgen.cuda.flatten_loops import Count, ceil_div, count_of, flat_index, power_of_two, times
from kernelgen.cuda.schedule import LaunchShape, Sizes
from kernelgen.ir.attention import Attention, Patch
from kernelgen.ir.indices import Index, Var
from kernelgen.ir.loop_nest import Access, Expr, Pass, Stage, Store, constant, load
from kernelgen.ir.op_formula import primitive
from kernelgen.ir.substitute import substituted
from opgraph.ops.dims import Dim, product, size_of

_LANES = 16
"""Threads along each side of a tile. Those of one row lie in one warp, whatever its width."""
_KEYS = 64
WIDEST = 128
"""Wider values are shared out among blocks, which each make the scores again."""
_PANEL_ELEMENTS = 1024
_BUSY_BLOCKS = 256
_MOST_CHUNKS = 8
_FEWEST_CHUNK_KEYS = 2 * _KEYS
_PEAK, _SUM = (load(Access(name, "f32", Index())) for name in ("peak", "sum"))


@dataclass(frozen=True)
class AttentionWork:
    attention: Attention
    scores: Tile
    result: Tile
    chunk: Var
    """Where queries are few, blocks share out the keys and leave partial results for the next launch."""
    partials: str
    """The scratch buffer for those."""
    threads: int = TILE_THREADS
    row_lanes: ClassVar[int] = _LANES
    """The neighbouring threads that share a row of scores."""

    @property
    def blocks(self) -> Count:
        batch = (count_of(var.extent) for var in self._batch)
        return times(*batch, self.result.rows.tiles, self.result.columns.tiles)

    def blocks_at(self, sizes: Sizes) -> int:
        batch = math.prod(max(1, size_of(var.extent, sizes)) for var in self._batch)
        return batch * self.result.rows.tiles_at(sizes) * self.result.columns.tiles_at(sizes)

    @property
    def pool_floats(self) -> int:
        """Panels, then a tile of weights, then the queries if they stay."""
        return self._queries_at + (self._all_queries.floats if self._queries_stay else 0)

    @property
    def scratch_bytes(self) -> dict[str, Dim]:
        rows = product(var.extent for var in self._batch + self.attention.queries)
        return {self.partials: rows * self._partial_floats * 4} if self._is_split else {}

    @property
    def is_thin(self) -> bool:
        return isinstance(queries := self.scores.rows.extent, int) and queries <= _LANES

    @property
    def description(self) -> str:
        return (
            f"attention in tiles of {self.scores.rows.size} queries x {self.scores.columns.size} keys"
            + ", in two sweeps" * (self.attention.weighting == "general")
            + f", keys shared among {self.chunk.extent} blocks" * self._is_split
        )

    @property
    def merging(self) -> Stage | None:
        """The stage that merges partial results, and makes the stores."""
        if not self._is_split:
            return None
        one = self.attention
        totals, peaks, sums = (
            [substituted(load(access), {self.chunk: Index(offset=at)}) for at in range(self._chunks)]
            for access in self._partial_accesses
        )
        peak = _folded("peak", peaks)
        scales = [primitive("exp", primitive("sub", own, peak)) for own in peaks]
        total, divisor = (
            _folded("add", [primitive("mul", *pair) for pair in zip(terms, scales, strict=True)])
            for terms in (totals, sums)
        )
        result, zero = primitive("div", total, divisor), constant(0, "float")
        if one.weighting == "guarded":
            void = primitive("mul", _folded("add", totals), zero)
            result = primitive("where", primitive("lt", zero, divisor), result, void)
        stores = tuple(Store(x.access, substituted(x.value, {}, {one.result: result})) for x in one.stores)
        return Stage((*one.batch, *one.queries, one.width), (Pass((), (), stores),))

    def write(self, out: CudaWriter) -> None:
        """Within a scope that has declared `block`."""
        one, scores, result = self.attention, self.scores, self.result
        enter_block(out, self._batch, (result.rows, result.columns))
        self._stage_queries(out)
        guarded = str(one.weighting == "guarded").lower()
        out.line(f"RunningSoftmax<{scores.own_rows}, {self.row_lanes}, {guarded}> softmax;")
        result.declare(out, "result")
        with self._each_tile_of_scores(out, with_values=one.weighting != "general"):
            out.line("softmax.take(scores.at);")
            if one.weighting != "general":
                out.line("softmax.rescale(result.at);")
                self._add_values(out)
        out.line("softmax.finish();")
        if one.weighting == "general":
            with self._each_tile_of_scores(out, with_values=True):
                out.line("softmax.to_probabilities(scores.at);")
                self._map_scores(out, one.probability, one.weight, "0.0f")
                self._add_values(out)
        elif not self._is_split:
            out.line("softmax.normalise(result.at);")
        self._store(out)

    def _stage_queries(self, out: CudaWriter) -> None:
        if self._queries_stay:
            with out.block():
                out.index(self._depth.first, 0)
                self._all_queries.fetch(out, "queries", address := f"pool + {self._queries_at}")
                self._all_queries.commit(out, "queries", address)

    def _score(self, out: CudaWriter, with_values: bool) -> None:
        """Adds the dots of the current keys to `scores`. If `with_values`, `_add_values` will follow."""
        accumulate(out, "scores", self._staying_from if self._queries_stay else self._queries, self._keys)

    def _staying_from(self, depth: str) -> str:
        return f"pool + {self._queries_at} + {depth} * {pitch(self.scores.rows)}"

    @contextmanager
    def _each_tile_of_scores(self, out: CudaWriter, with_values: bool) -> Iterator[None]:
        one, keys = self.attention, self.scores.columns
        start = f"{self.chunk.name} * {keys.size}" if self._is_split else "0"
        head = f"{out.index_type} {keys.first} = {start}; {keys.first} < {count_of(keys.extent)}"
        out.line("#pragma unroll 1")
        with out.block(f"for ({head}; {keys.first} += {keys.size * self._chunks})"):
            self.scores.declare(out, "scores")
            self._score(out, with_values)
            self._map_scores(out, one.dot, one.score, "-FM_INFINITY")
            yield

    def _map_scores(self, out: CudaWriter, leaf: Expr, value: Expr, beyond: str) -> None:
        work = TeamPass((), (), (), saves=(value,), restores=(leaf,))
        places = dict.fromkeys((leaf, value), "scores.at{}")
        self.scores.visit(out, "scores", work, places, f"scores.at{{}} = {beyond};")

    def _add_values(self, out: CudaWriter) -> None:
        first = self.scores.columns.first
        out.line(f"scores.commit(pool + {self._weights_at});")

        def weights(key: str) -> str:
            return f"pool + {self._weights_at} + ({key} - {first}) * {pitch(self.scores.rows)}"

        out.index("keys_stop", f"fm_min<int64>({first} + {_KEYS}, {count_of(self.attention.key.extent)})")
        accumulate(out, "result", weights, self._values, (first, "keys_stop"))

    def _store(self, out: CudaWriter) -> None:
        one, stores = self.attention, self.attention.stores
        if self._is_split:
            totals, peak, total = self._partial_accesses
            stores = (Store(totals, one.result),)
            work = TeamPass((), (), (Store(peak, _PEAK), Store(total, _SUM)), restores=(_PEAK, _SUM))
            first_column = replace(self.result, columns=replace(self.result.columns, loops=()))
            first_column.visit(out, "result", work, {_PEAK: "softmax.peak[i]", _SUM: "softmax.sum[i]"})
        work = TeamPass((), (), stores, restores=(one.result,))
        self.result.visit(out, "result", work, {one.result: "result.at{}"})

    @property
    def _chunks(self) -> int:
        return size_of(self.chunk.extent, {})

    @property
    def _is_split(self) -> bool:
        return self._chunks > 1

    @property
    def _batch(self) -> tuple[Var, ...]:
        return self.attention.batch + (self.chunk,) * self._is_split

    @property
    def _partial_floats(self) -> Dim:
        """A row's totals, its peak and its sum, and two floats that keep the next row aligned."""
        return self.attention.width.extent + 4

    @property
    def _partial_accesses(self) -> list[Access]:
        width = self.attention.width
        row = flat_index(self._batch + self.attention.queries) * self._partial_floats
        places = (Index.of(width), Index(offset=width.extent), Index(offset=width.extent + 1))
        return [Access(self.partials, "f32", row + place) for place in places]

    @property
    def _depth(self) -> Side:
        return Side("depth", (self.attention.depth,), _PANEL_ELEMENTS // _KEYS)

    @property
    def _queries(self) -> Panel:
        return Panel(pieces_of(self.attention.q), self.scores.rows, self._depth)

    @property
    def _all_queries(self) -> Panel:
        """Of a depth that is fixed."""
        depth = self._depth
        return replace(self._queries, depth=replace(depth, size=depth.tiles_at({}) * depth.size))

    @property
    def _keys(self) -> Panel:
        return Panel(pieces_of(self.attention.k), self.scores.columns, self._depth)

    @property
    def _values(self) -> Panel:
        keys = Side("mixed", (self.attention.key,), _PANEL_ELEMENTS // self.result.columns.size)
        return Panel(pieces_of(self.attention.v), self.result.columns, keys)

    @property
    def _queries_stay(self) -> bool:
        """Whether they fit shared memory. If not, they are fetched again for each tile of keys."""
        if not isinstance(self.attention.depth.extent, int):
            return False
        others = 2 * max(self._keys.floats, self._values.floats) + _KEYS * pitch(self.scores.rows)
        return others + self._all_queries.floats <= POOL_FLOATS

    @property
    def _weights_at(self) -> int:
        scoring = self._keys.floats + (0 if self._queries_stay else self._queries.floats)
        return 2 * max(scoring, self._values.floats)

    @property
    def _queries_at(self) -> int:
        return self._weights_at + _KEYS * pitch(self.scores.rows)


def attending(one: Attention, shape: LaunchShape, sizes: Sizes, partials: str) -> AttentionWork:
    query_count = size_of(product(var.extent for var in one.queries), sizes)
    width = size_of(one.width.extent, sizes)
    queries = Side("query", one.queries, max(_LANES, min(shape.queries, power_of_two(query_count))))
    widths = Side("width", (one.width,), max(_LANES, min(WIDEST, power_of_two(width))))
    scores = Tile(queries, Side("key", (one.key,), _KEYS), queries.size // _LANES, _KEYS // _LANES)
    result = Tile(queries, widths, scores.own_rows, widths.size // _LANES)
    return sharing_keys(AttentionWork(one, scores, result, Var("chunk", 1), partials), shape, sizes)


def sharing_keys(work: AttentionWork, shape: LaunchShape, sizes: Sizes) -> AttentionWork:
    """Among several blocks, if the launch shape asks for that and it would have too few."""
    one = work.attention
    if one.weighting == "general" or work.result.columns.tiles != 1 or not shape.splits_keys:
        return work
    most = ceil_div(size_of(one.key.extent, sizes), _FEWEST_CHUNK_KEYS)
    chunks = min(_MOST_CHUNKS, most, _BUSY_BLOCKS // work.blocks_at(sizes))
    return replace(work, chunk=Var("chunk", max(1, chunks)))


def pieces_of(patches: Sequence[Patch]) -> tuple[Piece, ...]:
    return tuple(Piece(patch.value, patch.spans) for patch in patches)


def _folded(op: str, terms: Sequence[Expr]) -> Expr:
    return reduce(lambda a, b: primitive(op, a, b), terms)
