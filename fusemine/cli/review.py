"""`review`."""

from collections import Counter
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from fusemine.terminal import console
from fusemine.workspace.workspace import Workspace
from hostutil.errors import FusemineError


def review(
    workspace: Workspace,
    port: Annotated[
        int | None,
        typer.Option(
            "--port", metavar="N", min=0, max=65535, help="By default, the first free one from 5000."
        ),
    ] = None,
) -> Iterator[dict[str, Any]]:
    """Serve the queue in MLflow, on loopback, and run the gates on what is approved, until Ctrl-C.

    If MLFLOW_TRACKING_URI names a team's server, it prints the queue's address there, and serves nothing.
    """
    from discovery.review.mlflow_store import Store
    from discovery.review.server import address_of, listen, serve
    from discovery.review.team_server import is_served
    from fusemine.approval.gatekeeper import acting_on_decisions
    from fusemine.approval.sync_decisions import update_library

    store = Store(workspace.mlflow)
    if is_served(store.team):
        if port is not None:
            console.note("The team's server has the queue, so --port is unused.")
        yield _announce(workspace, store.tracking_uri)
        return
    with listen(port) as listener:
        result = _announce(workspace, address_of(listener))
        console.say("Ctrl-C stops the server.")
        yield result
        with acting_on_decisions(workspace) as on_decision:
            serve(store, listener, on_decision)
    # Gates that were cut short are left to the next command.
    statuses = Counter(entry.status for entry in update_library(workspace, lambda _: None, gates=False))
    console.say(
        f"\nStopped. {', '.join(f'{n} {status}' for status, n in sorted(statuses.items())) or 'No rules'}."
    )
    console.say(f"Next: {console.command_line(workspace, 'export')}")


def print_queue_address(workspace: Workspace) -> None:
    """The last lines of a discovery."""
    from discovery.review.mlflow_store import Store
    from discovery.review.saved_view import queue_path
    from discovery.review.server import address_of, listen
    from discovery.review.team_server import is_served

    store = Store(workspace.mlflow)
    console.say(f"\nMLflow store  {store.tracking_uri}")
    if is_served(store.team):
        console.say(f"Review queue  {store.tracking_uri}{queue_path(store)}")
        console.say(f"Next: decide there, and then {console.command_line(workspace, 'export')}")
        return
    with listen() as free:
        address = address_of(free) + queue_path(store)
        command = console.command_line(workspace, "review", "--port", free.getsockname()[1])
    console.say(f"Review queue  {address} (once it is served)")
    console.say(f"Next: {command}")


def _announce(workspace: Workspace, server: str) -> dict[str, Any]:
    from discovery.review.mlflow_store import Store
    from discovery.review.run_tags import PENDING
    from discovery.review.saved_view import queue_path
    from fusemine.approval.rules_in_use import update_library

    store = Store(workspace.mlflow)
    if not (entries := update_library(workspace, console.note, gates=False)):
        place = store.tracking_uri if store.team else workspace.root
        discover = console.command_line(workspace, "discover")
        raise FusemineError(f"{place}: has no candidates to review; `{discover}` finds some")
    pending = sum(entry.status == PENDING for entry in entries)
    address = server + queue_path(store)
    console.say(f"The review queue, with {console.count(pending, 'pending candidate')}, is at\n")
    console.say(f"    {address}\n")
    console.say('It opens on the fusions. The view "Single ops" has the replacements of one op.')
    console.say("A decision is the tag `review`, with the value `approved` or `rejected`.")
    console.say(f"`{console.command_line(workspace, 'export')}` gives the rules that then pass the gates.")
    return {"url": address, "tracking_uri": store.tracking_uri, "pending": pending}
