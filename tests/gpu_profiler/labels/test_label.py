import numpy as np
import pytest

from gpu_profiler.labels.label import Timing
from gpu_profiler.measure.paired_timing import time_sides


@pytest.mark.parametrize(
    ("unfused_us", "verdict"), [(104, "win"), (102.9, "tie"), (100, "tie"), (97.2, "tie"), (96, "loss")]
)
def test_a_difference_under_three_percent_is_a_tie(unfused_us, verdict):
    timing = Timing((100.0,) * 7, (unfused_us,) * 7)
    assert (timing.verdict, timing.speedup, timing.noise) == (verdict, unfused_us / 100, 0)


def test_a_difference_inside_the_noise_is_a_tie():
    timing = Timing((100.0,) * 7, (80, 95, 105, 110, 115, 130, 140))
    assert timing.speedup == pytest.approx(1.1)
    assert timing.verdict == "tie"


def test_one_interrupted_round_of_many_is_not_noise():
    assert Timing((100.0,) * 15, (110.0,) * 14 + (900.0,)).verdict == "win"


def test_a_difference_smaller_than_the_subtracted_call_is_a_tie():
    assert Timing((0.01,) * 7, (0.8,) * 7, subtracted_us=3).verdict == "tie"
    assert Timing((10,) * 7, (20,) * 7, subtracted_us=3).verdict == "win"


class Clock:
    """A side whose rounds take made-up times."""

    def __init__(self, us, spread=0.0, seed=0):
        self.us, self.spread, self.rng = us, spread, np.random.default_rng(seed)

    def time_us(self, repeats):
        return self.us * float(np.exp(self.spread * self.rng.standard_normal()))


def test_rounds_go_on_only_near_a_boundary():
    clear, near = (time_sides(Clock(100), Clock(us)) for us in (200, 103.5))
    assert len(near.fused_rounds_us) > 3 * len(clear.fused_rounds_us)


def test_equal_sides_with_noisy_rounds_seldom_differ():
    verdicts = [time_sides(Clock(50, 0.1, seed), Clock(50, 0.1, seed + 1000)).verdict for seed in range(100)]
    assert verdicts.count("tie") >= 93


def test_the_empty_call_is_taken_off_the_unfused_side():
    timing = time_sides(Clock(10), Clock(25), empty_call=Clock(5))
    assert (timing.fused_us, timing.unfused_us, timing.subtracted_us) == (10, 20, 5)
    assert time_sides(Clock(0.1), Clock(4), empty_call=Clock(5)).verdict == "tie"
