"""1x1 convolution. Pixels have no neighbours, so the image is cut into rows of any length.

With a stride, each task first copies the pixels that it needs: the stage "sampled". With a
gate, it scales them in that stage.
"""

import functools
import math
from dataclasses import replace

import numpy as np
from tvm import s_tir, te
from tvm.tirx import Expr

from tvm_ext.hardware.cpus import Cpu
from tvm_ext.kernels import layouts
from tvm_ext.kernels.config import Config
from tvm_ext.kernels.lowering.hints import LINE_BYTES
from tvm_ext.schedules.cpu import conv2d_direct as direct
from tvm_ext.schedules.cpu import direct_tiling, loops, tiles
from tvm_ext.schedules.cpu.direct_tiling import DirectTiling
from tvm_ext.schedules.instruction_sets import microkernel
from tvm_ext.schedules.microkernel import Tile
from tvm_ext.support.sizes import is_open, typical
from tvm_ext.workloads import Conv2D, GatedConv2D

VERSION = 1

_BANDS_PER_CORE = 8
#: In a shorter row, the last tile is too large a part.
_LEAST_ROW = 12


def applies(cpu: Cpu, conv: Conv2D) -> bool:
    """Whether each output pixel reads just one pixel of the input."""
    return conv.kernel == (1, 1) and not any(conv.padding) and direct.applies(cpu, conv)


def is_better_in_place(cpu: Cpu, conv: Conv2D) -> bool:
    """Whether a copy gains nothing: a strided layer's rows fill tiles, whose inputs fit L1."""
    if conv.strides == (1, 1) or conv.in_channels < cpu.lanes or is_open(conv.shape[2:]):
        return False
    # Each vector that is read brings a line of its own, and a whole line brings its neighbour.
    lines = _LEAST_ROW * conv.in_channels / min(cpu.lanes, 8)
    return conv.out_shape[3] >= _LEAST_ROW and lines * LINE_BYTES < cpu.l1 / 2


def _in_rows(conv: Conv2D, length: int) -> Conv2D:
    rows = math.prod(conv.out_shape[2:]) // length
    return replace(conv, shape=(*conv.shape[:2], rows, length), strides=(1, 1))


@functools.lru_cache(maxsize=256)
def _ranked(cpu: Cpu, conv: Conv2D) -> list[tuple[int, DirectTiling]]:
    """Row lengths with their tilings, the cheapest first. A band is one row."""
    scored = []
    for length in tiles.divisors(math.prod(conv.out_shape[2:])):
        cut = _in_rows(conv, length)
        for tile in direct_tiling.tiles_for(cpu, cut, length):
            for parts in direct_tiling.part_counts(cpu, direct_tiling.out_blocks(cpu, conv), tile):
                tiling = DirectTiling(tile, 1, parts)
                scored.append((direct_tiling.cost(cpu, cut, tiling), length, tiling))
    scored.sort(key=lambda entry: entry[0])
    return [(length, tiling) for cost, length, tiling in scored if cost <= 1.25 * scored[0][0]]


def choose(cfg: Config, conv: Conv2D) -> tuple[Conv2D, DirectTiling]:
    """Define the knobs. Returns the convolution in rows of the chosen length, and its tiling."""
    ranked = _ranked(cfg.hardware, typical(conv))
    blocks = tiles.ceil_div(conv.out_channels, cfg.hardware.lanes)
    likely = list(dict.fromkeys(tiling.tile for _, tiling in ranked))[:12]
    tile = direct_tiling.define_tile(cfg, conv, likely, None)
    length, tiling = next((entry for entry in ranked if entry[1].tile == tile), ranked[0])
    lengths = tiles.divisors(typical(math.prod(conv.out_shape[2:])))
    length = cfg.define_shortlist("band_pixels", sorted({x[0] for x in ranked}), lengths, length)
    parts = direct_tiling.define_parts(cfg, blocks, tile, tiling.parts)
    prefetch = tiles.define_prefetch(
        cfg, microkernel(cfg.hardware), direct_tiling.pixels_per_weight(conv)
    )
    tile = Tile(min(tile.pixels, length), tile.blocks)
    tiling = DirectTiling(tile, 1, parts, prefetch)
    tiling = direct_tiling.with_slabs(cfg, _in_rows(typical(conv), length), tiling)
    if is_open(pixels := math.prod(conv.out_shape[2:])):
        # No length divides every image, so it is one row, in enough bands to share them evenly.
        most = min(length, typical(pixels) * parts // (_BANDS_PER_CORE * cfg.hardware.cores))
        band = max(most // tile.pixels, 1) * tile.pixels
        return _in_rows(conv, pixels), replace(tiling, band_pixels=band)
    return _in_rows(conv, length), tiling


def pack(cfg: Config, conv: Conv2D, weight: np.ndarray) -> np.ndarray:
    """The weights in panels."""
    return direct.pack_for(cfg.hardware, *choose(cfg, conv), weight)


def _copies(conv: Conv2D) -> bool:
    return conv.strides != (1, 1) or isinstance(conv, GatedConv2D)


def compute(cfg: Config, conv: Conv2D, data: te.Tensor, *others: te.Tensor) -> te.Tensor:
    """The direct convolution of the re-cut image."""
    cut, tiling = choose(cfg, conv)
    rest = list(others)
    gate = rest.pop(1) if isinstance(conv, GatedConv2D) else None

    def recut(tensor: te.Tensor) -> te.Tensor:
        if len(tensor.shape) != 5:
            return tensor
        return layouts.reshaped(tensor, (*tensor.shape[:2], *cut.shape[2:], tensor.shape[4]))

    def sample(image: Expr, block: Expr, row: Expr, col: Expr, lane: Expr) -> Expr:
        col = te.min(col, cut.shape[3] - 1) if tiling.band_pixels else col
        pixel, width = row * cut.shape[3] + col, conv.out_shape[3]
        y, x = pixel // width * conv.strides[0], pixel % width * conv.strides[1]
        value = pixels[image, block, row, col, lane] if is_dense else data[image, block, y, x, lane]
        return value if gate is None else value * gate[image, block, 0, 0, lane]

    is_dense = conv.strides == (1, 1)
    source = pixels = recut(data) if is_dense else data
    if _copies(conv):
        size = cut.shape[2], loops.whole_tiles(cut.shape[3], 1)
        source = te.compute((*data.shape[:2], *size, data.shape[4]), sample, "sampled")
    return direct.compute_for(cfg.hardware, cut, tiling, source, *map(recut, rest))


def schedule(cfg: Config, conv: Conv2D, sch: s_tir.Schedule) -> None:
    """The direct schedule of the re-cut image."""
    copy = "sampled" if _copies(conv) else None
    direct.schedule_for(sch, cfg.hardware, *choose(cfg, conv), copy=copy)
