"""The pipeline on real kernels and real timings. Nothing here depends on how fast they are."""

import time

import pytest

from discovery.evaluation.timing_store import PlanStore
from discovery.mining.mine import mine
from discovery.pipeline import discover
from discovery.sampling.label_budget import label
from discovery.sampling.queue import in_order
from gpu_profiler.backends.registry import open_device
from gpu_profiler.labels.store import LabelStore
from tests.discovery.made_up import ZOO

pytestmark = pytest.mark.slow

GATE = """<ir_version: 8, opset_import: ["" : 17]>
gate (float[32,64] x, float[32,64] z) => (float[32,64] y) { a = Tanh(x) b = Mul(a, z) y = Relu(b) }"""


def test_a_rerun_goes_on_where_the_last_one_stopped(tmp_path):
    mining = mine([ZOO / "lstm.onnx"])
    device, store = open_device("cpu", 1, 0, tmp_path), LabelStore()

    def interrupted_after(new_labels):
        last = len(store.labels(device.info)) + new_labels

        def progress(_stage, _done, _total, remark):
            if len(store.labels(device.info)) == last:
                time.sleep(1)  # The timer runs ahead meanwhile, and the interrupt keeps what it finishes.
                raise KeyboardInterrupt(remark)

        with pytest.raises(KeyboardInterrupt) as interrupt:
            label(mining, device, store, 600, progress)
        return str(interrupt.value)

    assert interrupted_after(40) == "40 measured, 0 reused, 0 failed"
    kept = len(store.labels(device.info))
    assert kept >= 40
    assert interrupted_after(5) == f"5 measured, {kept} reused, 0 failed"
    labelled = {each.sample.key for each in store.labels(device.info)}
    assert labelled <= store.origins().keys()
    assert next(in_order(mining)).sample.key in labelled


def test_a_model_goes_the_whole_way_and_its_labels_give_the_same_rules_again(tmp_path):
    (tmp_path / "gate.onnxtxt").write_text(GATE)
    mining = mine([tmp_path / "gate.onnxtxt"], cache_dir=tmp_path)
    stages, plans = set(), PlanStore()
    store, device = LabelStore(), open_device("cpu", 1, 0, tmp_path)
    found = discover(
        mining, store, device, budget_s=120, plans=plans, progress=lambda stage, *_: stages.add(stage)
    )
    assert {"labelling", "learning", "timing plans"} <= stages
    assert found.samples == found.counts.measured and not found.counts.failures
    assert found.comparison.plain_reach.judged == 1 and found.speedup > 0
    assert any(note.startswith("No model was held out") for note in found.notes)

    again = discover(mining, store, None, budget_s=0, plans=plans)
    assert (again.candidates, again.speedup) == (found.candidates, found.speedup)
