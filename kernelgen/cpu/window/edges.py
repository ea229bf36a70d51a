"""What is known of a strip's guards before it runs: which of its loads can lie in the padding."""

from __future__ import annotations

from collections.abc import Hashable, Iterable

from kernelgen.cpu.window.schedule import WindowSchedule
from kernelgen.ir.indices import Index
from kernelgen.ir.simplify_guards import guards_under
from opgraph.ops.dims import Dim, size_of, symbols_in

_MOST_EDGE_STRIPS = 4
_TRIED_SIZES = range(1000, 1012)
"""They leave every remainder of the usual strides."""


class Edges:
    def __init__(self, plan: WindowSchedule, lanes: int) -> None:
        self.plan, along = plan, plan.along
        self._end_lanes = sorted({0, min(lanes, plan.span) - 1 if along == plan.vector else 0})
        guards = [guard for guard in guards_under(plan.taps.roots) if guard.vars <= {along, plan.unrolled}]
        found = (guard.substitute(plan.at_turn(*turn)) for turn in plan.turns for guard in guards)
        self.guards = [guard for guard in dict.fromkeys(found) if guard.stride(along) is not None]
        """Those of the strip's loads that its start alone decides."""

    def inside(self) -> list[Index]:
        """Guards that all hold exactly where the strip touches no padding."""
        along = self.plan.along
        moves = [{along: Index.of(along) + lane} for lane in self._end_lanes]
        return _tightest(guard.substitute(move) for guard in self.guards for move in moves)

    def cases(self) -> dict[int | None, dict[Index, bool]] | None:
        """By its start, each strip in which a guard fails, and what is known there; under None, the others.

        None if only run time can tell.
        """
        along, span = self.plan.along, self.plan.span
        numbers = [n for guard in self.guards for n in (guard.offset, guard.stride(along))]
        if not isinstance(along.extent, int) or not all(isinstance(number, int) for number in numbers):
            return None

        def outcomes(guard: Index, start: int) -> set[bool]:
            return {size_of(value, {}) < 0 for value in self._values(guard, start)}

        starts = [min(start, along.extent - span) for start in range(0, along.extent, span)]
        tightest = _tightest(self.guards)
        edges = [start for start in starts if any(False in outcomes(guard, start) for guard in tightest)]
        if len(edges) > _MOST_EDGE_STRIPS:
            return None
        found: dict[int | None, dict[Index, bool]] = {
            start: {guard: min(o) for guard in self.guards if len(o := outcomes(guard, start)) == 1}
            for start in edges
        }
        return found | ({None: dict.fromkeys(self.guards, True)} if len(edges) < len(starts) else {})

    def sure(self, may_test: bool) -> tuple[list[Index], list[Index]]:
        """The guards that hold in any strip within its row, and the tests of the sizes that this rests on."""
        held, tests = [], []
        for guard in self.guards:
            ends = [*self._values(guard, 0), *self._values(guard, self.plan.along.extent - self.plan.span)]
            rises = isinstance(step := guard.stride(self.plan.along), int) and step > 0
            worst = ends if not isinstance(step, int) else ends[-1:] if rises else ends[:1]
            unknown = [end for end in worst if not isinstance(end, int)]
            if (may_test or not unknown) and all(map(_seems_negative, worst)):
                held.append(guard)
                tests += [Index(offset=end) for end in unknown]
        return held, _tightest(tests)

    def _values(self, guard: Index, start: Dim) -> list[Dim]:
        step = guard.stride(self.plan.along) or 0
        return [(start + lane) * step + guard.offset for lane in self._end_lanes]


def _seems_negative(value: Dim) -> bool:
    names = symbols_in([value])
    return all(size_of(value, dict.fromkeys(names, size)) < 0 for size in _TRIED_SIZES)


def _tightest(guards: Iterable[Index]) -> list[Index]:
    """Of guards that differ by a number, the one that fails first."""
    kept: dict[Hashable, list[Index]] = {}
    for guard in guards:
        rivals = kept.setdefault(guard.terms, [])
        for at, rival in enumerate(rivals):
            if isinstance(gap := guard.offset - rival.offset, int):
                rivals[at] = guard if gap > 0 else rival
                break
        else:
            rivals.append(guard)
    return [guard for rivals in kept.values() for guard in rivals]
