"""The runs of the original model that a result is compared with."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import onnx
from onnx import ModelProto

from hostutil.garbage_collection import release_memory
from opgraph.onnx_io.input_sizes import with_formulas
from ort_backend.check.crash_recovery import Attempts
from ort_backend.check.differences import Outputs
from ort_backend.check.inner_sizes import Inner, inner_sizes, tensors_of
from ort_backend.check.kv_cache import decoder_of
from ort_backend.check.probe import Names, Probe
from ort_backend.check.seeded_ops import has_random_ops, seeded
from ort_backend.check.size_search import Failure, search_sizes
from ort_backend.load.node_order import drop_unneeded
from ort_backend.load.optimize import read_proto
from ort_backend.load.optimize_model import Optimised
from ort_backend.load.sample_inputs import Inputs, Sizes, Unchecked
from ort_backend.load.weights import gather_weights
from ort_backend.sessions import Endless, Feeds, Level, RuntimeRefusal, checking_session, run, run_limit_s

_LEAST_PAST = 5
_MOST_SETTINGS = 4
_MOST_ELEMENTS = 1 << 27
"""In all the values of a run. Where the default sizes give more, the model is compared at smaller ones."""
_LEAST_SHRUNK = 8


@dataclass(frozen=True)
class Trial:
    sizes: Sizes
    feeds: Feeds
    wanted: Outputs


class Original:
    """Raises `Unchecked` if it runs on no made-up inputs, and `RuntimeRefusal` if not on the user's."""

    def __init__(self, optimised: Optimised, session: Any, attempts: Attempts) -> None:
        """`session` holds the user's model."""
        self.optimised, self.attempts = optimised, attempts
        self.inputs = optimised.inputs
        """With the settings on which it runs."""
        self.notes: list[str] = []
        self._decoder = decoder_of(optimised.model.graph, optimised.inputs)
        self._limit_s = run_limit_s(optimised.model)
        probe = self._size_probe()
        first = self._first(probe.session if probe else session)
        self.sizes = first.sizes
        """To decide for."""
        self.inner = Inner()
        if probe:
            self.inner = inner_sizes(optimised.graph, self._tensors, probe.views(first.feeds, first.wanted))
            del probe
            smaller = next(self.runs(session, self._shrunk(first.sizes)), None)
            first = smaller or next(self.runs(session, [first.sizes], seed=0), None) or self._first(session)
        self.trials = [first]
        if sizes := self.trials[0].sizes:
            self._add(session, self._second_sizes(sizes), "The model runs at no second size that was tried.")
        if decoder := self._decoder:
            step, past = decoder.lengths(sizes)
            missed = "The model seems to have a cache, but runs at no decode step that was tried."
            self._add(session, decoder.sizes(sizes, 1, max(past, _LEAST_PAST)), missed)
            self._add(session, decoder.sizes(sizes, max(step // 2 + 1, 2), 0), "")
        known = [trial.sizes for trial in reversed(self.trials)]
        for inputs in islice(self.inputs.other_settings(), _MOST_SETTINGS):
            self.trials += islice(self.runs(session, known, inputs), 1)
        self.trials = deepcopy(self.trials)  # An output holds on to all the memory of its session.
        self.file = optimised.original
        """Whose first runs, in any session, give the outputs of the trials."""
        if has_random_ops(optimised.model):
            self.file = self._seeded_file()
            session = checking_session(self.file, optimised.level)
            self.trials = [
                replace(t, wanted=deepcopy(run(session, t.feeds, self._limit_s))) for t in self.trials
            ]

    def session_of(
        self, model: ModelProto, level: Level, library: Path | None = None, **choices: bool
    ) -> Any:
        """For a model whose weights lie where the optimised one's do. Its random ops are seeded."""
        path = self.optimised.data.with_name(f"{self.optimised.data.name}.trial")
        onnx.save(seeded(model), path, format="protobuf")
        release_memory()
        return checking_session(path, level, library, **choices)

    def runs(
        self, session: Any, candidates: Iterable[Sizes], inputs: Inputs | None = None, seed: int = 1
    ) -> Iterator[Trial]:
        """The outputs of the unfused model in `session`, at each of the sizes that it accepts."""
        for sizes in candidates:
            try:
                yield self._run(session, sizes, inputs or self.inputs, seed)
            except RuntimeRefusal:
                continue

    def probe(self, shapes: Names, values: Names) -> Probe:
        load = partial(self.session_of, level="none", shapes_first=True)
        return Probe(self.optimised.model, shapes, values, load, self.attempts)

    def _size_probe(self) -> Probe | None:
        """None if the inputs give every size."""
        optimised = self.optimised
        if optimised.graph.sizes.keys() <= optimised.dims.keys():
            return None
        self._tensors = tensors_of(optimised.model, optimised.graph)
        try:
            return self.probe(self._tensors, {})
        except RuntimeRefusal:
            return None

    def _shrunk(self, sizes: Sizes) -> list[Sizes]:
        """A sentence of the default length is seconds of speech, and a comparison takes a dozen runs."""
        long = {axis.symbol for axis in self.inputs.long_axes}.intersection(self.optimised.free)
        if self.inner.elements <= _MOST_ELEMENTS or not long or self.inputs.are_given or self._decoder:
            return []
        factor = 2 ** math.ceil(math.log2(self.inner.elements / _MOST_ELEMENTS) / len(long))
        smaller = {name: max(sizes[name] // factor, min(sizes[name], _LEAST_SHRUNK)) for name in long}
        return [with_formulas({**sizes, **smaller}, ())]

    def _seeded_file(self) -> Path:
        source, data = self.optimised.original, self.optimised.data
        model, path = seeded(read_proto(source)), data.with_name(f"{data.name}.seeded")
        gather_weights(model, source.parent, data.with_name(f"{path.name}.data"))
        onnx.save(model, path, format="protobuf")
        return path

    def _run(self, session: Any, sizes: Sizes, inputs: Inputs, seed: int = 0) -> Trial:
        feeds = inputs.feeds(sizes, seed)
        uses = [(each.settings[:1], each.length_of, each.spread) for each in inputs.inputs]
        with self.attempts.at(f"original at {sorted(sizes.items())} with {uses}"):
            return Trial(sizes, feeds, run(session, feeds, self._limit_s))

    def _add(self, session: Any, candidates: Iterable[Sizes], if_none: str) -> None:
        distinct = {tuple(sorted(sizes.items())): sizes for sizes in candidates}.values()
        trial = next(self.runs(session, distinct), None)
        if trial and all(trial.sizes != other.sizes for other in self.trials):
            self.trials.append(trial)
        elif if_none and not trial:
            self.notes.append(if_none)

    def _first(self, session: Any) -> Trial:
        usual = self.inputs = self.optimised.inputs
        try:
            return self._run(session, usual.sizes, usual)
        except RuntimeRefusal as error:
            if usual.are_given:
                raise RuntimeRefusal(f"the original does not run on those inputs: {error}") from error
            others = [
                *islice(usual.other_settings(), _MOST_SETTINGS),
                *[usual.plain()] * (usual.plain() != usual),
            ]
            for inputs in [] if isinstance(error, Endless) else [usual, *others]:
                self.inputs, sizes = inputs, self._search(inputs)
                if trial := next(self.runs(session, [] if sizes is None else [sizes]), None):
                    return trial
            raise Unchecked(
                f"it does not run on made-up inputs: {error}\n"
                "Give it real ones with --inputs FILE.npz, or its sizes with --dim."
            ) from error

    def _search(self, inputs: Inputs) -> Sizes | None:
        optimised = self.optimised
        if not optimised.free:
            return inputs.sizes
        numbered = ModelProto()
        numbered.CopyFrom(optimised.model)
        drop_unneeded(numbered.graph)  # Depth first, as ONNX Runtime runs them.
        for at, node in enumerate(numbered.graph.node):
            node.name = f"node {at}"
        session = self.session_of(numbered, "none")

        def failure_at(sizes: Sizes) -> Failure | None:
            try:
                self._run(session, sizes, inputs)
            except Endless:
                raise
            except RuntimeRefusal as error:
                named = re.search(r"Name:'node (\d+)'", str(error))
                return Failure(int(named[1]), str(error)[named.end() :]) if named else Failure(-1, "")
            return None

        try:
            return search_sizes(optimised.model, inputs, optimised.free, self._decoder, failure_at)
        except Endless:
            return None

    def _second_sizes(self, first: Sizes) -> Iterator[Sizes]:
        """The most telling first. A model may need multiples, or tie two symbols."""
        odd = {name: size // 2 + 1 if size > 2 else size + 2 for name, size in first.items()}
        if self._decoder:
            yield from self._decoder.sizes(odd, *self._decoder.lengths(odd))
        doubled = {name: 2 * size for name, size in first.items()}
        for changed in (odd, doubled):
            yield with_formulas(changed, ())
        for changed in (odd, doubled):
            for name, size in changed.items():
                if (sizes := with_formulas({**first, name: size}, [name])) != first:
                    yield sizes
