"""The library: the approved rules as one text file, with a numbered copy of each version beside it."""

from __future__ import annotations

import fcntl
import json
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from opgraph.errors import FusemineError
from rule_export.check import load_rules, require_valid
from rule_export.printer import format_rules
from rule_export.rules import Rule


@dataclass(frozen=True)
class Library:
    path: Path
    """The rule file. It need not exist yet."""

    @property
    def history(self) -> Path:
        return self.path.with_suffix(".history")

    def rules(self) -> list[Rule]:
        return load_rules(self.path) if self.path.exists() else []

    def version(self) -> int:
        """The number of the latest change, or 0 before the first."""
        return max((int(p.stem) for p in self.history.glob("*.rules") if p.stem.isdecimal()), default=0)

    def change(
        self, *, add: Iterable[Rule] = (), remove: Collection[str] = (), who: str, why: str, run: str = ""
    ) -> int:
        """Add rules and remove ids, as one version, whose number is returned.

        A rule that is there already stays as it is, and a change that changes nothing makes no version.
        """
        try:
            with self._locked():
                before = self.rules()
                after = _with_added([rule for rule in before if rule.id not in remove], add)
                if after != before:
                    self._write(after, {"who": who, "why": why, "run": run})
                return self.version()
        except OSError as error:
            raise FusemineError(
                f"{self.path}: cannot write the library: {error.strerror}; "
                "check the folder's permissions and free space"
            ) from error

    @contextmanager
    def _locked(self) -> Iterator[None]:
        self.history.mkdir(parents=True, exist_ok=True)
        with (self.history / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _write(self, rules: list[Rule], record: Mapping[str, str]) -> None:
        version = self.version() + 1
        fields = {"version": version, "when": datetime.now(UTC).isoformat(timespec="seconds"), **record}
        text = "".join(f"# {key}: {json.dumps(value)}\n" for key, value in fields.items()) + format_rules(
            rules
        )
        require_valid(text, str(self.path))
        # The copy comes first, so that the library is never at a version that the history lacks.
        for path in (self.history / f"{version:06}.rules", self.path):
            write_atomically(path, text)


def write_atomically(path: Path, text: str) -> None:
    """A reader sees the old file or the new one, also after a crash."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.draft")
    try:
        with draft.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _with_added(rules: list[Rule], added: Iterable[Rule]) -> list[Rule]:
    """Two discoveries may give different rules one name. The later then carries its id as well."""
    by_id = {rule.id: rule for rule in rules}
    names = {(rule.target, rule.name) for rule in rules}
    for rule in added:
        if rule.id not in by_id:
            name = f"{rule.name}_{rule.id}" if (rule.target, rule.name) in names else rule.name
            by_id[rule.id] = replace(rule, name=name)
            names.add((rule.target, name))
    return list(by_id.values())
