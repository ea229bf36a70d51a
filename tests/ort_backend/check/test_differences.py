import numpy as np

from ort_backend.check.differences import is_noise


def test_a_scrambled_output_is_judged_by_its_usual_gap():
    rng = np.random.default_rng(0)
    wanted = rng.uniform(1, 2, 4000).astype(np.float32)

    def moved(size, share=1.0, spike=0.0):
        result = wanted + np.float32(size) * rng.standard_normal(4000, np.float32) * (
            rng.random(4000) < share
        )
        result[0] += spike
        return [result]

    assert is_noise(moved(0.2, spike=50), moved(0.2), [wanted])
    assert not is_noise(moved(0.6), moved(0.2), [wanted])
    assert not is_noise(moved(0.2, spike=500), moved(0.2), [wanted])
    assert not is_noise(moved(0.2, share=0.1, spike=20), moved(0.2, share=0.1), [wanted])
