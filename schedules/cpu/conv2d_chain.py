"""A depthwise convolution fused with the 1x1 before it (expand), after it (project), or both.

Alone, these layers spend most of their time moving their wide intermediate tensors through the
caches and between the cores. Fused by bands of rows, those never leave one core's L2. The price
is that neighbouring bands both expand the rows that their windows share.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from tvm import s_tir, te, tirx
from tvm.s_tir.schedule import LoopRV

from tvm_ext.hardware.cpus import Cpu
from tvm_ext.kernels.config import Config
from tvm_ext.kernels.lowering import hints
from tvm_ext.schedules.cpu import conv2d_depthwise as depthwise
from tvm_ext.schedules.cpu import conv2d_direct as direct
from tvm_ext.schedules.cpu import conv2d_pointwise as pointwise
from tvm_ext.schedules.cpu import direct_tiling, loops, padding, planning, tiles
from tvm_ext.schedules.cpu.direct_tiling import DirectTiling
from tvm_ext.schedules.cpu.tiles import ceil_div
from tvm_ext.schedules.instruction_sets import microkernel
from tvm_ext.schedules.microkernel import Tile
from tvm_ext.support.sizes import is_open, typical
from tvm_ext.workloads import Chain, Conv2D

VERSION = 1

#: Starting a kernel and waiting for its last core, in FMA issue slots.
_LAUNCH_COST = 6000


@dataclass(frozen=True)
class Links:
    """A chain's links by their roles."""

    expand: Conv2D | None
    middle: Conv2D
    project: Conv2D | None


def roles(cpu: Cpu, chain: Chain) -> Links | None:
    """The roles, if the chain has this template's form."""
    kinds = "".join(
        "p"
        if link.groups == 1 and link.strides == (1, 1) and pointwise.applies(cpu, link)
        else "d"
        if _is_middle(link)
        else "?"
        for link in chain.links
    )
    if kinds not in ("pd", "dp", "pdp"):
        return None
    first, last = chain.links[0], chain.links[-1]
    middle = chain.links[kinds.index("d")]
    # TVM cannot schedule an expansion whose bands leave out rows between them.
    if kinds[0] == "p" and middle.strides[0] > middle.window[0]:
        return None
    return Links(first if kinds[0] == "p" else None, middle, last if kinds[-1] == "p" else None)


def _is_middle(link: Conv2D) -> bool:
    return depthwise.is_depthwise(link) and not link.transposed


def _tiles(cpu: Cpu, conv: Conv2D) -> list[Tile]:
    """The tiles whose panels are all whole, the cheapest first."""
    width, blocks = typical(conv.out_shape[3]), ceil_div(conv.out_channels, cpu.lanes)
    whole = {
        tile
        for depth in tiles.divisors(blocks)
        for tile in tiles.candidates(microkernel(cpu), width, depth)
        if blocks % tile.blocks == 0
    }
    whole = whole or set(tiles.candidates(microkernel(cpu), width, 1))
    return sorted(
        whole, key=lambda tile: (tiles.row_cost(microkernel(cpu), tile, width, blocks), tile)
    )[:4]


def _row_cost(cpu: Cpu, conv: Conv2D | None) -> float:
    """One output row of a link, in FMA issue slots."""
    if conv is None:
        return 0
    width, blocks = conv.out_shape[3], ceil_div(conv.out_channels, cpu.lanes)
    if conv.groups > 1:
        return width * blocks * (math.prod(conv.kernel) + 3)
    return conv.in_channels * tiles.row_cost(microkernel(cpu), _tiles(cpu, conv)[0], width, blocks)


def _traffic(cpu: Cpu, conv: Conv2D) -> float:
    """Writing a link's output and reading it again, when it is a tensor of its own."""
    batch, channels, height, width = conv.out_shape
    vectors = batch * ceil_div(channels, cpu.lanes) * height * width / cpu.cores
    if vectors * cpu.vector_bytes > tiles.LAST_CACHE_IN_L2S * cpu.l2:
        # Each line is read from memory before it is written, and once more afterwards.
        return vectors * 3 * microkernel(cpu).memory_cost
    # Even a small tensor reuses memory whose cache lines other cores still hold.
    near = vectors * cpu.vector_bytes <= cpu.l2 / 4
    return vectors * tiles.far_cost(cpu) * (1 if near else 2) + _LAUNCH_COST


