"""The order in which samples are offered for labelling. Every prefix of it is a useful training set.

Time is shared out between kinds of sample, and within a kind between classes of group. Within a class
the architectures take turns, and each offers its frequent and costly samples first, one for each
structure before a second of any. No label has a say: the order follows from the models and the seed.
"""

from __future__ import annotations

import heapq
import math
import random
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice, zip_longest

from discovery.dataset.decision_kind import decision_kind_of
from discovery.mining.mine import Mined, Mining, structure_of
from discovery.sampling.device_sweeps import device_sweeps
from discovery.sampling.epilogues import with_epilogues
from discovery.sampling.family_sweeps import FAMILY_SWEEPS, sweeps_key
from discovery.sampling.free_sizes import at_other_sizes
from discovery.sampling.label_cost import Cost, cost_s, elements_in, host_cost_s, products_in
from discovery.sampling.shape_sweeps import (
    BROADCAST_SWEEPS,
    SINGLE_OP_SWEEPS,
    SWEEPS,
    Resize,
    Sweep,
    swept,
)
from discovery.sampling.synthetic_cases import hard_cases
from featurize import features_of
from featurize.group_class import PLAIN
from gpu_profiler.backends.registry import backend_of
from opgraph.fusion.sample import Sample
from opgraph.ops.table import OPS
from opgraph.ops.tensors import FLOATS
from opgraph.targets import TARGETS, Limits

LEADING_PATTERNS = 12
PATTERN_OPS = range(3, 17)
"""Two ops are a merge, and a reviewer cannot read a pattern of many more than a dozen."""
DENSE_OP_WEIGHT = 2.5
"""A matmul, conv or attention itself moves more of a model's time than any one merge around it."""
_LEAST_FAMILY_SHARE = 0.06
_NOT_APPLIED_UTILITY = 0.2
_SEED_DOUBLINGS = 3
"""How far the seed may move a sample's worth."""
_MORE_SIZES, _MORE_DENSE_SIZES = 2, 1
_QUICK_ELEMENTS, _QUICK_PRODUCTS = 2**23, 4e8

Stream = Iterator[Mined]


def in_order(mining: Mining, seed: int = 0, other_sizes: bool = True) -> Stream:
    """Each mined sample, sweep and hard case once, made as it is asked for."""
    limits = TARGETS[mining.target].limits
    huge = [Resize(size) for size in backend_of(mining.target).huge_bytes]
    merges, other_merges = _classes_by_family(mining.merges, seed)
    single_ops, other_single_ops = _classes_by_family(mining.single_ops, seed)
    others = list(
        zip(_weights(other_merges + other_single_ops), other_merges + other_single_ops, strict=True)
    )
    costly_producers = [[m for m in members if _has_costly_producer(m.sample)] for members in merges]
    last_merges = _last_merges(mining)
    own = [
        (22, _shared_out(map(iter, merges))),
        (5, _shared_out(map(iter, single_ops))),
        (5, iter(_by_utility(mining.patterns, seed))),
        (2, _shared_out(map(iter, last_merges))),
        (30, weighted_merge((weight, iter(members)) for weight, members in others)),
    ]
    made = [
        (14, _shared_out(_sweeps(members, SWEEPS, limits) for members in merges)),
        (3, _shared_out(_sweeps(members, BROADCAST_SWEEPS, limits) for members in costly_producers)),
        (4, _shared_out(_sweeps(members, SINGLE_OP_SWEEPS, limits) for members in single_ops)),
        (6, hard_cases(mining)),
        (2, with_epilogues(mining.single_ops)),
        (2, _shared_out(_sweeps(members, SWEEPS, limits) for members in last_merges)),
        (2, _shared_out(_sweeps(members, huge, limits) for members in merges + single_ops)),
        (16, weighted_merge((weight, _family_sweeps(members, limits)) for weight, members in others)),
    ]
    if backend_of(mining.target).swept_dtypes:
        # A rule speaks only for the types that it has labels of, and no shipped labels cover the rare ones.
        own.append((5, _shared_out(map(iter, _classes_without_floats(mining.merges, seed)))))
    mined_by_key = {m.sample.key: m for m in (*mining.patterns, *mining.merges, *mining.single_ops)}

    def as_mined(samples: Stream) -> Stream:
        return distinct(mined_by_key.get(mined.sample.key, mined) for mined in samples)

    samples = as_mined(for_device(as_mined(weighted_merge(own + made)), mining.target))
    yield from with_other_sizes(samples) if other_sizes else samples


