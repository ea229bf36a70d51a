"""Reads the sizes that a user gives as NAME=N."""

from __future__ import annotations

from collections.abc import Iterable

from hostutil.errors import FusemineError

_LARGEST_SIZE = 2**63 - 1


def parse_dims(given: Iterable[str] | None) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for text in given or ():
        name, _, digits = (part.strip() for part in text.rpartition("="))
        size = int(digits) if digits.isdecimal() and len(digits) < 20 else 0
        if not name or not 1 <= size <= _LARGEST_SIZE:
            raise FusemineError(
                f"--dim {text}: expected NAME=N, with N a whole number from 1 up, as in batch=8"
            )
        if sizes.setdefault(name, size) != size:
            raise FusemineError(f"--dim {text}: {name} already has the size {sizes[name]}")
    return sizes
