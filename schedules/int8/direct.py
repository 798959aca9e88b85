"""Convolutions of any kind, and dense layers, by the direct algorithm on NHWC bytes.

A task stages a band of input rows with their padding, so a window is a few runs of adjacent terms:
one for each row of the kernel, however few the channels are. Then it runs panels over the band.
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from tvm import te, tirx

from tvm_ext.kernels.config import Config
from tvm_ext.schedules.cpu.loops import planned_work
from tvm_ext.schedules.cpu.tiles import ceil_div
from tvm_ext.schedules.int8 import direct_plan, results, weights
from tvm_ext.schedules.int8.excess import Excess
from tvm_ext.schedules.int8.geometry import Geometry, is_unpadded
from tvm_ext.schedules.int8.results import Writer
from tvm_ext.schedules.int8.staging import Conversion, Stager, start
from tvm_ext.schedules.int8.tile import Sums
from tvm_ext.support.code import Index, Ref
from tvm_ext.support.sizes import Size, is_open, larger, smaller
from tvm_ext.workloads import Workload
from tvm_ext.workloads.quantized_products import Product

VERSION = 1


def pack(cfg: Config, workload: Workload, given: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The weights become (part and panel, row, run, step, lane, depth)."""
    product = results.product_of(workload)
    plan, geometry = direct_plan.choose(cfg, product), Geometry.of(product.layer)
    dot = direct_plan.dot_named(cfg.hardware, plan.instruction)
    own = weights.panel_channels(geometry.channels, plan.blocks * dot.lanes)
    firsts = np.arange(geometry.parts) // geometry.phases * geometry.channels

    def arrange(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        panels = geometry.by_parts(weight)[:, :, own].reshape(-1, own.shape[1], *geometry.runs)
        channels = (firsts[:, None, None] + own).reshape(-1, own.shape[1])
        return weights.in_steps(panels, dot.depth), channels

    shift = Conversion.between(product.dtype, dot.types.pixels).shift
    return weights.packed(product, given, shift, arrange)


def compute(cfg: Config, workload: Workload, *inputs: te.Tensor) -> te.Tensor:
    return results.product_kernel(cfg, workload, inputs, write)


def write(cfg: Config, product: Product, writer: Writer) -> None:
    _Kernel(cfg, product, writer).write()


class _Room(NamedTuple):
    elements: Size
    pixels: Size
    tiles: Size


class _Kernel:
    def __init__(self, cfg: Config, product: Product, writer: Writer) -> None:
        self.product, self.writer, self.code = product, writer, writer.code
        self.given, self.geometry = writer.tensors[0], Geometry.of(product.layer)
        self.conv, self.plan = self.geometry.conv, direct_plan.choose(cfg, product)
        self.dot = direct_plan.dot_named(cfg.hardware, self.plan.instruction)
        self.width = self.plan.blocks * self.dot.lanes
        self.panels = ceil_div(self.geometry.channels, self.width)
        self.in_place = direct_plan.reads_in_place(self.geometry, self.dot, product)
        self.steps = ceil_div(self.geometry.runs[2], self.dot.depth)
        self.gaps = (1, 1) if self.in_place else self.geometry.gaps
        geometry, held, width = self.geometry, self.code.held, self.conv.out_shape[3]
        self.in_rows = direct_plan.stays_in_rows(geometry, self.plan.pixels)
        self.columns = self.conv.shape[3] if self.in_place else geometry.span(1, width)
        bands, rows = direct_plan.bands(cfg.hardware, geometry, self.plan)
        #: The lengths of a task's scratch memory: staged elements, pixels and tiles.
        self.room = _Room(
            geometry.span(0, rows) * self.columns * geometry.depth + self._slack(),
            rows * width + self.plan.pixels,
            direct_plan.tiles_in_band(geometry, self.plan.pixels, rows),
        )
        self.bands, self.rows, self.tiles = held(bands), held(rows), held(self.room.tiles)
        #: The elements from one staged row to the next.
        self.pitch = held(self.columns * geometry.depth)
        self.out_height, self.out_width = map(held, self.conv.out_shape[2:])
        #: The place of each pixel's window in an open band, where tiles pass the ends of rows.
        self.places: Ref | None = None

    def _slack(self) -> int:
        """The elements after a band, which the last tile of a short one reads to no effect."""
        down, across = self.conv.strides
        step = down * self.columns if self.conv.out_shape[3] == 1 else across
        return self.plan.pixels * step * self.geometry.depth if self.geometry.is_open else 0

    def write(self) -> None:
        code, plan, geometry = self.code, self.plan, self.geometry
        batch, bands, share = self.conv.shape[0], self.bands, ceil_div(self.panels, plan.shares)
        shares = ceil_div(self.panels, share)
        work = (
            planned_work(self.product.flops) / 2 / (self.dot.lanes * self.dot.depth) * self.dot.cost
        )
        # The tasks of one core then have the same weights, or else adjacent rows.
        with self.writer.spread(shares * geometry.parts * batch * bands, work / 2) as task:
            image, band = task // bands % batch, task % bands
            top = code.let(code.index(start(band, self.rows, self.out_height)))
            part = task // (bands * batch) % geometry.parts
            first = task // (bands * batch * geometry.parts) * share
            if is_open(self.conv):
                image, top, part, first = map(code.held, (image, top, part, first))
            source, origin = self._staged(image, top, part // geometry.phases)
            if geometry.is_open and not self.in_rows and self.conv.out_shape[3] != 1:
                self.places = self._listed_places()
            count = tirx.min(self.panels - first, share) if self.panels % share else share
            excess = self._excess(source) if direct_plan.splits(self.dot, self.product) else None
            with code.loop(count) as number:
                self._panel(source, origin, excess, image, top, part, first + number)

    def _staged(self, image: Index, top: Index, group: Index) -> tuple[Ref, Index]:
        """The band's input, and the place in that of its first window."""
        conv, code, data = self.conv, self.code, self.given["data"]
        (_, channels, height, width), columns = conv.shape, self.columns
        first = top * conv.strides[0] - code.held(conv.padding[0])
        if self.in_place:
            return data, (image * height + first) * self.pitch
        rows, depth = self.geometry.span(0, self.rows), self.geometry.depth
        convert = Conversion.between(data.dtype, self.dot.types.pixels)
        # The last step of a run may read past it, where its weights are zero.
        band = code.local(self.room.elements + self.dot.depth, dtype=convert.dtype)
        stager = Stager(code, band, data, self.given["zero"][0], convert, self.writer.unit)
        stager.fill(rows * self.pitch, self._slack() + self.dot.depth)
        origin = image * height * width * channels + group * depth
        is_dense = conv.groups == 1 and self.gaps[1] == 1
        if is_dense and self.gaps[0] == 1 and columns == width and is_unpadded(conv.padding):
            stager.copy(0, origin + first * self.pitch, rows * self.pitch)
            return band, 0
        before, skipped = smaller(larger(conv.padding[1], 0), columns), larger(-conv.padding[1], 0)
        real = larger(smaller(columns - before, ceil_div(width - skipped, self.gaps[1])), 0)
        before, skipped, real, after = map(
            code.held, (before, skipped, real, columns - before - real)
        )
        with code.loop(rows) as number:
            row, to = first + number * self.gaps[0], number * self.pitch
            with stager.unless_padding(tirx.all(row >= 0, row < height), to, self.pitch):
                at = origin + (row * width + skipped) * channels
                stager.fill(to, before * depth)
                stager.fill(to + (before + real) * depth, after * depth)
                if is_dense:
                    stager.copy(to + before * depth, at, real * depth)
                else:
                    with code.loop(real) as column:
                        step = column * self.gaps[1] * channels
                        stager.copy(to + (before + column) * depth, at + step, depth)
        return band, 0

    def _excess(self, band: Ref) -> Excess:
        room, runs = self.room, math.prod(self.geometry.runs[:2])
        excess = Excess(self.code, self.dot, band, room.elements, room.tiles, runs, self.steps)
        with self.code.loop(self.tiles) as at:
            excess.note(at, self._windows(0, at)[2], self._offset)
        return excess

    @property
    def _moves(self) -> tuple[Index, int]:
        """From a window to the one below it, and to the one beside it."""
        down, across = map(operator.floordiv, self.conv.strides, self.gaps)
        return down * self.pitch, across * self.geometry.depth

    def _listed_places(self) -> Ref:
        """Each tile would otherwise divide by the open width, for each of its pixels."""
        code, (down, across) = self.code, self._moves
        places = code.local(self.room.pixels, dtype="int32")
        with code.loop(self.rows) as row, code.loop(self.out_width) as column:
            places[row * self.out_width + column] = row * down + column * across
        with code.loop(self.plan.pixels) as spare:
            places[self.rows * self.out_width + spare] = 0
        return places

    def _windows(self, origin: Index, at: Index) -> tuple[Index, Index, list[Index]]:
        """A tile's first row and column in the band, and the place of each pixel's window."""
        code, count, width = self.code, self.plan.pixels, self.out_width
        down, across = self._moves
        if self.in_rows:
            in_row = ceil_div(width, count)
            row, column = at // in_row, start(at % in_row, count, width)
            first = code.let(origin + row * down + column * across)
            return row, column, [first + pixel * across for pixel in range(count)]
        column = start(at, count, self.rows * width)
        pixels = [column + pixel for pixel in range(count)]
        if self.places:
            return 0, column, [code.let(self.places[each]) for each in pixels]
        places = [origin + each // width * down + each % width * across for each in pixels]
        return 0, column, [code.let(code.index(each)) for each in places] if width > 1 else places

    def _offset(self, run: Index) -> Index:
        """From a window to one of its runs, which are counted through its rows."""
        runs, (down, across) = self.geometry.runs[1], self.conv.dilation
        return run // runs * down * self.pitch + run % runs * across * self.geometry.depth

    def _panel(
        self,
        source: Ref,
        origin: Index,
        excess: Excess | None,
        image: Index,
        top: Index,
        part: Index,
        number: Index,
    ) -> None:
        code, conv, geometry, tile = self.code, self.conv, self.geometry, self.plan.tile
        runs, index = math.prod(geometry.runs[:2]), part * self.panels + number
        panel = weights.Panel.load(code, self.product, self.given, self.dot, tile.blocks, index)
        own = start(number, self.width, geometry.channels)
        channel = code.let(code.index(part // geometry.phases * geometry.channels + own))

        def factors(step: Index, block: int, run: Index = 0) -> tirx.Expr:
            return panel.weights((index * runs + run) * self.steps + step, block)

        with code.loop(self.tiles) as at:
            row, column, places = self._windows(origin, at)
            sums = Sums(code, self.dot, tile, panel.starts)
            with (sums.loop if runs > 1 else code.loop)(runs) as run:
                shifted = [each + self._offset(run) for each in places]
                sums.add(source, shifted, self.steps, functools.partial(factors, run=run))
            if excess:
                excess.add(sums, at, places, self._offset, factors)
            with sums.each_pixel(self.writer.is_long) as (pixel, totals):
                place, exists = self._place(image, top + row, column + pixel, part)
                with code.when(exists):
                    kept, to = min(self.width, geometry.channels), place * conv.out_channels
                    self.writer.write(totals, panel.scales, to + channel, channel, kept)

    def _place(
        self, image: Index, row: Index, column: Index, part: Index
    ) -> tuple[Index, tirx.Expr]:
        """The output pixel of a window, and whether there is one. `column` may pass its row."""
        layer, exists = self.geometry.spread or self.conv, [tirx.const(True, "bool")]
        at, sizes = [row, column], layer.out_shape[2:]
        if self.geometry.is_open:
            exists.append(column < self.out_width * (1 if self.in_rows else self.rows))
        if layer.transposed:
            phases = part % math.prod(layer.strides) // layer.strides[1], part % layer.strides[1]
            for axis, (stride, phase) in enumerate(zip(layer.strides, phases, strict=True)):
                at[axis] = at[axis] * stride + phase - layer.padding[axis] % stride
                exists += [at[axis] >= 0, at[axis] < sizes[axis]]
        return (image * sizes[0] + at[0]) * sizes[1] + at[1], tirx.all(*exists)
