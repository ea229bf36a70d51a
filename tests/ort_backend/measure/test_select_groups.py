import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ort_backend.measure.model_times import summary
from ort_backend.measure.select_groups import losers, sure_saving_us

_SHARES = st.lists(st.integers(-20, 20).map(lambda n: n / 128), min_size=3, max_size=3)


@settings(derandomize=True)
@given(st.lists(_SHARES, max_size=12))
def test_what_is_kept_loses_on_no_workload_and_only_what_loses_somewhere_goes(listed):
    shares = dict(enumerate(listed))
    lost = losers(shares)
    assert all(shares[group][at] < 0 for group, at in lost.items())
    assert all(sum(own[at] for group, own in shares.items() if group not in lost) >= 0 for at in range(3))


def test_a_small_loss_at_one_size_stays_only_while_others_make_up_for_it():
    mixed = {"large gain": [-0.01, 0.3], "small gain": [-0.01, 0.05]}
    assert losers(mixed | {"steady": [0.05, 0.05]}) == {}
    assert losers(mixed | {"steady": [0.015, 0.05]}) == {"small gain": 0}


@pytest.mark.parametrize("speedup", [0.8, 1, 1.2])
def test_a_busy_machine_never_turns_a_saving_round(speedup):
    random = np.random.default_rng(0)
    signs = []
    for _ in range(200):
        drift = random.uniform(1, 1.6, 9)
        stalls = np.where(random.random((2, 9)) < 0.2, random.uniform(0, 900, (2, 9)), 0)
        stock, fused = np.array([[100 * speedup], [100]]) * drift + stalls
        signs.append(np.sign(sure_saving_us(stock.tolist(), fused.tolist(), margin=0.03)))
    wanted = np.sign(speedup - 1)
    assert signs.count(wanted) > 160 and (not wanted or -wanted not in signs)


def test_a_model_loses_on_one_thread_by_its_median_and_on_several_only_beyond_the_noise():
    erratic = [(10, applied) for applied in (8, 9, 11, 11, 11, 12, 40)]
    assert summary({}, 1, erratic).speedup == pytest.approx(10 / 11)
    assert summary({}, 1, erratic).is_loss and not summary({}, 2, erratic).is_loss
    assert summary({}, 2, [(10, 11), (20, 23), (10, 12)]).is_loss
