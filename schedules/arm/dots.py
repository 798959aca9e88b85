"""Integer products on NEON. One load brings several steps of a pixel."""

import functools
from collections.abc import Callable, Sequence

from tvm.tirx import Expr

from tvm_ext.hardware.cpus import Cpu
from tvm_ext.schedules import dots, vectors
from tvm_ext.schedules.dots import SIGNED_BYTES, WORDS, Dot, IntegerUnit
from tvm_ext.schedules.microkernel import Tile
from tvm_ext.schedules.vectors import intrinsic, joined, parts


def unit(cpu: Cpu) -> IntegerUnit:
    def fitting(sums: float, pixel: float, block: int, spare: int) -> Callable[[Tile], bool]:
        """Given the registers for each accumulator, each pixel and each block of weights."""
        left = cpu.registers - spare
        return lambda it: it.pixels * (it.blocks * sums + pixel) + it.blocks * block <= left

    # In-order cores cannot overlap a load with arithmetic, so every load is counted.
    dot = functools.partial(Dot, in_flight=4, load_costs=(0.25, 0.5))
    wide = functools.partial(dot, registers=2)
    words = functools.partial(wide, types=WORDS, lanes=8, depth=1, add=dots.widening_add, cost=2)
    if cpu.arch == "armv7":
        vmlal = words("vmlal", fits=fitting(2, 0.5, 1, 2), reach=4, load_costs=(0.25, 2))
        return IntegerUnit((vmlal,), 4, dots.nearest_by_addition)
    found = [words("smlal", fits=fitting(2, 1, 3, 4), reach=8, load_costs=(0.125, 1.5))]
    if "i8mm" in cpu.features:
        matrices = functools.partial(wide, reach=2, pixels=2, load_costs=(1, 1))
        found.append(matrices("smmla", SIGNED_BYTES, 4, 8, _smmla, 1, fitting(1, 1, 2, 3)))
    if "dotprod" in cpu.features:
        fits = fitting(1, 1, 1, 2)
        found.append(dot("sdot", SIGNED_BYTES, 4, 4, _sdot, 1, fits, in_flight=8, reach=4))
    else:
        # Two products wrap 16 bits only if all four factors are -128.
        paired = functools.partial(wide, steps=2, reach=2, weight_bound=127, load_costs=(1.25, 1))
        found.append(paired("smull", SIGNED_BYTES, 8, 2, _smull, 3, fitting(2, 1, 2, 9)))
    return IntegerUnit(tuple(found), 4, _nearest, _look_up)


def _sdot(sums: Expr, pixels: Sequence[Expr], weights: Sequence[Expr]) -> Expr:
    return intrinsic("aarch64.neon.sdot", "int32", 4, sums, *weights, *pixels)


def _smmla(sums: Expr, pixels: Sequence[Expr], weights: Sequence[Expr]) -> Expr:
    halves = zip(parts(sums, 4), parts(weights[0], 16), strict=True)
    return joined([intrinsic("aarch64.neon.smmla", "int32", 4, s, *pixels, w) for s, w in halves])


def _smull(sums: Expr, pixels: Sequence[Expr], weights: Sequence[Expr]) -> Expr:
    """smull, smlal and sadalp: sixteen products in three instructions."""

    def added(half: int) -> Expr:
        first, *others = (
            intrinsic("aarch64.neon.smull", "int16", 8, parts(x, 8)[half], parts(w, 8)[half])
            for x, w in zip(pixels, weights, strict=True)
        )
        return intrinsic("aarch64.neon.saddlp", "int32", 4, sum(others, first))

    return joined([each + added(half) for half, each in enumerate(parts(sums, 4))])


def _nearest(x: Expr) -> Expr:
    return intrinsic("aarch64.neon.fcvtns", "int32", 4, x)


def _look_up(table: Expr, x: Expr) -> Expr:
    """An index past the 64 bytes of one instruction leaves the result as it was."""
    found, *rest = (parts(quarter, 16) for quarter in parts(table, 64))
    result = intrinsic("aarch64.neon.tbl4", "uint8", 16, *found, x)
    for number, quarter in enumerate(rest, 1):
        index = x ^ vectors.like(64 * number, x)
        result = intrinsic("aarch64.neon.tbx4", "uint8", 16, result, *quarter, index)
    return result
