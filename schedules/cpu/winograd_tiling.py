"""How a Winograd convolution is cut into patches and tiles, and what each way should cost."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from tvm_ext.hardware.cpus import FLOAT_BYTES, Cpu
from tvm_ext.kernels.config import Config
from tvm_ext.schedules.cpu import direct_tiling, loops, planning, tiles
from tvm_ext.schedules.cpu.tiles import ceil_div
from tvm_ext.schedules.instruction_sets import microkernel
from tvm_ext.schedules.microkernel import Tile
from tvm_ext.schedules.winograd import Strided, Transform
from tvm_ext.support.sizes import is_open, typical
from tvm_ext.workloads import Conv2D

#: At open sizes, how much more than the best a default may cost at the typical ones.
_NEAR_TYPICAL = 1.3
_MAX_PATCH_TILES = 64
_SPILLED_SLOWDOWN = 1 / 3
#: On a mesh, each row of a patch waits this long until the hardware's prefetcher follows it.
_RUN_START_LINES = 10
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
class Planner:
    """For one transform."""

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
        if cpu.l3_cost and is_far(cpu, conv):
            runs = tiling.patch[0] * axes[0].outputs * (in_blocks * axes[0].stride + blocks)
            inputs += runs * _RUN_START_LINES * far
        scratch = positions * count * (in_blocks + tiling.tile.blocks) * cpu.vector_bytes
        spills = _spill_cost(cpu, conv, scratch, products)
        distinct = math.prod(each.weights for each in axes)
        weights = distinct * depth * blocks
        filled = (weights * cpu.vector_bytes + scratch) / cpu.l2
        # On a mesh, even the few weights that the image pushes out of L2 are missed.
        lost = min(max(filled - 0.4, 0) / 0.6, 1) if cpu.l3_cost else filled > 0.8
        # The first pass over the weights finds them in memory. Later ones find them in the last
        # cache, unless they are too large for the part of it that a layer can count on.
        own_parts = ceil_div(tiling.parts, cpu.cores)
        again = lost * (waves - own_parts) * weights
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
        usual = dict.fromkeys(each.patch for _, each in self.ranked(cfg.hardware, typical(conv)))
        likely = [tilings[0].patch, *list(usual)[:12]]
        patch = cfg.define_shortlist("patch", likely, self._patches(typical(conv)))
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


def is_far(cpu: Cpu, conv: Conv2D) -> bool:
    """Whether the input is too large for the last cache."""
    return typical(math.prod(conv.shape)) * FLOAT_BYTES > tiles.LAST_CACHE_IN_L2S * cpu.l2


def _spill_cost(cpu: Cpu, conv: Conv2D, scratch: int, products: float) -> float:
    """What a task loses if its spectra, of `scratch` bytes, leave L2."""
    if scratch <= cpu.l2 * 0.6:
        return 0
    if cpu.lanes < 16:
        return _SPILLED_SLOWDOWN * products  # The tile hardly changes that share.
    # Each line feeds enough FMAs to hide most of its fetching, unless much input competes with it.
    shown = 1 if is_far(cpu, conv) or conv.strides != (1, 1) else 1 / 3
    return scratch / cpu.vector_bytes * tiles.far_cost(cpu) * shown


def _part_counts(cpu: Cpu, conv: Conv2D, tile: Tile) -> list[int]:
    """A group is a part, so that its task transforms only its own inputs."""
    blocks = direct_tiling.out_blocks(cpu, conv)
    return [conv.groups] if conv.groups > 1 else direct_tiling.part_counts(cpu, blocks, tile)


def _open_slowdown(conv: Conv2D, tiling: PatchTiling) -> float:
    """At an open width small patches waste the least, but run slower.

    Each row of a patch starts new streams through memory, and tests its borders at run time.
    """
    return 1 + 0.5 / tiling.patch[1] if is_open(conv.shape[3]) else 1
