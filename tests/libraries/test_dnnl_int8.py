"""8-bit convolutions through the real oneDNN."""

import numpy as np
import pytest
from support.qdq import Builder

import tvm_ext
from tvm_ext import targets


def convolution(channels, shape, most, activation=None, dtype="uint8", **attributes):
    b = Builder(dtype)
    x = b.conv(b.input(2, channels, 9, 7), *shape, **attributes)
    for name, value in b.constants.items():
        if value.ndim == 4:
            b.constants[name] = value.clip(-most, most)
    return b, b.quantized(b.node(activation, x) if activation else x)


@pytest.mark.parametrize(
    ("channels", "shape", "options"),
    [
        (5, (19, 5, 3, 3), {"pads": [1, 0, 1, 2], "activation": "Relu"}),
        (32, (16, 32, 1, 1), {"strides": [2, 2]}),
        (12, (12, 1, 3, 3), {"group": 12, "pads": [1] * 4}),
        (12, (8, 6, 2, 3), {"group": 2, "dilations": [2, 1]}),
    ],
)
def test_it_is_within_one_step(channels, shape, options):
    b, out = convolution(channels, shape, 64, **options)
    model = tvm_ext.compile(b.model(out), tvm_ext.target("host", libs=["dnnl"]))
    assert "qconv2d.dnnl" in [each.implementation for each in model.layers]
    steps = np.abs(model.run(*b.inputs.values())[0].astype(int) - b.expected(out)[0])
    assert steps.max() <= 1
    assert steps.mean() < 0.02


def test_it_declines_where_it_would_saturate():
    b, out = convolution(8, (8, 8, 3, 3), 127)
    target = tvm_ext.target("avx2", libs=["dnnl"])
    assert targets.cpu(target).features == ("avx2",)
    assert "not qconv2d.dnnl: without VNNI" in tvm_ext.compile(b.model(out), target).explain()
