"""Random inputs for a workload, and its result in float64 NumPy, which shares no kernel's code."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tvm_ext.support.errors import Error
from tvm_ext.workloads import (
    Chain,
    Conv2D,
    Dense,
    Pool2D,
    Relu,
    Resize,
    Softmax,
    Workload,
    weighted,
)


def inputs(workload: Workload) -> list[np.ndarray]:
    """The data, any weights, and an operand for each step that takes one."""
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(workload.shape, np.float32)]
    for part in weighted(workload):
        shape = part.weight_shape
        # Sums near 1 keep the activations away from their flat parts, which would hide errors.
        arrays.append((rng.random(shape, np.float32) - 0.5) * (12 / math.prod(shape[1:])) ** 0.5)
        for step in part.epilogue:
            if step.takes_operand:
                size = part.out_shape if step.kind == "residual" else shape[:1]
                arrays.append(rng.standard_normal(size, np.float32))
    return arrays


def result(workload: Workload, arrays: Sequence[np.ndarray]) -> np.ndarray:
    """The workload of `arrays`, in its plain layout."""
    x, *rest = (array.astype(np.float64) for array in arrays)
    match workload:
        case Chain():
            for link in workload.links:
                own = 1 + sum(step.takes_operand for step in link.epilogue)
                x, rest = result(link, [x, *rest[:own]]), rest[own:]
            return x
        case Conv2D():
            sums = (_scatter if workload.transposed else _gather)(workload, x, rest[0])
            return _epilogue(workload, sums, rest[1:], (-1, 1, 1))
        case Dense():
            return _epilogue(workload, x @ rest[0].T, rest[1:], (-1,))
        case Relu():
            return np.maximum(x, 0)
        case Softmax():
            x = x - x.max(workload.axis, keepdims=True)
            x = x - np.log(np.exp(x).sum(workload.axis, keepdims=True))
            return x if workload.log else np.exp(x)
        case Pool2D():
            return _pool(workload, x)
        case Resize():
            return _resize(workload, x)
    raise Error(f"The tuner cannot check the op {workload.op}.")


def _taps(op: Conv2D | Pool2D, image: np.ndarray, size: Sequence[int]) -> Iterator[Any]:
    """For each tap, its position and the view of `image` that it meets in `size` steps."""
    for tap in itertools.product(*map(range, op.kernel)):
        rows, cols = (
            slice(at * dilation, at * dilation + (count - 1) * stride + 1, stride)
            for at, dilation, count, stride in zip(tap, op.dilation, size, op.strides, strict=True)
        )
        yield tap, image[..., rows, cols]


def _padded(x: np.ndarray, padding: Sequence[int], value: float = 0) -> np.ndarray:
    """A negative amount crops."""
    top, left, bottom, right = padding
    widths = [(0, 0), (0, 0), (max(top, 0), max(bottom, 0)), (max(left, 0), max(right, 0))]
    x = np.pad(x, widths, constant_values=value)
    return x[..., max(-top, 0) : min(bottom, 0) or None, max(-left, 0) : min(right, 0) or None]


def _mixed(conv: Conv2D, x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    batch, _, height, width = x.shape
    matrices = np.ascontiguousarray(weights).reshape(conv.groups, -1, weights.shape[1])
    mixed = matrices @ x.reshape(batch, conv.groups, -1, height * width)
    return mixed.reshape(batch, -1, height, width)


def _gather(conv: Conv2D, x: np.ndarray, weight: np.ndarray) -> np.ndarray:
    sums = np.zeros(conv.out_shape)
    for (row, col), view in _taps(conv, _padded(x, conv.padding), conv.out_shape[2:]):
        sums += _mixed(conv, view, weight[:, :, row, col])
    return sums


def _scatter(conv: Conv2D, x: np.ndarray, weight: np.ndarray) -> np.ndarray:
    spans = zip(conv.shape[2:], conv.strides, conv.window, strict=True)
    full = np.zeros((*conv.out_shape[:2], *((n - 1) * stride + k for n, stride, k in spans)))
    for (row, col), view in _taps(conv, full, conv.shape[2:]):
        view += _mixed(conv, x, weight[:, :, row, col])
    return _padded(full, [-side for side in conv.padding])


def _pool(pool: Pool2D, x: np.ndarray) -> np.ndarray:
    x = _padded(x, pool.padding, 0 if pool.count_padding and pool.kind != "max" else np.nan)
    overhang = [s + k * d for s, k, d in zip(pool.strides, pool.kernel, pool.dilation, strict=True)]
    x = _padded(x, [0, 0, *overhang], np.nan)
    views = np.stack([view for _, view in _taps(pool, x, pool.out_size)])
    return np.nanmax(views, 0) if pool.kind == "max" else np.nanmean(views, 0)


def _resize(resize: Resize, x: np.ndarray) -> np.ndarray:
    for axis in resize.axes:
        taps = resize.taps(axis)
        mixed = (np.moveaxis(x, axis, -1)[..., taps.index] * taps.weight).sum(-1)
        x = np.moveaxis(np.where(taps.outside, resize.extrapolation_value, mixed), -1, axis)
    return x


def _epilogue(
    workload: Conv2D | Dense, x: np.ndarray, operands: list[np.ndarray], per_channel: Any
) -> np.ndarray:
    for step in workload.epilogue:
        other: Any = step.params[0] if step.kind == "leaky_relu" else None
        if step.takes_operand:
            other = operands.pop(0)
            other = other if step.kind == "residual" else other.reshape(per_channel)
        match step.kind:
            case "bias" | "residual":
                x = x + other
            case "scale":
                x = x * other
            case "relu":
                x = np.maximum(x, 0)
            case "clip":
                x = np.clip(x, step.params[0], step.params[1])
            case "leaky_relu" | "prelu":
                x = np.where(x < 0, x * other, x)
            case "sigmoid" | "silu":
                x = (x if step.kind == "silu" else 1) / (1 + np.exp(-x))
            case "hard_swish":
                x = x * np.clip(x / 6 + 0.5, 0, 1)
            case _:
                raise Error(f"The tuner cannot check the step {step.kind}.")
    return x
