"""One small model for the gates, in place of the zoo."""

import json

from rule_export.language.parser import parse_rules
from tests.fusemine.running import write_graph


def write_model(path):
    """A chain that pays, a SiLU, and an exponential under a broadcast."""
    return write_graph(
        path,
        "(float[64,512] x, float[64,512] y, float[64,512] z, float[512] b)"
        " => (float[64,512] chain, float[8,512] silu, float[64,512] spread)",
        """
        sum = Add(x, y)
        chain = Abs(sum)
        from = Constant<value_ints = [0]>()
        to = Constant<value_ints = [8]>()
        rows = Slice(y, from, to)
        gate = Sigmoid(rows)
        silu = Mul(rows, gate)
        raised = Exp(b)
        spread = Mul(z, raised)
        """,
    )


def gate_on_a_small_model(workspace):
    """Also in other processes."""
    workspace.create()
    write_model(workspace.root / "small.onnxtxt")
    marker = workspace.root / "workspace.json"
    marker.write_text(json.dumps({**json.loads(marker.read_text()), "regression_models": ["small.onnxtxt"]}))


def rule(name, pattern, guard="", rewrite="fuse", target="cpu", priority=50):
    guard = guard and f"guard {guard}"
    text = f"rule {name} for {target} {{ pattern {pattern} {guard} rewrite {rewrite} priority {priority} }}"
    return parse_rules(text)[0]
