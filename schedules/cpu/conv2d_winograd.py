"""Winograd convolution, with its transforms and its products fused in patches that stay in L2.

A task is a patch of tiles by a part of the output channels. It transforms the patch once; then,
for each panel of weights, it multiplies at every position of the tile and transforms back.
"""

from dataclasses import dataclass

import numpy as np
from tvm import s_tir, te
from tvm.s_tir.schedule import LoopRV
from tvm.tirx import Expr

from tvm_ext.hardware.cpus import Cpu
from tvm_ext.kernels import epilogue
from tvm_ext.kernels.config import Config
from tvm_ext.kernels.layouts import BLOCKED, physical_shape
from tvm_ext.kernels.lowering import hints
from tvm_ext.kernels.spectra import Spectra
from tvm_ext.schedules.cpu import loops, padding, tiles
from tvm_ext.schedules.cpu.tiles import ceil_div
from tvm_ext.schedules.cpu.winograd_tiling import PatchTiling, Planner, is_far
from tvm_ext.schedules.instruction_sets import microkernel
from tvm_ext.schedules.microkernel import Tile
from tvm_ext.schedules.winograd import pick
from tvm_ext.support.sizes import is_open, whole
from tvm_ext.workloads import Conv2D

VERSION = 1


@dataclass(frozen=True)
class Winograd(Planner):
    """The template for one transform."""

    def pack(self, cfg: Config, conv: Conv2D, weight: np.ndarray) -> np.ndarray:
        """G w Gᵀ, as (panel, y, x, input channel, block, lane)."""
        down, across = (each.weight_matrix() for each in self._axes(conv))
        tile = self.choose(cfg, conv).tile
        panels = microkernel(cfg.hardware).pack(weight.transpose(0, 2, 3, 1), tile)
        plain = np.ascontiguousarray(panels, np.float32)
        return Spectra(down, across, plain).transformed()

    def _transform_input(self, conv: Conv2D, tiling: PatchTiling, data: te.Tensor) -> te.Tensor:
        tall, wide = self._axes(conv)
        batch, blocks, _, _, lanes = data.shape
        (rows, cols), patches = tiling.patch, (batch, *self._grid(conv, tiling.patch))

        def window(
            n: Expr, py: Expr, px: Expr, c: Expr, t: Expr, y: Expr, x: Expr, lane: Expr
        ) -> Expr:
            row = (py * rows + t // cols) * tall.outputs * tall.stride + y
            col = (px * cols + t % cols) * wide.outputs * wide.stride + x
            return padding.bordered(conv, row, col, lambda y, x: data[n, c, y, x, lane])

        shape = (*patches, blocks, rows * cols, tall.size, wide.size, lanes)
        windows = te.compute(shape, window, "window")

        def down(
            n: Expr, py: Expr, px: Expr, c: Expr, t: Expr, y: Expr, x: Expr, lane: Expr
        ) -> Expr:
            column = [windows[n, py, px, c, t, at, x, lane] for at in range(tall.size)]
            return pick(y, tall.of_input(column))

        half = te.compute(shape, down, "input_columns")

        def across(
            n: Expr, py: Expr, px: Expr, y: Expr, x: Expr, c: Expr, t: Expr, lane: Expr
        ) -> Expr:
            row = [half[n, py, px, c, t, y, at, lane] for at in range(wide.size)]
            return pick(x, wide.of_input(row))

        return te.compute(
            (*patches, tall.size, wide.size, blocks, rows * cols, lanes), across, "spectrum"
        )

    def _multiply(
        self, cpu: Cpu, conv: Conv2D, tile: Tile, spectrum: te.Tensor, weight: te.Tensor
    ) -> te.Tensor:
        *patches, height, width, _, count, lanes = map(whole, spectrum.shape)
        tall, wide = self._axes(conv)
        chunk_size = tiles.channel_chunk(cpu, depth := conv.weight_shape[1])
        chunk = te.reduce_axis((0, depth // chunk_size), "chunk")
        within = te.reduce_axis((0, chunk_size), "within")
        # If TVM saw that the last lanes are unread, it would transform vectors of an odd length.
        hides_lanes = max(lanes / 2, 4) < depth < lanes

        def product(
            n: Expr, py: Expr, px: Expr, k: Expr, y: Expr, x: Expr, t: Expr, lane: Expr
        ) -> Expr:
            first, place = chunk * chunk_size, te.min(t, count - 1)
            block = first // lanes
            if conv.groups > 1:
                block += k // (conv.out_channels // conv.groups // lanes) * (depth // lanes)
            start = first & (lanes - 1) if hides_lanes else first % lanes
            value = spectrum[n, py, px, y, x, block, place, start + within]
            own = te.min(y, tall.weights - 1), te.min(x, wide.weights - 1)
            factor = weight[k // tile.blocks, *own, first + within, k % tile.blocks, lane]
            return te.sum(value * factor, axis=[chunk, within])

        outer = (*patches, int(weight.shape[0]) * tile.blocks, height, width)
        whole_tiles = ceil_div(count, tile.pixels) * tile.pixels
        sums = te.compute((*outer, whole_tiles, lanes), product, "conv")
        return te.compute((*outer, count, lanes), lambda *at: sums[at], "products")

    def compute(
        self, cfg: Config, conv: Conv2D, data: te.Tensor, weight: te.Tensor, *operands: te.Tensor
    ) -> te.Tensor:
        """The input's transform, the products, their transform and the epilogue."""
        tiling, lanes = self.choose(cfg, conv), cfg.hardware.lanes
        tall, wide = self._axes(conv)
        spectrum = self._transform_input(conv, tiling, data)
        products = self._multiply(cfg.hardware, conv, tiling.tile, spectrum, weight)
        rows, cols = tiling.patch

        def down(n: Expr, k: Expr, ty: Expr, tx: Expr, y: Expr, x: Expr, lane: Expr) -> Expr:
            t = ty % rows * cols + tx % cols
            column = [
                products[n, ty // rows, tx // cols, k, at, x, t, lane] for at in range(tall.size)
            ]
            return pick(y, tall.of_products(column))

        batch, patch_rows, patch_cols, blocks = map(whole, products.shape[:4])
        shape = (
            batch,
            blocks,
            patch_rows * rows,
            patch_cols * cols,
            tall.outputs,
            wide.size,
            lanes,
        )
        half = te.compute(shape, down, "output_columns")

        def across(n: Expr, k: Expr, row: Expr, col: Expr, lane: Expr) -> Expr:
            ty, y, tx = row // tall.outputs, row % tall.outputs, col // wide.outputs
            line = [half[n, k, ty, tx, y, x, lane] for x in range(wide.size)]
            value = pick(col % wide.outputs, wide.of_products(line))
            at = (n, k, row, col, lane)
            return epilogue.apply(conv.epilogue, value, operands, at, k * lanes + lane)

        return te.compute(physical_shape(conv.out_shape, BLOCKED, lanes), across, "out")

    def schedule(self, cfg: Config, conv: Conv2D, sch: s_tir.Schedule, copy: str = "") -> None:
        """Patches and parts across the cores; every stage within the loop that consumes it.

        `copy` names the stage that makes the input, if one does. It has the lanes last.
        """
        tiling, cpu, (tall, wide) = self.choose(cfg, conv), cfg.hardware, self._axes(conv)
        tile, (rows, cols) = tiling.tile, tiling.patch
        panels = ceil_div(conv.out_channels, cpu.lanes * tile.blocks)

        image, block, row, col, lane = sch.get_loops("out")
        part, panel, block = sch.split(block, [tiling.parts, panels // tiling.parts, tile.blocks])
        patch_row, tile_row, y = sch.split(row, [None, rows, tall.outputs])
        patch_col, tile_col, x = sch.split(col, [None, cols, wide.outputs])
        sch.reorder(part, image, patch_row, patch_col, panel, block, tile_row, tile_col, y, x, lane)
        task = loops.spread(
            sch, [part, image, patch_row, patch_col], loops.planned_work(conv.flops) / 4 / cpu.lanes
        )
        _unroll_vectors(sch, x, lane)

        *_, y, x, lane = loops.place(sch, "output_columns", tile_col)
        sch.reorder(x, y)
        _unroll_vectors(sch, y, lane)

        *_, block, y, position, place, lane = loops.place(sch, "products", panel)
        group, pixel = sch.split(place, [None, tile.pixels])
        sch.reorder(y, position, group, block, pixel, lane)
        sch.unroll(block)
        _unroll_vectors(sch, pixel, lane)
        *_, block, _, _, pixel, sum_lane, chunk, within = loops.place(sch, "conv", group)

        *_, y, x, in_block, place, lane = loops.place(sch, "spectrum", task)
        sch.reorder(in_block, place, y, x, lane)
        _unroll_vectors(sch, x, lane)
        *_, y, column, lane = loops.place(sch, "input_columns", place)
        sch.reorder(column, y)
        _unroll_vectors(sch, y, lane)
        *_, y, _, lane = loops.place(sch, "window", column)
        _unroll_vectors(sch, y, lane)

        if copy:
            *_, in_block, y, x, lane = loops.place(sch, copy, task)
            sch.reorder(y, x, in_block, lane)
            sch.unroll(in_block)
            sch.unroll(lane)

        sums = sch.get_sblock("conv")
        step = tiles.schedule_tile(
            sch, microkernel(cpu), sums, (pixel, block, sum_lane), [chunk, within], in_floats=True
        )
        if tiling.prefetch:
            hints.prefetch(sch, hints.WEIGHTS, position, step)
        # A smaller input is in a cache, from which the transform's own reads come fast enough.
        if is_far(cpu, conv) and microkernel(cpu).free_prefetch and not copy:
            hints.fetch_input(sch, task, group, cpu.l2 // 2)
        hints.peel_tail(sch, group, rows * cols, tile.pixels)
        if microkernel(cpu).pipeline and not is_open(conv):
            hints.version(sch, place)
            hints.version(sch, sch.fuse(tile_row, tile_col))


def _unroll_vectors(sch: s_tir.Schedule, loop: LoopRV, lane: LoopRV) -> None:
    sch.unroll(loop)
    sch.vectorize(lane)
