"""How much other work on the machine slowed a timing, as a fraction of the time that it needed."""

from __future__ import annotations

import time
from pathlib import Path

from gpu_profiler.labels.label import Timing

_SCHEDULING = Path("/proc/thread-self/schedstat")
_LEAST_RUNNING_S = 1e-4


class CoreWatch:
    """Counts the time in which a CPU's timer, which never sleeps, had no core.

    Another process took it, or the hypervisor did, or a quota ran out.
    """

    def __init__(self) -> None:
        self._started = _clocks_s()

    def disturbance(self) -> float:
        wall_s, used_s, queued_s = (now - then for now, then in zip(_clocks_s(), self._started, strict=True))
        # With several threads the time used exceeds the clock's, and only the wait in the queue tells.
        lost_s = max(wall_s - used_s, queued_s)
        return round(lost_s / max(wall_s - lost_s, _LEAST_RUNNING_S), 3)


def unsteadiness(timing: Timing) -> float:
    """How far both sides' medians lie over their best rounds. A GPU's are alike unless it is shared.

    The steadier side counts. This has not been tried on a shared GPU.
    """
    slowdowns = (
        timing.fused_us / min(timing.fused_rounds_us),
        timing.unfused_us / min(timing.unfused_rounds_us),
    )
    return round(min(slowdowns) - 1, 3)


def _clocks_s() -> tuple[float, float, float]:
    try:
        queued_s = int(_SCHEDULING.read_text().split()[1]) / 1e9
    except (OSError, ValueError, IndexError):
        queued_s = 0.0
    return time.monotonic(), time.process_time(), queued_s
