"""Float32 products that unpack their weights as they go."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from tvm import s_tir, te, tirx

from tvm_ext.hardware.cpus import FLOAT_BYTES
from tvm_ext.kernels import epilogue
from tvm_ext.kernels.config import Config
from tvm_ext.kernels.layouts import pad_axis
from tvm_ext.kernels.registry import Implementation
from tvm_ext.schedules.cpu import dense, tiles, written
from tvm_ext.schedules.cpu.loops import planned_work
from tvm_ext.schedules.cpu.tiles import ceil_div
from tvm_ext.schedules.instruction_sets import microkernel
from tvm_ext.schedules.int8 import staging, weights
from tvm_ext.schedules.int8.staging import Tensors, start
from tvm_ext.support.code import Code, Index, Ref
from tvm_ext.support.sizes import is_open, typical
from tvm_ext.workloads.narrow_weights import NarrowConv2D, NarrowDense

VERSION = 1


@dataclass(frozen=True)
class Convolution:
    """A float template whose packing only moves weights. Its products then convert each byte."""

    floats: Implementation

    def pack(self, cfg: Config, conv: NarrowConv2D, weight: np.ndarray) -> np.ndarray:
        assert self.floats.pack
        return np.asarray(self.floats.pack(cfg, conv.in_floats, weight), "int8")

    def compute(self, cfg: Config, conv: NarrowConv2D, *inputs: te.Tensor) -> te.Tensor:
        return self.floats.compute(cfg, conv.in_floats, *inputs)

    def schedule(self, cfg: Config, conv: NarrowConv2D, sch: s_tir.Schedule) -> None:
        self.floats.schedule(cfg, conv.in_floats, sch)


def pack_dense(cfg: Config, layer: NarrowDense, given: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Each becomes (panel, term or block, lane). A byte of half bytes has its even term low."""
    width = dense.choose(cfg, layer.layer).blocks * cfg.hardware.lanes
    channels = weights.panel_channels(layer.layer.out_channels, width)
    weight, *by_block = given
    if layer.bits == 4:
        weight = pad_axis(weight, 1, 2)
        weight = (weight[:, 0::2] & 15) | (weight[:, 1::2] << 4)
    return [each[channels].swapaxes(1, 2) for each in (weight, *by_block)]


def compute_dense(cfg: Config, layer: NarrowDense, *inputs: te.Tensor) -> te.Tensor:
    """A panel that several tiles of rows read is unpacked once, if L2 holds it."""
    cpu, tile, (channels, depth) = (
        cfg.hardware,
        dense.choose(cfg, layer.layer),
        layer.layer.weight_shape,
    )
    rows, width = math.prod(layer.layer.shape[:-1]), tile.blocks * cpu.lanes
    panels, blocks = ceil_div(channels, width), depth // layer.block
    is_staged = typical(rows) > 2 * tile.pixels and depth * width * FLOAT_BYTES <= cpu.l2 / 2

    def write(code: Code, out: Ref, given: Tensors) -> None:
        work = max(planned_work(rows), tiles.FAR_COST) * channels * depth / cpu.lanes
        with written.spread(code, panels, work) as panel:

            def unpacked(term: Index, at: Index) -> tirx.Expr:
                stored, place = ceil_div(depth * layer.bits, 8), term // (8 // layer.bits)
                whole = given["weight"][(panel * stored + place) * width + at].astype("int32")
                if layer.bits == 4:
                    whole = (whole << (28 - 4 * (term % 2))) >> 28
                block = (panel * blocks + term // layer.block) * width + at
                whole = whole - given["zero"][block].astype("int32") if layer.has_zero else whole
                return whole.astype("float32") * (given["scale"][block] if blocks > 1 else 1)

            if is_staged:
                floats = code.local(depth, width)
                with code.loop(depth) as term, code.lanes(width) as at:
                    floats[term, at] = unpacked(term, at)
            factor, left = floats if is_staged else unpacked, start(panel, width, channels)
            with code.loop(ceil_div(rows, tile.pixels)) as number:
                top, done = start(number, tile.pixels, rows), code.local(tile.pixels, width)

                def row(pixel: Index) -> Index:
                    """Open rows may be fewer than a tile's."""
                    return written.clamped(top + pixel, rows, is_open(rows))

                sums = written.multiply(
                    *(code, microkernel(cpu), tile, cpu.lanes, depth),
                    scalar=lambda pixel, term: given["data"][row(pixel) * depth + term],
                    vector=lambda term, block, lane: factor(term, block * cpu.lanes + lane),
                )
                with written.each_sum(code, tile, cpu.lanes) as (pixel, block, lane):
                    done[pixel, block * cpu.lanes + lane] = sums[pixel, block, lane]
                with code.loop(tile.pixels) as pixel, code.lanes(min(width, channels)) as at:
                    total = done[pixel, at] * (
                        1 if blocks > 1 else given["scale"][panel * width + at]
                    )
                    place, others = row(pixel) * channels + left + at, staging.numbered(given)
                    out[place] = epilogue.apply(layer.epilogue, total, others, [place], left + at)

    return staging.kernel(layer, inputs, write)
