"""Rules and models on which both compilers' exports are tried."""

from tests.ort_backend.applied import model_of
from tests.rule_export.cases import rule

EVERYTHING = [
    *(rule(pattern) for pattern in ("any -> any", "any || any", "attention", "any(pointwise(x))")),
    rule("any || any", rewrite="batch"),
    rule("conv -> pointwise", rewrite="fold", priority=90),
]
RULES = [
    rule("Mul(Mul(x, Sigmoid(x)), y)", "bytes_saved >= 4 KiB", name="swiglu"),
    rule("Exp(Neg(x))", name="low", priority=10),
    rule("Tanh(Exp(x))", name="high", priority=90),
    rule("Softmax(Mul(x, 0.5), axes=[-1])", name="scaled"),
    rule("a = Abs(x); Add(a, y)", name="may_cycle"),
    rule("Erf(Tanh(x))", name="veto", rewrite="keep"),
    rule("Sin(Cos(x))", name="ranged", evidence="gain 1 us range elements 1 .. 64"),
    rule("Relu(Sqrt(x))", name="on_a_gpu", target="cuda"),
]
EITHER = "a = Abs(x) b = Abs(z) p = Relu(a) q = Relu(b) y = Add(a, q) w = Add(b, p)"
"""Two matches that are each legal, and together make a cycle."""
SWIGLU = "s = Sigmoid(x) g = Mul(s, x) y = Mul(z, g)"
MATCHES = [
    (SWIGLU, "y", "s g y"),
    (SWIGLU, "y s", "s g y"),
    ("s = Sigmoid(x) w = Relu(s) g = Mul(s, x) y = Mul(z, g)", "y w", "s g y"),
    ("s = Sigmoid(x) i = Identity(s) f = Flatten(i) g = Mul(x, f) y = Mul(g, z)", "y i", "s g y"),
    ("s = Sigmoid(z) g = Mul(s, x) y = Mul(z, g)", "y", ""),
    ("n = Neg(x) e = Exp(n) y = Tanh(e)", "y", "e y"),
    ("n = Neg(x) e = Exp(n) t = Tanh(e) y = Erf(t)", "y", "n e"),
    ("h = Constant<value = float {0.5}>() m = Mul(h, x) y = Softmax<axis = 1>(m)", "y", "m y"),
    ("h = Constant<value = float {0.5}>() m = Mul(h, x) y = Softmax<axis = 0>(m)", "y", ""),
    ("h = Constant<value = float {0.500001}>() m = Mul(h, x) y = Softmax(m)", "y", ""),
    ("a = Abs(x) r = Relu(a) y = Add(a, r)", "y", ""),
    ("c = Cos(x) y = Sin(c)", "y", ""),
]
"""A body, its outputs, and the groups that `RULES` make of it."""


def model(body, shape="32,32", outputs="y", **options):
    results = ", ".join(f"float[{shape}] {name}" for name in outputs.split())
    return model_of(f"g (float[{shape}] x, float[{shape}] z) => ({results}) {{ {body} }}", **options)


def sets(groups):
    """From text such as "a b, c d"."""
    return {frozenset(group.split()) for group in groups.split(",") if group}
