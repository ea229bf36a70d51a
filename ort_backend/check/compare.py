"""Compares an applied model with its original, before it is written."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from opgraph.files.external_data import size_bytes
from ort_backend.check.differences import (
    Outputs,
    distance,
    half_precision_values,
    is_noise,
    largest_error,
)
from ort_backend.check.kernel_checks import unfit_groups
from ort_backend.check.reference_runs import Original
from ort_backend.emit.emit_model import Emitted, Nodes, with_only
from ort_backend.emit.replace_groups import without_fallbacks
from ort_backend.load.optimize_model import Optimised
from ort_backend.load.sample_inputs import Sizes, Unchecked
from ort_backend.sessions import Level, RuntimeRefusal, checking_session, run, run_limit_s

_MOST_TRIES = 32
"""In the search for the groups that change an output. Those that are not cleared by then stay unfused."""
_MOST_FOLDED_BYTES = 64 << 20
"""Of packed weights. To fold their unpacking, ONNX Runtime holds every step of it for all of them at once."""


@dataclass(frozen=True)
class Comparison:
    sizes: list[Sizes] = field(default_factory=list)
    """Where values were compared. A static model has one entry, which is empty."""
    max_error: float | None = 0
    notes: list[str] = field(default_factory=list)
    unfit: Mapping[Nodes, str] = field(default_factory=dict)
    """Groups that must stay unfused, and why. If there are any, nothing else is known."""


class _Differs(Exception):
    """Says how the outputs differ, as the end of a sentence."""

    def __init__(self, how: str, in_fallbacks: bool) -> None:
        super().__init__(how)
        self.in_fallbacks = in_fallbacks


class OutputComparer:
    def __init__(self, original: Original) -> None:
        self.original, self._optimised, self._trials = original, original.optimised, original.trials
        self._names = [value.name for value in self._optimised.model.graph.output]
        self._sound: defaultdict[str, set[Nodes]] = defaultdict(set)
        """For each instruction set, the groups whose kernels have passed their own checks."""
        self._halves = half_precision_values(self._optimised.model, self._optimised.graph)

    def compare(self, optimised: Optimised, emitted: Emitted, isa: str = "") -> Comparison:
        """`optimised` has the graph that was planned, which is imported at the sizes that were found here."""
        new = [fusion for fusion in emitted.fusions if fusion.nodes not in self._sound[isa]]
        try:
            unfit = unfit_groups(self.original, replace(emitted, fusions=new)) if new else {}
        except RuntimeRefusal as error:
            raise Unchecked(f"the values inside it cannot be read: {error}") from error
        self._sound[isa].update(fusion.nodes for fusion in new if fusion.nodes not in unfit)
        if unfit:
            return Comparison(unfit=unfit)
        try:
            results = self._agreeing_results(emitted)
        except _Differs as differs:
            return Comparison(unfit=self._culprits(optimised, emitted, differs))
        notes = list(self.original.notes)
        if noisy := [name for name in self._names if self._distance(results, name)]:
            ours, its_own = (self._error(side, noisy[:1]) for side in (results, self._control))
            notes.append(
                f"The model amplifies rounding: {noisy[0]!r} is up to {ours:.3g} from the original's. With "
                f"and without its optimisations, ONNX Runtime is up to {its_own:.3g} from itself there."
            )
        largest = self._error(results, self._names) if self._names else None
        sizes = {tuple(sorted(trial.sizes.items())): trial.sizes for trial in self._trials}
        return Comparison(list(sizes.values()), largest, notes)

    def fault(self, emitted: Emitted) -> str:
        try:
            self._agreeing_results(emitted)
        except _Differs as differs:
            return str(differs)
        return ""

    def _agreeing_results(self, emitted: Emitted, with_fallbacks: bool = True) -> list[Outputs]:
        """Those of the kernels. Raises `_Differs`, also for their functions."""
        model, library, fusions = emitted.model, emitted.library, emitted.fusions
        sides = {"": (without_fallbacks(model), library.path if library else None)}
        if with_fallbacks and any(fusion.op for fusion in fusions):
            sides[" without the library"] = (model, None)
        results, level = [], self._optimised.level
        new_bytes = sum(map(size_bytes, emitted.weights.values()))
        for side, (loaded, path) in sides.items():
            try:
                with self.original.attempts.at(f"model{side} with {[fusion.nodes for fusion in fusions]}"):
                    folds = not side or new_bytes <= _MOST_FOLDED_BYTES
                    results.append(self._results(self.original.session_of(loaded, level, path, folds=folds)))
            except RuntimeRefusal as error:
                raise _Differs(f"the model fails{side}: {error}", bool(side)) from error
            for name in self._names:
                if self._distance(results[-1], name) and not self._is_noise(results[-1], name):
                    error_found = self._error(results[-1], [name])
                    raise _Differs(
                        f"the output {name!r} differs from the original's{side}, by {error_found:.3g}",
                        bool(side),
                    )
        return results[0]

    def _is_noise(self, results: Sequence[Outputs], name: str) -> bool:
        sides = (results, self._control, [trial.wanted for trial in self._trials])
        got, control, wanted = ([outputs[name] for outputs in side] for side in sides)
        return is_noise(got, control, wanted, name in self._halves)

    @cached_property
    def _control(self) -> list[Outputs]:
        """The original's outputs with ONNX Runtime's other kernels. They show how far rounding moves them."""
        level: Level = "all" if self._optimised.level == "none" else "none"
        try:
            with self.original.attempts.at("control"):
                return self._results(checking_session(self.original.file, level))
        except RuntimeRefusal:
            return [trial.wanted for trial in self._trials]

    def _culprits(self, optimised: Optimised, emitted: Emitted, fault: _Differs) -> dict[Nodes, str]:
        """Halves the fusions again and again, and keeps each part with which the outputs still agree."""
        try:
            self._agreeing_results(_with_only([], optimised, emitted))
        except _Differs as differs:
            raise Unchecked(f"once ONNX Runtime has optimised it, {differs}") from None
        every = range(len(emitted.fusions))
        kept: list[int] = []
        faults, parts = dict.fromkeys(every, str(fault)), deque(_halves(every))
        for _ in range(_MOST_TRIES):
            if not parts:
                break
            part = parts.popleft()
            if len(chosen := sorted([*kept, *part])) < len(every):
                try:
                    self._agreeing_results(_with_only(chosen, optimised, emitted), fault.in_fallbacks)
                    kept = chosen
                    continue
                except _Differs as differs:
                    faults |= dict.fromkeys(part, str(differs))
            parts.extend(_halves(part))
        return {emitted.fusions[at].nodes: f"with it, {faults[at]}" for at in every if at not in kept}

    def _results(self, session: Any) -> list[Outputs]:
        limit_s = run_limit_s(self._optimised.model)
        return [deepcopy(run(session, trial.feeds, limit_s)) for trial in self._trials]

    def _distance(self, results: Sequence[Outputs], name: str) -> float:
        pairs, is_half = zip(results, self._trials, strict=True), name in self._halves
        return math.hypot(*(distance(got[name], trial.wanted[name], is_half) for got, trial in pairs))

    def _error(self, results: Sequence[Outputs], names: list[str]) -> float:
        pairs = zip(results, self._trials, strict=True)
        return max(largest_error(got, trial.wanted, names) for got, trial in pairs)


def _with_only(chosen: Sequence[int], optimised: Optimised, emitted: Emitted) -> Emitted:
    return with_only({emitted.fusions[at].nodes for at in chosen}, optimised, emitted)


def _halves(part: range) -> list[range]:
    return [part[: len(part) // 2], part[len(part) // 2 :]] if len(part) > 1 else []
