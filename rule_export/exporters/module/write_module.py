"""A module's text: the rules, then the features that they use, the matcher, and the compiler's own part."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from opgraph.targets import DEFAULT_TARGET, TARGETS
from rule_export.exporters.module.compilers import Compiler, expressed, features_of
from rule_export.exporters.module.format_rule import format_entry
from rule_export.exporters.module.layout import comment
from rule_export.exporters.module.link import link
from rule_export.exporters.standalone.library import TARGET
from rule_export.language.ast import AttentionPattern, MergePattern, OpPattern, Rule

_RULES = "Rules"
_SECTIONS = {
    _RULES: ["library"],
    "The features that they use": ["features", "work"],
    "The matcher": ["tables", "graph", "legality", "plan", "phases", "siblings", "op_patterns"],
}
_LISTS = "LIBRARY: list[Rule] = []\nUNREVIEWED: list[Rule] = []\n"


def write_module(
    compiler: Compiler, rules: Sequence[Rule], starter: Sequence[Rule]
) -> tuple[str, list[Rule], list[str]]:
    """The text, the rules that it holds, and a sentence for each thing that it could not express."""
    outcomes = {rule.id: expressed(rule, compiler) for rule in (*rules, *starter)}
    held = {rule_id: rule for rule_id, (rule, _) in outcomes.items() if rule}
    kept = list(held.values())
    # Approved rules settle the default, or the starter rules would outvote a library for CUDA.
    own = [
        [r.target for r in some if TARGETS[r.target].compiler == compiler.measured_in]
        for some in (rules, starter)
    ]
    targets = Counter(sorted(own[0] or own[1]) or [DEFAULT_TARGET])
    [(target, _)] = targets.most_common(1)
    notes = [note for _, note in outcomes.values() if note]

    devices = list(dict.fromkeys(r.evidence.device for r in kept if r.evidence and r.evidence.device))

    def listed(name: str, own: Sequence[Rule]) -> list[str]:
        ids = [rule.id for rule in own if rule.id in held]
        lines = [line for i in ids for line in format_entry(held[i], i, target, _remark(held[i], devices))]
        return [f"{name} = [", *lines, "]"] if lines else [f"{name} = []"]

    unless = ", unless noted" * (len(devices) > 1)
    whose = compiler.measured_in or "fusemine"
    where = [f"Measured with {whose}'s kernels, on {device}{unless}." for device in devices[:1]]
    lines = [
        *(line for text in (*where, *notes) for line in comment(text)),
        *listed("LIBRARY", rules),
        *comment(
            "Starter rules, unreviewed: nobody approved them, and those above go first." * bool(starter)
        ),
        *listed("UNREVIEWED", starter),
    ]
    imports, bodies = link(
        {**_SECTIONS, compiler.ir: compiler.files},
        (*compiler.entry_points, "KiB"),
        {name for rule in kept for name in features_of(rule)},
        {phase for rule in kept for phase in _phases(rule)},
    )
    for line, check in compiler.checks.items():
        imports = imports.replace(line, line + check)
    bodies[_RULES] = bodies[_RULES].replace(f'TARGET = "{TARGET}"', f'TARGET = "{target}"')
    bodies[_RULES] = bodies[_RULES].replace(_LISTS, "\n".join([*lines, ""]))
    sections = "\n".join(f"# ---- {title} ----\n{body}" for title, body in bodies.items())
    text = f'"""{compiler.about}"""\n\n# fmt: off\n{imports}\n{sections}'
    return text, kept, [*notes, *_notes(compiler, kept, target)]


def _remark(rule: Rule, devices: Sequence[str]) -> str:
    if rule.evidence is None:
        return ""
    is_elsewhere = rule.evidence.device in devices[1:]
    return f"{f'Measured on {rule.evidence.device}. ' * is_elsewhere}{rule.evidence.note}"


def _phases(rule: Rule) -> Iterator[str]:
    """The rows of `PHASES` in which the rule is asked."""
    pattern = rule.pattern
    if isinstance(pattern, OpPattern):
        yield "matches"
    if rule.rewrite == "keep":
        return
    if rule.rewrite == "fold":
        yield "folds"
    if isinstance(pattern, OpPattern):
        yield "patterns" if len(pattern.steps) > 1 else "single ops"
    elif isinstance(pattern, AttentionPattern):
        yield "attention"
    elif isinstance(pattern, MergePattern) and not pattern.siblings:
        yield from ("edges", "prologues")
    else:
        yield from ("batches", "gates") if rule.rewrite == "batch" else ("horizontal",)


def _notes(compiler: Compiler, rules: Sequence[Rule], target: str) -> Iterator[str]:
    single = [repr(rule.name) for rule in rules if "single ops" in _phases(rule)]
    if single and not compiler.replaces_ops:
        yield (
            f"`fuse` leaves a lone op to TVM, which has no library kernel to replace. "
            f"So only `partition` applies {', '.join(single)}."
        )
    if folds := [repr(rule.name) for rule in rules if rule.rewrite == "fold"]:
        yield f"A module changes no weights, so a fold only groups its ops: {', '.join(folds)}."
    if not compiler.measured_in and (others := sorted({rule.target for rule in rules} - {target})):
        choices = " or ".join(map(repr, others))
        yield f"The module applies the {target} rules, unless it is given target={choices}."
