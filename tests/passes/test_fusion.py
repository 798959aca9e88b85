"""The graph passes: each case matches stock TVM, and compiles to the layers that it should."""

from dataclasses import replace

import numpy as np
import pytest
from support.graphs import (
    compile_checked,
    const,
    conv,
    emit,
    implementations,
    module,
    number,
    steps,
)
from tvm import relax

import tvm_ext
from tvm_ext import targets

op, nn = relax.op, relax.op.nn
SHAPE = (1, 3, 9, 11)


def kernels(model):
    """The layers that went through a strategy."""
    return [layer for layer in model.layers if layer.workload]


def batch_norm(x, channels, axis=1):
    variance = relax.const(np.linspace(0.5, 2, channels, dtype="float32"))
    parts = [const(channels, seed=seed) for seed in range(3)]
    return emit(nn.batch_norm(x, *parts, variance, axis=axis, training=False))[0]


def relu6(x):
    return op.clip(x + number(3), 0, 6)


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        (lambda y: nn.relu(batch_norm(y + const(20, 1, 1), 20)), ["bias", "relu"]),
        (lambda y: (y - const(1, 20, 1, 1)) / number(3), ["bias"]),
        (lambda y: op.minimum(op.maximum(y, number(0)), number(0.6)), ["clip"]),
        (lambda y: nn.leakyrelu(y, 0.2), ["leaky_relu"]),
        (lambda y: nn.prelu(y, const(20)), ["prelu"]),
        (lambda y: op.sigmoid(y) * y, ["silu"]),
        (lambda y: y * relu6(y) / number(6), ["hard_swish"]),
        (lambda y: y * (relu6(y) * number(1 / 6)), ["hard_swish"]),
        (lambda y: op.clip(y * number(1 / 6) + number(0.5), 0, 1) * y, ["hard_swish"]),
        (lambda y: batch_norm(nn.relu(y), 20), ["relu", "scale", "bias"]),
        (lambda y: y * op.clip(y * number(0.2) + number(0.5), 0, 1), []),
        (lambda y: number(1) - y, []),
        (lambda y: y + const(11), []),
        (lambda y: y + y, []),
    ],
)
def test_epilogue(after, expected):
    model = compile_checked(module(lambda x: after(emit(conv(x, 3, 20))), x=SHAPE))
    assert [steps(layer) for layer in kernels(model)] == [expected]


def test_residual_block_stays_blocked():
    def block(x):
        stem = emit(nn.relu(conv(x, 3, 24)))
        pooled = emit(nn.max_pool2d(stem, 2, strides=2))
        return nn.relu(conv(nn.relu(conv(pooled, 24, 24, groups=24)), 24, 24, 1) + pooled)

    with tvm_ext.pin("conv2d_1", "conv2d.depthwise"):
        model = compile_checked(module(block, x=SHAPE))
    assert implementations(model) == [
        *("conv2d.first_layer", "pool2d.separable", "conv2d.depthwise", "conv2d.pointwise"),
        "generic",
    ]
    assert steps(model.layers[3]) == ["residual", "relu"]


def inverted_residual(also_returns_expansion=False):
    def block(x):
        wide = emit(op.clip(conv(x, 12, 72, 1) + const(72, 1, 1), 0, 6))
        filtered = nn.relu(conv(wide, 72, 72, groups=72) + const(72, 1, 1, seed=1))
        out = conv(filtered, 72, 12, 1) + x
        return relax.Tuple([emit(out), wide]) if also_returns_expansion else out

    return module(block, x=(1, 12, 64, 45))


def links(model):
    return [len(getattr(layer.workload, "links", "1")) for layer in kernels(model)]


TWO_CORES = replace(targets.hardware(tvm_ext.target("host")), cores=2, l1=2**15, l2=2**19)


def test_an_inverted_residual_is_one_kernel():
    model = compile_checked(inverted_residual(), TWO_CORES)
    assert links(model) == [3]
    assert "conv2d_1" in model.explain()


def test_a_chain_leaves_out_a_link_that_others_read():
    assert links(compile_checked(inverted_residual(True), TWO_CORES)) == [1, 2]


@pytest.mark.parametrize(
    ("layer", "name", "expected"),
    [("conv2d_0", "conv2d.direct", [1, 2]), ("conv2d_1", "conv2d.depthwise", [1, 1, 1])],
)
def test_a_pin_splits_a_chain(layer, name, expected):
    with tvm_ext.pin(layer, name):
        assert links(compile_checked(inverted_residual(), TWO_CORES)) == expected


def test_a_value_with_two_users_is_not_fused_away():
    def body(x):
        y = emit(conv(x, 3, 8) + const(8, 1, 1))
        return relax.Tuple([nn.relu(y), y])

    first, second = kernels(compile_checked(module(body, x=SHAPE)))
    assert (steps(first), second.name) == (["bias"], "relu_0")


def test_explicit_padding_joins_the_convolution():
    mod = module(lambda x: conv(nn.pad(x, [0, 0, 0, 0, 1, 2, 0, 3]), 3, 8, padding=1), x=SHAPE)
    assert compile_checked(mod).layers[0].workload.padding == (2, 1, 3, 4)


