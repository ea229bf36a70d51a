"""Writes rules and their fixed patterns as a Python module for onnxscript or TVM."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from rule_export.exporters.patterns.bundle_source import bundle
from rule_export.exporters.patterns.form_patterns import Formed, sightings, written_name
from rule_export.language.ast import ANYTHING, CONSTANT, OMITTED, Evidence, OpPattern, Rule
from rule_export.language.printer import format_pattern

_WIDTH = 110
_PLACEHOLDERS = {ANYTHING: "anything", CONSTANT: "const", OMITTED: "None"}

_CONTENTS = """
In order below: the functions to call; the patterns; `LIBRARY`, the rules with their guards and priorities;
`ORDER`, each target's patterns in the order in which they take ops; and support code, which needs no review.
A match is fused only if the rules, asked about its shapes and types, make one kernel of its ops.
`dims` gives the sizes at which symbolic dimensions are judged. Written by `fusemine export`.
"""


@dataclass(frozen=True)
class Frame:
    """What a compiler's module holds beside the rules."""

    title: str
    functions: str
    module: str
    names: tuple[str, ...]
    """What `functions` uses of that module."""
    ending: str


ONNXSCRIPT = Frame(
    """Fusion rules for onnxscript. Needs onnxscript, with the onnx and NumPy that come with it.

`rewrite(model)` turns each match into a call of a function in the domain `fusemine`. The function holds
the match's own nodes, so the model still runs anywhere, and a backend may give it a kernel.
""",
    '''def rewrite(model, target=TARGET, dims=None):
    """An onnx_ir.Model is changed in place and returned. For an onnx.ModelProto the result is one too."""
    return _onnxscript_rewrite_rules.rewritten(model, rewrite_rules(target, dims))


def rewrite_rules(target=TARGET, dims=None):
    """A RewriteRule for each pattern, to be applied in one RewriteRuleSet. `RULES` holds the default."""
    return _onnxscript_rewrite_rules.rewrite_rules(LIBRARY, ORDER, target, dims)
''',
    "rule_export.exporters.onnxscript.rewrite_rules",
    ("rewritten", "rewrite_rules"),
    "RULES = rewrite_rules()",
)

TVM = Frame(
    """Fusion patterns for Apache TVM's Relax. Needs TVM, with the NumPy that comes with it.

`relax.transform.FuseOpsByPattern(PATTERNS)(module)` turns each match into a composite function.
""",
    '''def patterns(target=TARGET, dims=None, prefix="fusemine"):
    """A FusionPattern for each pattern, named `prefix.name`. `PATTERNS` holds the default."""
    return _tvm_pattern_table.pattern_table(LIBRARY, ORDER, target, dims, prefix)
''',
    "rule_export.exporters.tvm.pattern_table",
    ("pattern_table",),
    "PATTERNS = patterns()",
)


def format_module(frame: Frame, rules: Sequence[Rule], formed: Mapping[str, Formed]) -> str:
    """`formed` is by target, the default first. Names reach the text only as string literals."""
    order = {target: [_Code(f"{f.name}_pattern") for f in each.patterns] for target, each in formed.items()}
    blocks = [
        f'"""{frame.title}{_CONTENTS}"""\n\nfrom __future__ import annotations\n\nfrom math import inf\n\n'
        f"TARGET = {_literal(next(iter(formed)))}",
        frame.functions,
        _heading("Patterns. Commutative operands match in any order, and views may lie between the ops."),
        *_pattern_functions(rules, formed),
        _heading("Rules. A guard holds if all its conditions do; sizes are in bytes."),
        f"LIBRARY = {_table([_entry(rule) for rule in rules], 0)}\n\nORDER = {_table(order, 0)}",
        _heading(
            "Support code: reads graphs, computes the features that guards name, and applies the rules."
        ),
        _support(frame.module, frame.names),
        f"anything, const = _patterns_read_tables.anything, _patterns_read_tables.const\n{frame.ending}",
    ]
    return "\n\n\n".join(block.strip("\n") for block in blocks) + "\n"


@dataclass(frozen=True)
class _Code:
    text: str


@cache
def _support(module: str, names: tuple[str, ...]) -> str:
    return bundle({module: names, "rule_export.exporters.patterns.read_tables": ("anything", "const")})


