"""The tiles and panels of include/mma.h. They take the place of those for the ordinary cores."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from kernelgen.cuda.emit_element import ELEMENT_TYPES, CudaWriter, address_of
from kernelgen.cuda.emit_matmul_tile import Panel, Side, Tile, inside, within
from kernelgen.cuda.flatten_loops import Sweep, power_of_two
from kernelgen.cuda.schedule import Sizes
from kernelgen.ir.contraction import runs_of
from kernelgen.ir.indices import Var
from kernelgen.ir.loop_nest import Access
from opgraph.ops.dims import exact_quotient, product, size_of
from opgraph.ops.tensors import DTYPES

WARP_WIDTH = 32
MMA_ROWS, MMA_COLUMNS = 16, 8
"""Of one instruction."""
TYPE_NAMES = {"f16": "float16", "bf16": "bfloat16", "f32": "TF32"}

_MMA_DEPTH_BYTES = 32
_DEEPEST_BYTES = 128
_COPY_BYTES = 16
_SPARE_ALONG_SIDE = 8
_MOST_FETCHED = 16
"""Elements of a panel that wait in one thread's registers."""


@dataclass(frozen=True)
class MmaTile(Tile):
    dtype: str
    """Of the operands."""

    @staticmethod
    def of(rows: Side, columns: Side, warps_down: int, warps_across: int, dtype: str) -> MmaTile:
        return MmaTile(rows, columns, rows.size // warps_down // 8, columns.size // warps_across // 4, dtype)

    @property
    def slices(self) -> int:
        return 1

    @property
    def neighbours(self) -> int:
        return 2

    def declare(self, out: CudaWriter, name: str) -> None:
        rows, columns = self.rows.size, self.columns.size
        warps = f"{rows // self.own_rows // 8}, {columns // self.own_columns // 4}"
        out.line(f"MmaTile<{ELEMENT_TYPES[self.dtype]}, {rows}, {columns}, {warps}> {name};")


@dataclass(frozen=True)
class MmaPanel(Panel):
    """One that is an input, in aligned lines, is copied past the registers. Any other is computed in them."""

    dtype: str
    threads: int
    barrier: ClassVar[str] = "fm_await_copies(); __syncthreads();"

    @property
    def floats(self) -> int:
        """As `Staged` lays it out."""
        side, depth = self.side.size, self.depth.size
        elements = side * (depth + self._copied) if self.along_depth else depth * (side + _SPARE_ALONG_SIDE)
        return elements * DTYPES[self.dtype].itemsize // 4

    @property
    def fits_registers(self) -> bool:
        return bool(self._source) or self.side.size * self.depth.size <= _MOST_FETCHED * self.threads

    def at(self, address: str) -> str:
        shape = f"{self.side.size}, {self.depth.size}, {str(self.along_depth).lower()}"
        return f"Staged<{ELEMENT_TYPES[self.dtype]}, {shape}>{{{address}}}"

    def fetch(self, out: CudaWriter, name: str, address: str, masks: Sequence[str] = ()) -> None:
        if source := self._source:
            self._copy(out, name, source, self.at(address), masks)
        else:
            super().fetch(out, name, address, masks)

    def commit(self, out: CudaWriter, name: str, address: str, masks: Sequence[str] = ()) -> None:
        if not self._source:
            out.guarded(masks, f"{self.at(address)}.commit({name});")

    def stage(self, out: CudaWriter, name: str, address: str, first: str) -> None:
        """Fetches and commits the tile that starts at the depth `first`, in parts that fit the registers."""
        # A power of two, which divides the depth.
        most = _MOST_FETCHED * self.threads // self.side.size
        size = self.depth.size if self._source else math.gcd(self.depth.size, most)
        out.line("#pragma unroll 1")
        with out.block(f"for (int part = 0; part < {self.depth.size}; part += {size})"):
            out.index(self.depth.first, f"{first} + part")
            if source := self._source:
                self._copy(out, name, source, self.at(address), ())
            else:
                replace(self, depth=replace(self.depth, size=size)).fetch(out, name, address)
                out.line(f"{self.at(address)}.from(part).commit({name});")

    def _copy(self, out: CudaWriter, name: str, source: Access, staged: str, masks: Sequence[str]) -> None:
        with (
            self._each_vector(out, name, self._copied) as offsets,
            out.only_if([*masks, f"{name}.has(step)"]),
        ):
            out.line(f"auto *const to = {staged}.at({offsets[self.side]}, {offsets[self.depth]});")
            with inside(out, offsets, Sweep(()), ()) as is_masked:
                out.line(f"fm_start_copy(to, {address_of(source)});")
            if is_masked:
                out.line(f"else *(Words<{_COPY_BYTES}> *)to = {{}};")

    def _template_arguments(self, width: int) -> str:
        return f"{super()._template_arguments(width)}, {ELEMENT_TYPES[self.dtype]}, {self.threads}"

    @property
    def _copied(self) -> int:
        """Elements in one copy."""
        return _COPY_BYTES // DTYPES[self.dtype].itemsize

    @property
    def _source(self) -> Access | None:
        """The load that it is, if whole copies can move it."""
        [first, *others], loops = self.pieces, (self.depth if self.along_depth else self.side).loops
        if others or within(first.spans) or first.value.op != "load" or not loops:
            return None
        access: Access = first.value.detail
        index, line = access.index, runs_of(loops, [access.index])[-1]
        steps = [index.offset, *(stride for atom, stride in index.terms if atom not in line)]
        steps.append(product(loop.extent for loop in line))
        is_aligned = all(exact_quotient(step, self._copied) is not None for step in steps)
        is_plain = access.dtype == self.dtype and not access.guards and index.stride(line[-1]) == 1
        return access if is_plain and is_aligned else None


def depths(name: str, loops: tuple[Var, ...], dtype: str, sizes: Sizes) -> Iterator[Side]:
    """The tiles that a product's depth may be cut into, deepest first. The last is one instruction's."""
    least, most = (nbytes // DTYPES[dtype].itemsize for nbytes in (_MMA_DEPTH_BYTES, _DEEPEST_BYTES))
    size = max(least, min(most, power_of_two(size_of(product(loop.extent for loop in loops), sizes))))
    while size >= least:
        yield Side(name, loops, size)
        size //= 2


def fit(panels: Sequence[MmaPanel], room_floats: int) -> bool:
    """Whether they can be fetched while the last ones are multiplied."""
    return 2 * sum(x.floats for x in panels) <= room_floats and all(x.fits_registers for x in panels)
