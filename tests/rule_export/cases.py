"""Rules and graphs for the tests of rule_export."""

from rule_export.language.parser import parse_rules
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


def linear(b, x, columns=32):
    return b.op("MatMul", x, b.weight(b.types[x].shape[-1], columns))


def attention_block(tokens=16):
    """Projections with biases, head transposes, masked attention and the projection after it."""
    b = Builder()
    x = b.input(tokens, 32)

    def heads(perm):
        biased = b.op("Add", linear(b, x), b.weight(32))
        return b.op("Transpose", b.op("Reshape", biased, shape=(-1, 4, 8)), perm=perm)

    q, k, v = heads((1, 0, 2)), heads((1, 2, 0)), heads((1, 0, 2))
    scores = b.op("Add", b.op("Mul", b.op("MatMul", q, k), 0.35), b.input(tokens, tokens))
    mixed = b.op("MatMul", b.op("Softmax", scores, axes=(2,)), v)
    linear(b, b.op("Reshape", b.op("Transpose", mixed, perm=(1, 0, 2)), shape=(-1, 32)))
    return b.graph()


def conv_norm(*after, constant=True):
    b = Builder()
    x = b.op("Conv", b.input(1, 4, 8, 8), (b.weight if constant else b.input)(6, 4, 3, 3))
    x = b.op("BatchNormalization", x, *(b.weight(6) for _ in range(4)))
    for op in after:
        x = b.op(op, x)
    return b.graph()
