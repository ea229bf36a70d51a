"""What another compiler does by default, and where a rule differs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection

from discovery.mining.mine import Mined
from gpu_profiler.backends.registry import compiler_backend
from opgraph.targets import TARGETS
from rule_export.language.ast import Rule

_NAMED_OPS = 6


def against_default(rule: Rule, hits: Collection[Mined]) -> str:
    """In sentences, or "" for our kernels. Only what the compiler fuses is mined, so each hit differs."""
    if not (backend := compiler_backend(rule.target)):
        return ""
    name = TARGETS[rule.target].compiler
    if not rule.overrules:
        return f"{backend.by_default} This rule asks for a fusion, so it changes nothing: only `keep` does."
    if not hits:
        return f"{backend.by_default} This rule stores the value instead, but in none of the mined models."
    places = sum(hit.frequency for hit in hits)
    models = len({origin.model for hit in hits for origin in hit.origins})
    producers: Counter[str] = Counter()
    for hit in hits:
        ops = dict.fromkeys(hit.sample.group.nodes[at].op for at in hit.sample.parts[0])
        producers[" ".join(list(ops)[-_NAMED_OPS:])] += hit.frequency
    return (
        f"{backend.by_default} This rule differs in {places:,} place{'s' * (places > 1)} of {models} mined "
        f"model{'s' * (models > 1)}: {name} inlines the value there, and the rule stores it. "
        f"Most often it is the result of {producers.most_common(1)[0][0]}."
    )
