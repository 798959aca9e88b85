"""Selection predicts the layouts that the emitter then gives."""

import pytest
from support import tuning
from support.graphs import conv, emit, module
from support.tuning import made_up
from tvm import relax, topi

import tvm_ext
from tvm_ext import autotvm
from tvm_ext.kernels.layer import row
from tvm_ext.passes import graph, optimize
from tvm_ext.passes.survey import fused, survey

op, nn = relax.op, relax.op.nn
TARGET, SHAPE = tvm_ext.target("avx2"), (1, 8, 4, 4)


@pytest.mark.parametrize(
    ("between", "layout"),
    [
        (lambda x: op.concat([conv(x, 8, 8, 1), conv(x, 8, 3, 1)], 1), "NCHWc"),
        (lambda x: op.concat([conv(x, 8, 3, 1), conv(x, 8, 8, 1)], 1), "NCHW"),
        (lambda x: op.concat([conv(x, 8, 3, 1), conv(x, 8, 3, 1)], 2), "NCHWc"),
        (lambda x: nn.pad(conv(x, 8, 8, 1), [0, 0, 0, 2, 0, 0, 0, 0]), "NCHWc"),
        (lambda x: nn.pad(conv(x, 8, 8, 1), [0, 0, 2, 0, 0, 0, 0, 0]), "NCHW"),
        (lambda x: x - conv(x, 8, 8, 1), "NCHWc"),
        (lambda x: x - conv(x, 8, 1, 1), "NCHW"),
    ],
)
def test_what_arrives_and_what_is_wanted(between, layout):
    mod = module(lambda x: op.image.resize2d(emit(between(x)), (9, 9)), x=SHAPE)
    first, *_, resize = survey(mod, TARGET)
    assert resize.arrives == layout
    assert first.wanted == {"NCHW"}
    with TARGET:
        _, layers = optimize(mod, TARGET)
    assert next(row(it) for it in layers if it.name == "resize_0")["layouts"][0] == layout


@pytest.mark.parametrize(("channels", "layout"), [(8, "NCHWc"), (3, "NCHW")])
def test_an_unaligned_concat_wants_plain_parts(channels, layout):
    def body(x):
        return conv(op.concat([conv(x, 8, channels, 1), x], 1), channels + 8, 16, 1)

    assert survey(module(body, x=SHAPE), TARGET)[0].wanted == {layout}


@pytest.mark.parametrize(("channels", "winner"), [(8, "conv2d.pointwise"), (3, "conv2d.plain")])
def test_a_slower_plain_kernel_wins_before_it(own_strategies, channels, winner):
    def plain(cfg, layer, data, weight):
        return topi.nn.conv2d_nchw(data, weight, 1, 0, 1)

    def body(x):
        joined = op.concat([conv(x, 8, channels, 1), conv(x, 8, 16, 1)], 1)
        return conv(joined, channels + 16, 5, 1)

    tuning.plant("conv2d", "conv2d.plain", plain, 1)
    mod = module(body, x=SHAPE)
    workload = survey(mod, TARGET)[0].anchor.workload
    seconds = {"conv2d.pointwise": 1e-5, "conv2d.plain": 1.01e-5}
    with autotvm.apply_history_best(
        [made_up(it, workload, s, TARGET) for it, s in seconds.items()]
    ):
        (block,) = fused(mod, TARGET)["main"]
    assert graph.layers(block.roots)[0].anchor.chosen.implementation.name == winner
