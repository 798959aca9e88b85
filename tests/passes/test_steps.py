"""The steps that release cb4f470 lacked: they fuse, and its records still apply."""

import math
from dataclasses import replace

import numpy as np
import pytest
from support import graphs
from support.graphs import const, conv, emit, module
from support.tuning import made_up
from tvm import relax, tirx

import tvm_ext
from tvm_ext import autotvm
from tvm_ext.kernels import epilogue
from tvm_ext.passes import graph
from tvm_ext.passes.survey import fused
from tvm_ext.workloads import Conv2D, Step
from tvm_ext.workloads.epilogue import ALL_STEPS, FIRST_STEPS

op, nn = relax.op, relax.op.nn
HOST, SHAPE = tvm_ext.target("host"), (1, 16, 6, 6)
UNARY = sorted(ALL_STEPS - FIRST_STEPS - {"multiply", "requantize"})
erf = np.vectorize(math.erf)
NOT_IN_NUMPY = {
    "erf": erf,
    "gelu": lambda x: x * (1 + erf(x / 2**0.5)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    "rsqrt": lambda x: 1 / np.sqrt(x),
}


def anchors(mod, target=HOST):
    (block,) = fused(mod, target)["main"]
    return [each.anchor for each in graph.layers(block.roots)]


@pytest.mark.parametrize("target", ["host", "opencl"])
def test_unary_operators_fuse_and_keep_special_values(target):
    def body(x):
        ones = relax.const(np.ones((1, 1, 1, 1), "float32"))
        return relax.Tuple(
            [
                emit(getattr(nn if "gelu" in name else op, name)(nn.conv2d(x, ones)))
                for name in UNARY
            ]
        )

    x = np.float32([np.nan, np.inf, -np.inf, 0, -2.5, -1e-3, 0.3, 1, 7.5, 80]).reshape(1, 1, 2, 5)
    model = tvm_ext.compile(module(body, x=x.shape), target)
    assert [graphs.steps(it) for it in model.layers if it.workload] == [[name] for name in UNARY]
    for name, out in zip(UNARY, model.run(x), strict=True):
        with np.errstate(all="ignore"):
            expected = (NOT_IN_NUMPY.get(name) or getattr(np, name))(x.astype("float64"))
        # A GELU's negative side is a difference from 1, whose rounding it keeps.
        np.testing.assert_allclose(out, expected, 2e-6, 3e-7 * ("gelu" in name), err_msg=name)


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        (lambda y, x: op.sigmoid(y) * x, ["sigmoid", "multiply"]),
        (lambda y, x: const(*SHAPE) * y + x, ["multiply", "residual"]),
        (lambda y, x: op.tanh(op.exp(op.negative(y))), ["negative", "exp"]),
        (lambda y, x: op.sigmoid(op.tanh(y)), ["tanh"]),
        (lambda y, x: y / (op.abs(x) + graphs.number(1)), []),
    ],
)
def test_what_fuses(after, expected):
    model = graphs.compile_checked(module(lambda x: after(conv(x, 16, 16, 1), x), x=SHAPE))
    assert [graphs.steps(each) for each in model.layers if each.workload] == [expected]


def test_the_record_of_the_layer_without_its_new_steps_stands_in():
    mod = module(lambda x: nn.relu(op.tanh(conv(x, 16, 16, 1) + const(16, 1, 1))), x=SHAPE)
    earlier = Conv2D(SHAPE, 16, (1, 1), epilogue=(Step("bias"),))
    now = replace(earlier, epilogue=(Step("bias"), Step("tanh"), Step("relu")))

    def records(workload, fast, slow):
        return [made_up(fast, workload, 1e-5), made_up(slow, workload, 1e-3)]

    old = records(earlier, "conv2d.direct", "conv2d.pointwise")
    new = records(now, "conv2d.pointwise", "conv2d.direct")
    for log, winner in ((old, "conv2d.direct"), (old + new, "conv2d.pointwise")):
        with autotvm.apply_history_best(log):
            (layer,) = anchors(mod)
        assert (layer.workload, layer.chosen.implementation.name) == (now, winner)
        assert "record in" in layer.chosen.reason


def test_so_does_that_of_a_chain():
    target = tvm_ext.target("avx2", threads=2)

    def block(last):
        def body(x):
            return last(conv(nn.relu(conv(x, 12, 72, 1)), 72, 72, groups=72))

        return module(body, x=(1, 12, 64, 45))

    (earlier,) = anchors(block(lambda y: y), target)
    with autotvm.apply_history_best([made_up("conv2d_chain.bands", earlier.workload, 1, target)]):
        (layer,) = anchors(block(op.tanh), target)
    assert layer.workload.links[-1].epilogue == (Step("tanh"),)
    assert "record in" in layer.chosen.reason


def test_a_sum_stays_with_the_layer_whose_records_have_it():
    mod = module(lambda x: op.tanh(conv(x, 16, 16, 1)) + conv(x, 16, 16, 1, seed=1), x=SHAPE)
    found = {each.name: each.workload.epilogue for each in anchors(mod)}
    assert found == {"conv2d_0": (Step("tanh"),), "conv2d_1": (Step("residual"),)}
    graphs.compile_checked(mod)


def test_rounding_spells_its_operand_out_once():
    """A quantized layer rounds up to three times, after a transform that may be long."""
    x, steps = tirx.Var("x", "float32"), (Step("requantize", (0.5, -4.0, 7.0)),) * 3
    assert str(epilogue.apply(steps, x, [], [], 0)).count("x /") == 1
