"""How a GEMM is shared among work-items: its knobs, and the costs behind their defaults."""

import functools
import itertools
import math
from dataclasses import dataclass, replace

from tvm_ext.hardware.cpus import FLOAT_BYTES
from tvm_ext.hardware.gpus import Gpu
from tvm_ext.kernels.config import Config
from tvm_ext.schedules.gpu import work_items
from tvm_ext.schedules.gpu.work_items import ceil_div, covering, powers_of_two
from tvm_ext.support.sizes import is_open, typical

_MAX_SLICES = 32
_MAX_STAGED = 4
#: Staging pays with this tile and these groups, three of which fit a core's registers.
_STAGED_TILE = (8, 2)
_STAGED_SHAPES = ((16, 8), (32, 4))
#: The share of `cost` that staging leaves, as measured on an H100.
_STAGED_SHARE = 0.8


@dataclass(frozen=True)
class GemmShape:
    """`batch` products of `pixels` by `blocks` vectors, each summed over taps and chunks.

    A chunk is the `chunk_size` input channels that one load brings.
    """

    batch: int
    blocks: int
    pixels: int
    chunks: int
    chunk_size: int
    taps: tuple[int, ...] = (1, 1)


@dataclass(frozen=True)
class GemmTiling:
    """A work-item's tile; a work-group's items along pixels, blocks and the sum; the unrolling."""

    pixels: int
    blocks: int
    across: int
    down: int
    slices: int
    unroll: int = 1
    #: The chunks that the group brings into local memory at a time; 0 leaves sharing to the cache.
    staged: int = 0

    @property
    def threads(self) -> int:
        """The size of a work-group."""
        return self.across * self.down * self.slices

    def fetches(self, lanes: int) -> tuple[int, int]:
        """The vectors of pixels and of weights that each item brings in for a staged round."""
        pixels, weights = self.staged * self.pixels, self.staged * self.blocks * lanes
        return ceil_div(pixels, self.down), ceil_div(weights, self.across)


def grid(dims: GemmShape, tiling: GemmTiling) -> tuple[int, int, int]:
    """The work-groups along the batch, the blocks and the pixels."""
    panels = ceil_div(dims.blocks, tiling.blocks * tiling.down)
    return dims.batch, panels, ceil_div(dims.pixels, tiling.pixels * tiling.across)


def _tiles(gpu: Gpu, dims: GemmShape) -> list[tuple[int, int]]:
    sizes = itertools.product(
        powers_of_two(min(8, covering(dims.pixels))),
        powers_of_two(min(4, covering(dims.blocks))),
    )
    return [(pixels, blocks) for pixels, blocks in sizes if pixels * blocks <= gpu.accumulators]


def _slice_counts(gpu: Gpu, dims: GemmShape) -> list[int]:
    most = min(_MAX_SLICES, gpu.max_threads) if gpu.local_memory else 1
    return [count for count in range(1, most + 1) if dims.chunks % count == 0]


def _shapes(gpu: Gpu, dims: GemmShape) -> list[tuple[int, int]]:
    sizes = itertools.product(
        powers_of_two(min(64, covering(dims.pixels))),
        powers_of_two(min(32, covering(dims.blocks))),
    )
    return [(across, down) for across, down in sizes if across * down <= gpu.max_threads]


def _stage_depths(gpu: Gpu, dims: GemmShape) -> list[int]:
    """The deepest first."""
    most = _MAX_STAGED if gpu.local_memory and dims.chunk_size == gpu.lanes else 0
    return [depth for depth in range(most, 0, -1) if dims.chunks % depth == 0]


def _fits(gpu: Gpu, tiling: GemmTiling) -> bool:
    vectors = tiling.threads * tiling.pixels * tiling.blocks if tiling.slices > 1 else 0
    if tiling.staged:
        vectors = tiling.threads * sum(tiling.fetches(gpu.lanes))
    return (
        tiling.threads <= gpu.max_threads and vectors * gpu.lanes * FLOAT_BYTES <= gpu.local_memory
    )


