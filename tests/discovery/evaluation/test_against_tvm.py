"""The TVM-style policy against the groups that TVM itself forms. `pytest -s` prints the agreement."""

import pytest

from discovery.evaluation.policies.tvm import tvm_groups
from discovery.evaluation.regions import regions_in
from discovery.mining.mine import Model, structure_of
from opgraph.onnx_io.importer import load
from tests.discovery.made_up import ZOO

pytestmark = pytest.mark.slow

MODELS = (
    *("adamw", "bert", "convnext", "dlrm", "efficientnet", "gpt2", "llama_decode", "llama_prefill", "lstm"),
    *("mobilenet_v2", "preprocessing", "resnet50", "swin", "t5", "unet_block", "vit", "whisper_encoder"),
)


def test_the_groups_are_those_of_fuse_ops_but_for_views_and_gathers():
    pytest.importorskip("tvm", reason="`make test-slow` installs the extra `tvm`")
    from tests.discovery.evaluation.real_tvm import fuse_ops_groups

    models = [Model(name, ZOO, name, load(ZOO / f"{name}.onnx", {}).graph, None, {}) for name in MODELS]
    groups = {structure_of(r.group): r.group for dense in (False, True) for r in regions_in(models, dense)}
    exact, others = [], []
    for group in groups.values():
        ours, real = tvm_groups(group), fuse_ops_groups(group)
        if any(node.kind in ("view", "gather") for node in group.nodes):
            assert len(ours) <= len(real), "it must never fuse less than TVM"
            others.append(ours == real)
        else:
            assert ours == real, [node.op for node in group.nodes]
            exact.append(True)
    print(f"Equal in all {len(exact)} regions, and in {sum(others)} of {len(others)} with a view or gather.")
    assert len(exact) >= 50
