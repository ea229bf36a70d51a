import numpy as np
import pytest

from gpu_profiler.backends.cpu.run_numpy import run_c_kernel
from opgraph.numpy_interpreter import evaluate
from tests.graphs import Builder
from tests.kernelgen.cpu.test_kernel import with_lanes

# op: (error in units of the last place, absolute error allowed besides)
BOUNDS = {
    "Exp": (2, 0),
    "Log": (2, 0),
    "Sigmoid": (5, 1.2e-38),
    "Tanh": (7, 0),
    "Erf": (8, 0),
    "Softplus": (5, 1.2e-38),
    "Sin": (3, 1e-9),
    "Cos": (3, 1e-9),
}


def arguments():
    """Every 4,099th float32 of either sign, a dense range near zero, and the special values."""
    spread = np.arange(0, 0x7F800000, 4099, dtype=np.uint32).view(np.float32)
    dense = np.linspace(-110, 110, 1 << 19, dtype=np.float32)
    return np.concatenate([spread, -spread, dense, [np.inf, -np.inf, np.nan]], dtype=np.float32)


@pytest.mark.parametrize("lanes", [8, pytest.param(4, marks=pytest.mark.slow)])
@pytest.mark.parametrize("op", BOUNDS)
def test_error_is_within_its_bound(op, lanes, tmp_path):
    x, b = arguments(), Builder()
    group = b.group(b.op(op, b.input(x.size)))
    [got], [exact] = (
        run_c_kernel(group, [x], tmp_path, compiler=with_lanes(lanes)),
        evaluate(group, {"x0": x}),
    )
    with np.errstate(all="ignore"):
        rounded = exact.astype(np.float32)
        finite = np.isfinite(rounded)
        ulps = (np.abs(got - exact) - BOUNDS[op][1]) / np.spacing(np.abs(rounded))
    np.testing.assert_array_equal(got[~finite], rounded[~finite])
    assert ulps[finite].max() <= BOUNDS[op][0]


@pytest.mark.parametrize("op", ["Tanh", "Erf"])
def test_large_arguments_give_exactly_one(op, tmp_path):
    """Or Gelu, which adds 1 and multiplies by x, would grow on the negative side."""
    x, b = np.array([10, 1e4, 1e30, -10, -1e4, -1e30], np.float32), Builder()
    [got] = run_c_kernel(b.group(b.op(op, b.input(x.size))), [x], tmp_path)
    np.testing.assert_array_equal(got, np.sign(x))
