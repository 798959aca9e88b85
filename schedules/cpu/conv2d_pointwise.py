"""1x1 convolution. Pixels have no neighbours, so the image is cut into rows of any length.

With a stride, each task first copies the pixels that it needs: the stage "sampled".
"""

import functools
import math
from dataclasses import replace
from typing import Any

from tvm import s_tir, te

from tvm_ext.hardware.cpus import Cpu
from tvm_ext.kernels import layouts
from tvm_ext.kernels.config import Config
from tvm_ext.schedules.cpu import conv2d_direct as direct
from tvm_ext.schedules.cpu import direct_plan, tiles
from tvm_ext.schedules.cpu.tiles import Tile
from tvm_ext.workloads import Conv2D

VERSION = 1


def applies(cpu: Cpu, conv: Conv2D) -> bool:
    """Whether each output pixel reads just one pixel of the input."""
    return conv.kernel == (1, 1) and not any(conv.padding) and direct.applies(cpu, conv)


def _in_rows(conv: Conv2D, length: int) -> Conv2D:
    rows = math.prod(conv.out_shape[2:]) // length
    return replace(conv, shape=(*conv.shape[:2], rows, length), strides=(1, 1))


@functools.lru_cache(maxsize=256)
def _ranked(cpu: Cpu, conv: Conv2D) -> list[tuple[int, direct_plan.Plan]]:
    """Row lengths with their plans, the cheapest first. A band is one row."""
    scored = []
    for length in tiles.divisors(math.prod(conv.out_shape[2:])):
        cut = _in_rows(conv, length)
        for tile in direct_plan.tile_candidates(cpu, cut):
            panels = tiles.ceil_div(conv.out_channels, cpu.lanes * tile.blocks)
            for parts in tiles.divisors(panels):
                if parts <= 4 * cpu.cores:
                    plan = direct_plan.Plan(tile, 1, parts)
                    scored.append((direct_plan.cost(cpu, cut, plan), length, plan))
    scored.sort(key=lambda entry: entry[0])
    return [(length, plan) for cost, length, plan in scored if cost <= 1.25 * scored[0][0]]


def choose(cfg: Config, conv: Conv2D) -> tuple[Conv2D, direct_plan.Plan]:
    """Define the knobs. Returns the same convolution in rows of the chosen length, and its plan."""
    ranked = _ranked(cfg.hardware, conv)
    tile = Tile(*cfg.define_knob("tile", list(dict.fromkeys(plan.tile for _, plan in ranked))[:12]))
    length, plan = next(entry for entry in ranked if entry[1].tile == tile)
    length = cfg.define_knob("band_pixels", sorted({entry[0] for entry in ranked}), length)
    blocks = tiles.ceil_div(conv.out_channels, cfg.hardware.lanes)
    parts = direct_plan.define_parts(cfg, blocks, tile, plan.parts)
    prefetch = tiles.define_prefetch(cfg, direct_plan.pixels_per_weight(conv))
    tile = Tile(min(tile.pixels, length), tile.blocks)
    return _in_rows(conv, length), direct_plan.Plan(tile, 1, parts, prefetch)


def pack(cfg: Config, conv: Conv2D, weight: Any) -> Any:
    """The weights in panels."""
    return direct.pack_for(cfg.hardware, *choose(cfg, conv), weight)


def compute(cfg: Config, conv: Conv2D, data: te.Tensor, *others: te.Tensor) -> te.Tensor:
    """The direct convolution of the re-cut image."""
    cut, plan = choose(cfg, conv)

    def recut(tensor: te.Tensor) -> te.Tensor:
        if len(tensor.shape) != 5:
            return tensor
        return layouts.reshaped(tensor, (*tensor.shape[:2], *cut.shape[2:], tensor.shape[4]))

    def sample(image: Any, block: Any, row: Any, col: Any, lane: Any) -> Any:
        pixel, width = row * cut.shape[3] + col, conv.out_shape[3]
        y, x = pixel // width * conv.strides[0], pixel % width * conv.strides[1]
        return data[image, block, y, x, lane]

    if conv.strides == (1, 1):
        source = recut(data)
    else:
        source = te.compute((*data.shape[:2], *cut.shape[2:], data.shape[4]), sample, "sampled")
    return direct.compute_for(cfg.hardware, cut, plan, source, *map(recut, others))


def schedule(cfg: Config, conv: Conv2D, sch: s_tir.Schedule) -> None:
    """The direct schedule of the re-cut image."""
    direct.schedule_for(sch, cfg.hardware, *choose(cfg, conv))
