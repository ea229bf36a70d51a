from ort_backend.load.node_order import drop_unneeded
from tests.ort_backend.applied import model_of, normal

NODES = ["b = Cos(x)", "dead = Mul(x, w)", "a = Sin(x)", "y = Sub(a, b)"]


def left_of(nodes, **options):
    graph = model_of(f"g (float[2] x) => (float[2] y) {{ {' '.join(nodes)} }}", w=normal(2)).graph
    drop_unneeded(graph, **options)
    return [node.output[0] for node in graph.node] + [tensor.name for tensor in graph.initializer]


def test_only_the_wiring_decides_the_order():
    assert left_of(NODES) == left_of(NODES[::-1]) == ["a", "b", "y"]


def test_the_written_order_can_be_kept():
    assert left_of(NODES, keep_order=True) == ["b", "a", "y"]
