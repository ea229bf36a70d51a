"""The source of features, for those who compute them in another language."""

from __future__ import annotations

import ast
import textwrap
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from featurize import features as feature_table
from opgraph.ops import kinds

_FOLDER = Path(feature_table.__file__).parent


def definitions_of(features: Iterable[str]) -> tuple[dict[str, str], dict[str, list[str]]]:
    """Each feature's function, and by name the lines of the definitions that those mention in turn."""
    formulas = {name: text for name in features if (text := _formula(feature_table.FEATURES[name].function))}
    known, terms = _terms(), dict[str, str]()
    pending = list(formulas.values())
    for text in pending:
        words = {getattr(node, "id", getattr(node, "attr", "")) for node in ast.walk(ast.parse(text))}
        for name in sorted(known.keys() - terms.keys()):
            if name.rpartition(".")[2] in words:
                terms[name] = known[name]
                pending.append(known[name])
    return formulas, {name: terms[name].splitlines() for name in sorted(terms)}


def _formula(function: Callable[..., Any]) -> str:
    """A function that a table's row makes is preceded by the values that it closes over."""
    code = getattr(function, "__code__", None)
    if code is None or Path(code.co_filename).parent != _FOLDER:
        return ""
    text = Path(code.co_filename).read_text(encoding="utf-8")
    kind = ast.Lambda if code.co_name == "<lambda>" else ast.FunctionDef
    line, column = max((at or 0, start or 0) for at, _, start, _ in code.co_positions())
    around = [
        node
        for node in ast.walk(_parsed(text))
        if isinstance(node, kind)
        and (node.lineno, node.col_offset) <= (line, column) <= (node.end_lineno, node.end_col_offset)
        and node.lineno == code.co_firstlineno
    ]
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    closed = (f"{name} = {_formula(c.cell_contents) or repr(c.cell_contents)}" for name, c in cells)
    return "\n".join([*closed, ast.unparse(around[0])]) if around else ""


@cache
def _parsed(text: str) -> ast.Module:
    return ast.parse(text)


def _terms() -> dict[str, str]:
    terms = {}
    for path in [*sorted(_FOLDER.glob("*.py")), Path(kinds.__file__)]:
        if path != Path(feature_table.__file__):
            text = path.read_text(encoding="utf-8")
            for name, node in _named(_parsed(text).body):
                terms[f"{path.stem}.{name}"] = textwrap.dedent(
                    ast.get_source_segment(text, node, padded=True) or ""
                )
    return terms


def _named(statements: list[ast.stmt]) -> Iterator[tuple[str, ast.stmt]]:
    """`Analysis` goes member by member, since a feature uses few of them."""
    for node in statements:
        if isinstance(node, ast.ClassDef) and node.name == "Analysis":
            yield from ((f"{node.name}.{name}", member) for name, member in _named(node.body))
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name, node
        elif isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
            yield node.targets[0].id, node
