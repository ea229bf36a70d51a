import re

import numpy as np
import onnx
import pytest

from fusemine.workspace import shipped
from opgraph.onnx_io.importer import load
from ort_backend.bench.bench import Side, seeded_feeds, with_weights

FILES = sorted(shipped.ZOO.glob("*.onnx"))


def test_the_zoo_is_wide_and_small_and_its_table_is_true():
    declared = {}
    for path in FILES:
        metadata = {p.key: p.value for p in onnx.load(path, load_external_data=False).metadata_props}
        declared[path.stem] = metadata["fusemine.architecture"]
    listed = re.findall(r"^\| `(\w+)` \| (\w+) \|", (shipped.ZOO / "README.md").read_text(), re.MULTILINE)
    assert dict(listed) == declared
    assert len(set(declared.values())) >= 60
    assert sum(path.stat().st_size for path in FILES) < 15e6
    assert set(shipped.ZOO_CORE) < set(FILES)


@pytest.mark.parametrize("name", ["regnet_int8", "mpnet_int8", "qwen3_int4"])
def test_a_quantised_model_imports_and_runs_without_its_weights(name, tmp_path):
    path = shipped.ZOO / f"{name}.onnx"
    assert not [node for node in load(path).graph.nodes if node.opaque.startswith("unknown shape")]
    model, is_drawn = with_weights(path, tmp_path, seed=0)
    feeds = seeded_feeds(model, {})
    outputs = Side(model, None, feeds).session().run(None, feeds)
    assert is_drawn and all(np.isfinite(output).all() for output in outputs)