def cost(gpu: Gpu, dims: GemmShape, tiling: GemmTiling) -> float:
    """The busiest core's time, in issue slots of one warp."""
    groups = ceil_div(math.prod(grid(dims, tiling)), gpu.cores)
    warps = groups * ceil_div(tiling.threads, gpu.warp)
    steps = math.prod(dims.taps) * dims.chunks // tiling.slices
    tile, weights = tiling.pixels * tiling.blocks, tiling.blocks * dims.chunk_size
    arithmetic = tile * dims.chunk_size * gpu.lanes
    # A load takes a turn of the cache for each line that the warp touches.
    rows = max(gpu.warp // tiling.across, 1)
    input_lines = max(tiling.across / 8, 1) * max(rows / tiling.down, 1)
    weight_lines = weights * max(rows / 2, 2)
    loads = 4 * (tiling.pixels * max(input_lines, 2) + weight_lines)
    ending = 30 * (2 + tile) + 20 * tile * (tiling.slices > 1) + 20 * math.prod(dims.taps)
    issue = warps * (steps * max(arithmetic + 4 * tiling.pixels, loads) + ending)
    # What a group reads is shared within it, and comes from beyond the core once.
    fetched = tiling.across * tiling.pixels + tiling.down * weights
    traffic = 2 * groups * steps * tiling.slices * fetched
    # Few warps cannot hide the wait for each step's loads, and weights are seldom in the cache.
    waiting = steps * (1000 + 20 * weight_lines) if gpu.warp > 1 else 0
    whole = math.hypot(issue, traffic, waiting * max(warps * gpu.warp / (2 * gpu.resident), 1))
    return whole * (_STAGED_SHARE if tiling.staged else 1)


@functools.lru_cache(maxsize=1024)
def best_tiling(gpu: Gpu, dims: GemmShape) -> GemmTiling:
    """The tiling that `cost` likes best."""
    rows, dims = dims.pixels, typical(dims)
    tiles, shapes = _tiles(gpu, dims), _shapes(gpu, dims)
    choices = itertools.product(tiles, shapes, _slice_counts(gpu, dims))
    unroll = 1 if gpu.warp == 1 else 2
    tilings = [GemmTiling(*tile, *shape, slices, unroll) for tile, shape, slices in choices]
    # A round of one chunk is too short for its two barriers.
    if _STAGED_TILE in tiles and (depth := max(_stage_depths(gpu, dims), default=0)) > 1:
        usable = (shape for shape in _STAGED_SHAPES if shape in shapes)
        staged = (GemmTiling(*_STAGED_TILE, *shape, 1, _MAX_STAGED, depth) for shape in usable)
        # While one group waits at a barrier, its core needs another.
        tilings += [tiling for tiling in staged if math.prod(grid(dims, tiling)) >= 2 * gpu.cores]
    at = functools.cache(lambda count: replace(dims, pixels=count))
    fitting = [each for each in tilings if _fits(gpu, each)]
    return work_items.steadiest(fitting, rows, lambda each, count: cost(gpu, at(count), each))


def least_cost(gpu: Gpu, dims: GemmShape) -> float:
    """The cost of the best tiling."""
    return cost(gpu, dims, best_tiling(gpu, dims))


def choose(cfg: Config, dims: GemmShape) -> GemmTiling:
    """Define the knobs, and return the tiling that they describe, shrunk to the device's limits."""
    gpu = work_items.gpu_of(cfg)
    best, has_open_sum, dims = best_tiling(gpu, dims), is_open(dims.chunks), typical(dims)
    pixels, blocks = cfg.define_knob("tile", _tiles(gpu, dims), (best.pixels, best.blocks))
    across, down = cfg.define_knob("group", _shapes(gpu, dims), (best.across, best.down))
    most = cfg.define_knob("slices", _slice_counts(gpu, dims), best.slices)
    unroll = cfg.define_knob("unroll", [1, 2, 4], best.unroll)
    depths = _stage_depths(gpu, dims)
    stages = cfg.define_knob("staged", [False, True] if depths else [False], bool(best.staged))
    tiling = GemmTiling(pixels, blocks, across, down, 1, unroll)
    staged = (replace(tiling, staged=depth) for depth in depths if stages and not has_open_sum)
    sliced = (replace(tiling, slices=n) for n in _slice_counts(gpu, dims)[::-1] if n <= most)
    return next(each for each in itertools.chain(staged, sliced) if _fits(gpu, each))
