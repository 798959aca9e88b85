"""A depthwise convolution with the pointwise ones around it, a band of rows at a time.

What lies between them then stays in one core's cache. Each link keeps its own kernel.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from tvm import te, tirx

from tvm_ext.hardware.cpus import Cpu
from tvm_ext.kernels.config import Config
from tvm_ext.schedules.cpu import loops, written
from tvm_ext.schedules.cpu.tiles import ceil_div
from tvm_ext.schedules.instruction_sets import integer_unit
from tvm_ext.schedules.int8 import depthwise, direct, direct_plan, staging
from tvm_ext.schedules.int8.results import Writer
from tvm_ext.schedules.int8.staging import Tensors, start
from tvm_ext.support.code import Code, Index, Ref
from tvm_ext.workloads import Chain, Workload
from tvm_ext.workloads.base import WEIGHT
from tvm_ext.workloads.quantized import BYTES, QBinary
from tvm_ext.workloads.quantized_products import QConv2D

VERSION = 1


@dataclass(frozen=True)
class Block:
    """A chain's links. `last` is a sum or a product after the projection."""

    expand: QConv2D | None
    middle: QConv2D
    project: QConv2D | None
    last: QBinary | None

    @classmethod
    def of(cls, chain: Chain[Workload]) -> "Block | None":
        left = list(chain.links)

        def take(is_pointwise: bool) -> QConv2D | None:
            link = left[0] if left else None
            if not isinstance(link, QConv2D) or link.out_dtype not in BYTES:
                return None
            conv = link.layer
            has_one_tap = conv.kernel == conv.strides == (1, 1) and not any(conv.padding)
            is_plain = has_one_tap and conv.groups == 1 and not conv.transposed
            if not (is_plain if is_pointwise else depthwise.applies(link)):
                return None
            left.pop(0)
            return link

        expand, middle, project = take(True), take(False), take(True)
        last = left[0] if project and left and isinstance(left[0], QBinary) else None
        is_whole = not last or (
            last.is_image and last.shape == last.other_shape and last.kind != "affine"
        )
        fits = middle and len(left) == bool(last) and is_whole
        return cls(expand, middle, project, last) if middle and fits else None

    def rows_in(self, rows: int) -> int:
        conv = self.middle.layer
        return min((rows - 1) * conv.strides[0] + conv.window[0], conv.shape[2])

    def on_bands(self, rows: int) -> list[QConv2D]:
        """The convolutions, with the pointwise ones cut down to one band."""

        def cut(link: QConv2D, height: int) -> QConv2D:
            _, channels, _, width = link.layer.shape
            return replace(link, layer=replace(link.layer, shape=(1, channels, height, width)))

        before = [cut(self.expand, self.rows_in(rows))] if self.expand else []
        return [*before, self.middle, *([cut(self.project, rows)] if self.project else [])]


def _ranked(cpu: Cpu, block: Block) -> list[tuple[float, int]]:
    """The heights of a band, each with the instructions that it saves the busiest core."""
    conv, found = block.middle.layer, []
    batch, _, height, _ = conv.out_shape
    between = [conv.shape] * bool(block.expand) + [conv.out_shape] * bool(block.project)
    shares = [math.prod(shape) / cpu.cores for shape in between]
    # A tensor that L2 cannot hold beside its neighbours goes out to memory, and comes back.
    saved = sum(2 * direct_plan.FAR_BYTE_COST * each for each in shares if each > cpu.l2 / 2)
    pointwise = filter(None, (block.expand, block.project))
    apart = sum(direct_plan.ranked(cpu, each)[0][0] for each in pointwise)
    for rows in {ceil_div(height, cpu.cores * count) for count in (1, 2, 4, 7, 14, 28)}:
        heights = [block.rows_in(rows)] * bool(block.expand) + [rows] * bool(block.project)
        held = sum(n * shape[1] * shape[3] for n, shape in zip(heights, between, strict=True))
        tasks = loops.waves(batch * ceil_div(height, rows), cpu)
        if held <= cpu.l2 / 3:
            links = (each for each in block.on_bands(rows) if each is not block.middle)
            joined = tasks * sum(direct_plan.ranked(_alone(cpu), each)[0][0] for each in links)
            repeated = (tasks * rows * cpu.cores / (batch * height) - 1) * conv.flops / cpu.cores
            found.append((saved + min(apart - joined, 0) - repeated / cpu.lanes, rows))
    return sorted(found, reverse=True)


def _alone(cpu: Cpu) -> Cpu:
    return replace(cpu, cores=1)


def saving(cpu: Cpu, chain: Chain[Workload]) -> float:
    block = Block.of(chain) if len(chain.links) > 1 else None
    return max((each for each, _ in _ranked(cpu, block)), default=0) if block else 0


def _choose(cfg: Config, chain: Chain[Workload]) -> tuple[Block, int]:
    block = Block.of(chain)
    assert block
    return block, cfg.define_knob("rows", [rows for _, rows in _ranked(cfg.hardware, block)])


def pack(cfg: Config, chain: Chain[Workload], given: Sequence[np.ndarray]) -> list[np.ndarray]:
    (block, rows), left, packed = _choose(cfg, chain), iter(given), []
    for link in block.on_bands(rows):
        own = list(itertools.islice(left, sum(each.role == WEIGHT for each in link.inputs)))
        template = depthwise if link is block.middle else direct
        packed += template.pack(Config(_alone(cfg.hardware)), link, own)
    return packed


def compute(cfg: Config, chain: Chain[Workload], *inputs: te.Tensor) -> te.Tensor:
    (block, rows), cpu = _choose(cfg, chain), _alone(cfg.hardware)
    conv, links = block.middle.layer, block.on_bands(rows)
    (batch, channels, height, width), (_, _, out_height, out_width) = conv.shape, conv.out_shape

    def write(code: Code, out: Ref, *tensors: Tensors) -> None:
        def writer(own: Sequence[Workload], given: Sequence[Tensors], dest: Ref) -> Writer:
            return Writer(code, integer_unit(cpu), own, given, dest, is_in_task=True)

        bands, left, data = ceil_div(out_height, rows), list(tensors), tensors[0]["data"]
        with written.spread(code, batch * bands, chain.flops / cpu.lanes) as task:
            image, top = task // bands, start(task % bands, rows, out_height)
            line: Index = code.let(code.index(image * out_height + top))
            if block.expand:
                needed = block.rows_in(rows)
                first = tirx.max(top * conv.strides[0] - conv.padding[0], 0)
                pixel = code.let((image * height + tirx.min(first, height - needed)) * width)
                wide = code.local(needed * width * channels, dtype=block.middle.dtype)
                given = left.pop(0) | {"data": data.after(pixel * block.expand.layer.in_channels)}
                direct.write(Config(cpu), links[0], writer(links[:1], [given], wide))
                data = wide.after(-pixel * channels)
            mixed = out
            if block.project:
                band = code.local(rows * out_width * channels, dtype=block.project.dtype)
                mixed = band.after(-line * out_width * channels)
            middle = writer([block.middle], [left.pop(0) | {"data": data}], mixed)
            depthwise.write(Config(cpu), block.middle, middle, (line, rows))
            if block.project:
                place = line * out_width * block.project.layer.out_channels
                rest = [left[0] | {"data": band}]
                rest += [each | {"other": each["other"].after(place)} for each in left[1:]]
                own = [links[-1], *filter(None, [block.last])]
                direct.write(Config(cpu), links[-1], writer(own, rest, out.after(place)))

    return staging.kernel(chain, inputs, write)
