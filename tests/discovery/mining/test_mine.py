import shutil
import subprocess
import sys
from itertools import islice
from pathlib import Path

import onnx
import pytest

from discovery.mining.enumerate_merges import MAX_OPS, walk
from discovery.mining.mine import mine
from discovery.sampling.queue import in_order
from featurize import features_of
from fusemine.workspace.shipped import ZOO_CORE
from hostutil.errors import FusemineError
from opgraph.fusion.families import FAMILIES
from opgraph.fusion.legality import why_illegal
from opgraph.fusion.partition import Planner
from opgraph.fusion.sample import sample_of
from opgraph.targets import TARGETS
from tests.discovery.made_up import ZOO, mining_of, small_zoo
from tests.graphs import Builder
from tests.random_graphs import random_graph

CPU = TARGETS["cpu"].limits


def write(path, body, signature="(float[64,32] x, float[32,32] w) => (float[64,32] y)"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'<ir_version: 8, opset_import: ["" : 17, "mine" : 1]>\ng {signature} {{ {body} }}')
    return path


def ops_of(mined):
    return [node.op for node in mined.sample.group.nodes]


TWO_BLOCKS = "a = Neg(x) b = Exp(a) c = Hardmax(b) d = Neg(c) y = Exp(d)"


def test_a_place_counts_once_however_often_it_is_met(tmp_path):
    mining = mine([write(tmp_path / "m.onnxtxt", TWO_BLOCKS)], cache_dir=tmp_path / "cache")
    assert mining.models[0].optimised
    assert [(ops_of(mined), mined.frequency) for mined in mining.merges] == [(["Neg", "Exp"], 2)]
    assert sorted((ops_of(m), m.frequency) for m in mining.single_ops) == [(["Exp"], 2), (["Neg"], 2)]
    assert (mining.groups, mining.families, mining.unknown_ops) == (1, {"pointwise": 1}, {"Hardmax": 1})


def test_the_runtime_s_own_ops_are_mined_for_the_cpu_only(tmp_path):
    path = write(tmp_path / "m.onnxtxt", "s = Sigmoid(x) a = Mul(x, s) y = Neg(a)")
    cpu, cuda = (mine([path], target=target, cache_dir=tmp_path) for target in ("cpu", "cuda"))
    assert ["QuickGelu", "Neg"] in map(ops_of, cpu.merges)
    assert ["QuickGelu"] in map(ops_of, cpu.single_ops)
    assert ["QuickGelu", "Neg"] not in map(ops_of, cuda.merges)
    assert not cuda.single_ops


def test_a_model_that_the_runtime_refuses_is_still_mined(tmp_path):
    path = write(tmp_path / "custom.onnxtxt", "a = Neg(x) b = Exp(a) c = mine.Magic(b) y = Relu(c)")
    mining = mine([path], cache_dir=tmp_path / "cache")
    assert mining.groups == 1
    assert (sum(mining.unknown_ops.values()), mining.unknown_shapes) == (1, 1)
    assert mining.notes[0].startswith("custom was mined only as written")


def test_bad_files_are_named_and_skipped(tmp_path):
    (tmp_path / "empty.onnx").touch()
    (tmp_path / "corrupt.onnx").write_bytes((ZOO / "lstm.onnx").read_bytes()[:999])
    with pytest.raises(FusemineError, match=r"(?s)no usable model.*corrupt\.onnx.*empty\.onnx"):
        mine([tmp_path])
    write(tmp_path / "good.onnxtxt", TWO_BLOCKS)
    mining = mine([tmp_path])
    assert [model.name for model in mining.models] == ["good"]
    assert [bad.path.name for bad in mining.skipped] == ["corrupt.onnx", "empty.onnx"]
    assert all(bad.path.name in bad.reason for bad in mining.skipped)


def test_defaulted_and_unused_dimensions_are_reported(tmp_path):
    path = write(tmp_path / "m.onnxtxt", "a = Neg(x) y = Exp(a)", "(float[N,M] x) => (float[N,M] y)")
    mining = mine([path], {"N": 5, "typo": 3})
    assert list(mining.defaulted) == ["M"]
    assert mining.merges[0].sample.group.types["x0"].shape == (5, mining.defaulted["M"])
    assert "'typo'" in mining.notes[0]


def test_variants_share_an_architecture(tmp_path):
    write(tmp_path / "alpha-base.onnxtxt", TWO_BLOCKS)
    write(tmp_path / "renamed.onnxtxt", TWO_BLOCKS)
    write(tmp_path / "alpha" / "onnx" / "model.onnxtxt", "a = Abs(x) y = Sqrt(a)")
    write(tmp_path / "beta" / "model.onnxtxt", "a = Sin(x) y = Cos(a)")
    shutil.copy(ZOO / "lstm.onnx", tmp_path / "zebra.onnx")
    models = mine([tmp_path]).models
    assert sorted(model.architecture for model in models) == ["alpha", "alpha", "alpha", "beta", "lstm"]
    assert len({model.name for model in models}) == 5


