"""Rewrites the manual's tables of commands, options, features and ops from the code.

Run `python -m docs.generate_tables`. A table lies between `<!-- generated:NAME -->` and `<!-- end -->`.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import typer.main

from featurize.features import FEATURES
from fusemine.__main__ import build_app
from opgraph.ops.table import OPS

PAGES = sorted(Path(__file__).parent.glob("*.md"))

_BLOCK = re.compile(r"(<!-- generated:(\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def with_current_tables(page: str) -> str:
    return _BLOCK.sub(lambda block: f"{block[1]}{_TABLES[block[2]]()}\n{block[3]}", page)


def _table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [" | ".join(cell.replace("|", r"\|") for cell in row) for row in (heading, *rows)]
    return "\n".join([f"| {lines[0]} |", "|---" * len(heading) + "|", *(f"| {line} |" for line in lines[1:])])


def _leaf_commands(group: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from _leaf_commands(command, f"{prefix}{name} ")
        else:
            yield prefix + name, command


def _all_commands() -> dict[str, Any]:
    return dict(_leaf_commands(typer.main.get_command(build_app())))


def _commands() -> str:
    rows = []
    for name, command in _all_commands().items():
        arguments = [
            each.metavar + "..." * (each.nargs < 0) if each.required else f"[{each.metavar}]"
            for each in command.params
            if each.param_type_name == "argument"
        ]
        rows.append((f"`{' '.join([name, *arguments])}`", command.help.partition("\n")[0]))
    return _table(("Command", "What it does"), rows)


def _options() -> str:
    commands = _all_commands()
    users = defaultdict(list)
    for name, command in commands.items():
        for option in command.params:
            if option.param_type_name == "option":
                users[_spelling(option), _meaning(option)].append(name)
    rows = [
        (f"`{spelling}`", "all" if len(names) == len(commands) else ", ".join(names), meaning)
        for (spelling, meaning), names in sorted(users.items(), key=lambda item: item[0][0].lstrip("-"))
    ]
    return _table(("Option", "Commands", "Meaning"), rows)


def _spelling(option: Any) -> str:
    return f"{', '.join(option.opts)} {option.metavar or ''}".strip()


def _meaning(option: Any) -> str:
    has_default = option.default is not None and option.default != "" and not option.is_flag
    return f"{option.help} Default: `{option.default}`." if has_default else str(option.help)


def _features() -> str:
    return "\n".join(f"- `{each.name}` ({each.unit}): {each.meaning}" for each in FEATURES.values())


def _ops() -> str:
    by_kind = defaultdict(list)
    for name, op in OPS.items():
        by_kind[op.kind].append(name)
    return _table(("Kind", "Ops"), [(kind, ", ".join(sorted(names))) for kind, names in by_kind.items()])


_TABLES = {"commands": _commands, "options": _options, "features": _features, "ops": _ops}

if __name__ == "__main__":
    for path in PAGES:
        path.write_text(with_current_tables(path.read_text()))
