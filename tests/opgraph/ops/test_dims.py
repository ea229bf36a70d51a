import random

from opgraph.ops.dims import (
    Quotient,
    atoms_in,
    exact_quotient,
    floor_quotient,
    never_negative,
    product,
    row_major_strides,
    size_of,
    substituted,
    symbol,
    total,
)

A, B = symbol("a"), symbol("b")


def polynomial(rng):
    return total(rng.randint(-3, 3) * product(rng.choices([A, B], k=rng.randint(0, 2))) for _ in range(3))


def test_arithmetic_agrees_with_numbers():
    rng = random.Random(0)
    for _ in range(300):
        p, q, sizes = polynomial(rng), polynomial(rng), {"a": rng.randint(0, 9), "b": rng.randint(0, 9)}
        x, y = size_of(p, sizes), size_of(q, sizes)
        assert [size_of(dim, sizes) for dim in (p + q, p - q, p * q)] == [x + y, x - y, x * y]
        assert x >= 0 or not never_negative(p)
        assert exact_quotient(p * q, q) == (None if q == 0 else p)


def test_quotients_agree_with_numbers_and_are_spelled_as_c_divides():
    rng = random.Random(0)
    for _ in range(300):
        p, q, sizes = polynomial(rng), polynomial(rng), {"a": rng.randint(0, 9), "b": rng.randint(0, 9)}
        c, d, factor = rng.randint(1, 6), rng.randint(1, 6), rng.randint(-3, 3)
        dim = floor_quotient(floor_quotient(p, c) * factor + q, d)
        size = (size_of(p, sizes) // c * factor + size_of(q, sizes)) // d
        assert size_of(dim, sizes) == substituted(dim, sizes) == size
        assert size >= 0 or not never_negative(dim)
        assert all(never_negative(atom.dividend) for atom in atoms_in([dim]) if isinstance(atom, Quotient))


def test_halving_twice_is_quartering():
    half = floor_quotient(A + 1, 2)
    assert floor_quotient(half + 1, 2) == floor_quotient(A + 3, 4)
    assert never_negative(A + 1 - 2 * half) and not never_negative(A - 2 * half)


def test_equal_polynomials_are_equal_values():
    assert (A + 1) * (B - 1) == B * A + B - A - 1
    assert type(A + 2 - A) is int


def test_a_quotient_that_is_whole_only_sometimes_is_none():
    assert [exact_quotient(*pair) for pair in ((A, 2), (A + 1, A), (4, A), (7, 2))] == [None] * 4


def test_strides():
    assert row_major_strides((2, A, 3)) == (3 * A, 3, 1)
