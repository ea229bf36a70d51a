"""Copies the source that some names need into one text, so that an export runs without fusemine.

Guards are then computed by the very code that they were learned with, whatever features there are.
Each module becomes a function that returns its names, so no name has to change.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib.util import find_spec
from pathlib import Path

PACKAGES = ("hostutil", "opgraph", "featurize", "rule_export")

_PRELUDE = '''def _section(define):
    """Runs a section of the support code, and gives its names."""
    import sys
    import types

    # Dataclasses look their module up, and one that is loaded from a path may not be listed.
    unlisted = __name__ not in sys.modules
    sys.modules.setdefault(__name__, types.ModuleType(__name__))
    try:
        return types.SimpleNamespace(**define())
    finally:
        if unlisted:
            del sys.modules[__name__]
'''
_INDENT = "    "

_Import = ast.Import | ast.ImportFrom


@dataclass
class _Module:
    name: str
    lines: list[str]
    tree: ast.Module
    imports: dict[str, tuple[_Import, ast.alias]] = field(default_factory=dict)
    statements: list[tuple[ast.stmt, range]] = field(default_factory=list)
    """All but the imports. Each has the lines of the comments before it and the docstring after it."""
    needed: set[str] = field(default_factory=set)
    kept: set[ast.stmt] = field(default_factory=set)
    sources: set[str] = field(default_factory=set)
    """The modules that what is kept imports from."""


def section_name(module: str) -> str:
    return "_" + "_".join(module.split(".")[-2:])


def is_bundled(module: str) -> bool:
    return module.partition(".")[0] in PACKAGES


def bundle(roots: Mapping[str, Iterable[str]]) -> str:
    """Source that defines `section_name(module)` for each module, with at least the names given for it."""
    shaker = _Shaker()
    for module, names in roots.items():
        for name in names:
            shaker.need(module, name)
    order: dict[str, None] = {}
    entered: set[str] = set()

    def visit(name: str) -> None:
        if name not in entered:
            entered.add(name)
            for source in sorted(shaker.module(name).sources):
                visit(source)
            order[name] = None

    for module in roots:
        visit(module)
    return "\n\n".join([_PRELUDE, *(_section(shaker.module(name)) for name in order)])


class _Shaker:
    """Finds the top-level statements that names depend on."""

    def __init__(self) -> None:
        self._modules: dict[str, _Module] = {}

    def module(self, name: str) -> _Module:
        if name not in self._modules:
            self._modules[name] = _read(name)
        return self._modules[name]

    def need(self, module_name: str, name: str) -> None:
        module = self.module(module_name)
        if name in module.needed:
            return
        module.needed.add(name)
        if name in module.imports:
            self._need_imported(module, *module.imports[name])
        for statement, _ in module.statements:
            # One that defines nothing, such as a loop that fills a table, goes with what it mentions.
            names = _defined(statement) or set(_mentioned(statement)) - module.imports.keys()
            if name in names and statement not in module.kept:
                module.kept.add(statement)
                self._need_all_of(module, statement)

    def _need_all_of(self, module: _Module, statement: ast.stmt) -> None:
        for name in _mentioned(statement):
            self.need(module.name, name)
        for node in ast.walk(statement):
            if isinstance(node, _Import):
                for alias in node.names:
                    self._need_imported(module, node, alias)
            elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
                origin = module.imports.get(node.value.id)
                if origin and (submodule := _submodule(*origin)):
                    self.need(submodule, node.attr)

    def _need_imported(self, module: _Module, statement: _Import, alias: ast.alias) -> None:
        if submodule := _submodule(statement, alias):
            module.sources.add(submodule)
        elif source := _own_source(statement):
            module.sources.add(source)
            self.need(source, alias.name)


def _read(name: str) -> _Module:
    spec = find_spec(name)
    assert spec and spec.origin
    text = Path(spec.origin).read_text(encoding="utf-8")
    module, start = _Module(name, text.split("\n"), ast.parse(text)), 0
    for statement in module.tree.body:
        end = statement.end_lineno or statement.lineno
        if isinstance(statement, _Import):
            module.imports |= {_bound(alias): (statement, alias) for alias in statement.names}
        elif not _is_docstring(statement):
            module.statements.append((statement, range(start, end)))
        elif module.statements:
            described, lines = module.statements.pop()
            module.statements.append((described, range(lines.start, end)))
        start = end
    return module


def _section(module: _Module) -> str:
    imports = [
        _import_line(statement, alias)
        for name, (statement, alias) in module.imports.items()
        if name in module.needed and getattr(statement, "module", "") != "__future__"
    ]
    title = [module.lines[at] for at in _lines_of(module.tree.body[0]) if ast.get_docstring(module.tree)]
    head = [f"{_INDENT}{line}".rstrip() for line in (*title, *imports)]
    body = [
        line
        for kept, lines in module.statements
        if kept in module.kept
        for line in _text(module, kept, lines)
    ]
    lines = [
        "@_section",
        f"def {section_name(module.name)}():",
        *head,
        *body,
        "",
        f"{_INDENT}return locals()",
    ]
    return "\n".join(lines).replace("\n\n\n", "\n\n") + "\n"


def _text(module: _Module, statement: ast.stmt, span: range) -> Iterator[str]:
    lines = {at: f"{_INDENT}{module.lines[at]}".rstrip() for at in span}
    docstrings = {node.value for node in ast.walk(statement) if isinstance(node, ast.Expr)}
    for node in ast.walk(statement):
        if isinstance(node, ast.ImportFrom) and _own_source(node):
            first, *rest = _lines_of(node)
            bindings = "; ".join(_import_line(node, alias) for alias in node.names)
            lines |= dict.fromkeys(rest, "") | {first: f"{_INDENT}{' ' * node.col_offset}{bindings}"}
        elif isinstance(node, ast.Constant | ast.JoinedStr) and node not in docstrings:
            first, *rest = _lines_of(node)
            if '"""' in module.lines[first] or "'''" in module.lines[first]:
                lines |= {at: module.lines[at] for at in rest}
    return (line for line in lines.values() if not line.lstrip().startswith("# fmt:"))


def _import_line(statement: _Import, alias: ast.alias) -> str:
    if submodule := _submodule(statement, alias):
        return f"{_bound(alias)} = {section_name(submodule)}"
    if source := _own_source(statement):
        return f"{_bound(alias)} = {section_name(source)}.{alias.name}"
    origin = f"from {statement.module} " if isinstance(statement, ast.ImportFrom) else ""
    return f"{origin}import {ast.unparse(alias)}"


def _own_source(statement: _Import) -> str:
    source = statement.module or "" if isinstance(statement, ast.ImportFrom) else ""
    return source if is_bundled(source) else ""


def _submodule(statement: _Import, alias: ast.alias) -> str:
    """The module that `from package import module` names, or "" for any other import."""
    source = _own_source(statement)
    return f"{source}.{alias.name}" if source and _holds_module(source, alias.name) else ""


@cache
def _holds_module(source: str, name: str) -> bool:
    package = find_spec(source)
    return bool(package and package.submodule_search_locations and find_spec(f"{source}.{name}"))


def _bound(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def _defined(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    targets = getattr(statement, "targets", None) or [getattr(statement, "target", None)]
    if not isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign):
        return set()
    return {name for target in targets if target for name in _mentioned(target)}


def _mentioned(tree: ast.AST) -> list[str]:
    return [node.id for node in ast.walk(tree) if isinstance(node, ast.Name)]


def _is_docstring(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def _lines_of(node: ast.stmt | ast.expr) -> range:
    return range(node.lineno - 1, node.end_lineno or node.lineno)
