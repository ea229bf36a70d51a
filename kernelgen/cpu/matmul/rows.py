"""How the rows of a contraction are cut into blocks, ahead of time or, with free sizes, at run time."""

from __future__ import annotations

from dataclasses import dataclass

from kernelgen.ir.contraction import Loops
from kernelgen.ir.indices import Index, Var
from kernelgen.ir.render import Writer
from opgraph.ops.dims import Dim, product, symbol

_TYPICAL_LINES = 4


@dataclass(frozen=True)
class Cut:
    """One of the m loops, in blocks."""

    loop: Var
    most: Dim
    """The steps of every block but the last."""
    typical: int
    """Stands for `most` in a choice that cannot wait for run time."""
    unit: Dim = 0
    """Set if `most` is chosen at run time: as a multiple of this, or as the whole extent."""

    @property
    def var(self) -> Var:
        """The loop through the largest block."""
        return Var(self.loop.name, self.most)

    @property
    def blocks(self) -> Var:
        extent, most, name = self.loop.extent, self.most, self.loop.name
        if isinstance(extent, int) and isinstance(most, int):
            return Var(f"{name}_block", -(-extent // most))
        return Var(
            f"{name}_block", 1 if most == extent else extent if most == 1 else symbol(f"{name}_blocks")
        )

    @property
    def start(self) -> Dim:
        return 0 if self.blocks.extent == 1 else symbol(f"{self.loop.name}_start")

    @property
    def steps(self) -> Dim:
        """Of the block at hand."""
        extent, most = self.loop.extent, self.most
        is_even = most in (1, extent) or (
            isinstance(extent, int) and isinstance(most, int) and not extent % most
        )
        return most if is_even else symbol(f"{self.loop.name}_steps")


@dataclass(frozen=True)
class Rows:
    """The m loops, as the left operands have them.

    A block is one step of the outer loops, some of the next, and all of the rest. So its rows are neighbours
    when they are counted flat.
    """

    cuts: tuple[Cut, ...]
    height: int
    """The rows of the largest block, or what a cut at run time aims at."""

    @property
    def most(self) -> Dim:
        return product(cut.most for cut in self.cuts)

    @property
    def counts(self) -> set[int] | None:
        """How many rows the blocks have, if that is known."""
        last = 1
        for cut in self.cuts:
            if cut.most == 1:
                continue
            if not (isinstance(cut.loop.extent, int) and isinstance(cut.most, int)):
                return None
            last *= cut.loop.extent % cut.most or cut.most
        return {self.height, last}

    @property
    def in_block(self) -> dict[Var, Index]:
        return {cut.loop: Index.of(cut.var) + cut.start for cut in self.cuts}

    def write_cuts(self, out: Writer) -> None:
        """Declare what is chosen at run time. No loop is empty."""
        if chosen := [cut for cut in reversed(self.cuts) if cut.unit]:
            whole = product(cut.most for cut in self.cuts if not cut.unit)
            out.line(f"int64_t room = {self.height} / ({whole});")
        for cut in chosen:
            out.line(f"const int64_t {cut.most} = fm_cut(&room, {cut.loop.extent}, {cut.unit});")
            out.line(f"const int64_t {cut.blocks.extent} = fm_ceil_div({cut.loop.extent}, {cut.most});")

    def write_block(self, out: Writer) -> None:
        """Declare the bounds of the block that the `blocks` loops stand at."""
        first_row: Dim = 0
        for cut in self.cuts:
            if cut.start:
                out.line(f"const int64_t {cut.start} = {cut.blocks.name} * {cut.most};")
            if cut.steps != cut.most:
                out.line(f"const int64_t {cut.steps} = fm_least({cut.most}, {cut.loop.extent - cut.start});")
            first_row = first_row * cut.loop.extent + cut.start
        out.line(f"const int64_t first_row = {first_row}, row_count = {product(c.steps for c in self.cuts)};")


def rows_of(m: Loops, most: int, lanes: int, pairs: bool = False) -> Rows:
    """Blocks of about `most` rows. With `pairs`, a block of an image has an even number of whole lines."""
    cuts: list[Cut] = []
    room = most
    for inside, loop in enumerate(reversed(m)):
        extent, unit = loop.extent, {0: lanes, 1: 2 if pairs else 1}.get(inside, 1)
        if pairs and not inside:
            cuts.append(Cut(loop, extent, extent if isinstance(extent, int) else most))
            room = max(room // extent, 2) if isinstance(extent, int) else room
        elif room == 1:
            cuts.append(Cut(loop, 1, 1))
        elif isinstance(extent, int) and all(isinstance(cut.most, int) for cut in cuts):
            blocks = -(-extent // max(room - room % unit, unit))
            steps = min(-(-extent // (blocks * unit)) * unit, extent)
            cuts.append(Cut(loop, steps, steps))
            room = max(room // extent, 1) if blocks == 1 else 1
        else:
            is_first = all(isinstance(cut.most, int) for cut in cuts)
            cuts.append(Cut(loop, symbol(f"{loop.name}_most"), room if is_first else _TYPICAL_LINES, unit))
    height = product(cut.most for cut in cuts)
    return Rows(tuple(reversed(cuts)), height if isinstance(height, int) else most)
