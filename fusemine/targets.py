"""Settles `auto` on a target, and says which."""

from collections.abc import Callable

from opgraph.errors import FusemineError


def pick_target(target: str, tell: Callable[[str], None]) -> str:
    """`cpu` or `cuda`."""
    if target in ("cpu", "cuda"):
        return str(target)
    if target != "auto":
        raise FusemineError(f"unknown target {target!r}; use auto, cpu or cuda")
    from gpu_profiler.cuda_device import driver_answers

    picked, why = ("cuda", "a CUDA driver answers") if driver_answers() else ("cpu", "no CUDA driver answers")
    tell(f"Target auto picked {picked}: {why}.")
    return picked
