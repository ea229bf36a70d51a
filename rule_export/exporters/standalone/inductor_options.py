"""The entry point of a module for Inductor."""

# fmt: off
from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from torch.fx import Graph, Node

from rule_export.exporters.standalone.features import Merge
from rule_export.exporters.standalone.fx_reader import SiteReader, channels_last_in
from rule_export.exporters.standalone.fx_sites import example_of, sites_in
from rule_export.exporters.standalone.graph import class_of
from rule_export.exporters.standalone.inductor_hooks import storing
from rule_export.exporters.standalone.library import LIBRARY, UNREVIEWED, Rule

SOURCE_DIGEST = hashlib.sha256(__spec__.loader.get_data(__file__)).hexdigest()  # type: ignore[union-attr]


def values_to_store(rules: Sequence[Rule], graph: Graph) -> Iterator[Node]:
    channels_last = channels_last_in(graph)
    for site in sites_in(graph):
        value = site.producer[-1]
        own = [rule for rule in rules if rule.target == f"inductor_{example_of(value).device.type}"]
        if own and (parts := SiteReader(site, channels_last).parts):
            m, (first, second) = Merge(parts), map(class_of, parts)
            patterns = [f"{a} -> {b}" for a in (first, "any") for b in (second, "any")]
            if any(rule.pattern in patterns and rule.guard(m) for rule in own):
                yield value


def options(rules: Sequence[Rule] | None = None) -> dict[str, Any]:
    """For `torch.compile(model, options=options())`. `rules` may be some of those above."""
    rules = [*LIBRARY, *UNREVIEWED] if rules is None else list(rules)
    return storing(partial(values_to_store, rules), " ".join([SOURCE_DIGEST, *(rule.id for rule in rules)]))