def _cost(cpu: Cpu, links: Links, band_rows: int) -> float:
    """The busiest core's time for the fused links."""
    expand, middle, project = links.expand, links.middle, links.project
    batch, channels, height, width = middle.out_shape
    blocks, bands = ceil_div(channels, cpu.lanes), ceil_div(height, band_rows)
    panel = _tiles(cpu, expand)[0].blocks if expand else 0
    halo_rows = (band_rows - 1) * middle.strides[0] + middle.window[0]
    # The first and the last band have part of their halo in the padding.
    expanded = max(halo_rows - (middle.padding[0] + middle.padding[2]) / bands, 1)
    band = expanded * _row_cost(cpu, expand)
    band += band_rows * (_row_cost(cpu, middle) + _row_cost(cpu, project))

    scratch = halo_rows * middle.shape[3] * panel + (band_rows * width * blocks if project else 0)
    inputs = halo_rows * middle.shape[3] * ceil_div(expand.in_channels, cpu.lanes) if expand else 0
    weights = sum(math.prod(each.weight_shape) for each in (expand, project) if each) / cpu.lanes
    if (scratch + inputs) * cpu.vector_bytes > cpu.l2 / 2:
        band += 2 * tiles.far_cost(cpu) * halo_rows * width * blocks
    elif scratch * cpu.vector_bytes > cpu.l1:
        band += halo_rows * width * blocks
    if weights * cpu.vector_bytes > cpu.l2 / 2:
        band += weights * tiles.far_cost(cpu) / 2
    # Without a projection, which needs every channel, the panels are tasks of their own.
    panels = 1 if project else blocks // panel
    work = loops.waves(batch * bands * panels, cpu) * band / panels
    shared = min(cpu.cores / min(batch * bands, cpu.cores), panels)
    return tiles.with_weights(microkernel(cpu), work, weights / shared)


@functools.lru_cache(maxsize=1024)
def _default_band(cpu: Cpu, links: Links) -> int:
    chain = Chain(tuple(filter(None, (links.expand, links.middle, links.project))))

    def cost(rows: int) -> float:
        return planning.expected(chain, lambda each: _cost(cpu, _roles(cpu, each), rows))

    return min(tiles.divisors(typical(links.middle.out_shape[2])), key=cost)


def _roles(cpu: Cpu, chain: Chain) -> Links:
    links = roles(cpu, chain)
    assert links is not None
    return links


@functools.lru_cache(maxsize=1024)
def saving(cpu: Cpu, chain: Chain) -> float:
    """How many FMA issue slots fusing should save over running the links apart."""
    chain = typical(chain)
    links = roles(cpu, chain)
    if links is None:
        return -math.inf
    apart = sum(_traffic(cpu, link) for link in chain.links[:-1])
    for link in chain.links:
        work = link.out_shape[0] * link.out_shape[2] * _row_cost(cpu, link) / cpu.cores
        apart += tiles.with_weights(
            microkernel(cpu), work, math.prod(link.weight_shape) / cpu.lanes / cpu.cores
        )
    return apart - _cost(cpu, links, _default_band(cpu, links))


@dataclass(frozen=True)
class ChainTiling:
    """The links, the output rows of a band, and each link's register tile."""

    links: Links
    band_rows: int
    expand: Tile
    pixels: int
    project: Tile
    prefetch: bool


def choose(cfg: Config, chain: Chain) -> ChainTiling:
    """Define the knobs, and return the tiling that they describe."""
    cpu = cfg.hardware
    links = _roles(cpu, chain)

    def tile(name: str, conv: Conv2D | None) -> Tile:
        if not conv:
            return Tile(1, 1)
        blocks = ceil_div(conv.out_channels, cpu.lanes)
        return tiles.define_tile(cfg, _tiles(cpu, conv), name=name, within=blocks)

    heights = tiles.divisors(typical(links.middle.out_shape[2]))
    return ChainTiling(
        links,
        cfg.define_knob("band_rows", heights, _default_band(cpu, links)),
        tile("expand", links.expand),
        depthwise.default_pixels(cpu, links.middle),
        tile("project", links.project),
        tiles.define_prefetch(
            cfg, microkernel(cfg.hardware), direct_tiling.pixels_per_weight(links.middle)
        ),
    )


