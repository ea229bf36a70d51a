"""Plans a nest's matrix products as calls of cuBLAS, with our own stages before and after them.

An operand that BLAS cannot read where it lies is copied first, which for a convolution is im2col. Siblings
become one call: side by side if they share their left operand, and as a batch if their shapes are equal.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from kernelgen.cuda.emit_matmul_tile import loads_under
from kernelgen.cuda.flatten_loops import flat_index
from kernelgen.cuda.launch_types import Activation, Gemm, Matrix
from kernelgen.cuda.libraries.epilogue import epilogue_of
from kernelgen.cuda.libraries.plan import MOST_ELEMENTS, LibraryPlan
from kernelgen.ir.contraction import Contraction, Loops, Product, contraction_of, left_key
from kernelgen.ir.indices import Index, Var
from kernelgen.ir.loop_nest import Access, Expr, Nest, Pass, Stage, Store, load
from kernelgen.ir.substitute import substituted
from opgraph.ops.dims import size_of
from opgraph.ops.tensors import TensorType


@dataclass(frozen=True)
class _View:
    """A batch of matrices in a buffer."""

    buffer: str
    dtype: str
    extents: tuple[int, ...]
    strides: tuple[int, ...]
    """Each of these two is for the batch, the rows and the columns."""
    offset: int = 0

    @property
    def turned(self) -> _View:
        (batch, *extents), (step, *strides) = self.extents, self.strides
        return replace(self, extents=(batch, *extents[::-1]), strides=(step, *strides[::-1]))

    @property
    def matrix(self) -> Matrix | None:
        """None unless its columns, or else its rows, are contiguous and do not overlap."""
        ways = [(False, self), (True, self.turned)]
        # A single row is best taken as a column, along which a bias can be added.
        for transposed, view in reversed(ways) if self.extents[1] == self.strides[2] == 1 else ways:
            (_, rows, columns), (step, down, across) = view.extents, view.strides
            leading = across if columns > 1 else rows
            if (down == 1 or rows == 1) and leading >= rows and step >= 0:
                return Matrix(self.buffer, self.dtype, self.offset, transposed, leading, step)
        return None

    def access(self, sides: Sequence[Loops], firsts: Sequence[int]) -> Access:
        """Of the part that starts at a batch, a row and a column."""
        index = Index(offset=self.offset)
        for loops, first, stride in zip(sides, firsts, self.strides, strict=True):
            index += (flat_index(loops) + first) * stride
        return Access(self.buffer, self.dtype, index)


@dataclass(frozen=True)
class _Problem:
    contraction: Contraction
    product: Product

    @property
    def left_sides(self) -> tuple[Loops, ...]:
        return self.contraction.batch, self.contraction.m, self.product.k

    @property
    def right_sides(self) -> tuple[Loops, ...]:
        return self.contraction.batch, self.product.k, self.contraction.n

    @property
    def result_sides(self) -> tuple[Loops, ...]:
        return self.contraction.batch, self.contraction.m, self.contraction.n

    @property
    def extents(self) -> tuple[int, ...]:
        """Batch, m, n and k."""
        return _extents((*self.result_sides, self.product.k))


def blas_plan(nest: Nest, dtype: str, tf32: bool, epilogues: bool) -> LibraryPlan | None:
    """For a static group whose products are all of `dtype`. None if it has none, or too large a one.

    With `epilogues`, a call may add a bias and apply an activation. cuBLAS cannot do that at every shape.
    """
    group = nest.group
    planner = _Planner(dtype, group.constants, tf32, epilogues)
    contractions = []
    for stage in nest.stages:
        if contraction := contraction_of(stage) or (group.family != "conv" and _with_a_vector(stage)):
            contractions.append(contraction)
        else:
            planner.plan.after.append(stage)
    if len(contractions) == 1:
        contractions = [min(_arrangements(contractions[0]), key=planner.elements_copied)]
    planner.add(contractions)
    plan = planner.plan
    lengths = [x.elements for x in plan.scratch.values()]
    lengths += [max(x.batch, x.m, x.n, x.k) for x in plan.calls if isinstance(x, Gemm)]
    return plan if plan.calls and max(lengths) <= MOST_ELEMENTS else None


@dataclass
class _Planner:
    _dtype: str
    _constants: frozenset[str]
    _tf32: bool
    _epilogues: bool
    plan: LibraryPlan = field(default_factory=LibraryPlan)

    def elements_copied(self, contraction: Contraction) -> int:
        """What it would move besides the product itself, each time that it runs."""
        trial = replace(self, plan=LibraryPlan())
        trial.add([contraction])
        return sum(
            x.elements for name, x in trial.plan.scratch.items() if name not in trial.plan.weight_buffers
        )

    def add(self, contractions: Sequence[Contraction]) -> None:
        problems = [_Problem(each, one) for each in contractions for one in each.products]
        results: dict[_Problem, Access] = {}
        for bundle, side_by_side in _bundles(problems):
            results |= self._multiply(bundle, side_by_side)
        for each in contractions:
            totals = {x.product.total: load(access) for x, access in results.items() if x.contraction is each}
            if totals:
                stores = [Store(x.access, substituted(x.value, {}, totals)) for x in each.stores]
                self.plan.after.append(_stage((each.batch, each.m, each.n), stores))

    def _multiply(self, bundle: Sequence[_Problem], side_by_side: bool) -> dict[_Problem, Access]:
        """Gives where each result lies in scratch, unless the call itself stores it."""
        batch, m, n, k = bundle[0].extents
        if side_by_side:
            widths = [one.extents[2] for one in bundle]
            n, firsts = sum(widths), [(0, 0, sum(widths[:at])) for at in range(len(bundle))]
        else:
            batch, firsts = batch * len(bundle), [(batch * at, 0, 0) for at in range(len(bundle))]
        lefts = [(x.product.left, x.left_sides) for x in bundle[: 1 if side_by_side else None]]
        a = self._operand(lefts, firsts, (batch, m, k))
        b = self._operand([(x.product.right, x.right_sides) for x in bundle], firsts, (batch, k, n))
        if not bundle[1:] and self._stores_directly(bundle[0], a, b):
            return {}
        stored = bundle[0].contraction.stores[0].access.index
        c = self._scratch("f32", (batch, m, n), _runs_down(stored, bundle[0].result_sides))
        self._call(a, b, c)
        return {one: c.access(one.result_sides, first) for one, first in zip(bundle, firsts, strict=True)}

    def _operand(
        self,
        parts: Sequence[tuple[Expr, Sequence[Loops]]],
        firsts: Sequence[Sequence[int]],
        extents: tuple[int, ...],
    ) -> _View:
        value, sides = parts[0]
        if not parts[1:]:
            if (
                value.op == "load"
                and value.detail.dtype == self._dtype
                and (view := _view(value.detail, sides))
            ):
                return view
            if value.vars.isdisjoint(sides[0]):
                # One copy serves the whole batch.
                parts, extents = [(value, ((), *sides[1:]))], (1, *extents[1:])
        loads = loads_under([value for value, _ in parts])
        main = max((x.index for x in loads_under([value])), key=lambda x: len(x.vars), default=Index())
        view = self._scratch(self._dtype, extents, _runs_down(main, sides))
        stages = self.plan.setup if all(x.buffer in self._constants for x in loads) else self.plan.before
        for (value, sides), first in zip(parts, firsts, strict=False):
            stages.append(_stage(sides, [Store(view.access(sides, first), value)]))
        return view

    def _stores_directly(self, problem: _Problem, a: _View, b: _View) -> bool:
        """Makes the call, if it has such an epilogue. An addend that is no bias is put there first."""
        contraction, sides = problem.contraction, problem.result_sides
        if contraction.stores[1:] or contraction.products[1:]:
            return False
        [store] = contraction.stores
        c, epilogue = _view(store.access, sides), epilogue_of(store.value, problem.product.total)
        if not c or c.dtype != self._dtype or not epilogue or not _lie_apart(c):
            return False
        if epilogue.activation and not self._epilogues:
            return False
        addend = epilogue.addend
        bias = _bias_buffer(addend, c, sides) if addend and self._epilogues else ""
        if addend and not bias:
            self.plan.before.append(_stage(sides, [Store(store.access, addend)]))
        self._call(a, b, c, epilogue.alpha, float(bool(addend) and not bias), bias, epilogue.activation)
        return True

    def _scratch(self, dtype: str, extents: tuple[int, ...], by_columns: bool) -> _View:
        name, (batch, rows, columns) = f"matrices{len(self.plan.scratch)}", extents
        self.plan.scratch[name] = TensorType(dtype, extents)
        strides = (1, rows) if by_columns else (columns, 1)
        return _View(name, dtype, extents, (rows * columns * (batch > 1), *strides))

    def _call(
        self,
        a: _View,
        b: _View,
        c: _View,
        alpha: float = 1.0,
        beta: float = 0.0,
        bias: str = "",
        activation: Activation = "",
    ) -> None:
        if c.matrix and c.matrix.transposed:
            # BLAS writes by columns, so it is given the transposed product.
            a, b, c = b.turned, a.turned, c.turned
        assert a.matrix and b.matrix and c.matrix
        batch, m, n = c.extents
        shape = batch, m, n, a.extents[2]
        gemm = Gemm(a.matrix, b.matrix, c.matrix, *shape, alpha, beta, bias, activation, self._tf32)
        self.plan.calls.append(gemm)


def _bundles(problems: Sequence[_Problem]) -> Iterator[tuple[list[_Problem], bool]]:
    """The problems of each call, and whether they share their left operand."""
    sharing: dict[Hashable, list[_Problem]] = {}
    for one in problems:
        sharing.setdefault((left_key(one.contraction, one.product), one.extents[:2]), []).append(one)
    alike: dict[Hashable, list[_Problem]] = {}
    for first, *others in sharing.values():
        if others:
            yield [first, *others], True
        else:
            alike.setdefault(first.extents, []).append(first)
    yield from ((bundle, False) for bundle in alike.values())


def _with_a_vector(stage: Stage) -> Contraction | None:
    """A matrix times a vector, which `contraction_of` leaves to the ordinary schedules."""
    totals = [total for one in stage.passes for total in one.totals]
    if [total.op for total in totals] != ["dot"] or any(one.loops and one.stores for one in stage.passes):
        return None
    product = Product(totals[0], *totals[0].factors)
    batch = tuple(row for row in stage.rows if row in product.right.vars)
    stores = tuple(store for one in stage.passes for store in one.stores)
    return Contraction(batch, tuple(row for row in stage.rows if row not in batch), (), (product,), stores)


def _arrangements(one: Contraction) -> Iterator[Contraction]:
    """An outer loop of m or n may count as a batch, through which the other operand stands still."""
    for m in range(max(1, len(one.m))):
        for n in range(max(1, len(one.n))):
            yield replace(one, batch=one.m[:m] + one.n[:n] + one.batch, m=one.m[m:], n=one.n[n:])


def _extents(sides: Sequence[Loops]) -> tuple[int, ...]:
    return tuple(math.prod(size_of(loop.extent, {}) for loop in loops) for loops in sides)


def _view(access: Access, sides: Sequence[Loops]) -> _View | None:
    """The access as matrices that BLAS can address, if it is such."""
    index = access.index
    if access.guards or not all(isinstance(atom, Var) for atom, _ in index.terms):
        return None
    strides = tuple(size_of(index.stride(loops[-1]) or 0, {}) if loops else 0 for loops in sides)
    view = _View(access.buffer, access.dtype, _extents(sides), strides, size_of(index.offset, {}))
    return view if view.matrix and view.access(sides, (0, 0, 0)) == access else None


def _bias_buffer(addend: Expr, c: _View, sides: Sequence[Loops]) -> str:
    """The addend's buffer, if that has just an element for each place along the result's lines."""
    along = sides[2 if c.matrix and c.matrix.transposed else 1]
    is_bias = addend.op == "load" and addend.detail == Access(
        addend.detail.buffer, c.dtype, flat_index(along)
    )
    return addend.detail.buffer if is_bias else ""


def _lie_apart(view: _View) -> bool:
    """Whether each matrix of a batch ends before the next starts, as cuBLAS asks of its results."""
    (batch, rows, columns), (step, down, across) = view.extents, view.strides
    return batch == 1 or step > (rows - 1) * down + (columns - 1) * across


def _runs_down(index: Index, sides: Sequence[Loops]) -> bool:
    """Whether a copy by columns would follow `index` better than one by rows."""

    def run(loops: Loops) -> float:
        stride = abs(size_of(index.stride(loops[-1]) or 0, {})) if loops else 0
        return size_of(loops[-1].extent, {}) / stride**2 if stride else 0

    return run(sides[1]) > run(sides[2])


def _stage(sides: Sequence[Loops], stores: Sequence[Store]) -> Stage:
    """Its rows are ordered as the first store lies in memory."""
    rows, index = [loop for loops in sides for loop in loops], stores[0].access.index
    rows.sort(key=lambda loop: -size_of(index.stride(loop) or 0, {}))
    return Stage(tuple(rows), (Pass((), (), tuple(stores)),))
