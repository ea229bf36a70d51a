"""Makes commands of plain functions, and gives each `--workspace`, `--json` and its error messages."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer

from fusemine.terminal import console
from fusemine.workspace.workspace import DEFAULT, VARIABLE, Workspace
from hostutil.errors import FusemineError

Command = Callable[..., Any]
"""Takes the `Workspace` and then its own typer parameters, prints its result, and returns it for `--json`.

A command that goes on after it has a result, or that fails with one, yields the result instead.
One that must run on a damaged workspace takes its `Path`.
"""

_INTERRUPTED = 130
_Folder = Annotated[
    Path,
    typer.Option("--workspace", metavar="DIR", envvar=VARIABLE, help="Holds labels, caches and the library."),
]
_Json = Annotated[bool, typer.Option("--json", help="Put one JSON value on standard output, and no more.")]
_SHARED = [
    inspect.Parameter("folder", inspect.Parameter.KEYWORD_ONLY, default=DEFAULT, annotation=_Folder),
    inspect.Parameter("as_json", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=_Json),
]


def group(summary: str, commands: dict[str, Command]) -> typer.Typer:
    app = typer.Typer(
        help=summary,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    for name, command in commands.items():
        app.command(name, help=inspect.getdoc(command))(_with_shared_options(command))
    return app


def _with_shared_options(command: Command) -> Callable[..., None]:
    def run(*, folder: Path, as_json: bool, **arguments: Any) -> None:
        with _messages(), console.json_output() if as_json else nullcontext(lambda _: None) as emit:
            result = command(folder if first.annotation is Path else Workspace.at(folder), **arguments)
            for value in result if inspect.isgenerator(result) else [result]:
                emit(value)

    first, *own = inspect.signature(command, eval_str=True).parameters.values()
    run.__signature__ = inspect.Signature([*own, *_SHARED])  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *_SHARED)}
    return run


@contextmanager
def _messages() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise  # The reader has left, as `head` does, and typer ends quietly.
    except (FusemineError, OSError, MemoryError, ModuleNotFoundError) as error:
        console.note(f"error: {_cause(error)}")
        sys.exit(1)
    except KeyboardInterrupt as interrupt:
        console.note(" ".join(["\nInterrupted.", *getattr(interrupt, "__notes__", [])]))
        sys.exit(_INTERRUPTED)


def _cause(error: Exception) -> str:
    match error:
        case OSError(filename=str() | Path() as path):
            return f"{error.filename2 or path}: {error.strerror}"
        case ModuleNotFoundError(name=str(name)):
            return f"this command needs the Python module {name}; install fusemine with its dependencies"
        case MemoryError():
            return "out of memory; try smaller sizes, with --dim"
    return str(error)