def pack(cfg: Config, chain: Chain, weights: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Each link's weights, as its own template packs them."""
    tiling = choose(cfg, chain)
    packed = []
    for position, (link, weight) in enumerate(zip(chain.links, weights, strict=True)):
        if link is tiling.links.middle:
            packed.append(depthwise.pack(cfg, link, weight))
        else:
            tile = tiling.project if position else tiling.expand
            packed.append(direct.pack_for(cfg.hardware, link, DirectTiling(tile, 1, 1), weight))
    return packed


def _middle_stage(tiling: ChainTiling) -> str:
    return "depthwise" if tiling.links.project else "out"


def _with_border_rows(expand: Conv2D, middle: Conv2D) -> Conv2D:
    """`expand` over every row that a band spans, so that all bands are alike to TVM.

    The rows in the border are never read, and the schedule skips them.
    """
    top, below = middle.padding[0], padding.span(middle, 0) - middle.padding[0] - middle.shape[2]
    return replace(expand, padding=(top, 0, middle.padding[2] if is_open(below) else below, 0))


def compute(cfg: Config, chain: Chain, data: te.Tensor, *rest: te.Tensor) -> te.Tensor:
    """The stages "expanded", "depthwise" and "out", as far as there are links for them."""
    tiling, cpu, remaining = choose(cfg, chain), cfg.hardware, iter(rest)
    expand, middle, project = tiling.links.expand, tiling.links.middle, tiling.links.project

    def tensors(link: Conv2D) -> list[te.Tensor]:
        return [next(remaining) for _ in range(1 + sum(s.takes_operand for s in link.epilogue))]

    if expand:
        by_rows, tall = DirectTiling(tiling.expand, 1, 1), _with_border_rows(expand, middle)
        expanded = direct.compute_for(cpu, tall, by_rows, data, *tensors(expand), name="expanded")
        data = lambda n, c, y, x, lane: expanded[n, c, y + middle.padding[0], x, lane]  # noqa: E731
    stage = _middle_stage(tiling)
    data = depthwise.compute_for(cpu, middle, tiling.pixels, data, *tensors(middle), name=stage)
    if project:
        by_rows = DirectTiling(tiling.project, 1, 1)
        data = direct.compute_for(cpu, project, by_rows, data, *tensors(project))
    return data


def _fetch_next_band(sch: s_tir.Schedule, cpu: Cpu, tiling: ChainTiling, col: LoopRV) -> None:
    """Each depthwise tile fetches the input rows that the tile a band below it will add."""
    middle = tiling.links.middle
    down, across = middle.strides
    end = tiling.band_rows * down + middle.window[0]
    rows = range(end - min(down, middle.window[0]), end)
    starts = [row * middle.shape[3] * cpu.vector_bytes for row in rows]
    hints.look_ahead(sch, hints.INPUT, col, starts, tiling.pixels * across * cpu.vector_bytes)


def schedule(cfg: Config, chain: Chain, sch: s_tir.Schedule) -> None:
    """Bands across the cores. Within one, each panel is expanded and filtered at once."""
    tiling, cpu = choose(cfg, chain), cfg.hardware
    expand, middle, project = tiling.links.expand, tiling.links.middle, tiling.links.project
    work = loops.planned_work(chain.flops) / 2 / cpu.lanes

    image, block, row, _, _ = sch.get_loops("out")
    panel, block = sch.split(block, [None, (tiling.project if project else tiling.expand).blocks])
    band, row = sch.split(row, [None, tiling.band_rows])
    if project:
        sch.reorder(image, band, panel, row, block)
        task = loops.spread(sch, [image, band], work)
        project_col, project_panel = direct.split_row(sch, tiling.project, "out", block, row), panel
        panel, _ = sch.split(loops.place(sch, "depthwise", task)[1], [None, tiling.expand.blocks])
    else:
        sch.reorder(image, band, panel, block, row)
        panel = loops.spread(sch, [image, band, panel], work)
    middle_col = depthwise.split_row(sch, tiling.pixels, _middle_stage(tiling))

    if expand:
        _, block, row, _, _ = loops.place(sch, "expanded", panel)
        sch.reorder(row, block)
        col = direct.split_row(sch, tiling.expand, "expanded", block, row)
        direct.look_ahead(sch, cpu, expand, "expanded")
        step = direct.finish_row(sch, cpu, expand, col, "expanded")
        if padding.is_needed(_with_border_rows(expand, middle)):
            sch.compute_inline("padded")
            hints.skip_border(sch, row)
        if tiling.prefetch:
            hints.prefetch(sch, hints.WEIGHTS, panel, step)
    elif microkernel(cpu).free_prefetch:
        _fetch_next_band(sch, cpu, tiling, middle_col)
    depthwise.finish_row(sch, cpu, middle, middle_col, _middle_stage(tiling))
    if project:
        step = direct.finish_row(sch, cpu, project, project_col, "out")
        if tiling.prefetch:
            own = 2 + sum(each.takes_operand for each in project.epilogue)
            tensors = sum(map(tirx.is_buffer_var, sch.mod["main"].params))
            hints.prefetch(sch, tensors - own, project_panel, step)
