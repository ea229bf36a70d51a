"""What a candidate's figures were taken from. Its page is made of this."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

    from discovery.mining.mine import Mined


@dataclass(frozen=True, eq=False)
class Basis:
    labels: pd.DataFrame
    """A label table with all that the rule's pattern could speak for, on either side of its guard."""
    judged: frozenset[str]
    """The keys of the unseen labels that its figures come from."""
    hits: Mapping[str, Mined]
    """By key, the mined samples that it matches."""
    places: int
    """How often all the mined samples of its kind occur. Coverage is a share of this."""
    answers: pd.DataFrame | None = None
    """As `Learned.answers`. None for a rule that a person wrote."""
