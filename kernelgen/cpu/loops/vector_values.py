"""The leaves of an expression, and its stores, as C vectors. Any schedule can use these."""

from __future__ import annotations

from kernelgen.cpu.loops.emit_loops import Lanes
from kernelgen.ir.indices import Atom, Derived, Index, Var
from kernelgen.ir.loop_nest import Access, Expr
from kernelgen.ir.render import render_guards, render_index
from opgraph.ops.dims import Dim, size_of

_LARGEST_INT = 2**31 - 1
_LONGEST_COMPARED_STRIDE = 2**24
"""`fm_below` counts in 32 bits."""


def leaf_text(expr: Expr, lanes: Lanes) -> str | None:
    """A `load`, `below` or `index`, with its guards; None for any other expression."""
    if expr.op == "load":
        return load_text(expr.detail, lanes)
    if expr.op == "below":
        return _below(expr.detail, lanes)
    if expr.op != "index":
        return None
    if _stride(expr.detail, lanes) == 0:
        return f"fm_all((float)({render_index(expr.detail)}))"
    if values := _lane_values(expr.detail, lanes):
        return f"FM_AS(fm_float, {values})"
    return _each_lane("f32", lanes, f"(float)({render_index(expr.detail, _at_lane(lanes))})")


def load_text(access: Access, lanes: Lanes) -> str:
    dtype, stride = access.dtype, _stride(access.index, lanes)
    by_lane = [guard for guard in access.guards if lanes.var in guard.vars]
    if stride is None and (by_lane or not (text := _nearby(access, lanes))):
        names = _at_lane(lanes)
        element = f"{access.buffer}[{render_index(access.index, names)}]"
        guarded = f"{render_guards(access.guards, names)} ? {element} : 0"
        return _each_lane(dtype, lanes, guarded if access.guards else element)
    if by_lane:
        masks = [_below(guard, lanes) for guard in by_lane]
        masks += [f"fm_first_lanes({lanes.count})"] if lanes.count else []
        text = f"fm_load_where_{dtype}({address(access)}, {stride}, {' & '.join(masks)})"
    elif stride is not None:
        text = strided_load(dtype, address(access), stride, lanes)
    shared = render_guards(guard for guard in access.guards if guard not in by_lane)
    return f"({shared} ? {text} : fm_nothing_{dtype}())" if shared else text


def strided_load(dtype: str, start: str, stride: Dim, lanes: Lanes) -> str:
    if stride == 0:
        return f"fm_splat_{dtype}({start})"
    if stride != 1:
        return f"fm_gather_{dtype}({start}, {stride}, {lanes.count or 'FM_LANES'})"
    return f"fm_load_first_{dtype}({start}, {lanes.count})" if lanes.count else f"fm_load_{dtype}({start})"


def store_line(access: Access, value: str, lanes: Lanes) -> str:
    stride = _stride(access.index, lanes)
    assert stride is not None, "a store's index is a plain sum of strides"
    return strided_store(access.dtype, address(access), stride, value, lanes)


def strided_store(dtype: str, start: str, stride: Dim, value: str, lanes: Lanes) -> str:
    if stride != 1:
        return f"fm_scatter_{dtype}({start}, {stride}, {lanes.count or 'FM_LANES'}, {value});"
    if lanes.count:
        return f"fm_store_first_{dtype}({start}, {lanes.count}, {value});"
    return f"fm_store_{dtype}({start}, {value});"


def address(access: Access) -> str:
    return f"&{access.buffer}[{render_index(access.index)}]"


def reach(index: Index, var: Var, steps: int) -> int | None:
    """The furthest that `steps` steps of `var` move the index, if they never move it back."""
    furthest = 0
    for atom, stride in index.terms:
        if var not in _vars(atom):
            continue
        moved: int | None = steps if isinstance(atom, Var) else None
        if isinstance(atom, Derived) and atom.op != "mod" and _is_computable(atom):
            moved = reach(atom.index, var, steps)
            moved = -(-moved // size_of(atom.bound, {})) if moved and atom.op == "div" else moved
        if moved is None or not isinstance(stride, int) or stride < 0:
            return None
        furthest += moved * stride
    return furthest


def _nearby(access: Access, lanes: Lanes) -> str:
    """A resize reads neighbours, some twice and some not at all: a load and a shuffle can fetch them."""
    assert lanes.var
    moving = Index(tuple(term for term in access.index.terms if lanes.var in _vars(term[0])))
    offsets = _lane_values(moving, lanes)
    if access.dtype != "f32" or not offsets or reach(moving, lanes.var, 1) not in (1, 2):
        return ""
    start = render_index(access.index + moving * -1)
    return f"fm_load_near(&{access.buffer}[{start}], {offsets}, {reach(moving, lanes.var, 1)})"


def _below(index: Index, lanes: Lanes) -> str:
    stride = _stride(index, lanes)
    if stride == 0:
        return f"FM_ALL(fm_bool, -({render_index(index)} < 0))"
    if isinstance(stride, int) and abs(stride) <= _LONGEST_COMPARED_STRIDE:
        return f"fm_below({render_index(index)}, {stride})"
    return _each_lane("bool", lanes, f"{render_index(index, _at_lane(lanes))} < 0")


def _lane_values(index: Index, lanes: Lanes) -> str:
    """The index in each lane as an `fm_int`, or "" if it may not fit. Unused lanes repeat the last."""
    if any(isinstance(bound, int) and abs(bound) > _LARGEST_INT for bound in index.bounds()):
        return ""
    terms, fixed = [], index
    for atom, stride in index.terms:
        if lanes.var not in _vars(atom):
            continue
        if not isinstance(stride, int):
            return ""
        if isinstance(atom, Var):
            text = f"fm_steps({atom.name}, {lanes.count or 'FM_LANES'})"
        elif (
            isinstance(atom, Derived) and _is_computable(atom) and (inner := _lane_values(atom.index, lanes))
        ):
            form = {"clamp": "fm_clamp_lanes({}, {})", "div": "({} / {})", "mod": "({} % {})"}[atom.op]
            text = form.format(inner, atom.bound)
        else:
            return ""
        terms.append(text if stride == 1 else f"{text} * {stride}")
        fixed += Index.of(atom) * -stride
    terms += [] if fixed == Index() else [f"(int32_t)({render_index(fixed)})"]
    return f"({' + '.join(terms)})"


def _is_computable(atom: Derived) -> bool:
    """In lanes of 32 bits. An op that divides or clamps by itself leaves longer axes to the fallback."""
    is_bounded = atom.inherent or all(isinstance(bound, int) for bound in atom.index.bounds())
    return is_bounded and (atom.op == "clamp" or isinstance(atom.bound, int))


def _vars(atom: Atom) -> frozenset[Var]:
    return frozenset([atom]) if isinstance(atom, Var) else atom.index.vars


def _stride(index: Index, lanes: Lanes) -> Dim | None:
    return index.stride(lanes.var) if lanes.var else 0


def _at_lane(lanes: Lanes) -> dict[Var, str]:
    return {lanes.var: f"({lanes.var.name} + lane)"} if lanes.var else {}


def _each_lane(dtype: str, lanes: Lanes, element: str) -> str:
    return f"FM_EACH_LANE({dtype}, {lanes.count or 'FM_LANES'}, {element})"
