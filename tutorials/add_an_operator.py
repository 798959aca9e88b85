"""Add an operator from your own module: a workload, a schedule and a strategy entry.

    python tutorials/add_an_operator.py video.onnx

That writes a small model with two 3-D convolutions. The commands then treat conv3d as their own:

    export PLUGIN="--plugin tutorials/add_an_operator.py"
    tvm-ext explain video.onnx $PLUGIN
    tvm-ext tune video.onnx --ops conv3d -o video.jsonl $PLUGIN
    tvm-ext bench video.onnx --per-layer $PLUGIN
    tvm-ext bench conv3d shape=1x16x8x28x28 out_channels=32 padding=1 epilogue=bias,relu $PLUGIN
"""

import itertools
import math
import sys
from dataclasses import dataclass

import numpy as np
import onnx
from tvm import te, topi

import tvm_ext
from tvm_ext import Operand, epilogue


# The workload says what a layer is. Its fields are its key in tuning logs, and what `bench` takes.
@dataclass(frozen=True)
class Conv3D(tvm_ext.Workload):
    op = "conv3d"
    operators = ("relax.nn.conv3d",)

    shape: tuple[int, ...]
    out_channels: int
    kernel: tuple[int, ...] = (3, 3, 3)
    padding: tuple[int, ...] = (0, 0, 0)
    # With this field, the bias, activation or sum that follows a layer is fused into it.
    epilogue: tuple = ()

    @classmethod
    def from_call(cls, call, data, weight):
        """`data` and `weight` are shapes. TVM keeps the calls that this declines."""
        attrs, padding = call.attrs, tuple(map(int, call.attrs.padding))
        layouts = (attrs.data_layout, attrs.kernel_layout, attrs.out_layout)
        plain = {*map(int, attrs.strides), *map(int, attrs.dilation), int(attrs.groups)} == {1}
        if not plain or layouts != ("NCDHW", "OIDHW", "NCDHW") or padding[:3] != padding[3:]:
            return None
        return cls(data, weight[0], weight[2:], padding[:3])

    @property
    def inputs(self):
        # Scaling the weight along this axis scales the channels, so a batch norm folds into it.
        weight = (self.out_channels, self.shape[1], *self.kernel)
        return [Operand("data", self.shape), Operand("weight", weight, "weight", channel_axis=0)]

    @property
    def out_shape(self):
        sides = zip(self.shape[2:], self.kernel, self.padding, strict=True)
        return (self.shape[0], self.out_channels, *(n + 2 * pad - k + 1 for n, k, pad in sides))

    @property
    def outputs(self):
        return [Operand("out", self.out_shape, channel_axis=1)]

    @property
    def flops(self):
        return 2 * math.prod(self.out_shape) * self.shape[1] * math.prod(self.kernel)

    def reference(self, data, weight):
        """`tune` and `bench` check every kernel against this. They add the epilogue themselves."""
        padded = np.pad(data, [(0, 0), (0, 0), *((pad, pad) for pad in self.padding)])
        windows = np.lib.stride_tricks.sliding_window_view(padded, self.kernel, (2, 3, 4))
        return np.einsum("ncdhwzyx,kczyx->nkdhw", windows, weight, optimize=True)


def pack(cfg, conv, weight):
    """Runs once, in NumPy. A vector of output channels comes last: (block, c, z, y, x, lane)."""
    lanes = cfg.hardware.lanes
    padded = np.pad(weight, [(0, -conv.out_channels % lanes)] + [(0, 0)] * 4)
    return padded.reshape(-1, lanes, *weight.shape[1:]).transpose(0, 2, 3, 4, 5, 1)


def compute(cfg, conv, data, weight, *operands):
    lanes = cfg.hardware.lanes
    padded = topi.nn.pad(data, [0, 0, *conv.padding], name="padded")
    taps = c, dz, dy, dx = [te.reduce_axis((0, extent)) for extent in weight.shape[1:5]]

    def product(n, block, z, y, x, lane):
        value = padded[n, c, z + dz, y + dy, x + dx]
        return te.sum(value * weight[block, c, dz, dy, dx, lane], taps)

    sums = te.compute((conv.shape[0], weight.shape[0], *conv.out_shape[2:], lanes), product, "sums")

    def finish(n, k, z, y, x):
        value = sums[n, k // lanes, z, y, x, k % lanes]
        return epilogue.apply(conv.epilogue, value, operands, (n, k, z, y, x), k)

    return te.compute(conv.out_shape, finish, "out")


def schedule(cfg, conv, sch):
    """A tile of pixels, each a vector of channels, stays in registers while the taps go by."""
    width = conv.out_shape[4]
    fitting = [n for n in range(1, cfg.hardware.registers - 1) if width % n == 0]
    pixels = cfg.define_knob("pixels", fitting, default=fitting[-1])

    *outer, col, lane, channel, dz, dy, dx = sch.get_loops("sums")
    tile, pixel = sch.split(col, [None, pixels])
    sch.reorder(tile, channel, dz, dy, dx, pixel, lane)
    sch.parallel(sch.fuse(*outer))
    sch.unroll(pixel)
    sch.vectorize(lane)
    sch.decompose_reduction("sums", channel)
    for stage in ("padded", "out"):
        sch.parallel(sch.fuse(*sch.get_loops(stage)[:3]))


@tvm_ext.register_strategy(Conv3D, "cpu")
def conv3d_strategy(conv, target):
    strategy = tvm_ext.OpStrategy()
    strategy.add_implementation(compute, schedule, "conv3d.tiled", pack=pack, fuses="all")
    return strategy


SHAPE = (1, 3, 4, 8, 12)


def video_model():
    """Convolution, batch norm and relu; then convolution, bias, the first's result, and tanh."""
    rng, node = np.random.default_rng(0), onnx.helper.make_node
    norm = ["gamma", "beta", "mean", "variance"]
    nodes = [
        node("Conv", ["x", "w1"], ["a"], pads=[1] * 6),
        node("BatchNormalization", ["a", *norm], ["b"]),
        node("Relu", ["b"], ["c"]),
        node("Conv", ["c", "w2", "bias"], ["d"], pads=[0, 1, 1] * 2),
        node("Add", ["d", "c"], ["e"]),
        node("Tanh", ["e"], ["y"]),
    ]
    arrays = itertools.chain(
        [
            ("w1", rng.normal(0, 0.1, (10, 3, 3, 3, 3))),
            ("w2", rng.normal(0, 0.1, (10, 10, 1, 3, 3))),
        ],
        ((name, rng.uniform(0.5, 1, 10)) for name in [*norm, "bias"]),
    )
    weights = [onnx.numpy_helper.from_array(each.astype("float32"), name) for name, each in arrays]
    x, y = (
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)
        for name, shape in (("x", SHAPE), ("y", (1, 10, *SHAPE[2:])))
    )
    graph = onnx.helper.make_graph(nodes, "video", [x], [y], weights)
    opsets = [onnx.helper.make_opsetid("", 17)]
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=8)


def main():
    from onnx.reference import ReferenceEvaluator

    video = video_model()
    if sys.argv[1:]:
        onnx.save(video, sys.argv[1])
    model = tvm_ext.compile(video)
    print(model.explain())

    x = np.random.default_rng(1).standard_normal(SHAPE, "float32")
    (expected,) = ReferenceEvaluator(video).run(None, {"x": x})
    print("ONNX agrees:", np.allclose(model.run(x)[0], expected, atol=1e-5))


if __name__ == "__main__":
    main()
