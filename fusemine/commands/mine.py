"""`mine`."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import islice
from typing import TYPE_CHECKING, Any

from fusemine import console, options, shipped
from fusemine.progress import ProgressLine
from fusemine.workspace import Workspace

if TYPE_CHECKING:
    from discovery.miner import Mining

_SHOWN_OPS = 8


def mine(workspace: Workspace, models: options.Models = None, dim: options.Dims = None) -> dict[str, Any]:
    """Find the groups of ops that one kernel could run."""
    from discovery import miner

    with ProgressLine() as progress:
        mining = miner.mine(models or [shipped.ZOO], options.parse_dims(dim), progress=progress)
    print_mining(mining)
    return {
        "models": len(mining.models),
        "skipped": [{"path": bad.path, "reason": bad.reason} for bad in mining.skipped],
        "groups": mining.groups,
        "families": mining.families,
        "unknown_ops": mining.unknown_ops,
        "unknown_shapes": mining.unknown_shapes,
    }


def print_mining(mining: Mining) -> None:
    skipped = [f"Skipped {bad.reason}" for bad in mining.skipped]
    for remark in (*skipped, *mining.notes, *console.size_notes((), (), mining.defaulted)):
        console.note(remark)
    found = (
        f"{console.count(mining.groups, 'distinct group')} in {console.count(len(mining.models), 'model')}"
    )
    console.say(f"Mined {found}: {_counts(mining.families)}." if mining.groups else f"Mined {found}.")
    if mining.unknown_ops:
        console.say(f"Ops that are never fused: {_counts(mining.unknown_ops)}.")
    if mining.unknown_shapes:
        console.say(f"Unknown shapes: {console.count(mining.unknown_shapes, 'node')}.")


def _counts(counts: Mapping[str, int]) -> str:
    shown = [f"{number:,} {name}" for name, number in islice(counts.items(), _SHOWN_OPS)]
    rest = sum(islice(counts.values(), _SHOWN_OPS, None))
    return ", ".join([*shown, f"{rest:,} others"] if rest else shown)
