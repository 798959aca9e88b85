"""Winograd convolution, with its transforms and its products fused in patches that stay in L2.

A task is a patch of tiles by a part of the output channels. It transforms the patch once; then,
for each panel of weights, it multiplies at every position of the tile and transforms back.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from tvm import s_tir, te
from tvm.s_tir.schedule import LoopRV
from tvm.tirx import Expr

from tvm_ext.hardware.cpus import FLOAT_BYTES, Cpu
from tvm_ext.kernels import epilogue
from tvm_ext.kernels.config import Config
from tvm_ext.kernels.layouts import BLOCKED, physical_shape
from tvm_ext.kernels.lowering import hints
from tvm_ext.kernels.spectra import Spectra
from tvm_ext.schedules.cpu import direct_tiling, loops, padding, planning, tiles
from tvm_ext.schedules.cpu.tiles import ceil_div
from tvm_ext.schedules.instruction_sets import microkernel
from tvm_ext.schedules.microkernel import Tile
from tvm_ext.schedules.winograd import Strided, Transform, pick
from tvm_ext.support.sizes import is_open, typical, whole
from tvm_ext.workloads import Conv2D

VERSION = 1

#: At open sizes, how much more than the best a default may cost at the typical ones.
_NEAR_TYPICAL = 1.2
_MAX_PATCH_TILES = 64
_SPILLED_SLOWDOWN = 1 / 3
#: For the axis along which a lopsided kernel has one tap.
_AS_IT_IS = Transform(1, 1)


@dataclass(frozen=True)
class PatchTiling:
    """The register tile, the rows and columns of tiles in a patch, and the parts of channels."""

    tile: Tile
    patch: tuple[int, int]
    parts: int
    prefetch: bool = False


@dataclass(frozen=True)
class Winograd:
    """The template for one transform."""

    transform: Transform | Strided

    def _axes(self, conv: Conv2D) -> list[Transform | Strided]:
        """The transforms down and across."""
        return [_AS_IT_IS if taps == 1 else self.transform for taps in conv.kernel]

    def applies(self, cpu: Cpu, conv: Conv2D) -> bool:
        """Whether it has this transform's taps, is packed ahead, and any groups fill vectors."""
        widths = (conv.weight_shape[1], conv.out_channels // conv.groups)
        is_whole = conv.groups == 1 or not any(width % cpu.lanes for width in widths)
        dense = conv.dilation == (1, 1) and conv.kernel != (1, 1) and is_whole
        fitted = [(each.taps, each.stride) for each in self._axes(conv)]
        own = list(zip(conv.kernel, conv.strides, strict=True))
        return dense and conv.constant_weights and fitted == own

    def _grid(self, conv: Conv2D, patch: tuple[int, int] = (1, 1)) -> tuple[int, int]:
        """The rows and columns of patches."""
        height, width = conv.out_shape[2:]
        down, across = self._axes(conv)
        return ceil_div(height, down.outputs * patch[0]), ceil_div(width, across.outputs * patch[1])

    def _patches(self, conv: Conv2D) -> Iterator[tuple[int, int]]:
        """The rows and columns of tiles that cut the image evenly."""
        heights, widths = (
            sorted({ceil_div(tiles_across, cuts) for cuts in range(1, tiles_across + 1)})
            for tiles_across in self._grid(conv)
        )
        yield from ((h, w) for h in heights for w in widths if h * w <= _MAX_PATCH_TILES)

    def cost(self, cpu: Cpu, conv: Conv2D, tiling: PatchTiling) -> float:
        """The busiest core's time, in FMA issue slots."""
        axes, far = self._axes(conv), tiles.far_cost(cpu)
        positions = math.prod(each.size for each in axes)
        rows, cols = self._grid(conv, tiling.patch)
        count = tiling.patch[0] * tiling.patch[1]
        panels = ceil_div(conv.out_channels, cpu.lanes * tiling.tile.blocks) // tiling.parts
        depth = conv.weight_shape[1]
        blocks, in_blocks = panels * tiling.tile.blocks, ceil_div(depth, cpu.lanes)
        waves = loops.waves(conv.shape[0] * rows * cols * tiling.parts, cpu)

        products = positions * depth * tiles.row_cost(microkernel(cpu), tiling.tile, count, blocks)
        # Each value of a transform is stored and loaded twice, besides its arithmetic. Those that
        # miss L1 cost by the line.
        moves = max(cpu.vector_bytes / 32, 1)
        sums = sum(each.weights / each.stride for each in axes) / 4
        transforms = (
            count * positions * (in_blocks * (6 * moves + sums) + blocks * (4 * moves + sums))
        )
        spans = zip(tiling.patch, axes, strict=True)
        halo = math.prod((n - 1) * each.outputs * each.stride + each.size for n, each in spans)
        inputs = in_blocks * halo * far / 2
        scratch = positions * count * (in_blocks + tiling.tile.blocks) * cpu.vector_bytes
        # A spectrum that has left L2 slows the products by a share that the tile hardly changes.
        spills = 0 if scratch <= cpu.l2 * 0.6 else _SPILLED_SLOWDOWN * products
        distinct = math.prod(each.weights for each in axes)
        weights = distinct * depth * blocks
        stay = weights * cpu.vector_bytes + scratch <= cpu.l2 * 0.8
        # The first pass over the weights finds them in memory. Later ones find them in the last
        # cache, unless they are too large for the part of it that a layer can count on.
        own_parts = ceil_div(tiling.parts, cpu.cores)
        again = 0 if stay else (waves - own_parts) * weights
        evicted = weights * tiling.parts * cpu.vector_bytes > tiles.LAST_CACHE_IN_L2S * cpu.l2
        work = waves * (products + transforms + inputs + spills) + again * far / 3
        # Only a position that has weights of its own streams them.
        beside, streamed = work * distinct / positions, own_parts * weights + again * evicted
        return work - beside + tiles.with_weights(microkernel(cpu), beside, streamed)

    @functools.lru_cache(maxsize=256)  # noqa: B019  (the templates live as long as the process)
    def ranked(self, cpu: Cpu, conv: Conv2D) -> list[tuple[float, PatchTiling]]:
        """Tilings with their costs, the cheapest first."""
        if is_open(conv):
            # Only each patch's best tiling is weighed again. The others stay as candidates.
            usual = self.ranked(cpu, typical(conv))
            # Each further part transforms the inputs again, which small samples would hide.
            limit, parts = _NEAR_TYPICAL * usual[0][0], max(usual[0][1].parts, cpu.cores)
            near = [each for cost, each in usual if cost <= limit and each.parts <= parts]
            scored = [
                (planning.expected(conv, functools.partial(self.cost, cpu, tiling=tiling)), tiling)
                for tiling in {each.patch: each for each in near[::-1]}.values()
            ]
            return sorted(scored, key=lambda pair: pair[0] * _open_slowdown(conv, pair[1])) + usual
        tilings = [
            PatchTiling(tile, (rows, cols), parts)
            for rows, cols in self._patches(conv)
            for tile in direct_tiling.tiles_for(cpu, conv, rows * cols)[:4]
            for parts in _part_counts(cpu, conv, tile)
        ]
        scored = sorted(((self.cost(cpu, conv, p), p) for p in tilings), key=lambda pair: pair[0])
        return [pair for pair in scored if pair[0] <= 1.3 * scored[0][0]]

    def least_cost(self, cpu: Cpu, conv: Conv2D) -> float:
        return self.ranked(cpu, conv)[0][0]

    def choose(self, cfg: Config, conv: Conv2D) -> PatchTiling:
        """Define the knobs, and return the tiling that they describe."""
        tilings = [tiling for _, tiling in self.ranked(cfg.hardware, conv)]
        areas = list(dict.fromkeys(tiling.patch for tiling in tilings))
        patch = cfg.define_shortlist("patch", areas[:12], self._patches(typical(conv)))
        default = next((tiling for tiling in tilings if tiling.patch == patch), tilings[0])
        shapes = list(dict.fromkeys(tiling.tile for tiling in tilings))
        blocks = ceil_div(conv.out_channels, cfg.hardware.lanes)
        tile = direct_tiling.define_tile(cfg, conv, shapes, default.tile)
        parts = conv.groups
        if conv.groups == 1:
            parts = direct_tiling.define_parts(cfg, blocks, tile, default.parts)
        count = patch[0] * patch[1]
        spectrum = math.prod(each.weights for each in self._axes(conv))
        weight_bytes = spectrum * conv.weight_shape[1] * blocks * cfg.hardware.vector_bytes
        patches = typical(conv.shape[0] * math.prod(self._grid(conv, patch)))
        # Weights that L2 cannot keep are fetched again for every patch.
        uses = count if weight_bytes / parts > cfg.hardware.l2 / 2 else count * patches
        prefetch = tiles.define_prefetch(cfg, microkernel(cfg.hardware), uses)
        return PatchTiling(Tile(min(tile.pixels, count), tile.blocks), patch, parts, prefetch)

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

        def product(
            n: Expr, py: Expr, px: Expr, k: Expr, y: Expr, x: Expr, t: Expr, lane: Expr
        ) -> Expr:
            first, place = chunk * chunk_size, te.min(t, count - 1)
            block = first // lanes
            if conv.groups > 1:
                block += k // (conv.out_channels // conv.groups // lanes) * (depth // lanes)
            value = spectrum[n, py, px, y, x, block, place, first % lanes + within]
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
        is_far = typical(math.prod(conv.shape)) * FLOAT_BYTES > tiles.LAST_CACHE_IN_L2S * cpu.l2
        if is_far and microkernel(cpu).free_prefetch and not copy:
            hints.fetch_input(sch, task, group, cpu.l2 // 2)
        hints.peel_tail(sch, group, rows * cols, tile.pixels)
        if microkernel(cpu).pipeline and not is_open(conv):
            hints.version(sch, place)
            hints.version(sch, sch.fuse(tile_row, tile_col))


def _part_counts(cpu: Cpu, conv: Conv2D, tile: Tile) -> list[int]:
    """A group is a part, so that its task transforms only its own inputs."""
    blocks = direct_tiling.out_blocks(cpu, conv)
    return [conv.groups] if conv.groups > 1 else direct_tiling.part_counts(cpu, blocks, tile)


def _open_slowdown(conv: Conv2D, tiling: PatchTiling) -> float:
    """At an open width small patches waste the least, but were measured to run this much slower.

    Each row of a patch starts new streams through memory, and tests its borders at run time.
    """
    rows, cols = tiling.patch
    return 1 + 1.4 / cols + 0.1 * (rows > 1) if is_open(conv.shape[3]) else 1


def _unroll_vectors(sch: s_tir.Schedule, loop: LoopRV, lane: LoopRV) -> None:
    sch.unroll(loop)
    sch.vectorize(lane)
