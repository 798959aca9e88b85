"""Depthwise convolution and pooling with channels last, a vector of channels to each thread."""

import itertools
import math

import numpy as np
from tvm import te

from tvm_ext.hardware.gpus import Gpu
from tvm_ext.kernels.config import Config
from tvm_ext.schedules.cuda import gemm, launch
from tvm_ext.schedules.gpu.conv2d_depthwise import is_depthwise
from tvm_ext.schedules.gpu.pool2d import counted
from tvm_ext.schedules.gpu.work_items import ceil_div, covering, gpu_of, powers_of_two
from tvm_ext.support.sizes import Size, typical
from tvm_ext.workloads import Conv2D, Pool2D

VERSION = 1

#: A thread keeps its weights in registers, and its sums beside them.
_MOST_WEIGHTS = 100
_MOST_SUMS = 64
_TILES = ((1, 1), (1, 2), (2, 2), (1, 4), (2, 4), (4, 4), (1, 7), (2, 7), (4, 7))
_POOL_THREADS = 256


def _geometry(layer: Conv2D | Pool2D, lanes: int, tile: tuple[int, ...]) -> dict[str, Size]:
    pairs = {
        "height width": layer.shape[2:],
        "out_height out_width": layer.out_shape[2:],
        "taps_y taps_x": layer.kernel,
        "stride_y stride_x": layer.strides,
        "gap_y gap_x": layer.dilation,
        "pad_top pad_left": layer.padding[:2],
        "tile_height tile_width": tile,
        "images channels": layer.shape[:2],
    }
    named = (zip(names.split(), values, strict=True) for names, values in pairs.items())
    return dict(itertools.chain(*named), lanes=lanes)


def _spots(layer: Conv2D | Pool2D, lanes: int, tile: tuple[int, ...]) -> int:
    images, channels, *size = layer.out_shape
    return images * channels // lanes * math.prod(map(ceil_div, size, tile))


def _widths(layer: Conv2D | Pool2D) -> list[int]:
    return powers_of_two(math.gcd(layer.shape[1], gemm.in_pieces(1, layer.dtype)))


def suits_depthwise(conv: Conv2D) -> bool:
    return is_depthwise(conv) and not conv.transposed and math.prod(conv.kernel) <= _MOST_WEIGHTS


def pack(cfg: Config, conv: Conv2D, weight: np.ndarray) -> np.ndarray:
    """By tap, and then by channel."""
    return weight.transpose(1, 2, 3, 0)


def _cost(gpu: Gpu, conv: Conv2D, option: tuple[int, ...]) -> float:
    """The busiest scheduler's time, in cycles."""
    lanes, *tile = option
    taps, outputs = math.prod(conv.kernel), math.prod(tile)
    spans = zip(tile, conv.strides, conv.window, strict=True)
    inputs = min(math.prod((n - 1) * step + size for n, step, size in spans), taps * outputs)
    issue = (inputs + taps) * (2 + lanes) + outputs * lanes * (taps + 8)
    warps = _spots(conv, lanes, tuple(tile)) / (4 * gpu.warp * gpu.cores)
    # The compiler keeps fewer loads of single values in flight.
    return issue * (warps + 1) + inputs * (11 if lanes == 1 else 3)


def depthwise(
    cfg: Config, conv: Conv2D, data: te.Tensor, weight: te.Tensor, *operands: te.Tensor
) -> te.Tensor:
    gpu, usual = gpu_of(cfg), typical(conv)
    options = [
        (lanes, *tile)
        for lanes, tile in itertools.product(_widths(conv), _TILES)
        if lanes * math.prod(conv.kernel) <= _MOST_WEIGHTS and lanes * math.prod(tile) <= _MOST_SUMS
        if tile[0] <= usual.out_shape[2] and tile[1] <= usual.out_shape[3]
    ]
    lanes, *tile = cfg.define_knob(
        "tile", options, min(options, key=lambda x: _cost(gpu, usual, x))
    )
    spots = _spots(conv, lanes, tuple(tile))
    is_large = typical(spots) > 256 * gpu.cores
    threads = cfg.define_knob("threads", (32, 64, 128), 128 if is_large else 64)
    constants = _geometry(conv, lanes, tuple(tile))
    constants |= {"threads": threads, "constant_weights": conv.constant_weights}
    tiles = {"out_height": tile[0], "out_width": tile[1]}
    layer = launch.Layer({"data": data, "weight": weight}, constants, tiles)
    layer.finish_with(conv.epilogue, operands, exact=conv.dtype == "float32")
    grid = launch.Grid(ceil_div(spots, threads), threads)
    return launch.stage("depthwise", layer, grid, math.prod(conv.out_shape), conv.dtype)


def pool2d(cfg: Config, pool: Pool2D, data: te.Tensor) -> te.Tensor:
    """Threads share a large window, as far as the device has idle ones."""
    gpu, lanes, taps = gpu_of(cfg), _widths(pool)[-1], typical(math.prod(pool.kernel))
    spots = _spots(typical(pool), lanes, (1, 1))
    wanted = min(covering(ceil_div(taps, 9)), covering(ceil_div(2 * gpu.saturation, spots)), 512)
    parts = cfg.define_knob("parts", powers_of_two(min(covering(taps), 512)), wanted)
    # Two neighbouring vectors fill a sector of the cache.
    threads = max(_POOL_THREADS // (4 if spots * parts < gpu.saturation else 1), 2 * parts)
    constants = _geometry(pool, lanes, (1, 1))
    constants |= {"threads": threads, "parts": parts, "max": pool.kind == "max"}
    layer = launch.Layer({"data": data}, constants)
    layer.define("divisor", "y x", lambda y, x: counted(pool, 0, y) * counted(pool, 1, x))
    blocks = ceil_div(_spots(pool, lanes, (1, 1)) * parts, threads)
    grid = launch.Grid(blocks, threads, (parts > 1) * threads * lanes * 4)
    return launch.stage("pool", layer, grid, math.prod(pool.out_shape), pool.dtype)
