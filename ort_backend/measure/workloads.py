"""The sizes at which a result is timed: small, odd and large ones around those that it was planned for."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product

from opgraph.onnx_io.input_sizes import is_formula, with_formulas
from ort_backend.check.kv_cache import Decoder
from ort_backend.load.sample_inputs import Inputs, Sizes
from ort_backend.sessions import Feeds

LONG_RUN_S = 0.4
"""Sizes stop growing where a run would take longer. Each is run some thirty times."""

_SMALL, _ODD, _THIN = 1 / 16, 0.48, 3
"""Shares of the first input's elements, and an extent."""
_ODD_BATCH, _LARGE_BATCH = 3, 32
_SHORTEST_LENGTH = 5
"""A free axis that starts shorter holds a batch or channels."""
_USUAL_ROWS = 16
_STRIDE = 32
"""Networks that halve an image and double it again need multiples of this."""
_MOST_ELEMENTS = 1 << 21
_MOST_VARIED = 3


@dataclass(frozen=True)
class Workload:
    sizes: Sizes
    feeds: Feeds


Probe = Callable[[Sizes], float | None]
"""The seconds that the original takes at those sizes, or None if it does not run there."""


def sizes_to_time(
    inputs: Inputs, centre: Sizes, decoder: Decoder | None, is_hinted: bool, probe: Probe
) -> list[Sizes]:
    """The original runs at `centre`, which is left out only if it is slow there and no user asked for it."""
    if not centre:
        return [centre]
    ladder = _Ladder(inputs, centre, decoder, probe)
    small = ladder.first(_SMALL, batch=1) or ladder.first(4 * _SMALL, batch=1)
    room = max(LONG_RUN_S / small.run_s, 2) if small else math.inf
    batch = _ODD_BATCH if room >= 2 * _ODD_BATCH else 1
    odd = ladder.first(min(_ODD, room * _SMALL / batch), batch, is_odd=True)
    rungs = [small, odd]
    if is_hinted or not (small and odd) or room * _SMALL >= 1 / 2:
        middle = ladder.at(centre)
        longer = ladder.growing(middle) if middle else []
        rungs += [middle, *longer[len(longer) // 2 - 1 :][:1], *longer[-1:]]
        if middle and middle.run_s * _LARGE_BATCH <= LONG_RUN_S / 2:
            rungs += [ladder.first(1, _LARGE_BATCH), *ladder.thin()]
    distinct = {_key(rung.sizes): rung.sizes for rung in rungs if rung}
    return list(distinct.values()) or [centre]


@dataclass(frozen=True)
class _Rung:
    sizes: Sizes
    run_s: float


class _Ladder:
    """A free dimension need not take every size, so each rung is the first of several at which it runs."""

    def __init__(self, inputs: Inputs, centre: Sizes, decoder: Decoder | None, probe: Probe) -> None:
        self._inputs, self._centre, self._decoder, self._probe = inputs, centre, decoder, probe
        self._tried: dict[tuple[tuple[str, int], ...], _Rung | None] = {}
        named = [name for name in centre if not is_formula(name)]
        trailing = {axis.symbol for axis in inputs.axes if axis.at or axis.rank == 1}
        batches = [name for name in named if "batch" in name.lower() or name not in trailing]
        self._lengths = {n: centre[n] for n in named if n not in batches and centre[n] >= _SHORTEST_LENGTH}
        short = [name for name in named if name not in self._lengths]
        self._batches = [short, batches]
        self._tied: list[str] = []
        if not self._lengths:  # Then the rows are all that varies.
            self._lengths = {name: max(centre[name], _USUAL_ROWS) for name in batches or short}
            self._batches, self._tied = [], [name for name in short if name not in self._lengths]
        sides = Counter(axis.input for axis in inputs.axes if axis.symbol in self._lengths)
        self._sides = max(sides.values(), default=1) if self._batches else 1

    def at(self, sizes: Sizes) -> _Rung | None:
        if (key := _key(sizes)) not in self._tried:
            fits = self._inputs.elements(sizes) <= max(_MOST_ELEMENTS, self._inputs.elements(self._centre))
            run_s = self._probe(sizes) if fits else None
            self._tried[key] = None if run_s is None else _Rung(sizes, run_s)
        return self._tried[key]

    def first(self, scale: float, batch: int | None = None, is_odd: bool = False) -> _Rung | None:
        """With `scale` times the centre's elements in each item of the batch."""
        lengths = self._scaled(scale, is_odd)
        rounded = {name: max(round(size / _STRIDE), 1) * _STRIDE for name, size in lengths.items()}
        alone = [{name: each[name]} for name in reversed(lengths) for each in (lengths, rounded)]
        batches = [dict.fromkeys(names, batch) for names in self._batches] if batch else []
        changes = product([lengths, rounded, *alone[: 2 * _MOST_VARIED]], [*batches, {}])
        options = (sizes for own, other in changes for sizes in self._complete(own | other, scale))
        return next(filter(None, map(self.at, options)), None)

    def growing(self, rung: _Rung) -> list[_Rung]:
        """Longer and longer, while the next run should still be short."""
        rungs, power = [], 1.0
        scale = min((self._centre[name] / size for name, size in self._lengths.items()), default=1)
        for factor in (4, 2):
            while rung.run_s * factor**power <= LONG_RUN_S:
                longer = self.first(scale * factor)
                if not longer or self._inputs.elements(longer.sizes) <= self._inputs.elements(rung.sizes):
                    break
                power = max(math.log(longer.run_s / rung.run_s, factor), 1)
                rungs.append(rung := longer)
                scale *= factor
        return rungs

    def thin(self) -> list[_Rung | None]:
        """Each length at a few elements and the others long, as in a matrix of one column. No image is so."""
        if len(self._lengths) < 2 or self._decoder or any(axis.rank > 3 for axis in self._inputs.axes):
            return []
        long = {name: _LARGE_BATCH * size for name, size in self._lengths.items()}
        options = (
            [lengths | {name: _THIN} for lengths in (long, self._lengths)]
            for name in list(long)[:_MOST_VARIED]
        )
        return [
            self.at({**self._centre, **first}) or self.at({**self._centre, **then}) for first, then in options
        ]

    def _scaled(self, scale: float, is_odd: bool) -> dict[str, int]:
        lengths = {name: max(round(n * scale ** (1 / self._sides)), 1) for name, n in self._lengths.items()}
        if not is_odd:
            return lengths
        stretch = 0.15 if self._sides > 1 else 0
        return {name: int(size * (1 + stretch * at)) | 1 for at, (name, size) in enumerate(lengths.items())}

    def _complete(self, changed: Sizes, scale: float) -> Iterator[Sizes]:
        sizes = with_formulas({**self._centre, **changed}, ())
        if self._decoder:
            step, past = (max(round(n * scale), 1) for n in self._decoder.lengths(self._centre))
            is_decoding = scale <= _SMALL
            yield from self._decoder.sizes(
                sizes, *((1, round(past / scale)) if is_decoding else (step, past))
            )
            return
        if self._tied:
            yield {**sizes, **dict.fromkeys(self._tied, max(changed.values()))}
        yield sizes


def _key(sizes: Sizes) -> tuple[tuple[str, int], ...]:
    return tuple(sorted(sizes.items()))
