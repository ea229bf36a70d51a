"""The units that a rule may write after a number."""

from __future__ import annotations

from collections.abc import Mapping
from fractions import Fraction

UNITS: Mapping[str, Mapping[str, Fraction]] = {
    "bytes": {"B": Fraction(1), "KiB": Fraction(2**10), "MiB": Fraction(2**20), "GiB": Fraction(2**30)},
    "share": {"%": Fraction(1, 100)},
    "time": {"ns": Fraction(1, 1000), "us": Fraction(1), "ms": Fraction(1000)},
}
"""For each sort of quantity, each spelling's size in the base unit. Other quantities are bare numbers."""


def format_number(number: float) -> str:
    """The shortest text that reads back as the same number."""
    return repr(float(number)).removesuffix(".0")


def format_quantity(number: float, unit: str) -> str:
    if unit != "bytes" or number == 0:
        return format_number(number)
    # Quarters are exact in binary and in decimal, and short: 1.5 MiB.
    fitting = [
        (name, size) for name, size in UNITS[unit].items() if number >= size and 4 * number % size == 0
    ]
    name, size = fitting[-1] if fitting else ("B", Fraction(1))
    return f"{format_number(number / size)} {name}"
