"""conv2d and bilinear resize through cuDNN."""

from dataclasses import dataclass

import numpy as np
from tvm import te

from tvm_ext.kernels import layouts
from tvm_ext.kernels.config import Config
from tvm_ext.schedules.libraries import calls
from tvm_ext.workloads import Conv2D, Resize

VERSION = 1

FUSED = (["bias", "residual", "relu"], ["bias", "relu"])
#: The sampler's coordinates run from -1 to 1 in float32, so their error grows with the input.
_MOST_SAMPLED_SIDE = 64
_MOST_SAMPLED_CHANNELS = 1024


@dataclass(frozen=True)
class Convolution:
    """`transforms` lets the search choose FFTs and Winograd."""

    layout: str
    transforms: bool
    tf32: bool

    def pack(self, cfg: Config, conv: Conv2D, weight: np.ndarray) -> np.ndarray:
        """The weights have their channels where the input has."""
        return layouts.arrange(weight, self.layout, 1)

    def compute(
        self, cfg: Config, conv: Conv2D, data: te.Tensor, weight: te.Tensor, *operands: te.Tensor
    ) -> te.Tensor:
        """cuDNN fuses a bias and a residual only if a relu follows them."""
        fused, last = calls.leading(conv.epilogue, FUSED), self.layout == layouts.CHANNELS_LAST
        own = max(fused - 1, 0)
        even, data = calls.evenly_padded(conv, data, self.layout)
        shape = layouts.physical_shape(conv.out_shape, self.layout, 1)
        numbers = (*calls.geometry(even), last, self.transforms, self.tf32)
        given = [data, weight, *calls.as_data(operands[:own], conv.dtype)]
        result = calls.call("cudnn_conv2d", given, shape, *numbers)
        return calls.finished(result, conv.epilogue[fused:], operands[own:], 3 if last else 1)


def declines_resize(resize: Resize) -> str:
    """Why the spatial sampler would not give the same result, if it would not."""
    if len(resize.shape) != 4 or not set(resize.axes) <= {2, 3}:
        return "it samples only the height and width"
    if resize.mode != "linear" or resize.antialias:
        return "its sampler is bilinear"
    if any(resize.taps(axis).outside.any() for axis in (2, 3)):
        return "its sampler has no extrapolation value"
    if max(resize.shape[2:]) > _MOST_SAMPLED_SIDE:
        return f"its coordinates are too coarse above {_MOST_SAMPLED_SIDE} pixels"
    if resize.shape[1] > _MOST_SAMPLED_CHANNELS:
        return f"its sampler takes up to {_MOST_SAMPLED_CHANNELS} channels"
    return ""


def grid(cfg: Config, resize: Resize) -> list[np.ndarray]:
    """For each output pixel, its (x, y) in the input, where the outermost centres are at ±1."""
    sides = []
    for axis in (3, 2):
        taps, last = resize.taps(axis), resize.shape[axis] - 1
        weight = taps.weight.astype("float64")
        sides.append((taps.index * weight).sum(1) / weight.sum(1) * 2 / max(last, 1) - 1)
    pairs = np.stack(np.meshgrid(*sides), axis=-1).astype("float32")
    return [np.broadcast_to(pairs, (resize.shape[0], *pairs.shape))]


def resize(cfg: Config, workload: Resize, data: te.Tensor, table: te.Tensor) -> te.Tensor:
    """The sampler, at the points of `grid`."""
    return calls.call("cudnn_resize", [data, table], workload.out_shape)
