import json

import pytest

from fusemine.workspace import shipped
from fusemine.workspace.mined_models import MinedModel, mined_models, record_models
from fusemine.workspace.workspace import Workspace
from hostutil.errors import FusemineError


@pytest.fixture
def workspace(tmp_path):
    return Workspace.at(tmp_path / "workspace")


def test_the_zoo_stands_in_without_a_record(workspace):
    assert [model.path for model in mined_models(workspace)] == list(shipped.ZOO_CORE)
    assert not workspace.root.exists()


def test_discoveries_add_up(workspace, tmp_path):
    own, bert = tmp_path / "own.onnx", shipped.ZOO / "bert.onnx"
    own.touch()
    record_models(workspace, [own, bert], {})
    record_models(workspace, [own], {"batch": 4})
    record_models(workspace, [own], {})
    found = mined_models(workspace)
    assert len(found) == 3
    assert all(m in found for m in (MinedModel(own, {}), MinedModel(own, {"batch": 4}), MinedModel(bert, {})))
    assert str(shipped.ZOO) not in (workspace.root / "models.json").read_text()


def test_a_model_that_is_gone_is_reported(workspace, tmp_path):
    record_models(workspace, [tmp_path / "gone.onnx", shipped.ZOO / "bert.onnx"], {})
    warnings = []
    assert [model.path.name for model in mined_models(workspace, warnings.append)] == ["bert.onnx"]
    assert "gone.onnx" in warnings[0]


@pytest.mark.parametrize(("text", "cause"), [("[", "damaged"), (json.dumps({"format": 9}), "format 9")])
def test_a_bad_record_is_named(workspace, text, cause):
    workspace.create()
    (workspace.root / "models.json").write_text(text)
    with pytest.raises(FusemineError, match=f"models.json.*{cause}"):
        mined_models(workspace)
