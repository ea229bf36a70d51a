import pytest

from discovery.shipped_labels import main
from gpu_profiler.labels.parquet import export_labels, read_labels
from tests.discovery.made_up import DEVICE, mining_of, store_of

pytestmark = pytest.mark.slow

MODEL = """<ir_version: 8, opset_import: ["" : 17]>
g (float[n,32] x) => (float[n,32] y) { a = Neg(x) b = Exp(a) y = Softmax(b) }"""


def test_labels_are_chosen_measured_and_added_to_those_of_other_devices(tmp_path, capsys):
    (tmp_path / "m.onnxtxt").write_text(MODEL)
    export_labels(store_of(mining_of("lstm"), count=60), shipped := tmp_path / "cpu.parquet")

    def run(step, folder):
        given = ["--models", tmp_path / "m.onnxtxt", "--labels", shipped, "--count", 8]
        return main(list(map(str, [step, tmp_path / folder, *given])))

    assert "has no label" in run("ship", "first")
    for folder, total in (("first", 68), ("second", 76)):
        assert not any(run(step, folder) for step in ("choose", "measure", "measure", "ship"))
        assert "measured=0" in capsys.readouterr().out
        labels, origins = read_labels(shipped)
        assert len(labels) >= total - 4 and sum(label.device == DEVICE for label in labels) == 60
        assert all(origins[label.sample.key] for label in labels)
    assert any(label.sample.free for label in labels)
