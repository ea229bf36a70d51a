"""Has Inductor store chosen values, through the passes that its options take. Nothing is patched."""

# fmt: off
from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.codegen.cpp import OuterLoopFusedSchedulerNode
from torch._inductor.custom_graph_pass import CustomGraphPass, CustomSchedulerPass
from torch._inductor.virtualized import V
from torch.fx import Graph, Node


def stored(value: Any) -> Any:
    """Runs as Inductor lowers the graph. Unlike `inductor_realize_to_strides`, it leaves the layout open."""
    box: Any = getattr(value, "data", None)
    is_inlined = isinstance(box, ir.StorageBox) and isinstance(box.data, ir.Pointwise)
    if is_inlined and not box.should_realize_on_reuse(len(V.graph.current_node.users)):
        value.realize()
    return value


class StoreValues(CustomGraphPass):  # type: ignore[misc]
    def __init__(self, choose: Callable[[Graph], Iterable[Node]], key: str) -> None:
        self.choose, self.key = choose, key
        stored._inductor_lowering_function = True  # type: ignore[attr-defined]

    def __call__(self, graph: Graph) -> None:
        for value in list(self.choose(graph)):
            with graph.inserting_after(value):
                store = graph.call_function(stored, (value,))
            store.meta.update(value.meta)
            value.replace_all_uses_with(store, lambda user, store=store: user is not store)

    def uuid(self) -> str:
        return self.key


class SplitTiledLoops(CustomSchedulerPass):  # type: ignore[misc]
    """Loop nests that share their outer loops keep a row in a local buffer. If Inductor then tiles those
    loops, all rows of a tile land in that one row, and the results are silently wrong. A store can bring
    that about. One nest that only steps through neighbours prevents it, so any others are parted again.
    """

    def __call__(self, nodes: list[Any]) -> list[Any]:
        if not any(node.target is stored for node in V.graph.module.graph.nodes):
            return nodes
        return [part for node in nodes for part in (node.get_outer_nodes() if may_be_tiled(node) else [node])]

    def uuid(self) -> str:
        return "split tiled loops"


def may_be_tiled(node: Any) -> bool:
    def inner_steps(nest: Any) -> set[Any]:
        bodies = [each._body for each in nest.get_nodes()]
        return {(index.subs(last, last + 1) - index).expand() for body in bodies
                for last in list(body.var_ranges)[-1:] for index in body.indexing_exprs.values()}

    is_shared = isinstance(node, OuterLoopFusedSchedulerNode)
    return is_shared and not any(inner_steps(nest) - {0} == {1} for nest in node.get_outer_nodes())


def storing(choose: Callable[[Graph], Iterable[Node]], key: str) -> dict[str, Any]:
    """`key` enters Inductor's cache key, so it must change whenever `choose` does."""
    earlier, name = torch._inductor.config.post_grad_custom_post_pass, "post_grad_custom_post_pass"
    passes = list(earlier) if isinstance(earlier, list | tuple) else [earlier] * bool(earlier)
    own = StoreValues(choose, key)
    return {name: [*passes, own] if passes else own, "_post_fusion_custom_pass": SplitTiledLoops()}