def for_device(samples: Iterable[Mined], target: str) -> Stream:
    """If the backend has sweeps of its own, a sweep becomes one of those, and a model's sample gains two."""
    backend, limits = backend_of(target), TARGETS[target].limits
    sweeps = device_sweeps(backend)
    for mined in samples:
        is_own = any(origin.own_shapes for origin in mined.origins)
        if is_own or not backend.swept_bytes:
            yield mined
        for sweep in islice(sweeps, 2 if is_own else 1):
            if (sample := swept(mined.sample, sweep, limits)) and not (is_own and sample == mined.sample):
                yield replace(at_other_shapes(mined), sample=sample)


def distinct(samples: Iterable[Mined]) -> Stream:
    given = set()
    for mined in samples:
        if mined.sample.key not in given:
            given.add(mined.sample.key)
            yield mined


def with_other_sizes(samples: Iterable[Mined]) -> Stream:
    """A sample of free size is followed by itself at a few more. Compiling is most of a label's cost."""

    def followed(mined: Mined) -> Stream:
        yield mined
        others = filter(_is_quick, at_other_sizes(mined.sample))
        for sample in islice(others, _MORE_DENSE_SIZES if products_in(mined.sample) else _MORE_SIZES):
            yield replace(at_other_shapes(mined), sample=sample)

    return distinct(each for mined in samples for each in followed(mined))


def _is_quick(sample: Sample) -> bool:
    return elements_in(sample) <= _QUICK_ELEMENTS and products_in(sample) <= _QUICK_PRODUCTS


def at_other_shapes(mined: Mined) -> Mined:
    return replace(mined, origins=tuple(replace(origin, own_shapes=False) for origin in mined.origins))


def leading_patterns(mining: Mining) -> list[list[Mined]]:
    """For each of the structures that matter most, its pattern samples."""
    sized = (mined for mined in mining.patterns if len(mined.sample.parts) in PATTERN_OPS)
    structures = _grouped(_by_utility(sized), lambda mined: structure_of(mined.sample.group))
    return sorted(structures, key=lambda members: -sum(map(_utility, members)))[:LEADING_PATTERNS]


def _weights(classes: Sequence[Sequence[Mined]]) -> list[float]:
    """A class's share grows slowly with the models' time in it, and a rare family gets a share too."""
    shares = [
        float(sum(_places(mined) * cost_s(mined) for mined in members) ** 0.4)
        * (DENSE_OP_WEIGHT if decision_kind_of(members[0].sample).is_dense_op_itself else 1)
        for members in classes
    ]
    families = [members[0].sample.group.family for members in classes]
    totals: defaultdict[str, float] = defaultdict(float)
    for family, share in zip(families, shares, strict=True):
        totals[family] += share
    least = _LEAST_FAMILY_SHARE * sum(shares)
    return [share * max(1, least / totals[family]) for family, share in zip(families, shares, strict=True)]


def _places(mined: Mined) -> float:
    return mined.frequency * (1 if mined.applied else _NOT_APPLIED_UTILITY)


def _utility(mined: Mined) -> float:
    """Grows with frequency and size, until a sample is so large that it costs more than it tells."""
    return _places(mined) * math.sqrt(elements_in(mined.sample)) / cost_s(mined)


def _by_utility(samples: Iterable[Mined], seed: int = 0) -> list[Mined]:
    def shaken(mined: Mined) -> float:
        luck = random.Random(f"{seed} {mined.sample.key}").random()
        return float(_utility(mined) * 2 ** (_SEED_DOUBLINGS * luck))

    return sorted(samples, key=lambda mined: (-shaken(mined), mined.sample.key))


