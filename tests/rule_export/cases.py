"""Rules and graphs for the tests of rule_export."""

from rule_export.parser import parse_rules
from tests.graphs import Builder

EXAMPLE = """\
rule swiglu for cuda {
  pattern  Mul(Mul(x, Sigmoid(x)), y)
  guard    dtype == f16 and bytes_saved >= 4 KiB
  rewrite  fuse
  priority 80
}

rule into_reduce for cpu {
  pattern  pointwise -> reduce
  guard    recompute <= 1
  rewrite  fuse
  priority 60
}
"""


def rule(pattern, guard="", *, rewrite="fuse", priority=50, evidence="", name="r", target="cpu"):
    clauses = f"pattern {pattern}\n{guard and 'guard ' + guard}\nrewrite {rewrite} priority {priority}"
    [parsed] = parse_rules(
        f"rule {name} for {target} {{ {clauses} {evidence and f'evidence {{{evidence}}}'} }}"
    )
    return parsed


def swiglu(elements=4096, dtype="f32"):
    b = Builder()
    x, y = b.input(elements, dtype=dtype), b.input(elements, dtype=dtype)
    b.op("Mul", b.op("Mul", x, b.op("Sigmoid", x)), y)
    return b.graph()


def chain(*ops, shape=(16, 16)):
    attrs = {"Softmax": {"axes": (1,)}, "LogSoftmax": {"axes": (0,)}, "Transpose": {"perm": (1, 0)}}
    b = Builder()
    x = b.input(*shape)
    for op in ops:
        x = b.op(op, x, **attrs.get(op, {}))
    return b.graph()
