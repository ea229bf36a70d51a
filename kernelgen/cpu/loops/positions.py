"""Where nested loops stand after a number of steps, without a division instruction."""

from __future__ import annotations

from collections.abc import Sequence

from kernelgen.ir.indices import Var
from kernelgen.ir.render import Writer


class Positions:
    """Make it outside the hot loops: that is where the run-time extents are inverted."""

    def __init__(self, out: Writer, loops: Sequence[Var]) -> None:
        self.out, self.loops = out, loops
        self._divisors = {loop: out.fresh("per") for loop in loops[1:] if not isinstance(loop.extent, int)}
        for loop, name in self._divisors.items():
            out.line(f"const fm_divisor {name} __attribute__((unused)) = fm_divisor_of({loop.extent});")

    def write(self, steps: str) -> None:
        """Declare each loop's variable."""
        for at, loop in reversed(list(enumerate(self.loops))):
            if not at:
                position = steps
            elif isinstance(loop.extent, int):
                steps, extent = f"(uint64_t){steps.removeprefix('(uint64_t)')}", max(loop.extent, 1)
                position, steps = f"{steps} % {extent}", f"{steps} / {extent}"
            else:
                divisor = self._divisors[loop]
                position, steps = f"fm_remainder({steps}, {divisor})", f"fm_quotient({steps}, {divisor})"
            self.out.line(f"const int64_t {loop.name} __attribute__((unused)) = {position};")
