"""Concatenation in place: right in any graph, and without copies where the parts can move."""

import random

import pytest
import tvm
from support import graphs
from support.graphs import compile_checked, const, conv, emit, implementations, module
from tvm import relax, tirx

import tvm_ext
from tvm_ext import api
from tvm_ext.kernels.lowering.tir import find

op = relax.op


def copies(mod):
    """How many parts each join still copies, on a CPU whose vectors are half a cache line."""
    plan = api.schedule(mod, tvm_ext.target("avx2"))
    joins = [each for each in plan.manifest.layers if each["implementation"] == "concat.in_place"]
    return [len(find(plan.lowered[each["function"]].body, tirx.BufferStore)) for each in joins]


def branches(x, *widths):
    return [emit(conv(x, 3, width, seed=seed)) for seed, width in enumerate(widths)]


def nested(x):
    a, b, c = branches(x, 16, 32, 5)
    inner = emit(op.concat([a, b], 1))
    return relax.Tuple([conv(op.concat([conv(inner, 48, 16), inner, c], 1), 69, 8), conv(a, 16, 8)])


def twice(x):
    (a,) = branches(x, 16)
    return conv(op.concat([a, a], 1), 32, 8)


def in_two_wholes(x):
    a, b, c = branches(x, 16, 16, 16)
    return conv(op.concat([a, b], 1), 32, 8) + conv(op.concat([a, c], 1), 32, 8, seed=1)


def with_a_constant(x):
    return conv(op.concat([const(1, 16, 9, 11), *branches(x, 16)], 1), 32, 8)


def off_a_cache_line(x):
    return conv(op.concat(branches(x, 8, 8, 8), 1), 24, 8)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (nested, [0, 0]),
        (twice, [1]),
        (in_two_wholes, [1, 0]),
        (with_a_constant, [1]),
        (off_a_cache_line, [1]),
    ],
)
def test_only_parts_that_cannot_move_are_copied(body, expected):
    mod = module(body, x=(1, 3, 9, 11))
    compile_checked(mod)
    assert copies(mod) == expected


def test_a_batch_is_not_contiguous():
    model = compile_checked(module(nested, x=(2, 3, 9, 11)))
    assert "concat.in_place" not in implementations(model)


@pytest.mark.parametrize("seed", range(4))
def test_random_graphs_through_plain_tvm_compile(seed):
    """Parts outlive their wholes and the reverse, so the planner must reuse neither too early."""
    rng = random.Random(seed)

    def body(x):
        values = branches(x, 16, 16)
        for step in range(9):
            parts = rng.choices(values, k=rng.randint(2, 3))
            whole = emit(op.concat(parts, 1))
            width = int(whole.ty.shape[1])
            values += [whole] * (width <= 64) + [emit(conv(whole, width, 16, 1, seed=step))]
        return relax.Tuple([values[-1], *rng.sample(values[:-1], 3)])

    mod = module(body, x=(1, 3, rng.randint(3, 9), rng.randint(3, 9)))
    arrays = graphs.inputs_for(mod)
    outputs = graphs.run_executable(tvm.compile(mod, tvm_ext.target("host")), arrays)
    graphs.assert_close(outputs, graphs.run_stock(mod, arrays))
