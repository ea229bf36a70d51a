"""Attention in which each warp takes 16 queries, so that their weights never leave its registers."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar

from kernelgen.cuda.emit_attention import WIDEST, AttentionWork, pieces_of, sharing_keys
from kernelgen.cuda.emit_element import CudaWriter
from kernelgen.cuda.emit_matmul_tile import POOL_FLOATS, Side, accumulate
from kernelgen.cuda.flatten_loops import power_of_two
from kernelgen.cuda.schedule import LaunchShape, Sizes
from kernelgen.cuda.tensor_cores.tile import MMA_ROWS, TYPE_NAMES, WARP_WIDTH, MmaPanel, MmaTile, depths, fit
from kernelgen.ir.attention import Attention
from kernelgen.ir.indices import Var
from opgraph.ops.dims import product, size_of
from opgraph.ops.tensors import DTYPES

_FEWEST_QUERIES = 32
"""One warp alone would be slow to fetch the keys."""
_KEYS_BYTES = 128
"""A tile has 64 keys of a half type, or 32 of float32."""


@dataclass(frozen=True, kw_only=True)
class MmaAttentionWork(AttentionWork):
    """Shared memory holds a tile's values and, if they stay, the queries, behind the panels of the scores."""

    queries: MmaPanel
    keys: MmaPanel
    values: MmaPanel
    queries_stay: bool
    row_lanes: ClassVar[int] = 4

    @property
    def pool_floats(self) -> int:
        return self._staying_at + self._staying.floats * self.queries_stay

    @property
    def description(self) -> str:
        return f"{super().description}, on Tensor Cores in {TYPE_NAMES[self.keys.dtype]}"

    def _stage_queries(self, out: CudaWriter) -> None:
        if self.queries_stay:
            self._staying.stage(out, "queries", f"pool + {self._staying_at}", "0")

    def _score(self, out: CudaWriter, with_values: bool) -> None:
        if with_values:
            # They are on their way while the first keys are.
            self.values.stage(out, "values", f"pool + {self._values_at}", self.scores.columns.first)
        accumulate(out, "scores", self._staying_from if self.queries_stay else self.queries, self.keys)

    def _staying_from(self, depth: str) -> str:
        return f"{self._staying.at(f'pool + {self._staying_at}')}.from({depth})"

    def _add_values(self, out: CudaWriter) -> None:
        values = self.values.at(f"pool + {self._values_at}")
        out.line(f"result.multiply<{self.scores.columns.size}>(scores, {values});")
        out.line("__syncthreads();")

    @property
    def _staying(self) -> MmaPanel:
        """All of the queries' depth, which is fixed if they stay."""
        depth = self.queries.depth
        tiles = depth.tiles if isinstance(depth.tiles, int) else 1
        return replace(self.queries, depth=replace(depth, size=max(1, tiles) * depth.size))

    @property
    def _values_at(self) -> int:
        return 2 * (self.keys.floats + self.queries.floats * (not self.queries_stay))

    @property
    def _staying_at(self) -> int:
        return self._values_at + self.values.floats


def mma_attending(
    one: Attention, dtype: str, shape: LaunchShape, sizes: Sizes, partials: str
) -> AttentionWork:
    query_count = size_of(product(var.extent for var in one.queries), sizes)
    rows = Side("query", one.queries, max(_FEWEST_QUERIES, min(2 * shape.queries, power_of_two(query_count))))
    width = power_of_two(size_of(one.width.extent, sizes))
    widths = Side("width", (one.width,), max(MMA_ROWS, min(WIDEST, width)))
    keys = Side("key", (one.key,), _KEYS_BYTES // DTYPES[dtype].itemsize)
    warps = rows.size // MMA_ROWS
    scores, result = (MmaTile.of(rows, columns, warps, 1, dtype) for columns in (keys, widths))
    threads = warps * WARP_WIDTH
    works = (
        MmaAttentionWork(
            one,
            scores,
            result,
            Var("chunk", 1),
            partials,
            threads,
            queries=MmaPanel(pieces_of(one.q), rows, depth, dtype, threads),
            keys=MmaPanel(pieces_of(one.k), keys, depth, dtype, threads),
            values=MmaPanel(pieces_of(one.v), widths, replace(keys, name="mixed"), dtype, threads),
            queries_stay=queries_stay,
        )
        for queries_stay in ([True, False] if isinstance(one.depth.extent, int) else [False])
        for depth in depths("depth", (one.depth,), dtype, sizes)
    )
    fitting = (x for x in works if x.pool_floats <= POOL_FLOATS and fit([x.queries, x.keys], POOL_FLOATS))
    return sharing_keys(next(fitting), shape, sizes)
