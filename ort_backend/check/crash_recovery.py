"""A child that outlives what crashes it: the step at fault fails as an error in the child's next life."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from hostutil.worker import Crash, started
from ort_backend.sessions import RuntimeRefusal


@dataclass
class Attempts:
    note: Path
    """Names the step that is under way."""
    crashes: dict[str, str] = field(default_factory=dict)

    @contextmanager
    def at(self, step: str) -> Iterator[None]:
        """Raises `RuntimeRefusal` if that step has crashed before. Steps do not nest."""
        if step in self.crashes:
            raise RuntimeRefusal(self.crashes[step])
        self.note.write_text(step)
        try:
            yield
        finally:
            self.note.unlink()


@contextmanager
def persevering(make: Callable[[Attempts], Callable[..., Any]], note: Path) -> Iterator[Callable[..., Any]]:
    """Calls what `make` returns, in a worker. Only a crash outside every step raises `Crash`."""
    attempts = Attempts(note)
    with ExitStack() as life:
        child = life.enter_context(started(partial(make, attempts)))

        def call(*args: Any) -> Any:
            nonlocal child
            while True:
                try:
                    return child(*args)
                except Crash as crash:
                    if not note.exists():
                        raise
                    attempts.crashes[note.read_text()] = str(crash)
                    note.unlink()
                    life.close()
                    child = life.enter_context(started(partial(make, attempts)))

        yield call