def _classes_by_family(samples: Sequence[Mined], seed: int) -> tuple[list[list[Mined]], list[list[Mined]]]:
    """The classes of pointwise, reduce and layout groups, and those of the other families."""
    classes = _classes(
        _by_utility(samples, seed),
        lambda mined: (
            decision_kind_of(mined.sample),
            mined.sample.group.family in PLAIN,
            not mined.sample.free,
        ),
    )
    plain = [members for members in classes if members[0].sample.group.family in PLAIN]
    return plain, [members for members in classes if members[0].sample.group.family not in PLAIN]


def _classes_without_floats(samples: Sequence[Mined], seed: int) -> list[list[Mined]]:
    whole = (m for m in samples if FLOATS.isdisjoint(t.dtype for t in m.sample.group.types.values()))
    return _classes(
        _by_utility(whole, seed), lambda m: (decision_kind_of(m.sample), features_of(m.sample)["dtype"])
    )


def _has_costly_producer(sample: Sample) -> bool:
    """Models seldom broadcast such a producer, and that is where fusing loses most."""
    return any(OPS[sample.group.nodes[at].op].cost >= OPS["Div"].cost for at in sample.parts[0])


def _last_merges(mining: Mining) -> list[list[Mined]]:
    """For each leading pattern, the merges that complete it."""
    by_group = {
        members[0].sample.group: members for members in _grouped(mining.merges, lambda m: m.sample.group)
    }
    return [
        [merge for pattern in patterns for merge in by_group[pattern.sample.group]]
        for patterns in leading_patterns(mining)
    ]


def _classes(samples: Iterable[Mined], class_of: Callable[[Mined], Hashable]) -> list[list[Mined]]:
    return [
        round_robin(
            round_robin(_grouped(own, lambda mined: structure_of(mined.sample.group)))
            for own in _grouped(members, lambda mined: mined.origins[0].architecture)
        )
        for members in _grouped(samples, class_of)
    ]


def _grouped(samples: Iterable[Mined], key: Callable[[Mined], Hashable]) -> list[list[Mined]]:
    groups: defaultdict[Hashable, list[Mined]] = defaultdict(list)
    for mined in samples:
        groups[key(mined)].append(mined)
    return list(groups.values())


def round_robin(lists: Iterable[Sequence[Mined]]) -> list[Mined]:
    """One of each list in turn, so that a short budget reaches them all."""
    return [mined for turn in zip_longest(*lists) for mined in turn if mined]


def _sweeps(samples: Sequence[Mined], sweeps: Sequence[Sweep], limits: Limits) -> Stream:
    """Every sample under every sweep, with both changing at each step."""
    # Streams start at different sweeps, or a short budget would meet only the first few.
    start = int(samples[0].sample.key, 16) if samples else 0
    for lap in range(start, start + len(sweeps)):
        for at, mined in enumerate(samples):
            if sample := swept(mined.sample, sweeps[(at + lap) % len(sweeps)], limits):
                yield replace(at_other_shapes(mined), sample=sample)


def _family_sweeps(samples: Sequence[Mined], limits: Limits) -> Stream:
    families = _grouped(samples, lambda mined: sweeps_key(mined.sample))
    return _shared_out(_sweeps(own, FAMILY_SWEEPS[sweeps_key(own[0].sample)], limits) for own in families)


def _shared_out(streams: Iterable[Stream]) -> Stream:
    return weighted_merge((1, stream) for stream in streams)


def weighted_merge(shares: Iterable[tuple[float, Stream]], cost: Cost = host_cost_s) -> Stream:
    """Interleaves streams so that, at any point, each has had about its share of the time."""

    def stamped(share: float, stream: Stream) -> Iterator[tuple[float, Mined]]:
        spent_s = 0.0
        for mined in stream:
            if (own_s := cost(mined)) < math.inf:
                spent_s += own_s
                yield spent_s / share, mined

    merged = heapq.merge(*(stamped(*pair) for pair in shares), key=lambda stamp: stamp[0])
    return (mined for _, mined in merged)
