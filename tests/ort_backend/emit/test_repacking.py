import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

from kernelgen.ir.packing import panels
from ort_backend.emit.repacking import copies


def random_packing(random, depth, columns):
    order = [(0, 1), (1, 0), None][random.integers(3)]
    shape = (depth, columns)
    return order and panels(
        shape, shape, order, *(shape[at] for at in order), int(random.choice([8, 12, 24]))
    )


@pytest.mark.parametrize("seed", range(40))
def test_the_copies_turn_any_packing_into_any_other(seed):
    random = np.random.default_rng(seed)
    weight = random.standard_normal(random.integers(1, 50, 2))
    stored, wanted = (random_packing(random, *weight.shape) for _ in range(2))
    held = (stored.pack(weight) if stored else weight).ravel()
    for copy in copies(stored, wanted):
        (extents, *strides), result = np.array(copy.axes).T, np.zeros(copy.elements)
        source, target = (as_strided(a, extents, s * 8) for a, s in zip((held, result), strides, strict=True))
        target[...], held = source, result
    np.testing.assert_array_equal(held, (wanted.pack(weight) if wanted else weight).ravel())
    assert not copies(wanted, wanted)
