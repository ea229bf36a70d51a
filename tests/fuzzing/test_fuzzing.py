"""A seeded share of `python -m benchmarks.faults fuzz`."""

import pytest

from tests.fuzzing.trials import damaged_file, fuzz, seed_models, seed_rules


@pytest.mark.parametrize("seeds", [range(40), pytest.param(range(40, 400), marks=pytest.mark.slow)], ids=str)
def test_a_damaged_file_is_taken_or_refused_by_name(tmp_path, seeds):
    models, rules = seed_models(), seed_rules()
    outcomes, faults = fuzz(((seed, damaged_file(seed, models, rules)) for seed in seeds), tmp_path)
    assert faults == {}
    assert all(
        outcomes[suffix, outcome] for suffix in (".onnx", ".rules") for outcome in ("taken", "refused")
    )
