"""Runs one implementation on one workload, beside a float64 reference written in NumPy."""

import itertools
import math

import numpy as np
import tvm

import tvm_ext.strategies  # noqa: F401
from support import relative_error
from tvm_ext import targets
from tvm_ext.codegen import objects
from tvm_ext.kernels import layouts, lowering, registry
from tvm_ext.kernels.config import Config
from tvm_ext.kernels.kernel import Kernel
from tvm_ext.workloads import Chain, Conv2D, Dense, Pool2D, Relu, Resize, Softmax

_WHOLE = ("residual", "multiply")


def random_inputs(workload, rng):
    """The data, the weights if there are any, and an operand for each step that takes one."""
    arrays = [rng.standard_normal(workload.shape) * (5 if isinstance(workload, Softmax) else 1)]
    for part in getattr(workload, "links", [workload]):
        if not isinstance(part, Conv2D | Dense):
            continue
        shape = part.weight_shape
        arrays.append(rng.standard_normal(shape) * 2 / np.sqrt(np.prod(shape[1:])))
        for step in part.epilogue:
            if step.takes_operand:
                whole = step.kind in _WHOLE
                arrays.append(rng.standard_normal(part.out_shape if whole else shape[0]))
    return [array.astype("float32") for array in arrays]


def reference(workload, arrays):
    x, *rest = (array.astype("float64") for array in arrays)
    match workload:
        case Chain():
            for link in workload.links:
                count = 1 + sum(step.takes_operand for step in link.epilogue)
                x, rest = reference(link, [x, *rest[:count]]), rest[count:]
            return x
        case Conv2D():
            convolve = _transposed_conv if workload.transposed else _conv
            return _epilogue(workload, convolve(workload, x, rest[0]), rest[1:], (-1, 1, 1))
        case Dense():
            return _epilogue(workload, x @ rest[0].T, rest[1:], (-1,))
        case Relu():
            return np.maximum(x, 0)
        case Softmax():
            shifted = x - x.max(workload.axis, keepdims=True)
            logs = shifted - np.log(np.exp(shifted).sum(workload.axis, keepdims=True))
            return logs if workload.log else np.exp(logs)
        case Pool2D():
            return _pool(workload, x)
        case Resize():
            return _resize(workload, x)


def _windows(op, padded, out_size):
    """For each tap, its position and the slice of `padded` that it touches."""
    for tap in itertools.product(*map(range, op.kernel)):
        starts = [t * d for t, d in zip(tap, op.dilation, strict=True)]
        rows, cols = (
            slice(start, start + (size - 1) * stride + 1, stride)
            for start, size, stride in zip(starts, out_size, op.strides, strict=True)
        )
        yield tap, padded[..., rows, cols]


def _mix(conv, x, weights):
    """One tap's weights, (out, in / groups), applied to every pixel."""
    grouped = x.reshape(x.shape[0], conv.groups, -1, x.shape[2] * x.shape[3])
    mixed = weights.reshape(conv.groups, -1, weights.shape[1]) @ grouped
    return mixed.reshape(x.shape[0], -1, *x.shape[2:])


def _conv(conv, x, weight):
    top, left, bottom, right = conv.padding
    padded = np.pad(x, [(0, 0), (0, 0), (top, bottom), (left, right)])
    windows = _windows(conv, padded, conv.out_shape[2:])
    return sum(_mix(conv, window, weight[:, :, y, x]) for (y, x), window in windows)


def _transposed_conv(conv, x, weight):
    top, left = conv.padding[:2]
    height, width = conv.out_shape[2:]
    full = np.zeros((*conv.out_shape[:2], height + 64, width + 64))
    for (y, tap_x), window in _windows(conv, full, conv.shape[2:]):
        window += _mix(conv, x, weight[:, :, y, tap_x])
    return full[:, :, top : top + height, left : left + width]


def _pool(pool, x):
    top, left, bottom, right = pool.padding
    border = [(0, 0), (0, 0), (top, bottom), (left, right)]
    overhang = [(0, 0), (0, 0), (0, 16), (0, 16)]
    padded = np.pad(x, border, constant_values=0 if pool.count_padding else np.nan)
    padded = np.pad(padded, overhang, constant_values=np.nan)
    taps = np.stack([window for _, window in _windows(pool, padded, pool.out_size)])
    return np.nanmax(taps, 0) if pool.kind == "max" else np.nanmean(taps, 0)


