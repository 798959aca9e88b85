"""3-D convolutions on the 2-D kernels."""

import random

import numpy as np
import pytest
import torch
from support import graphs
from tvm import relax

import tvm_ext


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(x, marks=pytest.mark.full) for x in range(4, 40))]
)
def test_against_pytorch(seed):
    rng = random.Random(seed)
    groups = rng.choice([1, 1, 2, 6])
    inputs, outputs = (groups * rng.choice([1, 3, 8]) for _ in range(2))
    kernel, strides, dilation = (
        [rng.choice(x) for _ in range(3)] for x in ([1, 2, 3, 3], [1, 1, 2], [1, 1, 2])
    )
    padding = [rng.randint(0, 2) for _ in range(6)]
    if seed % 4 == 0:
        kernel[1:], strides[1:], padding = [1, 1], [1, 1], [padding[0], 0, 0, padding[3], 0, 0]
    x = graphs.random(rng.randint(1, 2), inputs, *(rng.randint(5, 11) for _ in range(3)))
    weight = graphs.random(outputs, inputs // groups, *kernel)

    def layer(data):
        return relax.op.nn.conv3d(data, relax.const(weight), strides, padding, dilation, groups)

    model = tvm_ext.compile(graphs.module(layer, x=x.shape))
    margins = [padding[axis + side] for axis in (2, 1, 0) for side in (0, 3)]
    padded = torch.nn.functional.pad(torch.tensor(x).double(), margins)
    expected = torch.conv3d(
        padded, torch.tensor(weight).double(), None, strides, 0, dilation, groups
    )
    graphs.assert_close(model.run(x), [expected.numpy().astype(np.float32)])
    assert [each.name for each in model.layers if each.workload] == ["conv3d_planes_0"]


def test_it_renames_no_2d_layer():
    def both(x):
        volume = relax.op.nn.conv3d(x, graphs.const(4, 2, 3, 3, 3))
        return relax.op.nn.conv2d(
            relax.op.reshape(volume, (1, 12, 4, 4)), graphs.const(5, 12, 3, 3)
        )

    model = tvm_ext.compile(graphs.module(both, x=(1, 2, 5, 6, 6)))
    assert [each.name for each in model.layers if each.workload] == ["conv3d_planes_0", "conv2d_0"]
