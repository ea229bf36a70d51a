import json

import pytest

from opgraph.fusion.sample import Sample, op_by_op
from opgraph.ops.dims import floor_quotient, read_dim, symbol
from tests.gpu_profiler.labelled import chain
from tests.random_families import random_family_group
from tests.random_graphs import random_group


@pytest.mark.parametrize("seed", range(6))
def test_a_sample_of_free_size_reads_back(seed):
    groups = [random_family_group(family, seed, True) for family in ("conv", "window", "attention")]
    for sample in map(op_by_op, [random_group(seed, True), *groups]):
        again = Sample.from_json(json.loads(json.dumps(sample.to_json())))
        assert (again, again.key, again.shipped.sizes) == (sample, sample.key, sample.shipped.sizes)


def test_each_size_and_its_fixed_twin_are_samples_of_their_own():
    free = chain("length")
    longer = Sample.of(free.free.deciding_for({"n0": 99}), free.parts)
    assert (free.group, longer.group, longer.free) == (chain(16).group, chain(99).group, free.free)
    assert len({free.key, longer.key, chain(16).key}) == 3


@pytest.mark.parametrize("sizes", [{}, {"n0": -1}, {"n0": 1.5}, {"n0": 1, "n1": 1}])
def test_wrong_sizes_are_refused(sizes):
    with pytest.raises(ValueError, match="its sizes"):
        Sample.from_json(chain("length").to_json() | {"sizes": sizes})


def test_an_extent_reads_back_and_nothing_else_does():
    n, m = symbol("n0"), symbol("n1")
    for dim in (n, 3 - 2 * n * m, floor_quotient(floor_quotient(n + 1, 2) * m + 5, 3) * n):
        assert read_dim(str(dim)) == dim
    for text in ("", "m", "n", "n0 / n1", "n0 / 0", "n0 ** 2", "n0()", "(" * 999, " * ".join(["n0"] * 99)):
        with pytest.raises(ValueError, match="is not an extent"):
            read_dim(text)
