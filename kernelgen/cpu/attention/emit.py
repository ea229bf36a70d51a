"""Attention as C. The generated loops compute the group's expressions, and attention.h does the rest.

for each run of queries with the same keys:     a call's share is a range of all the rows
    for each block of keys:                     pack its keys and its values
        for each tile of the run's queries:     dots, scores, weights, and weights times values
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from kernelgen.cpu.attention.operands import Operands, each_vector, value_of
from kernelgen.cpu.attention.schedule import MOST_TILE_QUERIES, TAKES_DOTS, TILE_QUERIES, tiling
from kernelgen.cpu.loops.emit_loops import Lanes
from kernelgen.cpu.loops.positions import Positions
from kernelgen.cpu.loops.vector_values import store_line
from kernelgen.ir.attention import Attention
from kernelgen.ir.indices import Var
from kernelgen.ir.loop_nest import Expr
from kernelgen.ir.render import Writer, render_dim
from opgraph.ops.dims import product


class AttentionWriter:
    headers = ("matmul.h", "attention.h")
    definitions = ()

    def __init__(self, out: Writer, one: Attention, lanes: int) -> None:
        self.out, self.one, self.lanes, self.tiling = out, one, lanes, tiling(one, lanes)
        self.operands = Operands(out, one, self.tiling, lanes)
        self.in_queries = Positions(out, one.queries)
        self.scratch_bytes = self.tiling.scratch_bytes
        self.is_general = one.weighting == "general"
        self.sweeps_twice = self.is_general and not self.tiling.is_one_block

    def write(self) -> None:
        with self.out.block(), self._runs(), self._blocks():
            self.operands.pack_keys()
            self.operands.pack_values()
            if self.tiling.skips:
                self.out.line("float largest_key = -1.0f;")
            with self._tiles():
                self._tile()

    @contextmanager
    def _runs(self) -> Iterator[None]:
        out, one, plan = self.out, self.one, self.tiling
        queries, batches = (product(loop.extent for loop in loops) for loops in (one.queries, one.batch))
        out.line(f"const int64_t queries = {queries}, all_rows = queries * {render_dim(batches)};")
        extents = (f"{var.name}s = {var.extent}" for var in (one.key, one.depth, one.width))
        out.line(f"const int64_t {', '.join(extents)};")
        out.line("const int64_t first = all_rows * part / parts, end = all_rows * (part + 1) / parts;")
        out.line(f"void *const scratch = first < end ? malloc({plan.scratch_bytes}) : NULL;")
        with out.block("if (scratch)"):
            start = "(float *)(((uintptr_t)scratch + 63) / 64 * 64)"
            for name, size in plan.scratch.items():
                if size != 0:
                    out.line(f"float *const {name} = {start};")
                    start = f"{name} + {size}"
            in_batch = Positions(out, one.batch)
            with out.block("for (int64_t done = first, run; done < end; done += run)"):
                out.line("const int64_t batch = done / queries, run_start = done % queries;")
                out.line(f"run = fm_least(fm_least(queries - run_start, end - done), {plan.run_queries});")
                in_batch.write("batch")
                yield
            out.line("free(scratch);")
        out.line("else if (first < end) status = 1;")

    @contextmanager
    def _blocks(self) -> Iterator[None]:
        size = self.tiling.block_keys
        if self.tiling.is_one_block:
            self.out.line("const int64_t block = 0, count = keys;")
            yield
            return
        # A general weight needs the final peak and sum, so a first sweep finds them and mixes nothing.
        sweeps = f"for (int mixes = keys <= {size}; mixes < 2; mixes++) " if self.sweeps_twice else ""
        with self.out.block(f"{sweeps}for (int64_t block = 0; !block || block < keys; block += {size})"):
            self.out.line(f"const int64_t count = fm_least(keys - block, {size});")
            yield

    @contextmanager
    def _tiles(self) -> Iterator[None]:
        out, plan = self.out, self.tiling
        with out.block("for (int64_t tile = 0, rows; tile < run; tile += rows)"):
            out.line(f"rows = run - tile <= {MOST_TILE_QUERIES} ? run - tile : {TILE_QUERIES};")
            kept = "0" if plan.is_one_block else "tile"
            out.line(f"fm_softmax *const softmax = (fm_softmax *)softmaxes + {kept};")
            out.line(f"float *const sums = mixed + {kept} * {render_dim(plan.mixed_pitch)};")
            yield

    @contextmanager
    def _rows(self, head: str = "for (int64_t row = 0; row < rows; row++)") -> Iterator[None]:
        with self.out.block(head):
            self.in_queries.write("(run_start + tile + row)")
            yield

    def _tile(self) -> None:
        out, plan = self.out, self.tiling
        with self._rows():
            self.operands.pack_query()
            is_first = "!block && (!mixes || count == keys)" if self.sweeps_twice else "!block"
            out.line(f"if ({is_first}) softmax[row] = FM_NO_KEYS_YET;")
        out.line("int64_t live = count;")
        if plan.skips:
            self._find_live_keys()
        dots = f"scores, {plan.score_pitch}"
        q = f"q_tile, {plan.depth_pitch}"
        if not plan.keys_across:
            out.line(f"if ({TAKES_DOTS}) fm_attention_dots({dots}, {q}, k, rows, depths, live);")
        out.line(
            f"{'else ' * (not plan.keys_across)}fm_attention_product({dots}, 0, {q}, k, rows, depths, live);"
        )
        with self._rows():
            self._score_row()
        self._weigh()
        with out.block("if (mixes)" if self.sweeps_twice else ""):
            out.line(
                f"fm_attention_product(sums, {plan.mixed_pitch}, block > 0, {dots}, v, rows, live, widths);"
            )
            with self._rows("if (block + count == keys) for (int64_t row = 0; row < rows; row++)"):
                self._store_row()

    def _live_keys(self, body: Callable[[str, Lanes], None]) -> None:
        """`body` is given the address of its part of the row's scores."""
        at = f"scores + row * {self.tiling.score_pitch} + ({self.one.key.name} - block)"
        keys = self.one.key.extent
        left = keys % self.lanes if isinstance(keys, int) else None
        each_vector(self.out, self.one.key, ("block", "block + live"), left, partial(body, at))

    def _score(self, dot: str, lanes: Lanes) -> str:
        return value_of(self.out, self.one.score, lanes, {self.one.dot: dot})

    def _score_row(self) -> None:
        out = self.out

        def turn(at: str, lanes: Lanes) -> None:
            score = self._score(f"fm_load_f32({at})", lanes)
            score = f"fm_first({lanes.count}, {score}, fm_all(-__builtin_inff()))" if lanes.count else score
            out.line(f"const fm_float score = {score};")
            out.line(f"fm_store_f32({at}, score);")
            out.line("FM_TAKE_TURNS_2(peak, other_peak, fm_peak(score, peak));")

        out.line("fm_float peak = fm_all(softmax[row].peak), other_peak = peak;")
        self._hoist(self.one.score, self.one.key)
        self._live_keys(turn)
        out.line("peak = fm_peak(peak, other_peak);")
        out.line("FM_FOLD_LANES(peak, fm_peak);")
        out.line("softmax[row].rising = peak[0];")

    def _hoist(self, root: Expr, var: Var) -> None:
        """The compiler cannot: for all it knows, a store to scratch changes an input."""
        leaves = (self.one.dot, self.one.probability, self.one.result)
        self.operands.hoist(root, lambda expr: var not in expr.vars and expr not in leaves)

    def _weigh(self) -> None:
        out, one, plan = self.out, self.one, self.tiling
        is_settled = f"mixes && keys > {plan.block_keys}" if self.sweeps_twice else "0"
        rescaled = "0" if self.is_general or plan.is_one_block else "block ? widths : 0"
        out.line(
            f"fm_attention_weigh(softmax, scores, {plan.score_pitch}, sums, {plan.mixed_pitch}, rows, live, "
            f"{rescaled}, {int(one.weighting == 'guarded')}, {is_settled});"
        )

        def turn(at: str, lanes: Lanes) -> None:
            weight = value_of(out, one.weight, lanes, {one.probability: f"fm_load_f32({at}) * share"})
            out.line(f"fm_store_f32({at}, {weight});")

        if self.is_general:
            with self._rows(f"{'if (mixes) ' * self.sweeps_twice}for (int64_t row = 0; row < rows; row++)"):
                out.line("const fm_float share = fm_attention_share(softmax[row], 0);")
                self._hoist(one.weight, one.key)
                self._live_keys(turn)

    def _store_row(self) -> None:
        out, one = self.out, self.one
        result = f"fm_load_f32(sums + row * {render_dim(self.tiling.mixed_pitch)} + {one.width.name})"
        if not self.is_general:
            gives_zero = "1" if one.weighting == "guarded" else "!keys"
            out.line(f"const fm_float share = fm_attention_share(softmax[row], {gives_zero});")
            result += " * share"

        def turn(lanes: Lanes) -> None:
            values = [value_of(out, store.value, lanes, {one.result: result}) for store in one.stores]
            for store, value in zip(one.stores, values, strict=True):
                out.line(store_line(store.access, value, lanes))

        self.operands.each_vector(one.width, (0, one.width.extent), turn)

    def _find_live_keys(self) -> None:
        """Drop keys from the block's end while the most that they could score is far below the least that
        the row's peak could be. A first look, at one vector and with dots of 0, says whether to try."""
        out, key = self.out, self.one.key
        with out.block(
            f"for (int proves = 0; proves < 2 && queries > {MOST_TILE_QUERIES} && count > FM_LANES; proves++)"
        ):
            operands = f"q_tile, {self.tiling.depth_pitch}, k, v, rows, count, depths, widths"
            out.line(f"const float bound = proves ? fm_attention_bound(&largest_key, {operands}) : 0.0f;")
            out.line("live = !(bound <= __FLT_MAX__) ? count : proves ? 0 : count - FM_LANES;")
            with self._rows("for (int64_t row = rows - 1; row >= 0 && live < count; row--)"):
                self._hoist(self.one.score, key)
                out.line("fm_float least_peak = fm_all(softmax[row].peak);")
                with out.block():
                    out.line(f"const int64_t {key.name} = block;")
                    out.line(
                        f"least_peak = fm_peak({self._score('fm_all(-bound)', Lanes(key))}, least_peak);"
                    )
                out.line("FM_FOLD_LANES(least_peak, fm_peak);")
                out.line("int64_t stop = count;")
                with out.block("while (stop > live)"):
                    out.line(f"const int64_t {key.name} = block + (stop > FM_LANES ? stop - FM_LANES : 0);")
                    most = self._score("fm_all(bound)", Lanes(key))
                    out.line(f"if (!fm_all_negligible({most} - least_peak)) break;")
                    out.line(f"stop = {key.name} - block;")
                out.line("if (stop > live) live = proves ? stop : count;")
            out.line("if (live == count) break;")
        out.line("live = fm_least((live + FM_LANES - 1) / FM_LANES * FM_LANES, count);")
