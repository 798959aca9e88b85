"""conv2d and resize through oneDNN."""

import hashlib

import numpy as np
from tvm import te

from tvm_ext.hardware.cpus import Cpu
from tvm_ext.kernels import layouts
from tvm_ext.kernels.config import Config
from tvm_ext.schedules.libraries import calls
from tvm_ext.workloads import Conv2D, Resize

VERSION = 1


def layout(cpu: Cpu, channels: int) -> str:
    """oneDNN needs zeros in the lanes past the last channel, so only whole blocks stay blocked."""
    return layouts.PLAIN if channels % cpu.lanes else layouts.BLOCKED


def declines_conv2d(conv: Conv2D) -> str:
    """Why oneDNN cannot compute `conv`, if it cannot."""
    if conv.transposed and min(conv.padding) < 0:
        return "it cannot extend a transposed convolution's result"
    if conv.transposed and conv.dilation != (1, 1):
        return "it cannot both stride and dilate a transposed convolution"
    return ""


def pack(cfg: Config, conv: Conv2D, weight: np.ndarray) -> np.ndarray:
    """The weights in one row. Constant ones end in a digest, so that they are reordered once."""
    if not conv.constant_weights:
        return weight
    flat = np.ascontiguousarray(weight, "float32").reshape(-1)
    digest = np.frombuffer(hashlib.sha256(flat.data).digest(), "<u4")[:3] >> 8
    return np.concatenate([flat, digest.astype("float32")])


def conv2d(
    cfg: Config, conv: Conv2D, data: te.Tensor, weight: te.Tensor, *operands: te.Tensor
) -> te.Tensor:
    """oneDNN takes a leading bias, residual and relu."""
    steps, taken = conv.epilogue, []
    for kind in ("bias", "residual", "relu"):
        taken.append(bool(steps) and steps[0].kind == kind)
        steps = steps[taken[-1] :]
    own, cpu = sum(taken[:2]), cfg.hardware
    shape = layouts.physical_shape(conv.out_shape, layout(cpu, conv.out_channels), cpu.lanes)
    numbers = (*calls.geometry(conv), conv.transposed, conv.constant_weights, *taken)
    result = calls.call("dnnl_conv2d", [data, weight, *operands[:own]], shape, *numbers)
    return calls.finished(result, steps, operands[own:], axis=1)


def declines_resize(resize: Resize) -> str:
    """oneDNN has one meaning of resize. It serves wherever that gives the same taps."""
    if len(resize.shape) != 4 or not set(resize.axes) <= {2, 3}:
        return "it resizes only the height and width"
    if resize.mode == "cubic" or resize.antialias:
        return "it has neither cubic nor antialiased resize"
    for axis in (2, 3):
        size, count, taps = resize.shape[axis], resize.out_shape[axis], resize.taps(axis)
        half = np.float32(0.5)
        theirs = (np.arange(count, dtype="float32") + half) * size / count - half
        theirs = np.floor(theirs + half) if resize.mode == "nearest" else theirs
        ours = (taps.index * taps.weight.astype("float64")).sum(1) / taps.weight.sum(1)
        if taps.outside.any() or np.abs(ours - theirs.clip(0, size - 1)).max() > 4e-6:
            return "it samples only at half-pixel centres, scaled by the ratio of the sizes"
    return ""


def resize(cfg: Config, workload: Resize, data: te.Tensor) -> te.Tensor:
    """In the layout of the input."""
    shape = (*map(int, data.shape[:2]), *workload.out_shape[2:], *map(int, data.shape[4:]))
    return calls.call("dnnl_resize", [data], shape, workload.mode == "linear")
