"""The formats that rules are exported in."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from featurize.features import FEATURES
from hostutil.atomic_files import write_atomically
from hostutil.errors import FusemineError
from opgraph.files.read_model import read_model
from opgraph.graph import Graph
from opgraph.onnx_io.importer import import_model
from opgraph.targets import DEFAULT_TARGET
from rule_export.exporters.json.writer import features_used, format_json
from rule_export.exporters.patterns import write_module
from rule_export.exporters.patterns.bundle_source import is_bundled
from rule_export.exporters.patterns.form_patterns import Formed, Former, form_for_onnxscript
from rule_export.exporters.tvm.form_patterns import form_for_tvm, rules_for_tvm
from rule_export.language.ast import OpPattern, Rule
from rule_export.language.printer import format_rules

Models = Iterable[tuple[Path, Mapping[str, int]]]
"""Model files, each with the sizes of its symbolic dimensions. Only formats with fixed patterns read them."""


@dataclass(frozen=True)
class Exported:
    text: str
    notes: tuple[str, ...] = ()
    """A sentence for each thing that the format could not express, and on how much of the gain remains."""
    formed: Mapping[str, Formed] | None = None
    """By target, the default first. None for a format that takes every rule as it is."""


@dataclass(frozen=True)
class Compiler:
    """A format that is a Python module of fixed patterns."""

    frame: write_module.Frame
    form: Former
    takes: Callable[[Sequence[Rule]], Sequence[Rule]]
    keeps_shape_arithmetic: bool
    """Whether the compiler sees the nodes that compute shapes, or their results."""


COMPILERS = {
    "onnxscript": Compiler(write_module.ONNXSCRIPT, form_for_onnxscript, list, keeps_shape_arithmetic=True),
    "tvm": Compiler(write_module.TVM, form_for_tvm, rules_for_tvm, keeps_shape_arithmetic=False),
}


def _as_module(compiler: Compiler, rules: Sequence[Rule], models: Models) -> Exported:
    notes = [
        f"Rule {rule.name!r} is left out: the feature {name} is defined outside fusemine."
        for rule in rules
        if (name := _foreign_feature(rule))
    ]
    rules = [rule for rule in rules if not _foreign_feature(rule)]
    graphs = read_graphs(models, compiler.keeps_shape_arithmetic, notes.append) if rules else {}
    counts = Counter(sorted(rule.target for rule in rules) or [DEFAULT_TARGET])
    formed = {target: compiler.form(rules, target, graphs) for target, _ in counts.most_common()}
    for target, each in formed.items() if rules else ():
        notes += [*each.limits, *_unseen(each, compiler.takes(rules), target), _gain_note(each, target)]
    if len(formed) > 1:
        default, other = formed
        notes.append(f"The module applies the {default} rules, unless it is given target={other!r}.")
    text = write_module.format_module(compiler.frame, compiler.takes(rules), formed)
    return Exported(text, tuple(dict.fromkeys(notes)), formed)


EXPORTERS: Mapping[str, Callable[[Sequence[Rule], Models], Exported]] = {
    "rules": lambda rules, models: Exported(format_rules(rules)),
    "json": lambda rules, models: Exported(format_json(rules)),
    **{name: partial(_as_module, compiler) for name, compiler in COMPILERS.items()},
}


def require_format(format_name: str) -> None:
    if format_name not in EXPORTERS:
        raise FusemineError(f"--format {format_name}: unknown; use one of {', '.join(EXPORTERS)}")


def export(
    rules: Sequence[Rule], format_name: str, path: Path, models: Models = (), sources: Sequence[Path] = ()
) -> Exported:
    """The file is no more readable than the `sources` of the rules."""
    require_format(format_name)
    if path.is_dir():
        raise FusemineError(f"{path}: is a folder; give the name of a file to write")
    exported = EXPORTERS[format_name](rules, models)
    try:
        write_atomically(path, exported.text, sources)
    except OSError as error:
        raise FusemineError(f"{path}: cannot write it: {error.strerror}; choose another path") from error
    return exported


def read_graphs(models: Models, symbolic: bool, warn: Callable[[str], None]) -> dict[str, Graph]:
    """By the file's stem, and a number where that repeats. No path is kept, so no export holds one."""
    graphs: dict[str, Graph] = {}
    for path, dims in models:
        name = path.stem if path.stem not in graphs else f"{path.stem} ({len(graphs) + 1})"
        try:
            graphs[name] = import_model(read_model(path), dims, symbolic=symbolic).graph
        except FusemineError as error:
            warn(f"No pattern comes from a model that cannot be read: {error}")
    return graphs


def _foreign_feature(rule: Rule) -> str:
    sources = {
        name: getattr(FEATURES[name].function, "func", FEATURES[name].function)
        for name in features_used(rule)
    }
    return next((name for name, source in sources.items() if not is_bundled(source.__module__)), "")


def _unseen(formed: Formed, rules: Sequence[Rule], target: str) -> list[str]:
    """The rules that are in the module, and yet may never fire for want of a pattern."""
    keys = {fixed.pattern.key for fixed in formed.written}
    fired = {rule.id for own in formed.matches.values() for match in own for rule in match.group.rules}
    idle = [
        repr(rule.name)
        for rule in rules
        if rule.target == target and rule.rewrite != "keep" and rule.id not in fired
        if not (isinstance(rule.pattern, OpPattern) and rule.pattern.key in keys)
    ]
    return [f"These rules formed no pattern on the mined models: {', '.join(idle)}."] if idle else []


def _gain_note(formed: Formed, target: str) -> str:
    own, models = len(formed.written), len(formed.planned)
    head = (
        f"Patterns for {target}: {own:,} that rules name, and {len(formed.patterns) - own:,} "
        f"that they formed on {models:,} mined model{'s' * (models != 1)}."
    )
    if not formed.ops_planned:
        return f"{head} The rules fuse nothing in those models, so how much gain remains is unknown."
    ops = f"{formed.ops_matched:,} of the {formed.ops_planned:,} ops that the rules fuse there"
    if formed.gain_kept is None:
        return f"{head} They hold {ops}. How much gain remains is unknown: the rules' evidence gives none."
    gain = f"{formed.gain_kept:.0%} of the gain (estimated from the rules' evidence, not measured)"
    return f"{head} They hold {ops}, and keep {gain}."
