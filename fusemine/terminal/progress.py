"""Shows how long work is going, on standard error: a bar on a terminal, and a few lines in a log."""

from __future__ import annotations

import shutil
import sys
import time
from types import TracebackType

from fusemine.terminal.console import note, printable

_REDRAW_S = 0.1
_LOG_EVERY_S = 20.0
_BAR_CELLS = 20
_ERASE_LINE = "\r\x1b[K"


class ProgressLine:
    """A `hostutil.progress.Progress`. It needs no library, because GPU hosts often have few."""

    def __init__(self) -> None:
        self._live = sys.stderr.isatty()
        self._stage = ""
        self._started = self._shown = self._first_done = 0.0

    def __enter__(self) -> ProgressLine:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is None:
            self.finish_stage()
        elif self._live:
            self._write("")

    def __call__(self, stage: str, done: float, total: float, remark: str) -> None:
        now = time.monotonic()
        if stage != self._stage:
            self.finish_stage()
            self._stage, self._started, self._first_done = stage, now, done
            self._shown = 0.0 if self._live else now
        if now - self._shown < (_REDRAW_S if self._live else _LOG_EVERY_S):
            return
        self._shown = now
        share = min(done / total, 1.0) if total > 0 else 0.0
        words = [f"{stage}:", f"{share:.0%}"]
        if self._live:
            words.insert(1, f"[{'#' * int(share * _BAR_CELLS):-<{_BAR_CELLS}}]")
        if self._first_done < done < total:
            left_s = (now - self._started) * (total - done) / (done - self._first_done)
            words.append(f"({duration(left_s)} left)")
        self._write(" ".join([*words, remark]), stays=not self._live)

    def finish_stage(self) -> None:
        """Ends the line, so that something else can be printed."""
        if self._stage:
            took = f"{self._stage}: done in {duration(time.monotonic() - self._started)}"
            self._write(took, stays=True)
            self._stage = ""

    def tell(self, text: str) -> None:
        """A note in the middle of a stage. The bar is drawn again beneath it."""
        if self._live:
            self._write("")
        note(text)

    def _write(self, text: str, stays: bool = False) -> None:
        line = " ".join(printable(text).split())
        if not stays:
            # A line that wraps cannot be erased.
            line = line[: shutil.get_terminal_size().columns - 1]
        print(_ERASE_LINE * self._live + line, end="\n" * stays, file=sys.stderr, flush=True)


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"
