"""The library: the approved rules as one text file, with each of its versions in a folder beside it."""

from __future__ import annotations

import fcntl
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from hostutil.atomic_files import write_atomically
from hostutil.errors import FusemineError
from hostutil.text_files import read_text
from opgraph.limits import MAX_RULE_FILE_BYTES
from rule_export.language.ast import Rule
from rule_export.language.printer import format_rules
from rule_export.library.edit_text import edited, revoked_starters
from rule_export.library.versions import (
    APPROVE,
    OUTSIDE,
    REJECT,
    ROLLBACK,
    Version,
    read_history,
    read_version,
    version_files,
)
from rule_export.lint.check import load_rules


@dataclass(frozen=True)
class Library:
    path: Path
    """The rule file. It need not exist yet."""

    @property
    def history(self) -> Path:
        return self.path.with_suffix(".history")

    def rules(self) -> list[Rule]:
        return load_rules(self.path) if self.path.exists() else []

    def revoked_starters(self) -> set[str]:
        return revoked_starters(self._text())

    def version(self) -> int:
        """The number of the latest change, or 0 before the first."""
        return _latest(self.versions())

    def versions(self) -> list[Version]:
        """Oldest first. An edit by hand or a merge is the last, although only the next change stores it."""
        with ExitStack() as stack:
            with suppress(OSError):  # Nobody has written here, or nobody may.
                fcntl.flock(stack.enter_context((self.history / "lock").open()), fcntl.LOCK_SH)
            stored = self._stored()
            return [*stored, *self._unstored(stored)]

    def change(
        self,
        *,
        add: Iterable[Rule] = (),
        remove: Collection[str] = (),
        reject: Collection[str] = (),
        revoke_starters: Collection[str] = (),
        who: str,
        why: str,
        run: str = "",
        kind: str = "",
    ) -> int:
        """Add rules and remove ids, as one version, whose number is returned.

        A rule that is there already stays as it is, and a change that changes nothing makes no version.
        Ids to `reject` are removed too, and put on record even if the library never held them.
        """
        add = list(add)
        with self._writing():
            text = edited(self._text(), str(self.path), add, {*remove, *reject}, revoke_starters)
            outside = sorted(set(reject) - {rule.id for rule in self.rules()}) if reject else []
            return self._commit(text, who, why, run, kind or (APPROVE if add else REJECT), tuple(outside))

    def rollback(self, name: str | None, *, who: str, why: str = "") -> int:
        """Restores a version as a new one. None undoes the last change, and 0 is the empty library."""
        with self._writing():
            stored = self._stored()
            versions = [*stored, *self._unstored(stored)]
            wanted = _find(versions, name, self.path)
            try:
                wanted.rules()
            except FusemineError as error:
                raise FusemineError(
                    f"version {wanted.number} has errors; choose another:\n{error}"
                ) from error
            undone = versions[versions.index(wanted) + 1 :] if wanted.number else versions
            runs = " ".join(dict.fromkeys(run for version in undone for run in version.run.split()))
            why = ": ".join(filter(None, [f"rolled back to version {wanted.number}", why]))
            return self._commit(wanted.text, who, why, runs, ROLLBACK)

    @property
    def _pending(self) -> Path:
        """The version that is being written. It counts from the moment that the library holds its text."""
        return self.history / "pending"

    def _text(self) -> str:
        if not self.path.exists():
            return format_rules([])
        return read_text(self.path, "a rule file", MAX_RULE_FILE_BYTES)

    def _stored(self) -> list[Version]:
        return read_history(
            [*version_files(self.history), *([self._pending] if self._is_committed() else [])]
        )

    def _is_committed(self) -> bool:
        return self._pending.exists() and read_version(self._pending).text == self._text()

    def _unstored(self, stored: Sequence[Version]) -> list[Version]:
        if (text := self._text()) == (stored[-1].text if stored else format_rules([])):
            return []
        seconds = (self.path if self.path.exists() else self.path.parent).stat().st_mtime
        why = "edited or merged outside fusemine"
        return [Version(_latest(stored) + 1, text, _when(seconds), why=why, kind=OUTSIDE).following(stored)]

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            self.history.mkdir(parents=True, exist_ok=True)
            with (self.history / "lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                self._recover()
                try:
                    yield
                finally:
                    # Readers do without it, and the next writer tries again.
                    with suppress(OSError):
                        self._recover()
        except OSError as error:
            raise FusemineError(
                f"{self.path}: cannot write the library: {error.strerror}; "
                "check the folder's permissions and free space"
            ) from error

    def _recover(self) -> None:
        """Finishes or takes back the last write, which may have been a killed process's."""
        if self._is_committed():
            self._pending.replace(self.history / read_version(self._pending).file_name)
        self._pending.unlink(missing_ok=True)

    def _commit(
        self, text: str, who: str, why: str, run: str, kind: str, rejected: tuple[str, ...] = ()
    ) -> int:
        versions = self._stored()
        outside = self._unstored(versions)
        versions += outside
        if text == self._text() and not rejected:
            return _latest(versions)
        for version in outside:
            write_atomically(self.history / version.file_name, version.stored, [self.path])
        now = _when(datetime.now(UTC).timestamp())
        version = Version(_latest(versions) + 1, text, now, who, why, run, kind, rejected=rejected).following(
            versions
        )
        write_atomically(self._pending, version.stored, [self.path])
        if text != self._text():
            write_atomically(self.path, text)
        return version.number


def _latest(versions: Sequence[Version]) -> int:
    return versions[-1].number if versions else 0


def _when(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")


def _find(versions: Sequence[Version], name: str | None, path: Path) -> Version:
    known = [Version(0, format_rules([]), _when(0)), *versions]
    if name is None:
        if not (earlier := [version for version in known if version.text != known[-1].text]):
            raise FusemineError(f"{path}: has no versions that changed it, so there is nothing to roll back")
        return earlier[-1]
    given = name.strip().lower().removeprefix("v")
    given = given.lstrip("0") or given[:1]
    found = {version.name: version for version in known if given in (str(version.number), version.name)}
    if not found:
        raise FusemineError(
            f"{path}: has no version {name!r}; give 0 to {_latest(versions)}, as in `rules log`"
        )
    if len(found) > 1:
        raise FusemineError(f"{path}: merged branches each have a version {given}; give {' or '.join(found)}")
    return next(iter(found.values()))
