"""Depthwise convolution on NHWC bytes, with the same microkernels as the other products.

A step multiplies several taps of each channel, which must lie side by side. So for one output row
and a few channels, the input rows under the kernel are interleaved, column by column, in L1.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from tvm import te, tirx
from tvm.tirx import Expr

from tvm_ext.kernels.config import Config
from tvm_ext.schedules import vectors
from tvm_ext.schedules.cpu.loops import planned_work
from tvm_ext.schedules.cpu.tiles import ceil_div
from tvm_ext.schedules.dots import Dot
from tvm_ext.schedules.instruction_sets import integer_unit
from tvm_ext.schedules.int8 import direct_plan, results, weights
from tvm_ext.schedules.int8.results import Writer
from tvm_ext.schedules.int8.staging import Conversion, start
from tvm_ext.support.code import Index, Ref
from tvm_ext.support.sizes import capped, is_open
from tvm_ext.workloads import Conv2D, Workload
from tvm_ext.workloads.quantized_products import Product

VERSION = 1

#: Each tap is an instruction of its own.
_MOST_TAPS = 128
#: The interleaved columns, which then lie on the stack.
_SCRATCH_BYTES = 8 * 1024


class Plan(NamedTuple):
    """`blocks` vectors of channels are worked on together."""

    instruction: str
    blocks: int


def applies(product: Product) -> bool:
    conv = product.layer
    if not isinstance(conv, Conv2D) or conv.transposed or product.terms > _MOST_TAPS:
        return False
    return 1 < conv.groups == conv.in_channels == conv.out_channels


def _choose(cfg: Config, product: Product) -> tuple[Conv2D, Dot, int]:
    conv, unit = product.layer, integer_unit(cfg.hardware)
    assert isinstance(conv, Conv2D)

    def cost(dot: Dot, blocks: int) -> float:
        width, steps = blocks * dot.lanes, ceil_div(conv.kernel[0], dot.depth) * conv.kernel[1]
        needed = steps * width * dot.depth * np.dtype(dot.types.weights).itemsize / (4 * unit.lanes)
        needed += (2 + dot.cost) * width / unit.lanes
        # Only x86 multiplies with what found no register straight from the stack.
        spilling = 0 if needed < cfg.hardware.registers else 2 if cfg.hardware.is_arm else 0.5
        summing = steps * blocks * (dot.cost + 0.5 + spilling) + 6 * width / unit.lanes
        # Staging takes as long for a few channels as for sixteen.
        return ceil_div(conv.groups, width) * (summing + 12 * max(width / 16, 1))

    dots = [dot for dot in weights.usable(unit.dots, product) if dot.pixels == 1]
    ways = [(dot, n) for dot in dots for n in (1, 2, 4) if n * dot.lanes <= 4 * max(unit.lanes, 2)]
    ranked = sorted(ways, key=lambda way: cost(*way))
    plan = cfg.define_knob("plan", [Plan(dot.instruction, blocks) for dot, blocks in ranked])
    return conv, direct_plan.dot_named(cfg.hardware, plan.instruction), plan.blocks


def pack(cfg: Config, workload: Workload, given: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The weights become (panel, column, step, lane, depth): a step takes `depth` rows."""
    product = results.product_of(workload)
    conv, dot, blocks = _choose(cfg, product)
    channels = weights.panel_channels(conv.groups, blocks * dot.lanes)

    def arrange(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return weights.in_steps(weight[channels, 0].swapaxes(2, 3), dot.depth), channels

    shift = Conversion.between(product.dtype, dot.types.pixels).shift
    return weights.packed(product, given, shift, arrange)


def compute(cfg: Config, workload: Workload, *inputs: te.Tensor) -> te.Tensor:
    return results.product_kernel(cfg, workload, inputs, write)


def write(
    cfg: Config, product: Product, writer: Writer, lines: tuple[Index, int] | None = None
) -> None:
    """`lines` is the first and the number of the output rows, which are counted through images."""
    batch, _, height, _ = product.layer.out_shape
    _Kernel(cfg, product, writer).write(*(lines or (0, batch * height)))


class _Kernel:
    def __init__(self, cfg: Config, product: Product, writer: Writer) -> None:
        self.product, self.writer, self.code = product, writer, writer.code
        self.conv, self.dot, self.blocks = _choose(cfg, product)
        self.given, self.width = writer.tensors[0], self.blocks * self.dot.lanes
        self.convert = Conversion.between(product.dtype, self.dot.types.pixels)
        self.steps = ceil_div(self.conv.kernel[0], self.dot.depth)
        #: The elements of one step of one column.
        self.size = self.width * self.dot.depth
        room = min(_SCRATCH_BYTES, cfg.hardware.l1 // 2)
        fitting = room // (self.steps * self.size * np.dtype(self.convert.dtype).itemsize)
        most = max((fitting - self.conv.window[1]) // self.conv.strides[1] + 1, 4)
        segments = ceil_div(self.conv.out_shape[3], most)
        outputs = ceil_div(self.conv.out_shape[3], segments)
        self.segments, self.outputs = map(self.code.held, (segments, outputs))
        self.columns, self.room = (
            (count - 1) * self.conv.strides[1] + self.conv.window[1]
            for count in (self.outputs, capped(most, outputs))
        )
        self.shape, self.out_shape, self.padding = (
            list(map(self.code.held, each))
            for each in (self.conv.shape, self.conv.out_shape, self.conv.padding[:2])
        )

    def write(self, first: Index, lines: int) -> None:
        code, conv = self.code, self.conv
        _, channels, height, width = self.out_shape
        with (
            self.writer.spread(
                lines * self.segments, planned_work(conv.flops) / self.dot.lanes
            ) as task,
            code.loop(ceil_div(channels, self.width)) as number,
        ):
            line = first + task // self.segments
            left = start(task % self.segments, self.outputs, width)
            channel = code.let(code.index(start(number, self.width, channels)))
            image, row = line // height, line % height
            if is_open(conv):
                image, row, left = map(code.held, (image, row, left))
            staged = code.local(self.room * self.steps * self.size, dtype=self.convert.dtype)
            self._stage(staged, image, row, left, channel)
            self._sum(staged, number, (line * width + left) * channels + channel, channel)

    def _stage(self, staged: Ref, image: Index, row: Index, left: Index, channel: Index) -> None:
        code, conv, depth = self.code, self.conv, self.dot.depth
        _, channels, height, width = self.shape
        top = row * conv.strides[0] - self.padding[0]
        rows = [top + tap * conv.dilation[0] for tap in range(conv.kernel[0])]
        first = code.index(left * conv.strides[1] - self.padding[1])
        let = code.held if is_open(conv) else code.let
        begin = let(tirx.min(tirx.max(-first, 0), self.columns))
        end = let(tirx.max(tirx.min(width - first, self.columns), begin))
        zero = vectors.splat(self.given["zero"][0], self.width)

        def load(tap: Index, column: Index) -> Expr:
            at = ((image * height + tap) * width + first + column) * channels + channel
            kept = min(self.width, channels)
            return vectors.widened(self.given["data"].load(at, kept), self.width)

        def store(column: Index, taps: list[Expr]) -> None:
            taps = taps + taps[-1:] * (-len(taps) % depth)
            for step in range(self.steps):
                mixed = vectors.interleaved(taps[step * depth : (step + 1) * depth])
                staged.store((column * self.steps + step) * self.size, self.convert(mixed))

        for low, high in ((0, begin), (end, self.columns)):
            with code.loop(high - low) as at:
                store(low + at, [zero] * len(rows))
        inside = tirx.all(rows[0] >= 0, rows[-1] < height)
        with code.when(inside), code.loop(end - begin) as at:
            store(begin + at, [code.let(load(tap, begin + at)) for tap in rows])
        with code.when(tirx.Not(inside)), code.loop(end - begin) as at:
            nearest = [tirx.max(tirx.min(tap, height - 1), 0) for tap in rows]
            pairs = zip(rows, nearest, strict=True)
            read = [(tap == it, code.let(load(it, begin + at))) for tap, it in pairs]
            taps = [tirx.Select(exists, value, zero) for exists, value in read]
            store(begin + at, list(map(code.let, taps)))

    def _sum(self, staged: Ref, number: Index, to: Index, channel: Index) -> None:
        code, conv, dot = self.code, self.conv, self.dot
        panel = weights.Panel.load(code, self.product, self.given, dot, self.blocks, number)
        taps = [(tap, step) for tap in range(conv.kernel[1]) for step in range(self.steps)]
        factors = [
            [code.let(panel.weights(number * len(taps) + at, block)) for at in range(len(taps))]
            for block in range(self.blocks)
        ]
        size = dot.lanes * dot.depth
        with code.loop(self.outputs) as pixel:
            sums = []
            for block, total in enumerate(panel.starts):
                columns = (pixel * conv.strides[1] + tap * conv.dilation[1] for tap, _ in taps)
                terms = [
                    staged.load((column * self.steps + step) * self.size + block * size, size)
                    for column, (_, step) in zip(columns, taps, strict=True)
                ]
                for at in range(0, len(taps), dot.steps):
                    taken = slice(at, at + dot.steps)
                    total = code.let(dot.add(total, terms[taken], factors[block][taken]))
                sums.append(total)
            kept = min(self.width, conv.groups)
            self.writer.write(sums, panel.scales, to + pixel * conv.groups, channel, kept)
