"""Settles `auto` on a target, and says which."""

from collections.abc import Callable

from hostutil.errors import FusemineError


def targets_for(target: str) -> tuple[str, ...]:
    """Those that `target` may stand for."""
    if target not in ("auto", "cpu", "cuda"):
        raise FusemineError(f"unknown target {target!r}; use auto, cpu or cuda")
    return ("cpu", "cuda") if target == "auto" else (str(target),)


def pick_target(target: str, tell: Callable[[str], None]) -> str:
    """`cpu` or `cuda`."""
    if len(targets_for(target)) == 1:
        return str(target)
    from gpu_profiler.backends.cuda.device import driver_answers

    picked, why = ("cuda", "a CUDA driver answers") if driver_answers() else ("cpu", "no CUDA driver answers")
    tell(f"Target auto picked {picked}: {why}.")
    return picked
