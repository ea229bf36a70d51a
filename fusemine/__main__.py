"""The command line: `fusemine`, and `python -m fusemine`."""

import signal

import typer

from fusemine.cli import (
    apply,
    bench,
    discover,
    doctor,
    evaluate,
    explain,
    export,
    kernel,
    labels,
    library,
    mine,
    review,
    rules,
)
from fusemine.cli.app import Command, group
from hostutil.garbage_collection import collect_rarely

_ENDINGS = (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


def build_app() -> typer.Typer:
    app = group(
        "Measures which operator fusions pay on a device, and turns the answer into rules.",
        {
            "discover": discover.discover,
            "mine": mine.mine,
            "profile": discover.profile,
            "time": kernel.time,
            "kernel": kernel.kernel,
            "review": review.review,
            "export": export.export,
            "apply": apply.apply,
            "explain": explain.explain,
            "bench": bench.bench,
            "evaluate": evaluate.evaluate,
            "doctor": doctor.doctor,
        },
    )
    label_commands = {"export": labels.export, "import": labels.import_}
    app.add_typer(group("Move labels between machines.", label_commands), name="labels")
    rule_commands: dict[str, Command] = {
        "list": rules.list_,
        "show": rules.show,
        **library.COMMANDS,
        "check": rules.check,
    }
    app.add_typer(group("The queue of candidates, and the library.", rule_commands), name="rules")
    return app


def main() -> None:
    collect_rarely()
    app = build_app()
    for ending in _ENDINGS:
        if signal.getsignal(ending) != signal.SIG_IGN:  # As under nohup.
            signal.signal(ending, _interrupt)
    app()


def _interrupt(*_: object) -> None:
    """Cleans up as Ctrl-C does. A closing terminal signals twice, which must not cut that short."""
    for ending in _ENDINGS:
        signal.signal(ending, lambda *_: None)
    raise KeyboardInterrupt


if __name__ == "__main__":
    main()
