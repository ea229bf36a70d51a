"""`labels export` and `labels import`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from fusemine.terminal import console
from fusemine.workspace.workspace import Workspace
from hostutil.errors import FusemineError

File = Annotated[Path, typer.Argument(metavar="FILE", help="A Parquet file.")]
AnyFile = Annotated[Path, typer.Argument(metavar="FILE", help="A Parquet file, or a CSV of latencies.")]


def export(workspace: Workspace, file: File) -> dict[str, Any]:
    """Write the workspace's labels, of every device, as Parquet."""
    from gpu_profiler.labels.parquet import export_labels
    from gpu_profiler.labels.store import LabelStore

    workspace.refuse_as_output(file)
    workspace.require()
    with LabelStore(workspace.labels if workspace.labels.exists() else None) as store:
        if not (store.devices() or store.latencies()):
            profile = console.command_line(workspace, "profile")
            raise FusemineError(
                f"{workspace.root}: has no labels, so nothing was written; `{profile}` makes some"
            )
        exported = export_labels(store, file, sources=[workspace.labels])
    console.say(f"Wrote {console.count(exported, 'label')} to {file}.")
    return {"labels": exported}


def import_(workspace: Workspace, file: AnyFile) -> dict[str, Any]:
    """Add a Parquet file's labels, or a CSV's latencies from production, to the workspace.

    A rule that loses in the CSV is revoked. Its header is like rule,device,fused_us,unfused_us,noise_pct.
    """
    from fusemine.cli.feedback import import_csv
    from gpu_profiler.labels.parquet import is_exported, read_labels, read_latencies
    from gpu_profiler.labels.store import LabelStore

    if not is_exported(file):
        return import_csv(workspace, file)
    (labels, origins), latencies = read_labels(file), read_latencies(file)
    total = len(labels) + len(latencies)
    workspace.create()
    with LabelStore(workspace.labels) as store:
        added = store.merge(labels, origins, latencies)
        console.say(f"Read {console.count(total, 'label')} from {file}; {added:,} new. The workspace has:")
        console.table([">labels", "device"], ((f"{n:,}", device) for device, n in store.devices().items()))
    for target in sorted({label.device.target for label in labels}):
        learn = console.command_line(workspace, "discover", "--target", target, "--budget", 0)
        console.say(f"To learn from them: {learn}")
    return {"labels": total}
