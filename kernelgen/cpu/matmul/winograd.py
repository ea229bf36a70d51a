"""Finds the convolutions that winograd.h can run: 3 x 3 windows that move one pixel at a time."""

from __future__ import annotations

from dataclasses import dataclass

from kernelgen.cpu.matmul.operands import Left
from kernelgen.cpu.matmul.rows import Cut
from kernelgen.ir.contraction import runs_of
from kernelgen.ir.render import Writer
from opgraph.ops.dims import Dim, product, symbol

SQUARED_ROWS = 512
"""Output pixels in a block. Each block mixes the weights anew."""
_FEWEST_CHANNELS = 24
_FEWEST_SQUARES = 16
"""With fewer of either, mixing the products or weights costs what the shortcut saves."""


@dataclass(frozen=True)
class Squares:
    """A block of output pixels, two by two."""

    cuts: tuple[Cut, ...]
    """Of the images, unless there is one, their lines, and the pixels in a line."""
    channels: int
    strides: tuple[Dim | None, ...]
    """From one line and from one pixel of the staged image to the next."""

    @property
    def most(self) -> Dim:
        """In the largest block."""
        images = product(cut.most for cut in self.cuts[:-2])
        return images * product(self._pairs(cut) for cut in self.cuts[-2:])

    def scratch(self, width: int) -> dict[str, Dim]:
        """In floats, for panels of `width`."""
        return {"mixed_pixels": 16 * self.most * self.channels, "mixed_weights": 4 * self.channels * width}

    def write_sizes(self, out: Writer) -> None:
        for cut in self.cuts[-2:]:
            if not isinstance(cut.most, int):
                out.line(f"const int64_t {self._pairs(cut)} = ({cut.most} + 1) / 2;")

    def write_pixels(self, out: Writer) -> None:
        """Declare the block's `squares`, and fill in their pixels."""
        shape = [product(cut.steps for cut in self.cuts[:-2]), *(cut.steps for cut in self.cuts[-2:])]
        is_direct = 0 if isinstance(self.most, int) else f"{self.most} < {_FEWEST_SQUARES}"
        fields = ", ".join(map(str, [*shape, self.channels, *self.scratch(0), is_direct]))
        out.line(f"fm_squares squares = {{{fields}}};")
        out.line("fm_square_pixels(&squares, rows0, {}, {});".format(*self.strides))

    def _pairs(self, cut: Cut) -> Dim:
        return -(-cut.most // 2) if isinstance(cut.most, int) else symbol(f"{cut.loop.name}_pairs")


def squares_of(left: Left, cuts: tuple[Cut, ...], columns: int, lanes: int) -> Squares | None:
    """`left` is a block of `cuts`."""
    taps, inner = left.k[:2], left.k[2:]
    if [tap.extent for tap in taps] != [3, 3] or not inner:
        return None
    strides = tuple(left.row_index.stride(cut.var) for cut in cuts[-2:])
    if strides != tuple(left.depth_index.stride(tap) for tap in taps):
        return None
    if len(runs_of(inner, [left.depth_index])) > 1 or left.depth_index.stride(inner[-1]) != 1:
        return None
    if not isinstance(channels := product(k.extent for k in inner), int):
        return None
    squares = Squares(cuts, channels, strides)
    is_roomy = not isinstance(squares.most, int) or squares.most >= _FEWEST_SQUARES
    pays = channels >= _FEWEST_CHANNELS and columns >= lanes and is_roomy
    return squares if pays and channels % lanes == 0 and channels % left.run == 0 else None
