"""Winograd convolution in three kernels: transform the tiles, multiply, transform back."""

import math
from dataclasses import dataclass

import numpy as np
from tvm import s_tir, te, tirx
from tvm.tirx import Expr

from tvm_ext.hardware.gpus import Gpu
from tvm_ext.kernels import epilogue, layouts
from tvm_ext.kernels.config import Config
from tvm_ext.schedules.gpu import conv2d_direct as direct
from tvm_ext.schedules.gpu import gemm, gemm_tiling, work_items
from tvm_ext.schedules.gpu.gemm_tiling import GemmShape
from tvm_ext.schedules.gpu.work_items import ceil_div
from tvm_ext.schedules.winograd import Transform, pick
from tvm_ext.workloads import Conv2D

VERSION = 1

#: In the units of `gemm_tiling.cost`: one more launch, and a warp's vector through global memory.
_LAUNCH_COST = 12_000
_TRAFFIC_COST = 100


@dataclass(frozen=True)
class Winograd:
    """The template for one transform."""

    transform: Transform

    def applies(self, conv: Conv2D) -> bool:
        """Whether `conv` is dense, of unit stride, and has constant weights of the right size."""
        plain = conv.strides == conv.dilation == (1, 1) and conv.groups == 1
        square = conv.kernel == (self.transform.taps,) * 2
        return plain and square and conv.constant_weights and not conv.transposed

    def _tiles(self, conv: Conv2D) -> tuple[int, ...]:
        return (conv.shape[0], *(ceil_div(n, self.transform.outputs) for n in conv.out_shape[2:]))

    def _gemm(self, gpu: Gpu, conv: Conv2D) -> GemmShape:
        blocks, chunks = (ceil_div(n, gpu.lanes) for n in (conv.out_channels, conv.in_channels))
        tiles = math.prod(self._tiles(conv))
        return GemmShape(self.transform.size**2, blocks, tiles, chunks, gpu.lanes)

    def cost(self, gpu: Gpu, conv: Conv2D) -> float:
        """Comparable with the direct template's `gemm_tiling.cost`."""
        sizes = self._gemm(gpu, conv)
        vectors = sizes.batch * sizes.pixels * (sizes.blocks + sizes.chunks)
        moving = 2 * _TRAFFIC_COST * vectors / (gpu.cores * gpu.warp)
        return gemm_tiling.least_cost(gpu, sizes) + moving + 2 * _LAUNCH_COST

    def pack(self, cfg: Config, conv: Conv2D, weight: np.ndarray) -> np.ndarray:
        """The transformed weights, as (point, block, chunk, channel in the chunk, lane)."""
        matrix = self.transform.weight_matrix()
        blocked = direct.pack(cfg, conv, (matrix @ weight @ matrix.T).astype("float32"))
        return np.moveaxis(blocked.reshape(blocked.shape[0], -1, *blocked.shape[3:]), 1, 0)

    def _transformed_input(self, conv: Conv2D, sizes: GemmShape, data: te.Tensor) -> te.Tensor:
        transform, lanes, (_, rows, cols) = self.transform, sizes.chunk_size, self._tiles(conv)
        points = range(transform.size)

        def load(chunk: Expr, tile: Expr, i: Expr, j: Expr, lane: Expr) -> Expr:
            y = tile // cols % rows * transform.outputs + i - conv.padding[0]
            x = tile % cols * transform.outputs + j - conv.padding[1]
            inside = tirx.all(
                work_items.within(y, conv.shape[2]), work_items.within(x, conv.shape[3])
            )
            value = data[tile // (rows * cols), chunk, y, x, lane]
            value = tirx.if_then_else(inside, value, work_items.ZERO)
            return work_items.real_lanes(value, chunk * lanes + lane, conv.in_channels, lanes)

        def down(chunk: Expr, tile: Expr, i: Expr, j: Expr, lane: Expr) -> Expr:
            return pick(i, transform.of_input([window[chunk, tile, n, j, lane] for n in points]))

        def across(i: Expr, j: Expr, chunk: Expr, tile: Expr, lane: Expr) -> Expr:
            return pick(j, transform.of_input([half[chunk, tile, i, n, lane] for n in points]))

        square = (transform.size, transform.size)
        window = te.compute((sizes.chunks, sizes.pixels, *square, lanes), load, "window")
        half = te.compute(window.shape, down, "half_in")
        return te.compute((*square, sizes.chunks, sizes.pixels, lanes), across, "points")

    def compute(
        self, cfg: Config, conv: Conv2D, data: te.Tensor, weight: te.Tensor, *operands: te.Tensor
    ) -> te.Tensor:
        """The stages of the input's transform, of the GEMM, and of the output's transform."""
        sizes, transform = self._gemm(work_items.gpu_of(cfg), conv), self.transform
        size, side, lanes = transform.size, transform.outputs, sizes.chunk_size
        batch, rows, cols = self._tiles(conv)
        points = self._transformed_input(conv, sizes, data)
        total = gemm.sums(
            cfg,
            sizes,
            lambda at, tile, _y, _x, chunk, lane: points[at // size, at % size, chunk, tile, lane],
            lambda at, block, _y, _x, *rest: weight(at, block, *rest),
        )
        products = te.compute((sizes.batch, sizes.blocks, sizes.pixels, lanes), total, "products")

        def down(
            image: Expr, block: Expr, row: Expr, col: Expr, i: Expr, j: Expr, lane: Expr
        ) -> Expr:
            tile = (image * rows + row) * cols + col
            column = [products[n * size + j, block, tile, lane] for n in range(size)]
            return pick(i, transform.of_products(column))

        half = te.compute((batch, sizes.blocks, rows, cols, side, size, lanes), down, "half_out")

        def finish(image: Expr, block: Expr, y: Expr, x: Expr, lane: Expr) -> Expr:
            row = [half[image, block, y // side, x // side, y % side, n, lane] for n in range(size)]
            value, at = pick(x % side, transform.of_products(row)), (image, block, y, x, lane)
            return epilogue.apply(conv.epilogue, value, operands, at, block * lanes + lane)

        shape = layouts.physical_shape(conv.out_shape, layouts.BLOCKED, lanes)
        return te.compute(shape, finish, "out")

    def schedule(self, cfg: Config, conv: Conv2D, sch: s_tir.Schedule) -> None:
        """A work-item transforms one tile of one block, in registers."""
        image, block, y, x, lane = sch.get_loops("out")
        row, y = sch.split(y, [None, self.transform.outputs])
        col, x = sch.split(x, [None, self.transform.outputs])
        sch.reorder(row, col, y, x)
        item = work_items.spread(cfg, sch, [image, block, row, col])
        work_items.flatten(sch, work_items.place(sch, "half_out", item)[-3:])
        work_items.flatten(sch, [y, x, lane])

        sizes = self._gemm(work_items.gpu_of(cfg), conv)
        gemm.schedule(cfg, sizes, sch, sch.get_loops("products"))

        i, j, chunk, tile, lane = sch.get_loops("points")
        sch.reorder(chunk, tile, i, j)
        item = work_items.spread(cfg, sch, [chunk, tile])
        for name in ("half_in", "window"):
            work_items.flatten(sch, work_items.place(sch, name, item)[-3:])
        work_items.flatten(sch, [i, j, lane])
