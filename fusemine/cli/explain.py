"""`explain`: what `apply` would fuse, what it would not, and why."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fusemine.api.dims import parse_dims
from fusemine.cli import options
from fusemine.cli.apply import FuseAll, NoStarter, Raw, RulesFile, choose_rules
from fusemine.terminal import console
from fusemine.workspace.workspace import Workspace
from hostutil.errors import FusemineError

if TYPE_CHECKING:
    from pathlib import Path

    import onnx_ir as ir

    from opgraph.graph import Graph
    from rule_export.planner.plan import PlannedGroup, Refusal

_Entry = dict[str, Any]
_ROWS = 20


def explain(
    workspace: Workspace,
    model: options.Model,
    rules: RulesFile = None,
    no_starter: NoStarter = False,
    fuse_all: FuseAll = False,
    raw: Raw = False,
    dim: options.Dims = None,
    every_row: Annotated[
        bool, typer.Option("--all", help=f"Show more than {_ROWS} rows of a table.")
    ] = False,
) -> dict[str, Any]:
    """Say what `apply` would fuse, what it would not, and why. Needs no weights."""
    from fusemine.api.plan import plan_for
    from opgraph.files.read_model import read_model
    from opgraph.onnx_io.importer import import_decomposed
    from ort_backend.sessions import nchwc_block

    dims = parse_dims(dim)
    chosen, description = choose_rules(workspace, rules, no_starter, fuse_all)
    source = read_model(model) if raw else _optimised(model, workspace)
    imported = import_decomposed(source, dims, symbolic=True, nchwc_block=nchwc_block())
    for note in console.size_notes(dims, imported.dims, imported.defaulted):
        console.note(note)
    graph = imported.graph
    plan = plan_for(graph, chosen)
    result = {
        "groups": [_group(graph, group) for group in plan.groups],
        "refused": [_refusal(graph, each) for each in plan.refusals if each.kind != "uncovered"],
        "uncovered": [_refusal(graph, each) for each in plan.refusals if each.kind == "uncovered"],
        "opaque": [
            {"op": node.op, "at": next(filter(None, node.outputs), ""), "reason": node.opaque}
            for node in graph.nodes
            if node.opaque
        ],
    }
    _report(result, None if every_row else _ROWS)
    return {"rules": description, **result}


def _optimised(model: Path, workspace: Workspace) -> ir.Model:
    """As written if ONNX Runtime cannot load it, as with a custom op: what could fuse is still of use."""
    from opgraph.files.read_model import read_model
    from ort_backend.load.optimize_cache import optimised_structure

    with workspace.cache() as cache_dir:
        try:
            return read_model(optimised_structure(model, cache_dir))
        except FusemineError as error:
            written = read_model(model)
            console.note(
                f"{error}\nSo `apply` refuses this model, and it is explained as written, as by --raw."
            )
            return written


def _group(graph: Graph, group: PlannedGroup) -> _Entry:
    from opgraph.fusion.families import family_of

    return _place(graph, group.nodes) | {
        "family": family_of(graph, group.nodes),
        "rewrite": group.rewrite,
        "ops": [graph.nodes[at].op for at in group.nodes],
        "rules": [rule.name for rule in group.rules],
        "gain_us": group.gain_us if any(rule.evidence for rule in group.rules) else None,
    }


def _refusal(graph: Graph, refusal: Refusal) -> _Entry:
    from rule_export.language.printer import format_pattern

    return _place(graph, refusal.parts[-1]) | {
        "pattern": format_pattern(refusal.pattern) if refusal.pattern else None,
        "parts": [[graph.nodes[at].op for at in part] for part in refusal.parts],
        "kind": refusal.kind,
        "rule": refusal.rule.name if refusal.rule else None,
        "reason": refusal.reason,
        "bytes_saved": refusal.bytes_saved,
    }


def _place(graph: Graph, nodes: Sequence[int]) -> _Entry:
    value = next(filter(None, graph.nodes[nodes[-1]].outputs), "")
    return {"at": value, "body": graph.nodes[nodes[-1]].body or None, "type": str(graph.types.get(value, ""))}


def _report(result: dict[str, list[_Entry]], limit: int | None) -> None:
    groups = sorted(result["groups"], key=lambda entry: -(entry["gain_us"] or 0))
    gain_us = sum(entry["gain_us"] or 0 for entry in groups)
    expected = f", with an expected gain of {gain_us:,.0f} us a run" if gain_us else ""
    _table(
        f"Fused: {console.count(len(groups), 'group')}{expected}",
        ["family", "ops", "type", "rules", ">gain each"],
        [
            ((_family(e), _ops(e["ops"]), e["type"], ", ".join(e["rules"]), _gain(e["gain_us"])), e["at"])
            for e in groups
        ],
        limit,
    )
    _table(
        f"Refused: {console.count(len(result['refused']), 'merge')}",
        ["pattern", "parts", "type", "refused by", "rule", "why"],
        [
            ((e["pattern"] or "-", _parts(e), e["type"], e["kind"], e["rule"] or "-", e["reason"]), e["at"])
            for e in result["refused"]
        ],
        limit,
    )
    _table(
        f"No rule covers {console.count(len(result['uncovered']), 'place')}, costliest first",
        ["pattern", "parts", "type", ">bytes to save each"],
        [
            ((e["pattern"] or "-", _parts(e), e["type"], f"{e['bytes_saved']:,}"), e["at"])
            for e in result["uncovered"]
        ],
        limit,
    )
    _table(
        f"Left to ONNX Runtime whatever the rules: {console.count(len(result['opaque']), 'op')}",
        ["op", "why"],
        [((e["op"], e["reason"]), e["at"]) for e in result["opaque"]],
        limit,
    )


def _table(
    title: str, columns: list[str], rows: list[tuple[tuple[str, ...], str]], limit: int | None
) -> None:
    """Rows are cells and a place. A model repeats its layers, so equal cells share a line."""
    console.say(f"\n{title}.")
    counts, first = Counter(cells for cells, _ in rows), dict(reversed(rows))
    if counts:
        lines = [(count, *cells, first[cells]) for cells, count in counts.items()]
        console.table([">count", *columns, "first at"], lines[:limit])
    if limit and len(counts) > limit:
        console.say(f"... and {len(counts) - limit} more; --all shows them.")


def _ops(ops: Iterable[str]) -> str:
    return " ".join(op if count == 1 else f"{op}*{count}" for op, count in Counter(ops).items())


def _parts(entry: _Entry) -> str:
    """Many equal siblings are given once, with their number."""
    runs = ((ops, len(list(run))) for ops, run in groupby(map(_ops, entry["parts"])))
    return " | ".join(f"{count} x ({ops})" if count > 2 else " | ".join([ops] * count) for ops, count in runs)


def _family(entry: _Entry) -> str:
    return f"{entry['family']}{', folded' if entry['rewrite'] == 'fold' else ''}"


def _gain(gain_us: float | None) -> str:
    return "-" if gain_us is None else f"{gain_us:,.1f} us"
