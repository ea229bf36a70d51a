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
"""


def blocks(nodes):
    """Norms and gates between matmuls, as in a transformer."""
    b = Builder()
    x = b.input(128, 768)
    while len(b.nodes) < nodes:
        square = b.op("ReduceMean", b.op("Mul", x, x), axes=(1,))
        normed = b.op("Mul", b.op("Div", x, b.op("Sqrt", b.op("Add", square, 1e-6))), b.input(768))
        gate, up = (b.opaque("MatMul", normed, like=x) for _ in range(2))
        gated = b.op("Mul", b.op("Mul", gate, b.op("Sigmoid", gate)), up)
        x = b.op("Add", x, b.opaque("MatMul", gated, like=x))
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
    for build in (blocks, chain, fan):
        for nodes in (1000, 5000):
            graph = build(nodes)
            start = time.process_time()
            plan = plan_graph(graph, rules, "cpu")
            seconds = time.process_time() - start
            print(f"{build.__name__:7} {len(graph.nodes):5} nodes {len(plan.groups):4} groups {seconds:6.2f}")


if __name__ == "__main__":
    main()
