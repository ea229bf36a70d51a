"""An explanation as one page that needs no network. Its data is JSON, which the page sets only as text."""

from __future__ import annotations

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from fusemine.explain.explanation import Explanation, Kernel
from fusemine.explain.layout import COLUMNS, grid_places
from fusemine.explain.terminal import headline
from fusemine.terminal.console import printable
from gpu_profiler.backends.kernel_body import body_of
from gpu_profiler.backends.registry import backend_of
from kernelgen.ir.loop_nest import Unsupported
from opgraph.fusion.group import Group, cut
from rule_export.language.ast import Rule
from rule_export.language.printer import format_rule

_DATA = "{/* data */}"
_MOST_EDGES_IN = 16
"""A Concat of thousands would hide all else."""


def html_page(explanation: Explanation, title: str, rules: str) -> str:
    graph, kernels = explanation.graph, explanation.kernels
    place_of = {at: place for place, kernel in enumerate(kernels) for at in kernel.nodes}
    producers = [
        sorted({place_of[p] for at in kernel.nodes for p in graph.predecessors[at]} - {place})
        for place, kernel in enumerate(kernels)
    ]
    bodies: dict[Group, int] = {}
    used: dict[Rule, int] = {}

    def entry(kernel: Kernel, place: tuple[int, int], reads: list[int]) -> dict[str, Any]:
        own: dict[str, Any] = {
            "ops": printable(kernel.ops),
            "type": kernel.type,
            "share": round(kernel.share, 7),
            "nodes": [printable(graph.nodes[at].name or graph.nodes[at].outputs[0]) for at in kernel.nodes],
            "place": place,
            "reads": reads[-_MOST_EDGES_IN:],
        }
        if reason := kernel.reason:
            own |= {
                "why": printable(f"{reason.kind}: {reason.text}"),
                "next": explanation.command(reason.step),
            }
        if group := kernel.group:
            own["rules"] = [used.setdefault(rule, len(used)) for rule in group.rules]
            if group.rewrite != "fold":
                own["body"] = bodies.setdefault(cut(graph, group.nodes).group, len(bodies))
        return own

    data = {
        "title": printable(title),
        "summary": [headline(explanation), explanation.times.basis, f"Rules: {printable(rules)}."],
        "total_ms": explanation.time_ms(1),
        "columns": COLUMNS,
        "kernels": list(map(entry, kernels, grid_places(producers), producers)),
        "tables": {
            name: [[place_of[kernel.nodes[0]] for kernel in row.kernels] for row in rows]
            for name, rows in explanation.tables.items()
        },
        "rules": [format_rule(replace(rule, evidence=None)) for rule in used],
        "bodies": [_body(group, explanation.target) for group in bodies],
    }
    # Without "<" no name can end the script.
    text = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    return Path(__file__).with_name("page.html").read_text(encoding="utf-8").replace(_DATA, text)


def _body(group: Group, target: str) -> str:
    try:
        return body_of(backend_of(target).source(group), group)
    except Unsupported as error:
        return f"// No kernel can be generated: {error}"
