"""A draft becomes a stage: its work is sorted into passes, and its variables are named by their place."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from kernelgen.ir.indices import Index, Var
from kernelgen.ir.loop_nest import Access, Expr, Pass, Stage, Store, make, operands_first
from kernelgen.ir.substitute import substituted, substituted_access
from kernelgen.lower.assign_stages import Draft, Loops

_MOST_STREAMS = 8
"""Tensors that shared loops may stream at once. More would compete for the ways of one cache set."""


@dataclass
class _Bundle:
    draft: Draft
    stage: Stage
    parts: set[int]


def stages_of(parts: Iterable[list[Draft]]) -> tuple[Stage, ...]:
    """Independent parts share their loops only where that saves reading a whole input again."""
    bundles: list[_Bundle] = []
    readers: dict[tuple[Loops, bool, Access], _Bundle] = {}
    for part, draft in ((at, draft) for at, drafts in enumerate(parts) for draft in drafts):
        stage = stage_of(draft)
        keys = [(draft.rows, stage.reduces, access) for access in _streamed(stage)]
        for bundle in (readers[key] for key in keys if key in readers):
            if part not in bundle.parts and len(_buffers(stage) | _buffers(bundle.stage)) <= _MOST_STREAMS:
                bundle.draft = Draft(draft.rows, bundle.draft.stores + draft.stores)
                bundle.stage = stage_of(bundle.draft)
                bundle.parts.add(part)
                break
        else:
            bundles.append(bundle := _Bundle(draft, stage, {part}))
        readers |= dict.fromkeys(keys, bundle)
    return tuple(bundle.stage for bundle in bundles)


def _streamed(stage: Stage) -> list[Access]:
    """The loads that meet a new element at every turn. A product has a schedule of its own, and none."""
    if any(total.op == "dot" for one in stage.passes for total in one.totals):
        return []
    return [load for one in stage.passes for load in one.loads if load.vars == {*stage.rows, *one.loops}]


def _buffers(stage: Stage) -> set[str]:
    written = [store.access for one in stage.passes for store in one.stores]
    return {access.buffer for access in _streamed(stage) + written}


def stage_of(draft: Draft) -> Stage:
    rename = _Renamer(draft.rows)
    passes: defaultdict[tuple[int, Loops], tuple[list[Expr], list[Store]]]
    passes = defaultdict(lambda: ([], []))
    for total in dict.fromkeys(rename.expr(total, ()) for total in draft.totals):
        passes[total.depth - 1, total.detail][0].append(total)
    for loops, store in draft.stores:
        own, depth = numbered("j", loops), store.value.depth
        depth = min((d for d, other in passes if other == own and d >= depth), default=depth)
        passes[depth, own][1].append(
            Store(substituted_access(store.access, rename.values(loops)), rename.expr(store.value, loops))
        )
    order = sorted(passes, key=lambda key: key[0])
    return Stage(
        numbered("i", draft.rows),
        tuple(Pass(key[1], tuple(passes[key][0]), tuple(passes[key][1])) for key in order),
    )


def numbered(prefix: str, loops: Loops) -> Loops:
    return tuple(Var(f"{prefix}{at}", loop.extent) for at, loop in enumerate(loops))


class _Renamer:
    """Names variables by their place, so that equal work in two passes becomes one expression."""

    def __init__(self, rows: Loops) -> None:
        self._rows = rows
        self._done: defaultdict[Loops, dict[Expr, Expr]] = defaultdict(dict)

    def values(self, loops: Loops) -> dict[Var, Index]:
        names = map(Index.of, numbered("i", self._rows) + numbered("j", loops))
        return dict(zip(self._rows + loops, names, strict=True))

    def expr(self, root: Expr, loops: Loops) -> Expr:
        done = self._done[loops]
        for expr in operands_first([root], lambda expr: expr.is_total or not expr.depth or expr in done):
            if expr.is_total and expr not in done:
                body = self.expr(expr.args[0], expr.detail)
                done[expr] = make(expr.op, expr.kind, body, detail=numbered("j", expr.detail))
        return substituted(root, self.values(loops), done)
