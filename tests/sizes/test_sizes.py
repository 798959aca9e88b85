"""The arithmetic of open sizes, against that of integers."""

import operator
import random

import numpy as np
import pytest

from tvm_ext import Error
from tvm_ext.frontends import parse_input_shapes
from tvm_ext.support import size_rules, size_scaling, sizes
from tvm_ext.support.named_sizes import Named

OPERATIONS = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod]


@pytest.fixture
def rules():
    with size_rules.within(rules := size_rules.Rules([Named("h", 32, 99), Named("w", 48)])):
        yield rules


def test_expressions_keep_their_values_and_comparisons_never_guess(rules):
    rng = random.Random(0)
    points = [{"h": rng.randint(1, 99), "w": rng.randint(1, 300)} for _ in range(12)]
    points += [{"h": 1, "w": 1}, {"h": 99, "w": 1}]
    leaves = [(rules.size(name), [point[name] for point in points]) for name in "hw"]

    def drawn(depth):
        if not depth:
            number = rng.choice([-3, -1, 2, 3, 4, 6, 16])
            return rng.choice([*leaves, (number, [number] * len(points))])
        (a, first), (b, second) = drawn(depth - 1), drawn(rng.choice([0, depth - 1]))
        pairs = [(each, each) for each in OPERATIONS] + [(sizes.smaller, min), (sizes.larger, max)]
        ours, plain = rng.choice(pairs)
        if ours in OPERATIONS[3:] and not (sizes.at_most(1, b) or (isinstance(b, int) and b)):
            return a, first
        return ours(a, b), list(map(plain, first, second))

    for _ in range(400):
        (size, values), (other, bounds) = drawn(3), drawn(1)
        assert [sizes.evaluated(size, point) for point in points] == values, size
        again = [rules.parsed(str(size)), sizes.whole(sizes.expressions(size))]
        assert all(sizes.evaluated(x, points[0]) == values[0] for x in again), size
        assert not sizes.at_most(size, other) or all(map(operator.le, values, bounds)), size


def test_what_follows_from_a_rule_on_a_quotient(rules):
    h = rules.size("h")
    assert not sizes.at_most(1, h // 4)
    size_rules.require_at_least("it", (h + 1) // 16, 1)
    assert (sizes.least(h), sizes.least(h // 4)) == (15, 3)
    assert sizes.at_most(h // 4, -(-(h // 4) // 5) * 5)
    assert not sizes.at_most(h // 4 + 1, -(-(h // 4) // 5) * 5)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_scaled_size_is_rounded_as_the_product_is(dtype):
    for factor in np.array([0.1, 0.7, 1.05, 1.15, 1.3, 2.5, 2**0.5, 33.3], dtype):
        with size_rules.within(rules := size_rules.Rules([Named("h", 32)])):
            size = size_scaling.scaled("it", dtype, rules.size("h"), float(factor))
            again = rules.parsed(str(size)), sizes.whole(sizes.expressions(size))
            tried = np.arange(1, 4000)
            for each in (size, *again):
                wanted = (tried.astype(dtype) * factor).astype(int)
                np.testing.assert_array_equal(sizes.evaluated(each, {"h": tried}), wanted)


@pytest.mark.parametrize(
    "use",
    [
        int,
        float,
        range,
        lambda h: h / 2,
        lambda h: h < 50,
        lambda h: bool(h % 2),
        lambda h: min(h, 7),
    ],
)
def test_an_open_size_never_passes_for_its_typical_value(rules, use):
    with pytest.raises(sizes.NotStatic):
        use(rules.size("h"))


def test_names_on_the_command_line():
    parsed = parse_input_shapes("x:[n, 1, h = 224 <= 1080,w<=9] m:(n)")
    assert parsed == {"x": ("n", 1, "h=224<=1080", "w<=9"), "m": ("n",)}
    for text in ("x:[h=0]", "x:[h=9<=8]", "x:[2h]", "x:[if]", "x:[h<3]", f"x:[h={2**31}]"):
        with pytest.raises(Error):
            parse_input_shapes(text)
