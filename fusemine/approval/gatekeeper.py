"""Acts on decisions while the queue is served, so that a page can show what came of its own."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from fusemine.approval.sync_decisions import notice_decision, settle_decisions, update_library
from fusemine.terminal import console
from fusemine.workspace.workspace import Workspace
from hostutil.errors import FusemineError
from hostutil.worker import Worker

_QUIET_S = 1.5
"""MLflow's own controls set a decision's tags, and those of many runs, one call at a time."""


@contextmanager
def acting_on_decisions(workspace: Workspace) -> Iterator[Callable[[str], None]]:
    """Gives what to call with a run whose decision has changed. At the end, running gates are stopped."""
    decided, approved, closing = threading.Event(), threading.Event(), threading.Event()
    workers: list[Worker] = []

    def repeat(due: threading.Event, step: Callable[[], None]) -> None:
        while due.wait() and not closing.is_set():
            due.clear()
            try:
                step()
            except (FusemineError, OSError) as error:
                if not closing.is_set():
                    console.note(f"A decision is kept for the next command: {error}")

    def settle() -> None:
        if not closing.wait(_QUIET_S) and not decided.is_set() and settle_decisions(workspace):
            approved.set()

    def gate() -> None:
        """In a process of its own, which the server's work cannot hold up in the middle of a timing."""
        make = partial(partial, _run_gates, workspace)
        with Worker(make, own_group=True, shows_output=True) as worker:
            workers[:] = [worker]
            if not closing.is_set():
                worker.call()
            workers.clear()

    def on_decision(run: str) -> None:
        notice_decision(workspace, run)
        decided.set()

    # A rejection must not wait for the gates of an earlier approval.
    threads = [threading.Thread(target=repeat, args=each) for each in ((decided, settle), (approved, gate))]
    decided.set()
    for thread in threads:
        thread.start()
    try:
        yield on_decision
    finally:
        for event in (closing, decided, approved):
            event.set()
        for worker in tuple(workers):
            worker.kill()
        for thread in threads:
            thread.join()


def _run_gates(workspace: Workspace) -> None:
    update_library(workspace, console.note)
