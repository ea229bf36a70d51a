import math

import numpy as np
import pytest

from ort_backend.check.kv_cache import Decoder
from ort_backend.load.sample_inputs import Input, Inputs
from ort_backend.measure.workloads import LONG_RUN_S, sizes_to_time


def inputs_of(centre, **shapes):
    return Inputs(tuple(Input(name, np.dtype("f"), shape, None) for name, shape in shapes.items()), centre)


def chosen(inputs, element_s, runs=lambda sizes: True, is_hinted=False, decoder=None):
    def probe(sizes):
        return inputs.elements(sizes) * element_s if runs(sizes) else None

    found = sizes_to_time(inputs, inputs.sizes, decoder, is_hinted, probe)
    assert all(map(runs, found))
    return [tuple(sizes.values()) for sizes in found]


TEXT = inputs_of({"batch": 1, "length": 128}, ids=("batch", "length"))
IMAGE = inputs_of({"n": 1, "h": 128, "w": 128}, x=("n", 3, "h", "w"))


def test_a_fixed_model_has_one_size():
    assert sizes_to_time(inputs_of({}, x=(3, 4)), {}, None, False, probe=None) == [{}]


def test_text_is_timed_short_odd_and_as_long_as_the_model_takes():
    assert chosen(TEXT, 1e-4, lambda sizes: sizes["length"] <= 512) == [(1, 8), (3, 61), (1, 128), (1, 512)]


def test_images_keep_the_multiples_that_the_model_needs():
    found = chosen(IMAGE, 3e-7, lambda sizes: sizes["h"] % 32 == sizes["w"] % 32 == 0)
    assert found[:3] == [(1, 32, 32), (3, 96, 96), (1, 128, 128)] and found[-1][1] >= 512


def test_a_side_that_must_stay_does_not_hold_the_other():
    assert len({w for _, _, w in chosen(IMAGE, 3e-7, lambda sizes: sizes["h"] == 128)}) >= 4


def test_rows_grow_where_only_the_batch_is_free_and_take_a_state_along():
    inputs = inputs_of({"n": 1, "s": 1}, x=("n", 64), state=(2, "s", 8))
    rows = [n for n, _ in chosen(inputs, 1e-6, lambda sizes: sizes["n"] == sizes["s"])]
    assert min(rows) == 1 and max(rows) > 1000 and any(n > 1 and n % 2 for n in rows)


@pytest.mark.parametrize("row_s", [0.01, 0.15])
def test_a_batch_of_slow_rows_stays_small(row_s):
    found = chosen(inputs_of({"n": 1}, x=("n", 1)), row_s, is_hinted=True)
    assert LONG_RUN_S / 2 < max(found)[0] * row_s < 1.5 * LONG_RUN_S


def test_a_quick_product_is_timed_thin_too():
    inputs = inputs_of({"m": 1, "k": 128, "n": 128}, a=("m", "k"), b=("k", "n"))
    assert any(n < 8 and k > 1000 for _, k, n in chosen(inputs, 1e-9))


@pytest.mark.parametrize("element_s", [1e-7, 1e-4, 1e-2, 0.1])
def test_time_is_bounded_but_a_hinted_size_is_always_timed(element_s):
    found = chosen(TEXT, element_s)
    assert len(found) >= 2 and max(map(math.prod, found)) * element_s <= max(2.2 * LONG_RUN_S, 17 * element_s)
    assert (1, 128) in chosen(TEXT, element_s, is_hinted=True)


def test_a_decoder_is_timed_at_a_decode_step():
    centre = {"batch": 1, "step": 128, "past": 128, "total": 256}
    inputs = inputs_of(centre, ids=("batch", "step"), mask=("batch", "total"), kv=("batch", 2, "past", 8))
    decoder = Decoder(inputs, frozenset([inputs.inputs[2].axis(2)]))
    found = chosen(inputs, 1e-5, lambda s: s["total"] == s["step"] + s["past"], decoder=decoder)
    assert (1, 1, 128, 129) in found and len(found) >= 4
