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
    """One of the guard's, or a size if there is no guard."""
    points: tuple[Point, ...]
    """The labels that meet the guard's other conditions."""
    answers: tuple[tuple[float, float], ...] = ()
    """Along the feature, the share of such samples, by worth, in which the classifier is for the rule."""
    categories: tuple[str, ...] = ()
    """If the feature is one, values are positions here."""


@dataclass(frozen=True)
class Case:
    """A sample, in words."""

    parts: tuple[tuple[str, ...], ...]
    """The ops of each kernel that fusing replaces."""
    inputs: tuple[str, ...]
    """Their types and shapes, largest first."""
    model: str
    nodes: tuple[str, ...] = ()
    """Their names in the model, where those are known."""
    times_us: tuple[float, float] | None = None
    """Of an example that has a label: without the rule, and with it."""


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
class Saving:
    """In one run of each planned model, with the other candidates in place."""

    planned_models: int
    models: int
    places: int
    timed_places: int
    """Those with a label of their own. At the others it is an estimate."""
    most_us: Mapping[str, float]
    """By the models where it saves most."""
    shared_us: Mapping[str, float]
    """All of it, by the ids of the other rules that would save the same, with spaces between."""

    @property
    def is_known(self) -> bool:
        """Not of a rule that has places, but neither a label nor evidence."""
        return bool(self.shared_us) or not self.places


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
    resources: Mapping[str, float] = field(default_factory=dict)
    """The most that the compiler reported of any matched kernel, such as `registers`."""
    plot: Plot | None = None
    more_plots: tuple[Plot, ...] = ()
    saving: Saving | None = None
    compilers: Mapping[str, float] = field(default_factory=dict)
    """For each, the share of the rule's gain that comes from fusions which it makes too."""
    against_default: str = ""
    kernel: str = ""
    """The example's, without its helpers."""

    @property
    def plots(self) -> tuple[Plot, ...]:
        return (self.plot, *self.more_plots) if self.plot else ()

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
