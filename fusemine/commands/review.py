"""`review`."""

from collections import Counter
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from fusemine import console
from fusemine.workspace import Workspace
from opgraph.errors import FusemineError


def review(
    workspace: Workspace,
    port: Annotated[
        int | None,
        typer.Option(
            "--port", metavar="N", min=0, max=65535, help="By default, the first free one from 5000."
        ),
    ] = None,
) -> Iterator[dict[str, Any]]:
    """Serve the queue in MLflow, on loopback, until Ctrl-C."""
    from discovery.review.queue import queue_path
    from discovery.review.server import address_of, listen, serve
    from discovery.review.store import Store
    from fusemine.rulebook import list_rules

    store = Store(workspace.mlflow)
    export = console.command_line(workspace, "export")
    with listen(port) as listener:
        if not store.exists():
            discover = console.command_line(workspace, "discover")
            raise FusemineError(f"{workspace.root}: has no candidates to review; `{discover}` finds some")
        address = address_of(listener) + queue_path(store)
        console.say(f"The review queue is at\n\n    {address}\n")
        console.say("Give a candidate the tag `review`, with the value `approved` or `rejected`.")
        console.say(f"`{export}` then gives the approved rules. Ctrl-C stops the server.")
        yield {"url": address, "tracking_uri": store.tracking_uri}
        serve(store, listener)
    statuses = Counter(item.status for item in list_rules(workspace, console.note))
    console.say(
        f"\nStopped. {', '.join(f'{n} {status}' for status, n in sorted(statuses.items())) or 'No rules'}."
    )
    console.say(f"Next: {export}")
