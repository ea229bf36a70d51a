"""Compares an applied model with its original, before it is written."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from onnx import TensorProto

from hostutil.worker import Crash
from opgraph.graph import Graph
from ort_backend.check.crash_recovery import Attempts, persevering
from ort_backend.check.differences import Outputs, distance, largest_error, repeatable_outputs
from ort_backend.check.kernel_checks import unfit_fusions
from ort_backend.check.reference_runs import Original, checking_session
from ort_backend.emit.custom_op_library import Library
from ort_backend.emit.replace_groups import Fusion, rewritten, without_fallbacks
from ort_backend.load.load_model import Prepared
from ort_backend.load.sample_inputs import Sizes, Unchecked
from ort_backend.sessions import Level, RuntimeRefusal, run, run_limit_s

_AS_MUCH = 1.5
"""Two draws of the same rounding noise differ in size by up to about this."""
_MOST_TRIES = 32
"""In the search for the groups that change an output. Those that are not cleared by then stay unfused."""


@dataclass(frozen=True)
class Comparison:
    sizes: list[Sizes] = field(default_factory=list)
    """Where values were compared. A static model has one entry, which is empty."""
    max_error: float | None = 0
    notes: list[str] = field(default_factory=list)
    unfit: Mapping[int, str] = field(default_factory=dict)
    """Fusions that must be undone, by position, and why. If there are any, nothing else is known."""


@dataclass(frozen=True)
class Candidate:
    """An applied model, in its parts."""

    graph: Graph
    fusions: Sequence[Fusion]
    weights: Mapping[str, TensorProto]
    """The new ones."""
    library: Library | None


@dataclass(frozen=True)
class Comparer:
    """Both raise `Unchecked`, or `RuntimeRefusal` if the original does not run on the user's inputs."""

    sizes: Callable[[], Sizes]
    """At which the original runs."""
    compare: Callable[[Candidate], Comparison]


@contextmanager
def comparing(prepared: Prepared) -> Iterator[Comparer]:
    """Kernels may crash, and so may ONNX Runtime, so a child compares. It starts while the caller plans."""
    note = prepared.data.with_name(f"{prepared.data.name}.step")
    with persevering(partial(_start, prepared), note) as child:

        def call(*args: Any) -> Any:
            try:
                return child(*args)
            except Crash as crash:
                raise Unchecked(str(crash)) from crash

        yield Comparer(partial(call, None), call)


def _start(prepared: Prepared, attempts: Attempts) -> Callable[[Candidate | None], Sizes | Comparison]:
    original = Original(prepared, attempts)
    judge = _Judge(original)
    return lambda candidate: judge.compare(candidate) if candidate else original.trials[0].sizes


class _Differs(Exception):
    """Says how the outputs differ, as the end of a sentence."""


class _Judge:
    def __init__(self, original: Original) -> None:
        self._original, self._prepared, self._trials = original, original.prepared, original.trials
        self._names = repeatable_outputs(self._prepared.model)

    def compare(self, candidate: Candidate) -> Comparison:
        fusions = candidate.fusions
        try:
            unfit = (
                unfit_fusions(self._original, fusions, candidate.weights, candidate.library)
                if fusions
                else {}
            )
        except RuntimeRefusal as error:
            raise Unchecked(f"the values inside it cannot be read: {error}") from error
        if unfit:
            return Comparison(unfit=unfit)
        try:
            results = self._agreeing_results(candidate, range(len(fusions)))
        except _Differs as differs:
            return Comparison(unfit=self._culprits(candidate, str(differs)))
        notes = list(self._original.notes)
        if random := len(self._prepared.model.graph.output) - len(self._names):
            notes.append(f"Random ops reach {random} of the outputs; kernels were still checked one by one.")
        if noisy := [name for name in self._names if self._distance(results, name)]:
            ours, its_own = (self._error(side, noisy[:1]) for side in (results, self._control))
            notes.append(
                f"The model amplifies rounding: {noisy[0]!r} is up to {ours:.3g} from the original's. With "
                f"and without its optimisations, ONNX Runtime is up to {its_own:.3g} from itself there."
            )
        largest = self._error(results, self._names) if self._names else None
        return Comparison([trial.sizes for trial in self._trials], largest, notes)

    def _agreeing_results(self, candidate: Candidate, chosen: Sequence[int]) -> list[Outputs]:
        """Those of the kernels of the `chosen` fusions. Raises `_Differs`, also for their functions."""
        prepared, library = self._prepared, candidate.library
        fusions = [candidate.fusions[at] for at in chosen]
        model = rewritten(prepared, candidate.graph, fusions, candidate.weights.values(), library)
        sides = {"": (without_fallbacks(model), library.path if library else None)}
        if any(fusion.op for fusion in fusions):
            sides[" without the library"] = (model, None)
        results = []
        for side, (loaded, path) in sides.items():
            try:
                with self._original.attempts.at(f"model{side} with {[fusion.nodes for fusion in fusions]}"):
                    results.append(self._results(self._original.session_of(loaded, prepared.level, path)))
            except RuntimeRefusal as error:
                raise _Differs(f"the model fails{side}: {error}") from error
            for name in self._names:
                if (ours := self._distance(results[-1], name)) and not self._is_noise(ours, name):
                    error_found = self._error(results[-1], [name])
                    raise _Differs(
                        f"the output {name!r} differs from the original's{side}, by {error_found:.3g}"
                    )
        return results[0]

    def _is_noise(self, ours: float, name: str) -> bool:
        return ours <= _AS_MUCH * self._distance(self._control, name) < math.inf

    @cached_property
    def _control(self) -> list[Outputs]:
        """The original's outputs with ONNX Runtime's other kernels. They show how far rounding moves them."""
        level: Level = "all" if self._prepared.level == "none" else "none"
        try:
            with self._original.attempts.at("control"):
                return self._results(checking_session(self._prepared.source, level))
        except RuntimeRefusal:
            return [trial.wanted for trial in self._trials]

    def _culprits(self, candidate: Candidate, fault: str) -> dict[int, str]:
        """Halves the fusions again and again, and keeps each part with which the outputs still agree."""
        try:
            self._agreeing_results(candidate, [])
        except _Differs as differs:
            raise Unchecked(f"once ONNX Runtime has optimised it, {differs}") from None
        every = range(len(candidate.fusions))
        kept: list[int] = []
        faults, parts = dict.fromkeys(every, fault), deque(_halves(every))
        for _ in range(_MOST_TRIES):
            if not parts:
                break
            part = parts.popleft()
            if len(chosen := sorted([*kept, *part])) < len(every):
                try:
                    self._agreeing_results(candidate, chosen)
                    kept = chosen
                    continue
                except _Differs as differs:
                    faults |= dict.fromkeys(part, str(differs))
            parts.extend(_halves(part))
        return {at: f"with it, {faults[at]}" for at in every if at not in kept}

    def _results(self, session: Any) -> list[Outputs]:
        return [run(session, trial.feeds, run_limit_s(self._prepared.model)) for trial in self._trials]

    def _distance(self, results: Sequence[Outputs], name: str) -> float:
        pairs = zip(results, self._trials, strict=True)
        return math.hypot(*(distance(got[name], trial.wanted[name]) for got, trial in pairs))

    def _error(self, results: Sequence[Outputs], names: list[str]) -> float:
        pairs = zip(results, self._trials, strict=True)
        return max(largest_error(got, trial.wanted, names) for got, trial in pairs)


def _halves(part: range) -> list[range]:
    return [part[: len(part) // 2], part[len(part) // 2 :]] if len(part) > 1 else []
