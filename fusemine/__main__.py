"""The command line: `fusemine`, and `python -m fusemine`."""

import signal

from fusemine.commandline import Command, group
from fusemine.commands import (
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


def main() -> None:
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
    # A kill then cleans up as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    app()


if __name__ == "__main__":
    main()