@pytest.mark.parametrize("channels", [32, 21])
def test_concat_resize_gate_and_channel_pad(channels):
    def body(x):
        a, b = emit(conv(x, 3, channels)), emit(conv(x, 3, 5, strides=2, seed=1))
        wide = op.image.resize2d(b, (9, 11))
        gate = op.sigmoid(conv(op.mean(a, [2, 3], keepdims=True), channels, channels, 1))
        mask = conv(a, channels, 1, 1)
        joined = op.concat([a * gate * mask, wide], 1)
        return conv(nn.pad(joined, [0, 0, 0, 3, 0, 0, 0, 0]), channels + 8, 4, 1)

    model = compile_checked(module(body, x=SHAPE))
    conversions = sum("to_NCHW" in layer.name for layer in model.layers)
    assert channels != 32 or conversions <= 3


def test_nhwc_takes_the_same_path():
    def layer(x, inputs, outputs):
        weight = const(3, 3, inputs, outputs, scale=0.2)
        y = nn.conv2d(
            nn.pad(x, [0, 0, 0, 1, 0, 1, 0, 0]), weight, data_layout="NHWC", kernel_layout="HWIO"
        )
        return nn.relu(batch_norm(y, outputs, axis=3))

    def body(x):
        y = emit(nn.avg_pool2d(layer(x, 3, 16), 2, layout="NHWC"))
        y = op.image.resize2d(op.concat([y, y], 3), (6, 7), layout="NHWC")
        return nn.softmax(op.matmul(op.mean(layer(y, 32, 7), [1, 2]), const(7, 5)) + const(5))

    model = compile_checked(module(body, x=(2, 9, 11, 3)))
    assert [layer.name for layer in kernels(model)] == [
        *("conv2d_0", "pool2d_0", "resize_0", "conv2d_1", "pool2d_1", "dense_0", "softmax_0")
    ]
    assert kernels(model)[0].workload.padding == (0, 0, 1, 1)
    assert len(model.layers) == 10  # with the input's transpose, the concat, and one unblocking


@pytest.mark.parametrize("groups", [1, 2])
def test_transposed_convolution(groups):
    options = {"strides": (2, 3), "padding": (1, 0, 0, 1), "output_padding": (1, 2)}
    mod = module(
        lambda x: nn.conv2d_transpose(x, const(6, 5, 3, 4), groups=groups, **options),
        x=(1, 6, 4, 5),
    )
    assert kernels(compile_checked(mod))[0].workload.transposed


def test_conv1d():
    mod = module(lambda x: nn.conv1d(x, const(7, 5, 3), strides=2, padding=(2, 1)), x=(2, 5, 33))
    assert kernels(compile_checked(mod))[0].workload.kernel == (1, 3)


@pytest.mark.parametrize(
    "options",
    [
        {
            "method": "nearest_neighbor",
            "coordinate_transformation_mode": "asymmetric",
            "rounding_method": "floor",
        },
        {"method": "nearest_neighbor", "coordinate_transformation_mode": "asymmetric"},
        {"method": "nearest_neighbor"},
        {"coordinate_transformation_mode": "align_corners"},
        {"method": "cubic"},
        {"method": "cubic", "cubic_alpha": -0.5, "cubic_exclude": 1},
        {"coordinate_transformation_mode": "tf_crop_and_resize", "roi": (0.1, 0.2, 0.9, 1.3)},
    ],
)
def test_resize2d_keeps_its_meaning(options):
    compile_checked(module(lambda x: op.image.resize2d(x, (18, 7), **options), x=SHAPE))


def test_weights_made_by_other_operators_are_still_constants():
    weight = op.strided_slice(op.tile(const(4, 3, 3, 3), [2, 1, 1, 1]), [0], [1], [7])
    (layer,) = kernels(compile_checked(module(lambda x: nn.conv2d(x, weight), x=SHAPE)))
    assert layer.workload.constant_weights


def test_equal_layers_share_one_kernel():
    def body(x):
        for seed in range(6):
            x = nn.relu(conv(x, 16, 16, 1, seed))
        return x

    layers = kernels(compile_checked(module(body, x=(1, 16, 5, 5))))
    assert len(layers) == 6
    assert all(layer.prim_func.same_as(layers[0].prim_func) for layer in layers)


@pytest.mark.parametrize(
    "body",
    [
        lambda x: op.sum(op.tanh(x), [1, 3]),
        lambda x: nn.layer_norm(x, const(37), const(37, seed=1), [3]),
        lambda x: op.matmul(x, op.permute_dims(x, [0, 1, 3, 2])),
        lambda x: op.astype(op.argmax(x, 1), "float32"),
        lambda x: op.concat([emit(op.split(x, [2], 1))[i] for i in (1, 0)], 1),
        lambda x: op.cumsum(x, 2),
        lambda x: nn.adaptive_avg_pool2d(x, (4, 5)),
    ],
)
def test_other_operators(body):
    assert compile_checked(module(body, x=(2, 5, 9, 37))).layers
