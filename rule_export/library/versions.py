"""The library's versions: each is one file, with a record in comments above the library's text."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

from hostutil.errors import FusemineError
from hostutil.text_files import read_text
from opgraph.fusion.group import digest
from opgraph.limits import MAX_RULE_FILE_BYTES
from rule_export.language.ast import Rule
from rule_export.language.diagnostics import RuleError
from rule_export.library.edit_text import revoked_starters
from rule_export.lint.check import require_valid

FORMAT, _OLDEST_FORMAT = 3, 2
"""Format 2 has no `rejected`."""
APPROVE, REJECT, REVOKE, ROLLBACK, OUTSIDE = "approve", "reject", "revoke", "rollback", "outside"

_WORDS, _IDS = ("when", "who", "why", "run", "kind"), ("added", "removed", "changed", "rejected")
_FIELD = re.compile(rf"# (history|version|{'|'.join((*_WORDS, *_IDS))}): (.*)\n")
_FILE_NAME = re.compile(r"(\d+)(?:-([0-9a-f]+))?\.rules")


@dataclass(frozen=True)
class Version:
    number: int
    """Two branches of a repository may each give a version the same one."""
    text: str
    when: str
    who: str = ""
    why: str = ""
    run: str = ""
    """The ids of its rules' MLflow runs, with spaces between."""
    kind: str = ""
    added: tuple[str, ...] = ()
    removed: tuple[str, ...] = ()
    changed: tuple[str, ...] = ()
    """Rules that kept their id, and got another name, priority or evidence."""
    rejected: tuple[str, ...] = ()
    """Candidates that were turned down without having been in the library."""

    @property
    def name(self) -> str:
        """Tells versions of one number apart."""
        return f"{self.number}-{digest(self.text)[:6]}"

    @property
    def seconds(self) -> float:
        return datetime.fromisoformat(self.when).timestamp()

    @property
    def file_name(self) -> str:
        """No two branches give different files one name, so histories merge without a conflict."""
        return f"{self.number:06}-{digest(self.stored)[:8]}.rules"

    @property
    def stored(self) -> str:
        fields = {
            "history": FORMAT,
            "version": self.number,
            **{k: getattr(self, k) for k in (*_WORDS, *_IDS)},
        }
        return "".join(f"# {key}: {json.dumps(value)}\n" for key, value in fields.items()) + self.text

    def rules(self) -> list[Rule]:
        return require_valid(self.text, f"version {self.number}")

    def following(self, earlier: Iterable[Version]) -> Version:
        """With the rules in which it differs from the last of `earlier` that can be read."""
        try:
            after = {rule.id: rule for rule in self.rules()}
        except RuleError:
            return self
        before: dict[str, Rule] = {}
        revoked = revoked_starters(self.text)
        for version in reversed(list(earlier)):
            with suppress(RuleError):
                before = {rule.id: rule for rule in version.rules()}
                revoked -= revoked_starters(version.text)
                break
        return replace(
            self,
            added=tuple(sorted(after.keys() - before.keys())),
            removed=tuple(sorted((before.keys() | revoked) - after.keys())),
            changed=tuple(sorted(key for key in before.keys() & after.keys() if before[key] != after[key])),
        )


def read_history(files: Iterable[Path]) -> list[Version]:
    """Oldest first."""
    return sorted(map(read_version, files), key=lambda v: (v.number, v.seconds, v.stored))


def version_files(folder: Path) -> list[Path]:
    return [path for path in folder.glob("*.rules") if _FILE_NAME.fullmatch(path.name)]


def read_version(path: Path) -> Version:
    lines, text = _split_record(read_text(path, "a version of the library", 2 * MAX_RULE_FILE_BYTES))
    try:
        fields = {key: json.loads(value) for key, value in lines.items()}
        if (found := fields.get("history", 1)) > FORMAT:
            raise FusemineError(
                f"{path}: has format {found}, and this fusemine reads up to {FORMAT}; upgrade fusemine"
            )
        if fields and found < _OLDEST_FORMAT:
            raise FusemineError(
                f"{path}: has format {found}, from before the first release; move the history's folder away, "
                "and the library starts a new one with the rules that it has"
            )
        when, who, why, run, kind = (str(fields.get(key, "")) for key in _WORDS)
        ids = (tuple(map(str, fields.get(key, ()))) for key in _IDS)
        datetime.fromisoformat(when)
        return Version(int(fields["version"]), text, when, who, why, run, kind, *ids)
    except (ValueError, LookupError, TypeError, OverflowError) as error:
        raise FusemineError(
            f"{path}: the record at its top is damaged; restore the file, or move it away"
        ) from error


def _split_record(text: str) -> tuple[dict[str, str], str]:
    """The record at the top, if there is one, and the rest."""
    fields: dict[str, str] = {}
    at = 0
    while (line := _FIELD.match(text, at)) and line[1] not in fields:
        fields[line[1]], at = line[2], line.end()
    return (fields, text[at:]) if {"version", "when"} <= fields.keys() else ({}, text)
