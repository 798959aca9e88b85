"""How a product is shared among blocks and warps: its knobs, and the costs behind the defaults."""

import functools
import itertools
import math
from dataclasses import dataclass, replace

from tvm_ext.hardware.gpus import Gpu
from tvm_ext.kernels.config import Config
from tvm_ext.schedules.cuda import cores
from tvm_ext.schedules.cuda.cores import Core
from tvm_ext.schedules.gpu.work_items import ceil_div, common_factor, covering, gpu_of, steadiest
from tvm_ext.support.sizes import capped, is_open, typical

#: A tile's row, along the sum.
ROW_BYTES = 128
#: Rows and columns of a block, and its warps along each.
_TILES = (
    *((16, 16, 1, 1), (16, 32, 1, 2), (16, 64, 1, 4), (32, 32, 2, 2), (32, 64, 2, 2)),
    *((32, 64, 1, 4), (32, 128, 1, 4), (64, 16, 4, 1), (64, 32, 4, 1), (64, 32, 2, 2)),
    *((64, 64, 4, 1), (64, 64, 2, 2), (64, 64, 4, 2), (64, 96, 4, 1), (64, 128, 4, 1)),
    *((64, 128, 4, 2), (64, 128, 1, 4), (128, 16, 4, 1), (128, 32, 4, 1), (128, 64, 4, 1)),
    *((128, 64, 8, 1), (128, 64, 2, 2), (128, 96, 8, 1), (128, 128, 8, 1), (128, 128, 2, 4)),
    *((128, 192, 8, 1), (128, 256, 8, 1), (192, 128, 12, 1)),
)
_SPLITS = (1, 2, 3, 4, 6, 8)
_STAGES = (2, 3, 4, 6)


@dataclass(frozen=True)
class Sizes:
    """`batch` products of `rows` by `columns`, each a sum of `terms`."""

    batch: int
    rows: int
    columns: int
    terms: int
    precision: str

    @property
    def element_bytes(self) -> int:
        return 2 if self.precision == "float16" else 4

    @property
    def lanes(self) -> int:
        """The outputs that a thread stores at once."""
        return common_factor(self.columns, 4)

    @property
    def turns(self) -> int:
        """The tiles along the sum."""
        return ceil_div(self.terms * self.element_bytes, ROW_BYTES)


@dataclass(frozen=True)
class Tiling:
    """`splits` blocks share a tile's sum, and each has room for `stages` of its `turns`."""

    core: Core
    height: int
    width: int
    warps_down: int
    warps_across: int
    splits: int
    turns: int
    stages: int
    clustered: bool

    @property
    def tile(self) -> tuple[int, int, int, int]:
        return self.height, self.width, self.warps_down, self.warps_across

    @property
    def threads(self) -> int:
        return 32 * self.warps_down * self.warps_across

    @property
    def shared_bytes(self) -> int:
        """The stages, and the sums that gemm.h passes through shared memory."""
        stages, row = self.stages * (self.height + self.width) * ROW_BYTES, 4 * (self.width + 8)
        if self.clustered:
            return stages + ceil_div(self.height, self.splits) * self.splits * row
        return max(stages, self.height * row)

    def blocks(self, sizes: Sizes) -> int:
        tiles = ceil_div(sizes.rows, self.height) * ceil_div(sizes.columns, self.width)
        return sizes.batch * tiles * self.splits


def _tiles(gpu: Gpu, sizes: Sizes) -> list[tuple[int, int, int, int]]:
    """Those that are not mostly empty."""
    tallest, widest = max(covering(sizes.rows), 16), max(covering(sizes.columns), 16)
    return [
        tile
        for tile in _TILES
        if tile[0] <= tallest and tile[1] <= widest and _fits(gpu, sizes, tile)
    ]


def _fits(gpu: Gpu, sizes: Sizes, tile: tuple[int, ...]) -> bool:
    """Whether its threads cover a row of the output, and two stages have room."""
    covers = tile[1] <= 32 * tile[2] * tile[3] * sizes.lanes
    return covers and _tiling(gpu, sizes, tile, 1, 2).shared_bytes <= gpu.shared_memory


def _tiling(gpu: Gpu, sizes: Sizes, tile: tuple[int, ...], splits: int, stages: int) -> Tiling:
    """With no more splits and stages than have work."""
    height, width, down, across = tile
    core = next(it for it in cores.available(gpu, sizes.precision) if down % it.warps == 0)
    turns = ceil_div(sizes.turns, splits)
    splits = splits if is_open(turns) else ceil_div(sizes.turns, turns)
    clustered = splits > 1 and cores.has_clusters(gpu)
    return Tiling(
        core, height, width, down, across, splits, turns, capped(stages, turns), clustered
    )


