"""The baseline for learned rules: store a value that is broadcast, or that is reused and costly.

Costly is what Inductor's own list leaves out: erf, sin, cos and an indirect load. It reads any pointwise
op of ATen's, and so reaches values that no site holds.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from rule_export.exporters.standalone.fx_sites import aten_name, example_of, extents_of, role_of
from rule_export.exporters.standalone.inductor_hooks import storing

_GATHERS = ("embedding", "index", "_unsafe_index", "gather")
_COSTLY = ("erf", "sin", "cos", *_GATHERS)


def options() -> dict[str, Any]:
    return storing(values_to_store, hashlib.sha256(Path(__file__).read_bytes()).hexdigest())


def values_to_store(graph: Any) -> Iterator[Any]:
    costly = set()
    for node in graph.nodes:
        is_inlined = _is_inlined(node)
        is_costly = aten_name(node) in _COSTLY or any(each in costly for each in node.all_input_nodes)
        if is_inlined and (_is_broadcast(node) or (is_costly and len(list(_readers(node))) > 1)):
            yield node
        elif is_costly and (is_inlined or role_of(node) == "view"):
            costly.add(node)


def _is_inlined(node: Any) -> bool:
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    is_known = is_pointwise or aten_name(node) in ("convert_element_type", *_GATHERS)
    return is_known and isinstance(example_of(node), torch.Tensor)


def _readers(node: Any) -> Iterator[Any]:
    for user in node.users:
        yield from _readers(user) if role_of(user) == "view" else [user]


def _is_broadcast(node: Any) -> bool:
    views = [user for user in node.users if role_of(user) == "view"]
    readers = (*views, *filter(_is_inlined, node.users))
    size = math.prod(extents_of(node))
    return any(math.prod(extents_of(user)) > size for user in readers) or any(map(_is_broadcast, views))
