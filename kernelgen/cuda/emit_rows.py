"""Writes a stage whose rows go to teams of threads: pointwise work, and row, column and split reductions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from kernelgen.cuda.accumulators import Accumulation, TeamPass
from kernelgen.cuda.emit_element import CUDA, CudaWriter
from kernelgen.cuda.flatten_loops import Count, ceil_div, groups_of, times
from kernelgen.cuda.schedule import Sizes, Teams
from kernelgen.ir.loop_nest import Expr

_STREAM_UNROLL = 4


@dataclass(frozen=True)
class TeamWork:
    """The passes that a stage runs in one launch."""

    teams: Teams
    passes: Sequence[TeamPass]
    partials: Mapping[Accumulation, str]
    """If blocks share rows, the scratch buffer for each of the stage's totals."""
    threads: int
    warp_width: int
    pool_floats: int = 0

    @cached_property
    def chunks(self) -> int:
        return self.teams.chunks if any(one.loops for one in self.passes) else 1

    @property
    def rows_in_block(self) -> int:
        return self.threads // self.teams.team * self.teams.rows_each

    @property
    def blocks(self) -> Count:
        return times(groups_of(self.rows_in_block, self.teams.rows.positions), self.chunks)

    def blocks_at(self, sizes: Sizes) -> int:
        return ceil_div(self.teams.rows.positions_at(sizes), self.rows_in_block) * self.chunks

    @property
    def stride(self) -> int:
        """From one thread of a team to the next."""
        return self.threads // self.teams.team if self.teams.across else 1

    @property
    def spans_warps(self) -> bool:
        reduces = any(one.accumulations for one in self.teams.passes)
        return reduces and self.teams.team > 1 and self.teams.team * self.stride > self.warp_width

    @property
    def description(self) -> str:
        teams = self.teams
        width = max(sweep.width for sweep in (teams.rows, *teams.sweeps.values()))
        if not any(one.loops for one in teams.passes):
            return f"pointwise, {teams.rows_each} x {width} to a thread"
        if teams.team == 1 and teams.across and teams.unrolled:
            return f"unrolled, {width} result{'s' * (width > 1)} to a thread"
        return (
            f"a team of {teams.team} to a {'column' if teams.across else 'row'}"
            + f" in each of {teams.chunks} blocks" * (teams.chunks > 1)
            + f", vectors of {width}" * (width > 1)
            + ", kept in registers" * any(one.saves for one in teams.passes)
        )

    def write(self, out: CudaWriter) -> None:
        """Within a scope that has declared `block`."""
        teams, side_by_side = self.teams, self.threads // self.teams.team
        lane, slot = (f"thread / {side_by_side}", f"thread % {side_by_side}")
        if not teams.across:
            lane, slot = f"thread % {teams.team}", f"thread / {teams.team}"
        if teams.team > 1:
            out.line(f"const int lane = {lane};")
        if self.chunks > 1:
            out.index("chunk", f"block % {self.chunks}")
        first = "block" + f" / {self.chunks}" * (self.chunks > 1) + f" * {self.rows_in_block}"
        wanted = f"{first}{f' + turn * {side_by_side}' * (teams.rows_each > 1)} + "
        wanted += slot if teams.team > 1 else "thread"
        with out.unrolled("turn", teams.rows_each):
            row_masks = _position(out, "row", wanted, teams.rows.positions, self.rows_in_block)
            out.enter(teams.rows, "row")
            places: dict[Expr, str] = {}
            used = {total for one in self.passes for total in one.totals_used}
            for accumulation in (one for one in self.partials if one.total in used):
                self._gather_partials(out, accumulation, places)
            for one in self.passes:
                self._write_pass(out, one, places, row_masks)

    @property
    def _lane(self) -> str:
        return "lane" if self.teams.team > 1 else "0"

    @property
    def _first_lane(self) -> list[str]:
        return ["lane == 0"] * (self.teams.team > 1)

    def _write_pass(
        self, out: CudaWriter, one: TeamPass, places: dict[Expr, str], row_masks: list[str]
    ) -> None:
        teams, own = self.teams, self.teams.sweeps[one.loops]
        vectors = teams.rows if teams.across else own
        if not one.loops:
            once = self._first_lane + ["chunk == 0"] * (self.chunks > 1)
            out.elements(one, vectors, places, stores_if=row_masks + once)
            return
        out.hoist(one, [*one.loops, *filter(None, [vectors.var])])
        for accumulation in one.accumulations:
            self._declare(out, accumulation, places)
        if teams.unrolled:
            steps = ceil_div(int(own.positions), teams.team)
            for expr in one.saves:
                name = out.fresh("kept")
                out.line(f"{CUDA.types[expr.kind]} {name}[{steps}][{vectors.width}];")
                places[expr] = f"{name}[{'step' if steps > 1 else 0}][{'e' if vectors.var else 0}]"
            with out.unrolled("step", steps) if steps > 1 else out.block():
                wanted = f"step * {teams.team} + " * (steps > 1) + self._lane
                masks = _position(out, "at", wanted, own.positions, teams.team)
                out.enter(own, "at")
                out.elements(one, vectors, places, masks, row_masks + masks)
        else:
            first = f"chunk * {teams.team} + " * (self.chunks > 1) + self._lane
            out.line(f"#pragma unroll {_STREAM_UNROLL}")
            with out.block(
                f"for ({out.index_type} at = {first}; at < {own.positions}; at += {teams.team * self.chunks})"
            ):
                out.enter(own, "at")
                out.elements(one, vectors, places, stores_if=row_masks)
        for accumulation in one.accumulations:
            self._merge_team(out, places[accumulation.total])
            if accumulation in self.partials:
                with out.unrolled("e", teams.rows.width):
                    assignment = f"{self._partial(accumulation, 'chunk')} = {places[accumulation.total]};"
                    out.guarded(row_masks + self._first_lane, assignment)
            else:
                self._finish(out, accumulation.total, places)

    def _gather_partials(self, out: CudaWriter, accumulation: Accumulation, places: dict[Expr, str]) -> None:
        teams = self.teams
        self._declare(out, accumulation, places)
        with (
            out.block(f"for (int at = {self._lane}; at < {teams.chunks}; at += {teams.team})"),
            out.unrolled("e", teams.rows.width),
        ):
            out.line(f"{places[accumulation.total]}.merge({self._partial(accumulation, 'at')});")
        self._merge_team(out, places[accumulation.total])
        self._finish(out, accumulation.total, places)

    def _declare(self, out: CudaWriter, accumulation: Accumulation, places: dict[Expr, str]) -> None:
        name, width = out.fresh("total"), self.teams.rows.width
        out.line(f"{accumulation.accumulator} {name}{f'[{width}]' * (width > 1)};")
        places[accumulation.total] = name + "[e]" * (width > 1)

    def _merge_team(self, out: CudaWriter, place: str) -> None:
        if self.teams.team > 1:
            arguments = place + ", exchange" * self.spans_warps
            with out.unrolled("e", self.teams.rows.width):
                out.line(f"fm_merge_team<{self.teams.team}, {self.stride}>({arguments});")

    def _finish(self, out: CudaWriter, total: Expr, places: Mapping[Expr, str]) -> None:
        """The totals of a vector of rows are read element by element instead."""
        if self.teams.rows.width == 1:
            out.bind(total, f"{places[total]}.total()")

    def _partial(self, accumulation: Accumulation, chunk: str) -> str:
        width = self.teams.rows.width
        row = f"(row * {width} + e)" if width > 1 else "row"
        return f"{self.partials[accumulation]}[{row} * {self.teams.chunks} + {chunk}]"


def _position(out: CudaWriter, name: str, wanted: str, count: Count, at_a_time: int) -> list[str]:
    """Declares `name`, and gives its mask if threads can run past the end."""
    if isinstance(count, int) and count % at_a_time == 0:
        out.index(name, wanted)
        return []
    return [out.held_below(name, wanted, count)]
