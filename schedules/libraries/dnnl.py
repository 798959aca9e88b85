"""conv2d and resize through oneDNN."""

import hashlib
from collections.abc import Sequence

import numpy as np
from tvm import te

from tvm_ext.hardware.cpus import Cpu
from tvm_ext.kernels import epilogue, layouts
from tvm_ext.kernels.config import Config
from tvm_ext.schedules.libraries import calls
from tvm_ext.workloads import Conv2D, Resize
from tvm_ext.workloads.quantized import BYTES
from tvm_ext.workloads.quantized_products import QConv2D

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
    return _with_digest(np.asarray(weight, "float32"))


def _with_digest(weight: np.ndarray) -> np.ndarray:
    flat = np.ascontiguousarray(weight).reshape(-1)
    digest = np.frombuffer(hashlib.sha256(flat.data).digest(), "<u4")[:3] >> 8
    return np.concatenate([flat, digest.astype("float32").view(flat.dtype)])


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


def declines_qconv2d(cpu: Cpu, conv: QConv2D) -> str:
    if conv.layer.transposed or conv.dynamic or conv.out_dtype not in BYTES:
        return "this route has only plain convolutions from bytes to bytes"
    if conv.has_weight_zero:
        return "its weights can have no zero point"
    has_vnni = cpu.arch != "x86_64" or any("vnni" in each for each in cpu.features)
    if not has_vnni and (conv.weight_bound > 64 or conv.dtype != "uint8"):
        return "without VNNI its sums are exact only for uint8 data and 7-bit weights"
    return ""


def pack_quantized(cfg: Config, conv: QConv2D, given: Sequence[np.ndarray]) -> list[np.ndarray]:
    """oneDNN adds its bias after the scale."""
    weight, bias, zero, scale = given
    return [_with_digest(weight), (bias * scale).astype("float32"), zero, scale]


def qconv2d(cfg: Config, conv: QConv2D, *inputs: te.Tensor) -> te.Tensor:
    """Of NHWC tensors."""
    shape = layouts.physical_shape(conv.layer.out_shape, layouts.CHANNELS_LAST, 1)
    numbers = (*calls.geometry(conv.layer), conv.dtype == "int8", conv.out_dtype == "int8")
    result = calls.call("dnnl_qconv2d", inputs, shape, *numbers, dtype=conv.out_dtype)
    if not conv.limits:
        return result
    return te.compute(shape, lambda *at: epilogue.clip(result(*at), *conv.limits), "out")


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
