"""Reading an image at coordinates that are computed at run time."""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from tvm import te, tirx

from tvm_ext.ops import arithmetic
from tvm_ext.ops.array import Array, compute, constant, full, where
from tvm_ext.ops.tensors import static
from tvm_ext.support import scalar


class Taps(NamedTuple):
    """Along one axis, [batch, point, tap]: the pixels that a point reads, and their weights."""

    pixels: Array
    weights: Array


def taps(coordinates: Array, mode: str) -> Taps:
    """Those of "nearest", "linear" or "cubic" sampling at `coordinates` [batch, point]."""
    points = coordinates.unsqueeze(2)
    if mode == "nearest":
        return Taps(arithmetic.rint(points), full(points.shape, 1, points.dtype))
    offsets = [0, 1] if mode == "linear" else [-1, 0, 1, 2]
    pixels = arithmetic.floor(points) + constant(offsets, points.dtype)
    distance = abs(pixels - points)
    if mode == "linear":
        return Taps(pixels, 1 - distance)
    near = (distance * 1.25 - 2.25) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * -0.75
    return Taps(pixels, where(distance <= 1, near, far))


def sample(image: Array, axes: Sequence[Taps]) -> Array:
    """[batch, channel, point] from a channel-first image. A pixel outside it is zero."""
    places = [
        where((each.pixels >= 0) & (each.pixels < size), each.pixels, -1).astype("int32")
        for each, size in zip(axes, static(image.shape[2:]), strict=True)
    ]

    def value(at: Sequence[tirx.Expr], source: te.Tensor, *tables: te.Tensor) -> tirx.Expr:
        batch, channel, point = at
        walks = [te.reduce_axis((0, table.shape[2]), "tap") for table in tables[: len(axes)]]
        found = [table[batch, point, walk] for table, walk in zip(tables, walks * 2, strict=True)]
        pixel, weight = found[: len(axes)], functools.reduce(operator.mul, found[len(axes) :])
        term = source(batch, channel, *(te.max(index, 0) for index in pixel)) * weight
        inside = tirx.all(*(index >= 0 for index in pixel))
        return te.sum(scalar.or_zero(inside, term), walks)

    shape = (*image.shape[:2], places[0].shape[1])
    return compute("sample", shape, value, image, *places, *(each.weights for each in axes))


def grid_sample(image: Array, grid: Array, mode: str, padding: str, corners: bool) -> Array:
    """`grid` holds (x, y, ...) from -1 to 1. `padding` is "zeros", "border" or "reflection"."""
    batch, *points, rank = grid.shape
    flat, axes = grid.reshape(batch, np.prod(points).item(), rank), []
    for axis, size in enumerate(static(image.shape[2:])):
        unit = flat.select(2, -1 - axis) + 1
        at = unit / 2 * (size - 1) if corners else (unit * size - 1) / 2
        bounded = functools.partial(_bounded, size=size, padding=padding, corners=corners)
        if mode == "cubic":
            pixels, weights = taps(at, mode)
            axes.append(Taps(bounded(pixels), weights))
        else:
            axes.append(taps(bounded(at), mode))
    return sample(image, axes).reshape(*image.shape[:2], *points)


def _bounded(at: Array, size: int, padding: str, corners: bool) -> Array:
    if padding == "zeros":
        return at
    low, span = (0, size - 1) if corners else (-0.5, size)
    if padding == "reflection" and span:
        folded = arithmetic.fmod(abs(at - low), at.like(2 * span))
        at = where(folded > span, 2 * span - folded, folded) + low
    return arithmetic.clip(at, 0, size - 1)


def affine_grid(theta: Array, sizes: Sequence[int], corners: bool) -> Array:
    """The grid [batch, *sizes, (x, y, ...)] of the maps `theta` [batch, rank, rank + 1]."""
    lines = [np.linspace(-1, 1, n) * (1 if corners else (n - 1) / n) for n in sizes]
    base = np.stack([*np.meshgrid(*lines, indexing="ij")[::-1], np.ones(sizes)], -1)
    grid = constant(base.reshape(-1, len(sizes) + 1), theta.dtype) @ theta.transpose(0, 2, 1)
    return grid.reshape(theta.shape[0], *sizes, len(sizes))
