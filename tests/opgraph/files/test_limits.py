"""A small file that stands for far more is refused, or imported, without growing."""

import re

import onnx
import pytest

from hostutil.errors import ModelError
from opgraph import limits
from opgraph.onnx_io.importer import load
from tests.opgraph.onnx_runs import ROOT, graph_of, parse

SIGNATURE = "g (bool C, float[4] X) => (float[4] Y)"


def refusal(tmp_path, model):
    path = tmp_path / ("m.onnxtxt" if isinstance(model, str) else "m.onnx")
    path.write_bytes(model.encode() if isinstance(model, str) else model.SerializeToString())
    with pytest.raises(ModelError, match=re.escape(str(path))) as caught:
        load(path)
    return str(caught.value)


def calling(depth, calls, leaf="y = Relu(x)"):
    """Each function calls the next one `calls` times."""
    bodies = [
        " ".join(f"v{at + 1} = custom.F{level + 1}({f'v{at}' if at else 'x'})" for at in range(calls))
        + f" y = Identity(v{calls})"
        for level in range(depth - 1)
    ]
    functions = (
        f'<domain: "custom", opset_import: ["" : 18, "custom" : 1]> F{level} (x) => (y) {{ {body} }}'
        for level, body in enumerate([*bodies, leaf])
    )
    return parse(f"{SIGNATURE} {{ Y = custom.F0(X) }} {' '.join(functions)}")


def branching(depth, innermost="Relu(X)"):
    for level in range(depth):
        then = f"a () => (float[4] t{level}) {{ t{level} = {innermost} }}"
        innermost = f"If<then_branch = {then}, else_branch = b () => (float[4] e) {{ e = Neg(X) }}>(C)"
    return f'<ir_version: 9, opset_import: ["" : 18]> {SIGNATURE} {{ Y = {innermost} }}'


def test_too_many_nodes_are_refused(tmp_path):
    model = parse(f"{SIGNATURE} {{ Y = Relu(X) }}")
    model.graph.MergeFromString(b"\n\0" * limits.MAX_NODES)
    assert "more than 500,000 nodes" in refusal(tmp_path, model)


def test_functions_that_multiply_are_refused_before_they_are_inlined(tmp_path):
    assert "more than 500,000 nodes" in refusal(tmp_path, calling(60, 2))
    assert len(graph_of(calling(8, 2)).working_nodes) == 128


def test_functions_that_multiply_a_constant_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("opgraph.files.inline_functions.MAX_INLINED_BYTES", 1 << 20)
    leaf = f"c = Constant<value = float[4096] {{{','.join('1' * 4096)}}}>() y = Add(x, c)"
    assert "would add more than 1 MiB" in refusal(tmp_path, calling(12, 2, leaf))


def test_calls_nest_up_to_the_limit(tmp_path):
    assert len(graph_of(calling(limits.MAX_CALL_DEPTH, 1)).working_nodes) == 1
    for depth in (limits.MAX_CALL_DEPTH + 1, 2000):
        assert "nested more than 100 deep" in refusal(tmp_path, calling(depth, 1))
    assert "recursive" in refusal(tmp_path, calling(3, 1, "y = custom.F1(x)"))


def test_subgraphs_nest_up_to_the_limit(tmp_path):
    deepest = onnx.parser.parse_model(branching(limits.MAX_SUBGRAPH_DEPTH))
    assert set(graph_of(deepest).nodes[-1].inputs) >= {"C", "X"}
    for depth in (31, 50):
        assert "nested more than 30 deep" in refusal(tmp_path, branching(depth))
    assert "brackets are nested" in refusal(tmp_path, branching(300))
    assert "brackets are nested" in refusal(tmp_path, f"g ({'seq(' * 100_000}")


def test_brackets_in_quotes_and_comments_do_not_count(tmp_path):
    (tmp_path / "m.onnxtxt").write_text(
        f'# {"(" * 300}\n<ir_version: 9, doc_string: "\\"{"[" * 300}", opset_import: ["" : 18]>'
        f"{SIGNATURE} {{ Y = Relu(X) }}"
    )
    assert load(tmp_path / "m.onnxtxt").graph.nodes


def test_sparse_tensors_are_refused_wherever_they_are(tmp_path):
    for place in (
        lambda graph: graph.sparse_initializer.add(),
        lambda graph: graph.node[0].attribute[0].g.sparse_initializer.add(),
        lambda graph: graph.node[0].attribute.add().sparse_tensor,
    ):
        model = onnx.parser.parse_model(branching(1))
        place(model.graph).dims.append(2**40)
        assert "sparse" in refusal(tmp_path, model)


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize(
    ("start", "step"),
    [
        ("Shape(X)", "{0} = Mul({1}, {1})"),
        ("Shape(X)", "a{0} = Add({1}, one) {0} = Div(a{0}, {1})"),
        ("Shape(X)", "{0} = Concat<axis = 0>({1}, {1})"),
        ("Cast<to = 7>(X)", "{0} = Gather({1}, {1})"),
        ("Identity(X)", "s{0} = Shape({1}) {0} = Tile({1}, s{0})"),
    ],
)
def test_shapes_that_double_at_each_node_are_given_up(start, step, symbolic):
    steps = " ".join(step.format(f"v{at + 1}", f"v{at}") for at in range(80))
    model = parse(f"g (float[N,M] X) => (Y) <int64 one = {{1}}> {{ v0 = {start} {steps} Y = Identity(v80) }}")
    graph = graph_of(model, symbolic=symbolic)
    assert max(len(str(tensor)) for tensor in graph.types.values()) < 100_000


def test_the_docs_state_each_limit():
    text = (ROOT / "docs" / "reference.md").read_text().partition("## Limits")[2]
    for name, limit in vars(limits).items():
        if name.startswith("MAX_"):
            spelled = (f"{limit >> 20:,} MiB", f"{limit / 1e9:g} GB") if "BYTES" in name else (f"{limit:,}",)
            assert any(f"| {each} |" in text for each in spelled), name