def test_a_chain_is_met_early_and_late():
    b = Builder()
    x = b.input(8)
    for at in range(MAX_OPS + 8):
        x = b.op(("Neg", "Exp", "Abs")[at % 3], x)
    sizes = {tuple(map(len, place)) for place in walk(b.graph(), CPU)[0]}
    assert {(1, 1), (15, 1), (1, 15)} <= sizes
    assert any(min(size) > 1 for size in sizes)
    assert max(map(sum, sizes)) == MAX_OPS


@pytest.mark.parametrize("seed", range(20))
def test_every_mined_merge_is_legal(seed):
    graph = random_graph(seed)
    for place in walk(graph, CPU)[0]:
        assert not why_illegal(Planner(graph), [at for part in place for at in part], CPU)
        group = sample_of(graph, place).group
        assert not why_illegal(Planner(group), group.working_nodes, CPU)


def test_the_order_is_stable_and_gives_each_sample_once():
    keys = [mined.sample.key for mined in in_order(mining_of("preprocessing"))]
    assert len(keys) == len(set(keys))
    assert {mined.sample.key for mined in mining_of("preprocessing").merges} < set(keys)
    program = (
        "import sys; from pathlib import Path; from discovery.mining.mine import mine;"
        "from discovery.sampling.queue import in_order; import discovery.sampling.label_budget;"
        "print(*(m.sample.key for m in in_order(mine([Path(sys.argv[1])]))));"
        "assert not {'pandas', 'xgboost', 'sklearn', 'lark', 'networkx', 'mlflow'} & set(sys.modules)"
    )
    command = [sys.executable, "-c", program, ZOO / "preprocessing.onnx"]
    again = subprocess.run(command, capture_output=True, text=True, check=True, cwd=ZOO.parents[1])
    assert again.stdout.split() == keys


def test_a_short_prefix_is_a_useful_training_set():
    prefix = list(islice(in_order(small_zoo()), 250))
    assert {mined.sample.group.family for mined in prefix} == set(FAMILIES)
    assert len({origin.architecture for mined in prefix for origin in mined.origins} - {""}) == 6
    assert {mined.origins[0].own_shapes for mined in prefix} == {True, False}
    assert any(features_of(mined.sample)["recompute"] > 1 for mined in prefix)
    assert any(len(mined.sample.parts) > 2 for mined in prefix)


@pytest.mark.slow
def test_the_zoos_core_and_the_light_models_are_mined_whole(tmp_path):
    light = Path(onnx.__file__).parent / "backend" / "test" / "data" / "light"
    mining = mine([*ZOO_CORE, light], cache_dir=tmp_path)
    assert len(mining.models) == len(ZOO_CORE) + 9
    assert not mining.skipped and not mining.notes
    assert set(mining.families) == set(FAMILIES)
    assert max(len(mined.sample.group.working_nodes) for mined in mining.merges) >= 16
    assert {"SkipLayerNormalization", "BiasGelu", "QuickGelu"} <= {ops_of(m)[0] for m in mining.single_ops}


def test_a_file_whose_name_is_not_text_gets_a_name_that_is(tmp_path):
    write(tmp_path / "caf\udce9.onnxtxt", TWO_BLOCKS)
    assert mine([tmp_path]).merges[0].origins[0].model == r"caf\xe9"


def test_a_declared_architecture_that_is_not_text_is_ignored(tmp_path):
    model = onnx.parser.parse_model(write(tmp_path / "m.onnxtxt", TWO_BLOCKS).read_text())
    model.metadata_props.add(key="fusemine.architecture", value="@@@@")
    (tmp_path / "odd.onnx").write_bytes(model.SerializeToString().replace(b"@@@@", b"\xff" * 4))
    assert mine([tmp_path / "odd.onnx"]).models[0].architecture == "odd"


def test_what_apply_would_fuse_keeps_its_free_sizes(tmp_path):
    path = write(tmp_path / "m.onnxtxt", "a = Neg(x) y = Exp(a)", "(float[n,32] x) => (float[n,32] y)")
    merges = mine([path], {"n": 5}, cache_dir=tmp_path / "cache").merges
    shipped = {mined.applied: str(mined.sample.shipped.types["x0"]) for mined in merges}
    assert shipped == {True: "f32[n0,32]", False: "f32[5,32]"}
    assert {str(mined.sample.group.types["x0"]) for mined in merges} == {"f32[5,32]"}
