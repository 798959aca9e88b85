"""The GEMM's sums through local memory, for outputs that fill the device.

In each round a work-group brings in a few chunks of its pixels and of its weights, each value
once. While it multiplies those, the next round's values are on their way into registers.
"""

import math
from collections.abc import Callable, Sequence

from tvm import s_tir, te
from tvm.s_tir.schedule import LoopRV
from tvm.tirx import Expr

from tvm_ext.schedules.gpu import work_items
from tvm_ext.schedules.gpu.gemm_tiling import GemmShape, GemmTiling, grid


def own_sums(
    dims: GemmShape,
    tiling: GemmTiling,
    lanes: int,
    read: Callable[..., Expr],
    weight: Callable[..., Expr],
) -> te.Tensor:
    """The stages "pixels" and "weights" of a round, an item's "patch" of one step, and "sums"."""
    batch, panels, strips = grid(dims, tiling)
    per_tap = dims.chunks // tiling.staged
    rounds = math.prod(dims.taps) * per_tap

    def position(turn: Expr, step: Expr) -> tuple[Expr, Expr, Expr]:
        tap = turn // per_tap
        return tap // dims.taps[1], tap % dims.taps[1], turn % per_tap * tiling.staged + step

    def pixel_of(
        image: Expr, strip: Expr, turn: Expr, nth: Expr, y: Expr, x: Expr, lane: Expr
    ) -> Expr:
        row = te.min(nth * tiling.down + y, tiling.staged * tiling.pixels - 1)
        at = (strip * tiling.pixels + row % tiling.pixels) * tiling.across + x
        where = position(turn, row // tiling.pixels)
        return read(image, te.min(at, dims.pixels - 1), *where, lane)

    # The rows of a warp read their weights at once, so those lie side by side, in different banks.
    def weight_of(
        image: Expr, panel: Expr, turn: Expr, nth: Expr, y: Expr, x: Expr, lane: Expr
    ) -> Expr:
        item = y * tiling.across + x
        at = te.min(
            nth * tiling.across + item // tiling.down, tiling.blocks * tiling.staged * lanes - 1
        )
        column = (panel * tiling.down + item % tiling.down) * tiling.blocks + at // (
            tiling.staged * lanes
        )
        where = position(turn, at // lanes % tiling.staged)
        return weight(image, te.min(column, dims.blocks - 1), *where, at % lanes, lane)

    def shared(name: str, groups: int, count: int, value: Callable[..., Expr]) -> te.Tensor:
        shape = (batch, groups, rounds, count, tiling.down, tiling.across, lanes)
        fetched = te.compute(shape, value, f"fetched_{name}")

        def stored(image: Expr, group: Expr, turn: Expr, at: Expr, lane: Expr) -> Expr:
            by = (at // tiling.threads, at // tiling.across % tiling.down, at % tiling.across)
            return fetched(image, group, turn, *by, lane)

        return te.compute((*shape[:3], count * tiling.threads, lanes), stored, name)

    own_pixels, own_weights = tiling.fetches(lanes)
    pixels = shared("pixels", strips, own_pixels, pixel_of)
    weights = shared("weights", panels, own_weights, weight_of)

    def of_step(
        image: Expr, strip: Expr, turn: Expr, step: Expr, pixel: Expr, x: Expr, lane: Expr
    ) -> Expr:
        return pixels[image, strip, turn, (step * tiling.pixels + pixel) * tiling.across + x, lane]

    shape = (batch, strips, rounds, tiling.staged, tiling.pixels, tiling.across, lanes)
    patch = te.compute(shape, of_step, "patch")
    sizes = {"round": rounds, "step": tiling.staged, "channel": lanes}
    turn, step, channel = axes = [te.reduce_axis((0, n), name) for name, n in sizes.items()]

    def term(*at: Expr) -> Expr:
        image, panel, strip, _, block, pixel, y, x, lane = at
        nth = ((block * tiling.staged + step) * lanes + channel) * tiling.down + y
        factor = weights[image, panel, turn, nth, lane]
        return te.sum(patch[image, strip, turn, step, pixel, x, channel] * factor, axis=axes)

    in_group = (1, tiling.blocks, tiling.pixels, tiling.down, tiling.across, lanes)
    return te.compute((batch, panels, strips, *in_group), term, "sums")


def schedule_sums(
    dims: GemmShape, tiling: GemmTiling, sch: s_tir.Schedule, own: Sequence[LoopRV]
) -> None:
    """Schedule `own_sums`, given the loops of "sums" within a work-item."""
    *_, block, pixel, y, x, lane, turn, step, channel = own
    sch.reorder(y, x, turn, step, channel, block, pixel, lane)
    _, step = work_items.unroll_by(sch, step, tiling.unroll)
    work_items.flatten(sch, work_items.place(sch, "patch", step)[-3:])
    work_items.flatten(sch, [channel, block, pixel, lane])
    for name in ("pixels", "weights"):
        # With its scope set first, a stage covers the whole group even inside an item's loops.
        sch.set_scope(name, 0, "shared")
        sch.compute_at(name, turn, preserve_unit_loops=True)
        *_, vector, lane = sch.get_loops(name)
        _by_items(tiling, sch, [*sch.split(vector, [None, tiling.down, tiling.across]), lane])
        _by_items(tiling, sch, work_items.place(sch, f"fetched_{name}", turn))
    sch.decompose_reduction("sums", turn)
    if work_items.extent(sch, turn) > 1:
        # A round's two fetches go before the last round's arithmetic, and its two stores after.
        sch.annotate(turn, "software_pipeline_stage", [0, 0, 0, 0, 1])
        sch.annotate(turn, "software_pipeline_order", [0, 3, 1, 4, 2])


def _by_items(tiling: GemmTiling, sch: s_tir.Schedule, loops: Sequence[LoopRV]) -> None:
    *_, nth, y, x, lane = loops
    sch.reorder(y, x, nth)
    work_items.bind(sch, y, tiling.down, "y")
    work_items.bind(sch, x, tiling.across, "x")
    work_items.flatten(sch, [nth, lane])
