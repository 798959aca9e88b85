"""Convolution as an implicit matrix product: direct, pointwise, and in groups of whole blocks."""

import math
from collections.abc import Sequence

import numpy as np
from tvm import s_tir, te, tirx
from tvm.s_tir.schedule import LoopRV
from tvm.tirx import Expr

from tvm_ext.hardware.gpus import Gpu
from tvm_ext.kernels import epilogue, layouts
from tvm_ext.kernels.config import Config
from tvm_ext.schedules.gpu import gemm, work_items
from tvm_ext.schedules.gpu.gemm_tiling import GemmShape
from tvm_ext.schedules.gpu.work_items import ceil_div
from tvm_ext.workloads import Conv2D
from tvm_ext.workloads.epilogue import TENSOR_STEPS, Epilogue

VERSION = 1


def applies(gpu: Gpu, conv: Conv2D) -> bool:
    """Whether each block of channels lies within one group."""
    sizes = (conv.in_channels // conv.groups, conv.out_channels // conv.groups)
    return conv.groups == 1 or all(size % gpu.lanes == 0 for size in sizes)


def is_pointwise(conv: Conv2D) -> bool:
    """Whether each output pixel reads just the input pixel at its own place."""
    return conv.kernel == conv.strides == (1, 1) and not any(conv.padding)


def gemm_of(gpu: Gpu, conv: Conv2D, blocked: bool = True) -> GemmShape:
    """One product for each group, over the pixels of all images."""
    chunk_size = gpu.lanes if blocked else 1
    return GemmShape(
        conv.groups,
        ceil_div(conv.out_channels // conv.groups, gpu.lanes),
        conv.shape[0] * math.prod(conv.out_shape[2:]),
        ceil_div(conv.weight_shape[1], chunk_size),
        chunk_size,
        conv.kernel,
    )


def blocked_weights(weight: np.ndarray, lanes: int, chunk_size: int) -> np.ndarray:
    """(out, in, y, x) as (block, y, x, chunk, channel in the chunk, lane), padded with zeros."""
    padded = layouts.pad_axis(layouts.pad_axis(weight, 0, lanes), 1, chunk_size)
    outputs, inputs, *taps = padded.shape
    split = padded.reshape(outputs // lanes, lanes, inputs // chunk_size, chunk_size, *taps)
    return split.transpose(0, 4, 5, 2, 3, 1)


def pack(cfg: Config, conv: Conv2D, weight: np.ndarray) -> np.ndarray:
    """The weights for a blocked input."""
    return blocked_weights(weight, cfg.hardware.lanes, cfg.hardware.lanes)


def pack_first_layer(cfg: Config, conv: Conv2D, weight: np.ndarray) -> np.ndarray:
    """The weights for a plain input."""
    return blocked_weights(weight, cfg.hardware.lanes, 1)


def flat_operands(
    steps: Epilogue, operands: Sequence[te.Tensor], shape: tuple[int, ...]
) -> list[te.Tensor]:
    """An epilogue's operands, with those that are shaped like the output under `shape`."""
    taking = [step for step in steps if step.takes_operand]
    return [
        layouts.reshaped(operand, shape) if step.kind in TENSOR_STEPS else operand
        for step, operand in zip(taking, operands, strict=True)
    ]


def compute(
    cfg: Config, conv: Conv2D, data: te.Tensor, weight: te.Tensor, *operands: te.Tensor
) -> te.Tensor:
    """The GEMM's stages, "totals" and "out"."""
    gpu, blocked = work_items.gpu_of(cfg), len(data.shape) == 5
    sizes, (height, width) = gemm_of(gpu, conv, blocked), conv.shape[2:]
    images, area = conv.shape[0], math.prod(conv.out_shape[2:])
    planes = (images, conv.groups, sizes.chunks, height * width)
    source = layouts.reshaped(data, (*planes, sizes.chunk_size))

    def read(
        group: Expr, pixel: Expr, tap_y: Expr, tap_x: Expr, chunk: Expr, channel: Expr
    ) -> Expr:
        image, pixel = (pixel // area, pixel % area) if images != 1 else (0, pixel)
        if is_pointwise(conv):
            value = source[image, group, chunk, pixel, channel]
        else:
            row, col = pixel // conv.out_shape[3], pixel % conv.out_shape[3]
            y = row * conv.strides[0] + tap_y * conv.dilation[0] - conv.padding[0]
            x = col * conv.strides[1] + tap_x * conv.dilation[1] - conv.padding[1]
            value = source[image, group, chunk, y * width + x, channel]
            if any(conv.padding):
                inside = tirx.all(work_items.within(y, height), work_items.within(x, width))
                value = tirx.if_then_else(inside, value, work_items.ZERO)
        at = chunk * sizes.chunk_size + channel
        return work_items.real_lanes(value, at, conv.weight_shape[1], sizes.chunk_size)

    def out_block(group: Expr, block: Expr) -> Expr:
        return group * sizes.blocks + block

    total = gemm.sums(cfg, sizes, read, lambda i, b, *rest: weight(out_block(i, b), *rest))
    totals = te.compute((conv.groups, sizes.blocks, sizes.pixels, gpu.lanes), total, "totals")
    shape = (images, conv.groups, sizes.blocks, area, gpu.lanes)
    flat = flat_operands(conv.epilogue, operands, shape)

    def finish(image: Expr, group: Expr, block: Expr, pixel: Expr, lane: Expr) -> Expr:
        at, channel = (image, group, block, pixel, lane), out_block(group, block) * gpu.lanes + lane
        value = totals[group, block, image * area + pixel, lane]
        return epilogue.apply(conv.epilogue, value, flat, at, channel)

    return te.compute(shape, finish, "out")


def _folded_loops(sch: s_tir.Schedule) -> Sequence[LoopRV]:
    """The epilogue joins "totals", one of whose loops walks the pixels of all images."""
    sch.reverse_compute_inline("out")
    return list(sch.get_loops("totals"))


def schedule(cfg: Config, conv: Conv2D, sch: s_tir.Schedule) -> None:
    """The GEMM's schedule."""
    gemm.schedule(cfg, gemm_of(work_items.gpu_of(cfg), conv), sch, _folded_loops(sch))


def schedule_first_layer(cfg: Config, conv: Conv2D, sch: s_tir.Schedule) -> None:
    """The GEMM's schedule, for a plain input."""
    gemm.schedule(cfg, gemm_of(work_items.gpu_of(cfg), conv, False), sch, _folded_loops(sch))
