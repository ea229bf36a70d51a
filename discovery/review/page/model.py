"""What a candidate's page says, as plain values. It is kept with the run, for the terminal to show too."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field

from discovery.review.mlflow_store import Store
from hostutil.errors import FusemineError

PAGE_FILE = "page.json"
FORMAT = 1


@dataclass(frozen=True)
class Point:
    """One label."""

    value: float
    speedup: float
    verdict: str
    matched: bool
    """Whether the rule would fire on it."""


@dataclass(frozen=True)
class Plot:
    feature: str
    """The one whose condition turns the most labels away, or a size if the guard has no threshold."""
    points: tuple[Point, ...]
    """The labels that meet the guard's other conditions."""


@dataclass(frozen=True)
class Case:
    """A sample, in words."""

    parts: tuple[tuple[str, ...], ...]
    """The ops of each kernel that fusing replaces."""
    inputs: tuple[str, ...]
    """Their types and shapes, largest first."""
    model: str


@dataclass(frozen=True)
class Worst:
    case: Case
    verdict: str
    fused_us: float
    unfused_us: float
    most_lost_us: float
    """By any match. The worst ratio is often that of a tiny one."""

    @property
    def speedup(self) -> float:
        return self.unfused_us / self.fused_us if self.fused_us else 1


@dataclass(frozen=True)
class Overlap:
    id: str
    name: str
    approved: bool
    share: float
    """Of this rule's matches."""


@dataclass(frozen=True)
class Page:
    device: str
    baseline: str
    judged_on: str
    models: Mapping[str, int]
    """How many places it matches in each, most first. 0 where that is not known."""
    verdicts: Mapping[str, int] = field(default_factory=dict)
    """Of all the labels that it matches, seen in training or not."""
    coverage_added: float | None = None
    """The coverage that no approved rule and no better candidate has."""
    overlaps: tuple[Overlap, ...] = ()
    worst: Worst | None = None
    example: Case | None = None
    """Its most frequent match."""
    resources: Mapping[str, float] = field(default_factory=dict)
    """The most that the compiler reported of any matched kernel, such as `registers`."""
    plot: Plot | None = None

    def to_text(self) -> str:
        return json.dumps({"format": FORMAT, **asdict(self)})


def read_page(store: Store, run_id: str) -> Page | None:
    """None if the run has none."""
    from pydantic import TypeAdapter

    with store.client() as client:
        text = store.read(client.get_run(run_id), PAGE_FILE)
    if text is None:
        return None
    try:
        if json.loads(text)["format"] > FORMAT:
            raise FusemineError(
                f"{PAGE_FILE} of the run {run_id} is from a later fusemine; upgrade to read it"
            )
        return TypeAdapter(Page).validate_json(text)
    except (LookupError, TypeError, ValueError) as error:
        raise FusemineError(
            f"{PAGE_FILE} of the run {run_id} is damaged; a discovery writes it anew"
        ) from error
