import numpy as np
import pytest

from fusemine.gpu_check import cases, family_cases
from gpu_profiler.measure.periodic import PeriodicVerifier, period_along, period_of
from gpu_profiler.measure.tied_axes import common_extent, tied_axes
from opgraph.numpy_interpreter import evaluate
from opgraph.ops.tensors import DTYPES
from tests.random_families import FAMILIES, random_family_group
from tests.random_graphs import random_group


def right_outputs(group, feeds):
    results = zip(group.outputs, evaluate(group, feeds), strict=True)
    with np.errstate(all="ignore"):
        return [array.astype(DTYPES[group.types[name].dtype]) for name, array in results]


def test_wherever_a_period_is_found_the_whole_reference_repeats():
    groups = [random_group(seed) for seed in range(300)]
    groups += [random_family_group(family, seed) for family in FAMILIES for seed in range(20)]
    checked = set()
    for group in groups:
        for axes in dict.fromkeys(tied_axes(group).values()):
            if common_extent(group, axes) > 3 and (period := period_along(group, axes, 3)):
                verifier = PeriodicVerifier(group, period)
                assert verifier.mismatch(right_outputs(group, verifier.feeds)) == "", group.to_json()
                checked.add(group.family)
    assert checked >= {"pointwise", "layout", "reduce", "matmul_epilogue", "attention", "window"}


@pytest.mark.parametrize("wrong", [(0, 0), (1500, 17), (2047, 1023)])
def test_one_wrong_element_is_found_in_any_period(wrong):
    group = cases.softmax("f32", 2048, 1024)
    verifier = PeriodicVerifier(group, period_of(group))
    [output] = right_outputs(group, verifier.feeds)
    output[1000, 5] = np.nextafter(output[1000, 5], 1)
    assert verifier.mismatch([output]) == ""
    output[wrong] *= 1.01
    assert "period" in verifier.mismatch([output])


def test_a_large_group_is_verified_on_a_small_one_unless_it_is_reduced_whole():
    for group in (cases.layer_norm("f16", 65536, 4096), family_cases.matmul_gelu("f16", 65536, 1024, 1024)):
        assert period_of(group).group.types[group.outputs[0]].elements < 1 << 20
    assert period_of(cases.scaled_sum("f32", 1 << 24)) is None
    assert period_of(cases.layer_norm("f32", 64, 768)) is None
