"""Reshapes stop no fusion, and squeeze-and-excite's gate joins its convolution."""

import numpy as np
import pytest
from support import graphs
from support.graphs import compile_checked, const, conv, emit, implementations, module, steps
from support.tuning import made_up
from tvm import relax

import tvm_ext
from tvm_ext.workloads import Conv2D, Step

op, nn = relax.op, relax.op.nn


def layers(model):
    return [each for each in model.layers if each.workload]


def conv1d(x, inputs, outputs, seed=0):
    return nn.conv1d(x, const(outputs, inputs, 3, seed=seed, scale=0.2), padding=1)


def test_one_dimensional_layers_fuse_and_stay_blocked():
    def body(x):
        x = emit(nn.relu(conv1d(x, 3, 16) + const(16, 1)))
        x = emit(nn.silu(conv1d(x, 16, 16, seed=1)) + x)
        x = op.concat([nn.max_pool1d(x, 3, 2, 1), nn.avg_pool1d(x, 2, 2, ceil_mode=True)], 1)
        return op.mean(nn.leakyrelu(conv1d(x, 32, 9), 0.1), [2])

    model = compile_checked(module(body, x=(2, 3, 37)))
    found = layers(model)
    kinds = ["conv2d", "conv2d", "pool2d", "pool2d", "conv2d", "pool2d"]
    assert [each.workload.op for each in found] == kinds
    assert [steps(found[at]) for at in (0, 1, 4)] == [
        ["bias", "relu"],
        ["silu", "residual"],
        ["leaky_relu"],
    ]
    assert not any("to_" in each.name for each in model.layers[1:-1])


def test_a_dense_layer_fuses_across_the_reshapes_of_its_rows():
    def dense(x, inputs, outputs):
        rows = op.matmul(op.reshape(x, (14, inputs)), const(inputs, outputs, scale=0.3))
        return op.reshape(rows, (2, 7, outputs))

    model = compile_checked(
        module(lambda x: dense(nn.gelu(dense(x, 9, 20) + const(20)), 20, 9) + x, x=(2, 7, 9))
    )
    assert list(map(steps, model.layers)) == [["bias", "gelu"], ["residual"]]


SHAPES = [(2, 6, 4, 3), (12, 12), (2, 6, 12), (2, 72), (2, 3, 2, 4, 3), (2, 6, 1, 12), (4, 3, 12)]


@pytest.mark.parametrize("shape", SHAPES)
def test_whatever_follows_a_reshape_stays_right(shape):
    """Each axis in turn is broadcast along, averaged, joined and padded."""

    def body(x):
        y, results = emit(op.reshape(conv(x, 3, 6), shape)), []
        for axis, size in enumerate(shape):
            along = [size if at == axis else 1 for at in range(len(shape))]
            apart = [1 if at == axis else other for at, other in enumerate(shape)]
            widths = [side * (at == axis) for at in range(len(shape)) for side in (1, 2)]
            results += [nn.relu(y * const(*along)) - const(*apart), op.concat([y, y], axis)]
            results += [op.mean(y, list(range(axis, len(shape)))), op.mean(y, [axis])]
            results.append(nn.pad(y, widths))
        return relax.Tuple(results)

    compile_checked(module(body, x=(2, 3, 4, 3)))


def test_outputs_that_are_reshapes_share_no_memory():
    def body(x):
        y = emit(op.matmul(x, const(4, 6)))
        return relax.Tuple([op.reshape(y, (18,)), op.reshape(y, (2, 9)), op.reshape(x, (12,))])

    mod = module(body, x=(3, 4))
    (x,) = graphs.inputs_for(mod)
    arrays = [x, *compile_checked(mod).run(x)]
    assert not any(np.shares_memory(a, b) for at, a in enumerate(arrays) for b in arrays[:at])


def excited(x, kernel=1):
    x = emit(conv(x, 3, 20))
    gate = op.sigmoid(conv(nn.relu(conv(op.mean(x, [2, 3], True), 20, 5, 1)), 5, 20, 1))
    return conv(gate * x, 20, 12, kernel) + const(12, 1, 1)


def test_a_gate_joins_a_pointwise_convolution():
    mod = module(excited, x=(2, 3, 9, 11))
    assert implementations(compile_checked(mod))[-2:] == ["gated_conv2d.pointwise", "generic"]
    with tvm_ext.pin("conv2d_3", "conv2d.direct"):
        assert implementations(compile_checked(mod))[-2] == "conv2d.direct"
    wider = compile_checked(module(lambda x: excited(x, 3), x=(2, 3, 9, 11)))
    assert layers(wider)[-1].workload.op == "conv2d"


def test_records_of_the_layers_as_they_were_unfused_still_apply():
    row = Conv2D((1, 16, 1, 37), 16, (1, 3), padding=(0, 1, 0, 1))
    mod = module(lambda x: nn.relu(conv1d(x, 16, 16)), x=(1, 16, 37))
    (layer,) = layers(tvm_ext.compile(mod, records=made_up("conv2d.direct", row, 1e-6)))
    assert steps(layer) == ["relu"] and "record" in layer.reason

    last = Conv2D((2, 20, 9, 11), 12, (1, 1), epilogue=(Step("bias"),))
    logged = made_up("conv2d.pointwise", last, 1e-6, knobs={"band_pixels": 33})
    layer = layers(tvm_ext.compile(module(excited, x=(2, 3, 9, 11)), records=logged))[-1]
    assert layer.implementation == "gated_conv2d.pointwise" and "record" in layer.reason
