"""The architectures. The ResNets name their layers as timm's checkpoints do."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from tvm_ext.zoo import sequences
from tvm_ext.zoo.graph import Graph, Value
from tvm_ext.zoo.weights import Shape

# The last batch norm of a residual branch starts small, or each block would double the variance.
BRANCH_SCALE = 0.3


def resnet(graph: Graph, shape: Shape, *, depths: tuple[int, ...], bottleneck: bool) -> Value:
    x = graph.node("Relu", graph.batch_norm("bn1", graph.conv("conv1", graph.input(3), 64, 7, 2)))
    x = graph.node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage, depth in enumerate(depths):
        width = 64 << stage
        for block in range(depth):
            stride = 2 if stage and not block else 1
            if bottleneck:
                layers = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
            else:
                layers = [(width, 3, stride), (width, 3, 1)]
            x = _residual_block(graph, f"layer{stage + 1}.{block}", x, layers, stride)
    return graph.classifier("fc", x)


def _residual_block(
    graph: Graph, name: str, x: Value, layers: list[tuple[int, int, int]], stride: int
) -> Value:
    """`layers` holds the channels, kernel and stride of each convolution of the branch."""
    branch = x
    for number, layer in enumerate(layers, 1):
        branch = graph.conv(f"{name}.conv{number}", branch, *layer)
        if number < len(layers):
            branch = graph.node("Relu", graph.batch_norm(f"{name}.bn{number}", branch))
    branch = graph.batch_norm(f"{name}.bn{len(layers)}", branch, BRANCH_SCALE)
    if stride > 1 or x.channels != branch.channels:
        x = graph.conv(f"{name}.downsample.0", x, branch.channels, 1, stride, gain=1)
        x = graph.batch_norm(f"{name}.downsample.1", x)
    return graph.node("Relu", graph.node("Add", branch, x.name))


def mobilenet_v2(graph: Graph, shape: Shape) -> Value:
    bounds = [graph.constant(np.array(bound, np.float32)) for bound in (0, 6)]

    def unit(name: str, x: Value, *layer: int, groups: int = 1) -> Value:
        x = graph.conv(name, x, *layer, groups=groups)
        return graph.node("Clip", graph.batch_norm(f"{name}.bn", x), *bounds)

    x = unit("stem", graph.input(3), 32, 3, 2)
    # Each stage: its channels, its blocks, and the stride of the first.
    stages = [(16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]
    for stage, (channels, depth, stride) in enumerate(stages):
        for block in range(depth):
            name = f"stage{stage + 1}.{block}"
            y = unit(f"{name}.expand", x, 6 * x.channels, 1) if stage else x
            y = unit(
                f"{name}.depthwise", y, y.channels, 3, 1 if block else stride, groups=y.channels
            )
            y = graph.conv(f"{name}.project", y, channels, 1, gain=1)
            y = graph.batch_norm(f"{name}.project.bn", y, BRANCH_SCALE if block else 1.0)
            x = graph.node("Add", y, x.name) if block else y
    return graph.classifier("fc", unit("head", x, 1280, 1))


def espcn(graph: Graph, shape: Shape, *, factor: int = 3) -> Value:
    x = graph.input(1)
    for number, (channels, kernel) in enumerate([(64, 5), (64, 3), (32, 3)], 1):
        x = graph.node("Relu", graph.conv(f"conv{number}", x, channels, kernel, bias=True))
    x = graph.conv("conv4", x, factor**2, 3, bias=True, gain=1)
    return graph.node("DepthToSpace", x, blocksize=factor, mode="CRD")


class Network(NamedTuple):
    """An architecture, and the input that it takes: an image, or else a row of tokens."""

    build: Callable[[Graph, Shape], Value]
    usual: Shape = (1, 3, 224, 224)
    #: Of the batch, and of the sizes after it.
    least: Shape = (1, 1, 1)
    dtype: str = "float32"

    def takes(self, shape: Shape) -> bool:
        if len(shape) != len(self.usual) or shape[1:-2] != self.usual[1:-2]:
            return False
        free = (shape[0], *shape[1:][-2:])
        return all(size >= least for size, least in zip(free, self.least, strict=True))

    def form(self) -> str:
        """What it takes, in words."""
        if len(self.usual) == 2:
            return "[batch, length]"
        least = f" of at least {self.least[1]} by {self.least[2]}" * (max(self.least) > 1)
        return f"[batch, {self.usual[1]}, height, width]{least}"


NETWORKS = {
    "resnet18": Network(partial(resnet, depths=(2, 2, 2, 2), bottleneck=False)),
    "resnet50": Network(partial(resnet, depths=(3, 4, 6, 3), bottleneck=True)),
    "mobilenetv2": Network(mobilenet_v2),
    "espcn": Network(espcn, (1, 1, 224, 224)),
    "vit": Network(sequences.vit, least=(1, sequences.PATCH, sequences.PATCH)),
    "encoder": Network(sequences.encoder, (1, 128), (1, 1), "int64"),
    "convnext": Network(sequences.convnext, least=(1, 32, 32)),
    "crnn": Network(sequences.crnn, (1, 1, 32, 160), (1, 16, 4)),
}
