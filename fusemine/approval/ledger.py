"""What a checkout has made of each rule's tags. Git does not carry it, so it outlasts a change of branch."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from discovery.gates.result import GateResult
from hostutil.atomic_files import write_atomically
from hostutil.errors import FusemineError

FORMAT = 1


@dataclass
class Waiting:
    """A decision that has not reached its library yet."""

    status: str
    who: str = ""
    why: str = ""


@dataclass
class Track:
    tag: str
    """The status that the rule's tag had when it was last read or written. Any other is a new decision."""
    standing: str
    """The status that the library gave it then. Any other means that the library has changed."""
    branch: str
    """Whose library the tags describe."""
    waiting: dict[str, Waiting] = field(default_factory=dict)
    """By the branch that it was made on."""
    gates: dict[str, list[GateResult]] = field(default_factory=dict)
    """The results on the other branches."""


def read_ledger(path: Path) -> dict[str, Track]:
    """By rule id."""
    from pydantic import TypeAdapter

    try:
        document = json.loads(path.read_bytes())
        if document["format"] > FORMAT:
            raise FusemineError(f"{path}: is from a later fusemine; upgrade to read it")
        return TypeAdapter(dict[str, Track]).validate_python(document["rules"])
    except FileNotFoundError:
        return {}
    except (ValueError, LookupError, TypeError) as error:
        raise FusemineError(
            f"{path}: damaged; delete it, and decisions are read from the tags anew"
        ) from error


def write_ledger(path: Path, tracks: dict[str, Track]) -> None:
    rules = {rule_id: asdict(track) for rule_id, track in tracks.items()}
    write_atomically(path, json.dumps({"format": FORMAT, "rules": rules}, indent=1) + "\n")