def candidates(gpu: Gpu, sizes: Sizes) -> list[Tiling]:
    choices = itertools.product(_tiles(gpu, sizes), _SPLITS, _STAGES)
    found = dict.fromkeys(_tiling(gpu, sizes, *each) for each in choices)
    return [each for each in found if each.shared_bytes <= gpu.shared_memory]


def _resident(gpu: Gpu, tiling: Tiling) -> int:
    """The blocks that fit a compute unit's shared memory and registers."""
    registers = tiling.height * tiling.width + 56 * tiling.threads
    by_memory = (gpu.shared_memory + 1024) // (tiling.shared_bytes + 1024)
    return max(min(by_memory, 65536 // registers, 2048 // tiling.threads), 1)


def _overlapping(*times: float) -> float:
    """Of units that work at once, but not quite without waiting for each other."""
    return sum(each**3 for each in times) ** (1 / 3)


def cost(gpu: Gpu, sizes: Sizes, tiling: Tiling) -> float:
    """The busiest compute unit's time, in cycles. The constants are fitted on an H100."""
    height, width, warps, core = tiling.height, tiling.width, tiling.threads // 32, tiling.core
    is_fma, shares = core.precision == "float32", tiling.splits > 1
    # A cluster lies within one group of compute units, so large ones leave some idle.
    per_unit = math.ceil(tiling.blocks(sizes) / gpu.cores / (0.9 if tiling.splits > 2 else 1))
    rounds = per_unit / min(_resident(gpu, tiling), per_unit)

    multiplying = height * width * ROW_BYTES / sizes.element_bytes / core.rate * core.pace
    if is_fma:  # Its products share their issue slots with the loop and the copies.
        multiplying += 7 * warps + 1.2 * (height + width)
    rows_read = height * tiling.warps_across + width * tiling.warps_down / core.warps
    reading = rows_read * (1.7 if is_fma else 1.3)
    loading = (min(height, sizes.rows) + min(width, sizes.columns)) * ROW_BYTES / 60
    ending = height * width * (0.42 if shares else 0.17)
    busy = per_unit * (tiling.turns * _overlapping(multiplying, reading, loading) + ending)

    # What one block would take if nothing were in its way. See `kAhead` and `kLag` in gemm.h.
    refills, runs_on = tiling.stages < tiling.turns, core.warps > 1
    ahead = tiling.stages - refills * (1 + (runs_on and tiling.stages > 3))
    turn = 35 + 275 / ahead + 70 * (refills and runs_on and tiling.stages <= 3)
    turn += (1.2 if is_fma else 0.8) * math.hypot(multiplying, reading) * max(4 / warps, 1)
    turn += 0.5 * (height + width) / warps
    alone = tiling.turns * turn + 80 + 27 * height * width / tiling.threads
    alone += shares * (330 + 65 * tiling.splits)
    return 2050 + _overlapping(busy, alone * math.ceil(rounds))


@functools.lru_cache(maxsize=1024)
def best_tiling(gpu: Gpu, sizes: Sizes) -> Tiling:
    usual = typical(sizes)
    found = [each for each in candidates(gpu, usual) if _fits(gpu, sizes, each.tile)]
    at = functools.cache(lambda count: replace(usual, rows=count))
    return steadiest(found, sizes.rows, lambda each, count: cost(gpu, at(count), each))


def least_cost(gpu: Gpu, sizes: Sizes) -> float:
    return cost(gpu, sizes, best_tiling(gpu, sizes))


def choose(cfg: Config, sizes: Sizes) -> Tiling:
    """Define the knobs, and return the tiling that they describe, shrunk to the device's limits."""
    gpu, best = gpu_of(cfg), best_tiling(gpu_of(cfg), sizes)
    tile = cfg.define_knob("tile", _tiles(gpu, typical(sizes)), best.tile)
    # A record is made at the typical sizes, whose rows may come in wider vectors.
    tile = tile if _fits(gpu, sizes, tile) else best.tile
    splits = cfg.define_knob("splits", _SPLITS, min(n for n in _SPLITS if n >= best.splits))
    stages = cfg.define_knob("stages", _STAGES, min(n for n in _STAGES if n >= best.stages))
    smaller = itertools.product((splits, 1), range(stages, 1, -1))
    tilings = (_tiling(gpu, sizes, tile, *each) for each in smaller)
    return next(each for each in tilings if each.shared_bytes <= gpu.shared_memory)