def _heading(text: str) -> str:
    return f"# {'-' * (_WIDTH - 2)}\n# {text}"


def _pattern_functions(rules: Sequence[Rule], formed: Mapping[str, Formed]) -> Iterator[str]:
    patterns = {written_name(rule): rule.pattern for rule in rules if isinstance(rule.pattern, OpPattern)}
    patterns |= {fixed.name: fixed.pattern for each in formed.values() for fixed in each.patterns}
    seen = {target: sightings(each) for target, each in formed.items()}
    for name, pattern in patterns.items():
        remarks = []
        for target, (counts, fusers) in ((t, own[name]) for t, own in seen.items() if name in own):
            names = ", ".join(_literal(rule.name) for rule in fusers.values())
            models = ", ".join(f"{count} in {_literal(model)}" for model, count in counts.items())
            remarks += textwrap.wrap(f"For {target}, by {names}: {models}.", _WIDTH - 6)
        yield _function(name, pattern, remarks)


def _function(name: str, pattern: OpPattern, remarks: Sequence[str]) -> str:
    steps = pattern.steps
    read = dict.fromkeys(x for step in steps for x in step.operands if isinstance(x, str))
    made = [result for step in steps for result in step.results]
    inputs = [x for x in read if x not in made and x not in _PLACEHOLDERS]
    names = {x: f"x{at}" for at, x in enumerate(inputs)} | {x: f"t{at}" for at, x in enumerate(made)}
    names |= _PLACEHOLDERS
    lines = [f"# {remark}" for remark in remarks]
    for step in steps:
        arguments = [names[x] if isinstance(x, str) else _literal(x) for x in step.operands]
        arguments += [f"{key}={_literal(value)}" for key, value in step.attrs]
        arguments += [f"_outputs={len(step.results)}"] * (len(step.results) > 1)
        lines.append(f"{', '.join(names[x] for x in step.results)} = op.{step.op}({', '.join(arguments)})")
    lines.append(f"return {', '.join(names[x] for x in made if x not in read)}")
    head = f"def {name}_pattern({', '.join(['op', *(names[x] for x in inputs)])}):"
    return "\n    ".join([head, *lines])


def _entry(rule: Rule) -> dict[str, Any]:
    is_ops = isinstance(rule.pattern, OpPattern)
    entry = {
        "name": rule.name,
        "id": rule.id,
        "target": rule.target,
        "pattern": _Code(f"{written_name(rule)}_pattern") if is_ops else format_pattern(rule.pattern),
        "guard": [(c.feature, c.comparison, c.value) for c in rule.guard],
        "rewrite": rule.rewrite,
        "priority": rule.priority,
    }
    return entry | ({"evidence": _evidence(rule.evidence)} if rule.evidence else {})


def _evidence(evidence: Evidence) -> dict[str, Any]:
    given = {key: value for key, value in vars(evidence).items() if value != getattr(Evidence(), key)}
    return given | {"ranges": [(r.feature, r.low, r.high, r.weight) for r in evidence.ranges]}


def _table(value: Any, depth: int) -> str:
    """Dicts and long lists get a line for each item."""
    if isinstance(value, dict) and value:
        items, ends = [f"{_literal(key)}: {_table(item, depth + 1)}" for key, item in value.items()], "{}"
    elif isinstance(value, list) and (len(value) > 1 or any(isinstance(item, dict) for item in value)):
        items, ends = [_table(item, depth + 1) for item in value], "[]"
    else:
        return _literal(value)
    indent = "    " * depth
    return "\n".join([ends[0], *(f"{indent}    {item}," for item in items), f"{indent}{ends[1]}"])


def _literal(value: Any) -> str:
    if isinstance(value, _Code):
        return value.text
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, tuple):
        return f"({', '.join(map(_literal, value))}{',' * (len(value) == 1)})"
    if isinstance(value, str):
        return '"' + value.encode("unicode_escape").decode("ascii").replace('"', '\\"') + '"'
    number = float(value)
    is_whole = math.isfinite(number) and number.is_integer() and abs(number) < 2**53
    return str(int(number)) if is_whole and str(number) != "-0.0" else repr(number)
