"""Writes what one thread does at one position: vector loads, each element's arithmetic, vector stores."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager

from kernelgen.cuda.accumulators import TeamPass
from kernelgen.cuda.flatten_loops import Count, Sweep, count_of, times
from kernelgen.ir.indices import Index, Var
from kernelgen.ir.loop_nest import KINDS, Access, Expr
from kernelgen.ir.render import Dialect, Writer, render_guards, render_index

ELEMENT_TYPES = {
    "f32": "float", "f16": "float16", "bf16": "bfloat16",
    "i64": "int64", "i32": "int", "i8": "int8", "u8": "uint8", "bool": "bool",
}  # fmt: skip

_LIBRARY = ("sqrt", "floor", "ceil", "rint", "exp", "log", "log1p", "sin", "cos", "erf", "tanh")
CUDA = Dialect(
    types={"float": "float", "int": "int", "long": "int64", "bool": "bool"},
    forms={
        "const.float": "{}", "const.int": "int({})", "const.long": "int64({})", "const.bool": "bool({})",
        "size": "{}", "bits": "__uint_as_float({})",
        "add.float": "{} + {}", "sub.float": "{} - {}", "mul.float": "{} * {}", "div": "{} / {}",
        "neg.float": "-{}", "abs.float": "fabsf({})", "fma": "fmaf({}, {}, {})", "pow": "powf({}, {})",
        "peak": "fmaxf({}, {})", "exp_negative": "expf({})", **{op: op + "f({})" for op in _LIBRARY},
        "lt": "{} < {}", "le": "{} <= {}", "eq": "{} == {}", "ne": "{} != {}",
        "and": "{} && {}", "or": "{} || {}", "not": "!{}", "where": "{} ? {} : {}",
        "to_float": "float({})", "to_int": "int({})", "to_long": "int64({})", "to_bool": "{} != 0",
        "round_f16": "float16({})", "round_bf16": "bfloat16({})",
        "round_i8": "int8({})", "round_u8": "uint8({})",
    },
)  # fmt: skip


class CudaWriter(Writer):
    def __init__(self, index_type: str) -> None:
        super().__init__(CUDA)
        self.index_type = index_type

    def index(self, name: str, value: Count) -> str:
        self.line(f"const {self.index_type} {name} = {value};")
        return name

    def unflatten(
        self, position: str, names: Sequence[str], counts: Sequence[Count], steps: Sequence[int]
    ) -> None:
        """Declares the digits of `position`, most significant first, each times its step."""
        for at, (name, count, step) in enumerate(zip(names, counts, steps, strict=True)):
            inside = times(*counts[at + 1 :])
            digit = position + f" / {inside}" * (inside != 1) + f" % {count}" * (at > 0)
            self.index(name, digit + f" * {step}" * (step != 1))

    def enter(self, sweep: Sweep, position: str) -> None:
        """Declares the sweep's loop variables."""
        steps = [sweep.width if loop == sweep.var else 1 for loop in sweep.loops]
        self.unflatten(position, [loop.name for loop in sweep.loops], sweep.counts, steps)

    def held_below(self, name: str, wanted: str, limit: Count) -> str:
        """Declares `name` as `wanted`, or as the last valid value, and gives the mask that tells which.

        A thread past the end then reads inside the buffers, and can take part in shuffles and barriers.
        """
        last = limit - 1 if isinstance(limit, int) else f"{limit} - 1"
        self.line(f"const bool has_{name} = {wanted} < {limit};")
        self.index(name, f"has_{name} ? {wanted} : {last}")
        return f"has_{name}"

    @contextmanager
    def unrolled(self, name: str, count: int) -> Iterator[None]:
        """No loop at all, if `count` is 1."""
        if count == 1:
            yield
        else:
            self.line("#pragma unroll")
            with self.block(f"for (int {name} = 0; {name} < {count}; {name}++)"):
                yield

    def only_if(self, masks: Sequence[str]) -> AbstractContextManager[None]:
        return self.block(f"if ({' && '.join(masks)})" if masks else "")

    def guarded(self, masks: Sequence[str], statement: str) -> None:
        self.line(f"if ({' && '.join(masks)}) {statement}" if masks else statement)

    def hoist(self, work: TeamPass, varying: Sequence[Var]) -> None:
        """Computes what depends on none of `varying`."""
        roots = [
            expr for expr in work.computed if expr.vars.isdisjoint(varying) and expr not in work.restores
        ]
        self.compute(roots, lambda expr: _read(expr, {}))

    def elements(
        self,
        work: TeamPass,
        sweep: Sweep,
        places: Mapping[Expr, str],
        counts_if: Sequence[str] = (),
        stores_if: Sequence[str] = (),
    ) -> None:
        """`places` names each accumulator, saved and restored value, in terms of the vector's element `e`."""
        left = f"{count_of(sweep.loops[-1].extent)} - {sweep.loops[-1].name}" if sweep.is_ragged else ""
        tail, inside = (f", {left}", [f"e < {left}"]) if left else ("", [])
        lanes: dict[Var, str] = {}
        if var := sweep.var:
            lanes[var] = f"({var.name} + ({inside[0]} ? e : 0))" if left else f"({var.name} + e)"
            self.hoist(work, [var])
        known = {expr: f"{places[expr]}.total()" for expr in work.totals_used if expr not in self.names}
        known |= {expr: places[expr] for expr in work.restores}
        for expr in work.computed:
            if (
                expr.op == "load"
                and expr not in known
                and expr not in self.names
                and sweep.moves_whole(expr.detail)
            ):
                vector, read = self.fresh("in"), f"fm_load<{sweep.width}>({address_of(expr.detail)}{tail})"
                if guards := expr.detail.guards:
                    zeros = f"Vector<{ELEMENT_TYPES[expr.detail.dtype]}, {sweep.width}>()"
                    read = f"{render_guards(guards)} ? {read} : {zeros}"
                self.line(f"const auto {vector} = {read};")
                known[expr] = f"{vector}.at[e]"
        results = {s.access: self.fresh("out") for s in work.stores if sweep.moves_whole(s.access)}
        for access, vector in results.items():
            self.line(f"Vector<{ELEMENT_TYPES[access.dtype]}, {sweep.width}> {vector};")
        with self.unrolled("e", sweep.width):
            self.compute(work.roots, lambda expr: known.get(expr) or _read(expr, lanes))
            for expr in work.saves:
                self.line(f"{places[expr]} = {self.names[expr]};")
            mask = f", {' && '.join([*counts_if, *inside])}" if counts_if or inside else ""
            for one in work.accumulations:
                self.line(f"{places[one.total]}.take({self.names[one.element]}{mask});")
            for store in work.stores:
                if store.access in results:
                    self.line(f"{results[store.access]}.at[e] = {self.names[store.value]};")
                else:
                    assignment = f"{_element(store.access, lanes)} = {self.names[store.value]};"
                    self.guarded([*stores_if, *inside], assignment)
        for access, vector in results.items():
            self.guarded(stores_if, f"fm_store({address_of(access)}, {vector}{tail});")


def _read(expr: Expr, lanes: Mapping[Var, str]) -> str | None:
    if expr.op == "load":
        access: Access = expr.detail
        if not access.guards:
            return _element(access, lanes)
        element = f"{CUDA.types[KINDS[access.dtype]]}({_element(access, lanes)})"
        return f"{render_guards(access.guards, lanes)} ? {element} : 0"
    if expr.op == "index":
        return f"float({render_index(expr.detail, lanes)})"
    return f"{render_index(expr.detail, lanes)} < 0" if isinstance(expr.detail, Index) else None


def _element(access: Access, lanes: Mapping[Var, str]) -> str:
    return f"{access.buffer}[{render_index(access.index, lanes)}]"


def address_of(access: Access) -> str:
    return f"&{_element(access, {})}"
