"""The order in which a policy is asked: one table of phases, and one loop.

Where an op could go to either of two neighbours, the earlier phase gets it. Within a phase, offers go by
precedence and gain.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from featurize.group_class import PLAIN
from opgraph.ops.kinds import CONTRACTIONS
from rule_export.planner.edges import Edge, Edges
from rule_export.planner.folds import fold_convs, merge_attention
from rule_export.planner.merge_loop import Draft
from rule_export.planner.pattern_rules import join_matches, replace_single_ops
from rule_export.planner.recut import recut_groups
from rule_export.planner.siblings import batch_matmuls, merge_horizontally


@dataclass(frozen=True)
class Phase:
    name: str
    takes: Callable[[Edge], bool] | None = None
    """Which edges it merges, to a fixpoint, with those of earlier phases that have become possible."""
    step: Callable[[Draft], None] | None = None
    """Proposes what is no edge. It runs first."""
    needs_library_op: bool = False
    """Whether it can be skipped in a graph without a matmul, conv, window or gather."""


MERGES = (
    # Any other merge could take one of its ops.
    Phase("attention", step=merge_attention),
    # An epilogue would tie the norm to its activation.
    Phase("folds", step=fold_convs),
    # A sum of gathered rows saves more than whatever else could take the sum.
    Phase("embedding bags", lambda e: e.classes == ("gather", "reduce"), needs_library_op=True),
    # Our matmul must beat the library's and a whole fused chain, so the chain forms first.
    Phase("elementwise chains", lambda e: e.is_plain and "reduce" not in e.classes and not e.is_multi_use),
    # Arithmetic hides behind a layout op's moves, and not in a reduction, which has enough of its own.
    Phase("reductions", lambda e: e.is_plain and not e.is_multi_use and not e.is_unclaimed_epilogue),
    # Such a value is written anyway. Made early, these would tie up ops that can save a write too.
    Phase("multi-use values", lambda e: e.is_plain and not e.is_unclaimed_epilogue),
    # It copies its operands into tiles anyway, so a transpose costs it less than the matmul before.
    Phase("around attention", lambda e: "attention" in e.classes, needs_library_op=True),
    Phase(
        "epilogues",
        lambda e: not e.is_plain and not e.is_siblings and e.classes[1] not in CONTRACTIONS,
        needs_library_op=True,
    ),
    # As an epilogue, a chain saves a write and a read. In a reduction it saves no more.
    Phase("unclaimed epilogues", lambda e: e.is_plain, needs_library_op=True),
    Phase("batches", lambda e: e.is_siblings, batch_matmuls, needs_library_op=True),
    # Last, so that what several matmuls read joins their batch, and not one of them.
    Phase("prologues", lambda e: True, needs_library_op=True),
)
PHASES = (
    *MERGES,
    # Their baseline is the plan so far. One that wins a conflict starts the merges again.
    Phase("patterns", step=lambda draft: join_matches(draft, partial(run_phases, phases=MERGES))),
    # It goes over all that the merges have made, and must know the matches so as to leave them whole.
    Phase("cuts", step=recut_groups),
    # They must not block a merge along an edge.
    Phase("horizontal", step=merge_horizontally),
    Phase("single-op replacements", step=replace_single_ops),
)


def run_phases(draft: Draft, phases: Sequence[Phase] = PHASES) -> None:
    is_plain = all(node.kind in (*PLAIN, "view", "opaque") for node in draft.facts.graph.nodes)
    edges = Edges(draft.facts, draft.policy)
    due: list[Callable[[Edge], bool]] = []
    for phase in (phase for phase in phases if not (is_plain and phase.needs_library_op)):
        if phase.step:
            phase.step(draft)
        if phase.takes:
            due.append(phase.takes)
            draft.merge_to_fixpoint(partial(edges.is_among, due))
