"""The taps of a direct convolution that read only its border, for a whole row or tile of pixels.

They are many where a dilation is large or an image is small. Then a test skips each.
"""

import functools
from dataclasses import replace

import numpy as np
from tvm import s_tir, tirx
from tvm.s_tir.schedule import LoopRV
from tvm.tirx import Expr

from tvm_ext.hardware.cpus import Cpu
from tvm_ext.kernels.lowering import hints
from tvm_ext.schedules.instruction_sets import microkernel
from tvm_ext.support.sizes import is_open
from tvm_ext.workloads import Conv2D

#: With more of an axis's taps busy than this, the tests would cost what they save.
_MOSTLY_BUSY = 0.9
#: The same for rows of taps over whole vectors of channels, where one test serves many steps.
_NEARLY_ALL_BUSY = 0.96


def _reach(conv: Conv2D, axis: int, pixels: int) -> tuple[int, int]:
    """Where in the padded input a tap of a tile's first pixel lies, if the tile reads the image."""
    before = conv.padding[axis]
    return before - (pixels - 1) * conv.strides[axis], before + conv.shape[2 + axis]


def _busy(conv: Conv2D, axis: int, pixels: int, most: float = _MOSTLY_BUSY) -> float:
    firsts = np.arange(conv.out_shape[2 + axis]) // pixels * pixels * conv.strides[axis]
    places = np.add.outer(firsts, np.arange(conv.kernel[axis]) * conv.dilation[axis])
    low, end = _reach(conv, axis, pixels)
    share = float(np.mean((places >= low) & (places < end)))
    return share if 0 < share < most else 1


@functools.lru_cache(maxsize=1024)
def summed(cpu: Cpu, conv: Conv2D, pixels: int) -> tuple[float, float]:
    """The shares of the rows and of the columns of taps that tiles of so many `pixels` sum."""
    if conv.kernel == (1, 1) or is_open(conv.shape[2:]):
        return 1, 1
    if microkernel(cpu).pipeline:
        return _busy(conv, 0, 1), 1  # The assembly can cut only one of its loops short.
    most = _MOSTLY_BUSY if conv.weight_shape[1] % cpu.lanes else _NEARLY_ALL_BUSY
    return _busy(conv, 0, 1, most), _busy(conv, 1, pixels)


@functools.lru_cache(maxsize=1024)
def bordering(cpu: Cpu, conv: Conv2D, pixels: int) -> Conv2D:
    """A convolution whose padded input is just what the other taps read."""
    kernel, strides, sides = list(conv.kernel), list(conv.strides), list(conv.padding)
    for axis, share in enumerate(summed(cpu, conv, pixels)):
        if share < 1:
            overhang = (pixels - 1) * conv.strides[axis] if axis else 0
            sides[axis::2] = (min(side, overhang) for side in sides[axis::2])
            kernel[axis] = strides[axis] = 1
    return replace(conv, kernel=tuple(kernel), strides=tuple(strides), padding=tuple(sides))


def left_out(
    cpu: Cpu, conv: Conv2D, pixels: int, term: Expr, at: tuple[Expr, Expr], tap: tuple[Expr, Expr]
) -> Expr:
    """`term`, the product for this `tap` of the output pixel `at`, or zero if that is skipped."""
    tests = []
    for axis, share in enumerate(summed(cpu, conv, pixels)):
        step = pixels if axis else 1
        place = at[axis] // step * step * conv.strides[axis] + tap[axis] * conv.dilation[axis]
        low, end = _reach(conv, axis, step)
        tests += [place >= low, place < end] * (share < 1)
    return tirx.if_then_else(tirx.all(*tests), term, tirx.const(0, "float32")) if tests else term


def schedule(
    sch: s_tir.Schedule, cpu: Cpu, conv: Conv2D, pixels: int, taps: tuple[LoopRV, LoopRV]
) -> bool:
    """Make any tests of `left_out` atop the loops over `taps`, which must then stay whole."""
    shares = summed(cpu, conv, pixels)
    for loop, share in zip(taps, shares, strict=True):
        if share < 1:
            hints.skip_border(sch, loop)
    return min(shares) < 1
