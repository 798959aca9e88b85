"""Convolutions in which every lane has inputs of its own: depthwise, and narrow groups.

These do little arithmetic for each value, so there is no padded copy: the tiles at the left and
right get their own code, and rows of taps above and below the input are skipped. For narrow
groups, the stage "gathered" first gives each output lane its group's inputs.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from tvm import s_tir, te
from tvm.s_tir.schedule import LoopRV
from tvm.tirx import Expr

from tvm_ext.hardware.cpus import Cpu
from tvm_ext.kernels import epilogue
from tvm_ext.kernels.config import Config
from tvm_ext.kernels.layouts import pad_axis
from tvm_ext.kernels.lowering import hints
from tvm_ext.schedules.cpu import groups, loops, padding, tiles
from tvm_ext.schedules.cpu.tiles import ceil_div
from tvm_ext.schedules.instruction_sets import microkernel
from tvm_ext.support.sizes import is_open, larger, smaller, typical
from tvm_ext.workloads import Conv2D

VERSION = 1

_MAX_UNROLLED_TAPS = 9
_OPEN_BAND_ROWS = 8


@dataclass(frozen=True)
class DepthwiseTiling:
    """The pixels of a register tile, and the output rows of a band."""

    pixels: int
    band_rows: int


def is_depthwise(conv: Conv2D) -> bool:
    """Whether output channel c reads input channel c alone."""
    return conv.groups == conv.in_channels == conv.out_channels


def default_pixels(cpu: Cpu, conv: Conv2D) -> int:
    """Enough accumulators to cover the FMA latency, beside a row of weights and the inputs."""
    width = typical(conv.out_shape[3])
    most = max(1, min(cpu.registers // 2 - 1, 8, width))
    return min(range(most, most // 2, -1), key=lambda pixels: ceil_div(width, pixels) * pixels)


def default_band(cpu: Cpu, conv: Conv2D) -> int:
    """The tallest band that the cores can share evenly, and whose gathered inputs fit L2."""
    if is_open(conv.shape[2]):  # Many bands then, which the cores share evenly at any height.
        height = typical(conv.out_shape[2])
        return tiles.largest_divisor(height, min(height / (4 * cpu.cores), _OPEN_BAND_ROWS))
    conv = typical(conv)
    batch, channels, height, _ = conv.out_shape
    row_bytes = 0 if is_depthwise(conv) else conv.shape[3] * conv.weight_shape[1] * cpu.vector_bytes

    def cost(rows: int) -> float:
        rows_read = (rows - 1) * conv.strides[0] + conv.window[0]
        gathering = (
            rows_read * (1 if rows_read * row_bytes <= cpu.l2 / 4 else 4) if row_bytes else 0
        )
        tasks = batch * ceil_div(channels, cpu.lanes) * height // rows
        # Neighbouring layers give each core a stretch of rows; keeping to it finds them in its L2.
        elsewhere = 1.2 if height // rows % cpu.cores else 1
        return loops.waves(tasks, cpu) * (rows + gathering + 0.1) * elsewhere

    return min(tiles.divisors(height), key=cost)


def choose(cfg: Config, conv: Conv2D) -> DepthwiseTiling:
    """Define the knobs, and return the tiling that they describe."""
    cpu, (height, width) = cfg.hardware, typical(conv.out_shape[2:])
    widths = range(1, min(cpu.registers // 2, width) + 1)
    return DepthwiseTiling(
        cfg.define_knob("pixels", widths, default_pixels(cpu, conv)),
        cfg.define_knob("band_rows", tiles.divisors(height), default_band(cpu, conv)),
    )


def pack(cfg: Config, conv: Conv2D, weight: np.ndarray) -> np.ndarray:
    """The weights as (block, channel in the group, tap_y, tap_x, lane)."""
    lanes = cfg.hardware.lanes
    blocked = pad_axis(weight, 0, lanes).reshape(-1, lanes, *conv.weight_shape[1:])
    return blocked.transpose(0, 2, 3, 4, 1)


def _gathered(conv: Conv2D, data: te.Tensor, lanes: int) -> te.Tensor:
    per_group = conv.weight_shape[1]

    def element(image: Expr, block: Expr, member: Expr, row: Expr, col: Expr, lane: Expr) -> Expr:
        def of_group(group: Expr) -> Expr:
            source = group * per_group + member
            return data[image, source // lanes, row, col, source % lanes]

        return groups.blended(conv, lanes, block, lane, of_group)

    shape = (conv.shape[0], ceil_div(conv.out_channels, lanes), per_group, *conv.shape[2:], lanes)
    return te.compute(shape, element, "gathered")


def compute_for(
    cpu: Cpu,
    conv: Conv2D,
    pixels: int,
    data: te.Tensor | Callable[..., Expr],
    weight: te.Tensor,
    *operands: te.Tensor,
    name: str = "out",
) -> te.Tensor:
    """The stages "gathered", "conv" (whole tiles of sums) and `name` (the epilogue)."""
    lanes, (batch, _, height, width) = cpu.lanes, conv.out_shape
    gathered = None if is_depthwise(conv) else _gathered(conv, data, lanes)
    start = tiles.Start.of(conv.epilogue, operands)
    is_masked = is_open(conv.shape[3])
    member = te.reduce_axis((0, conv.weight_shape[1]), "member")
    tap_y = te.reduce_axis((0, conv.kernel[0]), "tap_y")
    tap_x = te.reduce_axis((0, conv.kernel[1]), "tap_x")

    def product(image: Expr, block: Expr, row: Expr, col: Expr, lane: Expr) -> Expr:
        def tap(y: Expr, x: Expr) -> Expr:
            factor = weight[block, member, tap_y, tap_x, lane]

            def read(at: Expr) -> Expr:
                if gathered is None:
                    return data(image, block, y, at, lane)
                return gathered[image, block, member, y, at, lane]

            return (padding.masked(x, conv.shape[3], read) if is_masked else read(x)) * factor

        y = row * conv.strides[0] + tap_y * conv.dilation[0]
        term = padding.bordered(
            conv, y, col * conv.strides[1] + tap_x * conv.dilation[1], tap, not is_masked
        )
        return start.sum(term, [member, tap_y, tap_x], block, lane, lanes)

    blocks, whole_tiles = ceil_div(conv.out_channels, lanes), loops.whole_tiles(width, pixels)
    sums = te.compute((batch, blocks, height, whole_tiles, lanes), product, tiles.sums_of(name))

    def finish(image: Expr, block: Expr, row: Expr, col: Expr, lane: Expr) -> Expr:
        at = (image, block, row, col, lane)
        return epilogue.apply(start.epilogue, sums[at], start.operands, at, block * lanes + lane)

    return te.compute((batch, blocks, height, width, lanes), finish, name)


def compute(cfg: Config, conv: Conv2D, *tensors: te.Tensor) -> te.Tensor:
    """The convolution and its epilogue."""
    return compute_for(cfg.hardware, conv, choose(cfg, conv).pixels, *tensors)


def split_row(sch: s_tir.Schedule, pixels: int, name: str = "out") -> LoopRV:
    """Cut the rows of the stage `name` into tiles, each with its sums. Returns the tiles' loop."""
    *_, col, lane = sch.get_loops(name)
    col, pixel = sch.split(col, [None, pixels])
    sch.unroll(pixel)
    sch.vectorize(lane)
    loops.place(sch, tiles.sums_of(name), col)
    return col