def _resize(resize, x):
    """From the taps, which tests/frontends checks against ONNX Runtime."""
    for axis in resize.axes:
        taps = resize.taps(axis)
        mixed = (np.moveaxis(x, axis, -1)[..., taps.index] * taps.weight).sum(-1)
        x = np.moveaxis(np.where(taps.outside, resize.extrapolation_value, mixed), -1, axis)
    return x


def _epilogue(workload, x, operands, channel_shape):
    operands = iter(operands)
    for step in workload.epilogue:
        if step.takes_operand:
            other = next(operands)
            other = other if step.kind in _WHOLE else other.reshape(channel_shape)
        match step.kind:
            case "bias" | "residual":
                x = x + other
            case "scale" | "multiply":
                x = x * other
            case "relu":
                x = np.maximum(x, 0)
            case "clip":
                x = np.clip(x, *step.params)
            case "leaky_relu" | "prelu":
                x = np.where(x < 0, x * (step.params[0] if step.params else other), x)
            case "sigmoid":
                x = 1 / (1 + np.exp(-x))
            case "silu":
                x = x / (1 + np.exp(-x))
            case "hard_swish":
                x = x * np.clip(x + 3, 0, 6) / 6
            case "erf":
                x = np.vectorize(math.erf)(x)
            case "gelu":
                x = x * np.vectorize(math.erfc)(-x / 2**0.5) / 2
            case "gelu_tanh":
                x = x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2
            case "requantize":
                unit, low, high = step.params
                x = np.clip(np.round(x / unit), low, high) * unit
            case "rsqrt":
                x = x**-0.5
            case _:
                x = getattr(np, step.kind)(x)
    return x


def bound(implementation, workload):
    if isinstance(workload, Relu) or getattr(workload, "mode", "") == "nearest":
        return 0
    if implementation.name.endswith("_tf32"):
        return 2e-3
    return 1e-4 if "winograd" in implementation.name else 1e-5


def named(name, workload, target):
    return next(each for each in registry.implementations(workload, target) if each.name == name)


class Case:
    """An implementation built for a target, with random arguments and the expected result.

    The unspecified lanes of blocked arguments hold NaN, so a kernel that mixes them in fails.
    """

    def __init__(self, implementation, workload, target, seed=0, knobs=None, arrives="NCHW"):
        self.workload, self.target = workload, target
        cpu = targets.hardware(target)
        self.kernel = Kernel(implementation, workload, Config(cpu, knobs), arrives)
        self.plain = random_inputs(workload, np.random.default_rng(seed))

        def arrange(array, layout):
            real = layouts.arrange(np.ones_like(array), layout, cpu.lanes)
            return np.where(real == 1, layouts.arrange(array, layout, cpu.lanes), np.nan)

        arguments = self.kernel.arguments(self.plain, arrange)
        self.arguments = [np.ascontiguousarray(array) for array in arguments]
        definition = self.kernel.define(self.arguments)
        self.func = lowering.lower(definition.scheduled(), definition.shapes)

    def build(self):
        func = self.func.with_attr("global_symbol", "main")
        return tvm.tirx.build(func, self.target, objects.PIPELINE)

    def run(self, function=None, device=None):
        device = device or tvm.cpu()
        out = np.full(self.kernel.out_shape, np.nan, "float32")
        tensors = [tvm.runtime.tensor(array, device) for array in [*self.arguments, out]]
        (function or self.build()["main"])(*tensors)
        return tensors[-1].numpy()

    def check(self, out):
        out = layouts.restore(out, self.kernel.out_layout, self.workload.out_shape)
        error = relative_error(out, reference(self.workload, self.plain))
        implementation = self.kernel.implementation
        assert error <= bound(implementation, self.workload), (
            f"{implementation.name} on {self.workload!r} with {self.kernel.cfg.values()}: {error}"
        )
        return error
