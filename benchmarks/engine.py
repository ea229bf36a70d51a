"""How long the rule engine takes on large graphs, and whether that grows in step with them.

Run from the repository root: python -m benchmarks.engine
"""

import platform
import time

from rule_export.engine import plan_graph
from rule_export.parser import parse_rules
from tests.graphs import Builder

RULES = """
rule merge for cpu { pattern any -> any  guard recompute <= 1 and bytes_saved >= 1 KiB  rewrite fuse }
rule gate for cpu { pattern Mul(Mul(x, Sigmoid(x)), y)  guard dtype == f32  rewrite fuse }
rule attention for cpu { pattern attention  guard sequence_length >= 64  rewrite fuse }
rule batch for cpu { pattern matmul || matmul  guard constant_weights == 1  rewrite batch }
rule beside for cpu { pattern any || any  guard sibling_bytes <= 64 KiB and siblings <= 16  rewrite fuse }
"""


def blocks(nodes):
    """Norms, attention and gates between matmuls, as in a transformer."""
    b = Builder()

    def linear(x):
        return b.op("MatMul", x, b.weight(768, 768))

    def norm(x):
        square = b.op("ReduceMean", b.op("Mul", x, x), axes=(1,))
        return b.op("Mul", b.op("Div", x, b.op("Sqrt", b.op("Add", square, 1e-6))), b.weight(768))

    def heads(x, perm):
        return b.op("Transpose", b.op("Reshape", linear(x), shape=(128, 12, 64)), perm=perm)

    x = b.input(128, 768)
    while len(b.nodes) < nodes:
        normed = norm(x)
        q, k, v = (heads(normed, perm) for perm in ((1, 0, 2), (1, 2, 0), (1, 0, 2)))
        mixed = b.op("MatMul", b.op("Softmax", b.op("MatMul", q, k), axes=(2,)), v)
        x = b.op(
            "Add", x, linear(b.op("Reshape", b.op("Transpose", mixed, perm=(1, 0, 2)), shape=(128, 768)))
        )
        normed = norm(x)
        gate, up = linear(normed), linear(normed)
        x = b.op("Add", x, linear(b.op("Mul", b.op("Mul", gate, b.op("Sigmoid", gate)), up)))
    return b.graph()


def updates(nodes):
    """Independent small updates, as in an optimiser's step."""
    b = Builder()
    while len(b.nodes) < nodes:
        mean = b.op("Add", b.op("Mul", b.input(1024), 0.9), b.op("Mul", b.input(1024), 0.1))
        b.op("Sub", b.input(1024), mean)
    return b.graph()


def towers(nodes):
    """Two long chains that cannot fuse, in which each op has a sibling far away."""
    b = Builder()
    for _ in range(2):
        x = b.input(1024)
        for _ in range(nodes // 4):
            x = b.opaque("Custom", b.op("Exp", x), like=x)
    return b.graph()


def chain(nodes):
    """Every group grows to the most ops that a kernel holds."""
    b = Builder()
    x = b.input(4096)
    for step in range(nodes):
        x = b.op("Add", x, float(step))
    return b.graph()


def fan(nodes):
    """One value that every other node reads."""
    b = Builder()
    hub = b.op("Exp", b.input(4096))
    for step in range(nodes - 1):
        b.op("Mul", hub, float(step))
    return b.graph()


def main():
    rules = parse_rules(RULES)
    print(f"{platform.machine()}, Python {platform.python_version()}; seconds of CPU time")
    for build in (blocks, chain, fan, updates, towers):
        for nodes in (1000, 5000):
            graph = build(nodes)
            start = time.process_time()
            plan = plan_graph(graph, rules, "cpu")
            seconds = time.process_time() - start
            print(f"{build.__name__:7} {len(graph.nodes):5} nodes {len(plan.groups):4} groups {seconds:6.2f}")


if __name__ == "__main__":
    main()