def finish_row(sch: s_tir.Schedule, cpu: Cpu, conv: Conv2D, col: LoopRV, name: str = "out") -> None:
    """Hold a tile's sums in registers, once their producers are placed."""
    *_, pixel, lane, member, tap_y, tap_x = sch.get_loops(tiles.sums_of(name))
    reach = loops.extent(sch, pixel) * conv.strides[1]
    # With a row of taps unrolled, neighbouring pixels share their loads.
    sch.reorder(member, tap_y, tap_x, pixel, lane)
    if conv.kernel[1] <= _MAX_UNROLLED_TAPS:
        sch.unroll(tap_x)
    sch.unroll(pixel)
    sch.vectorize(lane)
    sch.decompose_reduction(tiles.sums_of(name), member)
    hints.skip_border(sch, tap_y)
    tiles.assemble(sch, microkernel(cpu), pixel)
    first = ceil_div(max(conv.padding[1], 0), reach)
    room = conv.padding[1] + conv.shape[3] - conv.window[1] + conv.strides[1]
    inside = smaller(larger(room, 0), conv.out_shape[3] * conv.strides[1]) // reach
    hints.peel(sch, col, first, last=loops.extent(sch, col) - inside)


def schedule(cfg: Config, conv: Conv2D, sch: s_tir.Schedule) -> None:
    """A task is one block of channels by a band of rows."""
    tiling, cpu = choose(cfg, conv), cfg.hardware
    image, block, row, _, _ = sch.get_loops("out")
    tasks, row = loops.in_stretches(sch, cpu, block, row, tiling.band_rows)
    task = loops.spread(sch, [image, *tasks], loops.planned_work(conv.flops) / 2 / cpu.lanes)
    col = split_row(sch, tiling.pixels)
    if not is_depthwise(conv):
        sch.vectorize(loops.place(sch, "gathered", task)[-1])
    finish_row(sch, cpu, conv, col)
