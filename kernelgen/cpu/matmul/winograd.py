"""Finds the convolutions that winograd.h can run: 3 x 3 windows that move one pixel at a time."""

from __future__ import annotations

from dataclasses import dataclass

from kernelgen.cpu.matmul.operands import Left
from kernelgen.ir.contraction import Loops, runs_of
from kernelgen.ir.render import Writer
from opgraph.ops.dims import product

SQUARED_ROWS = 512
"""Output pixels in a block. Each block mixes the weights anew."""
_FEWEST_CHANNELS = 32
_FEWEST_COLUMNS = 32
_FEWEST_SQUARES = 16
"""With fewer of any of these, mixing pixels, products or weights costs what the shortcut saves."""


@dataclass(frozen=True)
class Squares:
    """A block of output pixels, two by two."""

    shape: tuple[int, int, int]
    """Images, lines and pixels in a line, of the largest block."""
    blocked: int
    """Which of the three is less in other blocks."""
    channels: int
    strides: tuple[int, int]
    """From one line and from one pixel of the staged image to the next."""

    @property
    def most(self) -> int:
        images, height, width = self.shape
        return images * -(-height // 2) * -(-width // 2)

    def scratch(self, width: int) -> dict[str, int]:
        """In floats, for panels of `width`."""
        return {"mixed_pixels": 16 * self.most * self.channels, "mixed_weights": 4 * self.channels * width}

    def write_pixels(self, out: Writer) -> None:
        """Declare the block's `squares`, and fill in their pixels."""
        shape = ["block_steps" if at == self.blocked else str(n) for at, n in enumerate(self.shape)]
        fields = ", ".join([*shape, str(self.channels), *self.scratch(0), "0"])
        out.line(f"fm_squares squares = {{{fields}}};")
        out.line("fm_square_pixels(&squares, rows0, {}, {});".format(*self.strides))


def squares_of(left: Left, rows: Loops, columns: int, lanes: int) -> Squares | None:
    """`rows` are the loops of a block of `left`."""
    taps, inner = left.k[:2], left.k[2:]
    if len(rows) not in (2, 3) or [tap.extent for tap in taps] != [3, 3] or not inner:
        return None
    strides = [left.row_index.stride(row) for row in rows[-2:]]
    if strides != [left.depth_index.stride(tap) for tap in taps]:
        return None
    if len(runs_of(inner, [left.depth_index])) > 1 or left.depth_index.stride(inner[-1]) != 1:
        return None
    numbers = [
        *[1] * (3 - len(rows)),
        *(row.extent for row in rows),
        product(k.extent for k in inner),
        *strides,
    ]
    match numbers:
        case [int(images), int(height), int(width), int(channels), int(y_stride), int(x_stride)]:
            squares = Squares((images, height, width), 3 - len(rows), channels, (y_stride, x_stride))
            pays = (
                channels >= _FEWEST_CHANNELS
                and columns >= _FEWEST_COLUMNS
                and squares.most >= _FEWEST_SQUARES
            )
            if pays and channels % lanes == 0 and channels % left.run == 0:
                return squares
    return None
