"""What a discovery found, as plain values. A figure that was not measured is None."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from discovery.learning.training import Training
from discovery.metrics.basis import Basis
from discovery.mining.mine import Mining
from gpu_profiler.labels.label import DeviceInfo
from gpu_profiler.profile import Counts
from rule_export.language.ast import Rule

if TYPE_CHECKING:
    from discovery.evaluation.report import Report


@dataclass(frozen=True)
class Candidate:
    rule: Rule
    kind: str
    """`merge`, `pattern` or `takeover`."""
    judged_on: str
    """In words, the unseen labels that `support` to `peak_memory` come from."""
    baseline: str
    """In words, what `speedup` is measured against."""
    support: int
    """How many of those labels the rule matches."""
    precision: float | None
    """The share of them that won. A discovery gives none of too few."""
    loss_share: float | None
    speedup: float | None
    """Their geometric mean."""
    worst_speedup: float | None
    peak_memory: float | None
    """The geometric mean of the fused side's peak memory over the unfused side's."""
    coverage: float | None
    """The share of the mined merges that the rule matches; for a single-op rule, of the mined ops.

    None for a person's rule, if those models are not at hand.
    """
    op_by_op_speedup: float | None
    """For a pattern rule, over one kernel for each op. Never trained on."""
    models: tuple[str, ...]
    """The mined models that it matches in."""
    change: str = "new"
    """Against earlier discoveries: `new`, `changed` or `kept`."""
    replaces: tuple[Rule, ...] = ()
    """The earlier rules that a changed one takes the place of."""
    against_default: str = ""
    """For another compiler's rule, in words: what that compiler does by default, and where this differs."""
    basis: Basis | None = field(default=None, compare=False, repr=False)
    """The labels and matches behind the figures."""


@dataclass(frozen=True)
class Discovery:
    target: str
    device: DeviceInfo
    """The one device that every label describes, the prior's apart."""
    shipped_labels: bool
    """Whether the labels came with fusemine, and not from the workspace."""
    seed: int
    budget_s: float
    mining: Mining
    counts: Counts
    """What this run measured, reused and failed on."""
    wins: int
    ties: int
    losses: int
    training: Training
    candidates: tuple[Candidate, ...]
    """Best first."""
    coverage: float
    """The share of the mined legal merges, at the models' own shapes, that some rule matches."""
    precision: float | None
    """The share of wins among the unseen labels that some rule matches."""
    loss_share: float | None
    notes: tuple[str, ...]
    """Sentences that the user should read beside the figures."""
    unsupported: tuple[Rule, ...] = ()
    """Earlier rules that lose more than they win on these labels."""
    comparison: Report | None = None
    """Against other policies, on the held-out models."""
    reopened: Mapping[str, str] = field(default_factory=dict)
    """By id, the new evidence for each candidate that had been rejected or revoked."""
    support: int = 0
    """How many labels `precision` is a share of."""
    fidelity: float | None = None
    """How far the rules decide held-out labels as the classifier does, by what a wrong decision costs."""
    prior_labels: int = 0
    """The shipped labels that were learned from beside the device's own."""
    prior_share: float = 0.0
    """Their share of all the training weight."""

    @property
    def samples(self) -> int:
        return self.wins + self.ties + self.losses

    @property
    def speedup(self) -> float | None:
        """On the timed regions between matmuls and convs, and so not a whole model's."""
        return self.comparison.plain.speedup if self.comparison and self.comparison.plain else None
