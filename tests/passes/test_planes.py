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
    assert {each.name[:-1] for each in model.layers if each.workload} == {"conv3d_planes_"}


def test_it_renames_no_2d_layer():
    def both(x):
        volume = relax.op.nn.conv3d(x, graphs.const(4, 2, 3, 3, 3))
        return relax.op.nn.conv2d(
            relax.op.reshape(volume, (1, 12, 4, 4)), graphs.const(5, 12, 3, 3)
        )

    model = tvm_ext.compile(graphs.module(both, x=(1, 2, 5, 6, 6)))
    assert [each.name for each in model.layers if each.workload] == ["conv3d_planes_0", "conv2d_0"]


class Video(torch.nn.Module):
    """Each kind of window, with what lies between them in real networks."""

    def __init__(self, width):
        super().__init__()
        conv = torch.nn.Conv3d
        self.stem, self.norm = conv(3, width, 3, (1, 2, 2), 1), torch.nn.BatchNorm3d(width)
        self.across, self.along = (
            conv(width, width, size, padding="same") for size in ((1, 3, 3), (3, 1, 1))
        )
        self.slopes = torch.nn.PReLU(width)
        self.depthwise = conv(2 * width, 2 * width, 3, (2, 1, 1), 1, groups=2 * width)
        self.grouped = conv(2 * width, 2 * width, 2, dilation=2, padding=1, groups=2)
        self.gate, self.last = conv(2 * width, 1, 1), conv(2 * width, 5, 1)
        for values in (self.norm.running_var, self.norm.running_mean, self.slopes.weight.data):
            values.uniform_(0.5, 2)

    def forward(self, x):
        x = self.norm(self.stem(x)).relu()
        x = torch.cat([x, self.slopes(self.along(self.across(x).relu()) + x)], 1)
        x = self.grouped(torch.nn.functional.silu(self.depthwise(x)))
        return self.last(x * self.gate(x).sigmoid())


@pytest.mark.parametrize(
    ("width", "batch", "target"),
    [(16, 1, "host"), (16, 2, "host"), (5, 2, "host"), (8, 2, "opencl")],
)
def test_a_network_stays_in_planes(width, batch, target):
    torch.manual_seed(width)
    net, x = Video(width).eval(), graphs.random(batch, 3, 7, 11, 13)
    model = tvm_ext.compile(net, tvm_ext.target(target), example_inputs=(torch.tensor(x),))
    expected = net.double()(torch.tensor(x).double()).detach().numpy().astype(np.float32)
    graphs.assert_close(model.run(x), [expected], 1e-4)
    turning = [each.name for each in model.layers if "transpose" in each.name]
    assert turning == [model.layers[0].name, model.layers[-1].name]
    assert not any(each.name.startswith("relu") for each in model.layers)


def test_operands_that_differ_by_volume_or_by_plane():
    x, shapes = (
        graphs.random(2, 3, 4, 5, 6),
        [(2, 8, 1, 1, 1), (4, 1, 1), (8, 1, 5, 1), (3, *[1] * 5)],
    )
    weight, others = graphs.random(8, 3, 1, 3, 3), [graphs.random(*each) for each in shapes]

    def layers(data):
        out = relax.op.nn.conv3d(data, relax.const(weight), padding=(0, 1, 1))
        return relax.Tuple([relax.op.subtract(relax.const(each), out) for each in others])

    out = torch.conv3d(torch.tensor(x), torch.tensor(weight), padding=(0, 1, 1)).numpy()
    model = tvm_ext.compile(graphs.module(layers, x=x.shape))
    graphs.assert_close(model.run(x), [each - out for each in others], 1e-4)
