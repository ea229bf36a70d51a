"""A gather's indices, as C: checking them, reading each once, and asking for the rows to come."""

from __future__ import annotations

from collections.abc import Iterable, Set
from contextlib import ExitStack
from dataclasses import replace

from kernelgen.cpu.loops.emit_loops import Loops
from kernelgen.ir.indices import Derived, Index, Lookup, Var
from kernelgen.ir.loop_nest import Access, Check, Expr, make
from kernelgen.ir.render import Writer, render_dim, render_index
from opgraph.ops.dims import product

_CHECKS_PER_TASK = 4096


def lookups_in(index: Index) -> list[Lookup]:
    return [atom for atom, _ in index.terms if isinstance(atom, Lookup)]


def write_check(out: Writer, check: Check) -> None:
    """Returns 2 from the kernel if this call's share of the indices holds one that is out of range."""
    lookup, extent = check.lookup, render_dim(check.lookup.extent)
    if not isinstance(lookup.extent, int) or lookup.extent == 0:
        # An empty table has no row to stand in for a bad index, so no part may go on.
        out.line(f"if ({extent} == 0 && {product(loop.extent for loop in check.loops)} != 0) return 2;")
    steps = _CHECKS_PER_TASK if len(check.loops) == 1 else 1
    loops = Loops(out, dict.fromkeys(check.loops[:1], steps), 1)
    with out.block(), loops.tasks():
        out.line("int64_t margins = 0;")
        with ExitStack() as stack:
            for loop in check.loops:
                stack.enter_context(loops.scalar(loop))
            out.line(f"margins |= fm_margin({lookup.buffer}[{render_index(lookup.index)}], {extent});")
        out.line("if (margins < 0) return 2;")


def name_lookups(out: Writer, accesses: Iterable[Access], bound: Set[Var]) -> None:
    """Read the indices that the open loops settle. The compiler would read them again after each store."""
    for access in accesses:
        for lookup in lookups_in(access.index):
            if lookup.index.vars <= bound and (key := _key(lookup)) not in out.names:
                out.names[key] = out.fresh("looked_up")
                out.line(f"const int64_t {out.names[key]} = {render_index(Index.of(lookup))};")


def with_named_lookups(out: Writer, access: Access) -> Access:
    index = access.index
    for atom, stride in access.index.terms:
        if isinstance(atom, Lookup) and (name := out.names.get(_key(atom))):
            index += (Index.of(Var(name, atom.extent)) + Index.of(atom) * -1) * stride
    return replace(access, index=index)


def coming_row(access: Access, var: Var, steps: int) -> Access | None:
    """What `access` will read `steps` steps of `var` later, if an index that `var` moves picks its row.

    The indices are followed past the end of `var`'s loop, into the next bag, and up to the last of them.
    """
    index = access.index
    for atom, stride in access.index.terms:
        if isinstance(atom, Lookup) and (step := atom.index.stride(var)):
            count = atom.index.bounds()[1] + 1
            later = Index.of(Derived("clamp", atom.index + step * steps, count, count))
            index += (Index.of(replace(atom, index=later)) + Index.of(atom) * -1) * stride
    return None if index == access.index else replace(access, index=index, guards=())


def _key(lookup: Lookup) -> Expr:
    return make("index", "long", detail=Index.of(lookup))
