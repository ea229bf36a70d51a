"""`mine`."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import islice
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fusemine.api.dims import parse_dims
from fusemine.cli import options
from fusemine.terminal import console
from fusemine.terminal.progress import ProgressLine
from fusemine.workspace import shipped
from fusemine.workspace.workspace import Workspace
from hostutil.errors import FusemineError

if TYPE_CHECKING:
    from discovery.mining.mine import Survey

_SHOWN_OPS = 8

Jobs = Annotated[
    int | None,
    typer.Option("--jobs", metavar="N", min=0, max=999, help="Models at a time. By default, one a core."),
]


def mine(
    workspace: Workspace,
    models: options.Models = None,
    dim: options.Dims = None,
    jobs: Jobs = None,
    scheduler: options.Scheduler = None,
) -> dict[str, Any]:
    """Find the groups of ops that one kernel could run."""
    from discovery.mining.mine import survey
    from fusemine.cluster.mining import spread
    from fusemine.cluster.worker_tasks import Wanted
    from fusemine.cluster.workers import join
    from opgraph.files.find_models import find_models

    paths, dims = models or [shipped.ZOO], parse_dims(dim)
    if find_models(paths):
        try:
            workspace.create()
        except FusemineError as error:
            console.note(f"Nothing is cached. {error}")
    with (
        workspace.cache() as cache,
        ProgressLine() as progress,
        join(scheduler, Wanted(), progress.tell) as worker_pool,
        spread(worker_pool) as workers,
    ):
        mining = survey(paths, dims, cache_dir=cache, progress=progress, **(workers or {"jobs": jobs}))
    print_mining(mining)
    return {
        "models": len(mining.models),
        "skipped": [{"path": bad.path, "reason": bad.reason} for bad in mining.skipped],
        "groups": mining.groups,
        "families": mining.families,
        "unknown_ops": mining.unknown_ops,
        "unknown_shapes": mining.unknown_shapes,
    }


def print_mining(mining: Survey) -> None:
    skipped = [f"Skipped {bad.reason}" for bad in mining.skipped]
    for remark in (*skipped, *mining.notes, *console.size_notes((), (), mining.defaulted)):
        console.note(remark)
    if mining.cached:
        console.note(f"From the cache: {mining.cached:,} of {console.count(len(mining.models), 'model')}.")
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
