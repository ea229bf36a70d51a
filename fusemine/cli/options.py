"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from opgraph.targets import AUTO, TARGETS


def _target(given: str) -> str:
    if given.lower() not in (AUTO, *TARGETS):
        raise typer.BadParameter(f"{given!r} is not one of {', '.join((AUTO, *TARGETS))}.")
    return given.lower()


Model = Annotated[Path, typer.Argument(metavar="MODEL", help="An .onnx, .onnxtxt or .pt2 file.")]
Models = Annotated[
    list[Path] | None,
    typer.Argument(metavar="MODELS", help=".onnx, .onnxtxt or .pt2 files, or folders. None means the zoo."),
]
Dims = Annotated[
    list[str] | None,
    typer.Option("--dim", metavar="NAME=N", help="The size of a symbolic dimension. May be repeated."),
]
Target = Annotated[
    str,
    typer.Option(
        "--target",
        metavar="|".join((AUTO, *TARGETS)),
        callback=_target,
        help="auto picks a GPU if the machine has one.",
    ),
]
Threads = Annotated[int, typer.Option("--threads", metavar="N", min=1, max=1024, help="CPU threads.")]
Device = Annotated[int, typer.Option("--device", metavar="N", min=0, help="Which GPU.")]
Seed = Annotated[int, typer.Option("--seed", metavar="N", min=0, max=2**32 - 1, help="Seeds random choices.")]
Budget = Annotated[
    float | None,
    typer.Option("--budget", metavar="SECONDS", min=0, help="Time for labelling. By default, a few minutes."),
]
Scheduler = Annotated[
    str | None,
    typer.Option("--scheduler", metavar="ADDRESS", help="Use the workers of this Dask scheduler."),
]
