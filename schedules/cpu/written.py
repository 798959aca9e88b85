"""What the templates share that are written as loops, since TE cannot state their algorithms."""

import contextlib
from collections.abc import Callable, Iterator

from tvm import s_tir, tirx

from tvm_ext.kernels.config import Config
from tvm_ext.kernels.layouts import flat as flat
from tvm_ext.schedules.cpu import loops, tiles
from tvm_ext.schedules.microkernel import Microkernel, Tile
from tvm_ext.support.code import Code, Index, Ref
from tvm_ext.workloads import Workload

ZERO = tirx.const(0, "float32")


def schedule(cfg: Config, workload: Workload, sch: s_tir.Schedule) -> None:
    """Their loops already have their order."""


def spread(code: Code, count: int, work: float) -> contextlib.AbstractContextManager[tirx.Var]:
    """A loop that the cores share, if `work` vector operations repay that."""
    shared = work >= loops.MIN_PARALLEL_WORK and count != 1
    return code.loop(count, tirx.ForKind.PARALLEL if shared else tirx.ForKind.SERIAL)


@contextlib.contextmanager
def each_sum(code: Code, tile: Tile, lanes: int) -> Iterator[tuple[tirx.Var, tirx.Var, tirx.Var]]:
    """The pixel, the block and the lane of each of a tile's sums, which stay in registers."""
    with code.unrolled(tile.pixels) as pixel, code.unrolled(tile.blocks) as block:  # noqa: SIM117
        with code.lanes(lanes) as lane:
            yield pixel, block, lane


def multiply(
    code: Code,
    micro: Microkernel,
    tile: Tile,
    lanes: int,
    depth: Index,
    scalar: Callable[[Index, Index], tirx.Expr],
    vector: Callable[[Index, Index, Index], tirx.Expr],
    start: Callable[[Index, Index, Index], tirx.Expr] = lambda *_: ZERO,
) -> Ref:
    """The tile of start(pixel, block, lane) + sum(scalar(pixel, k) * vector(k, block, lane))."""
    sums = code.local(*tile, lanes)
    with each_sum(code, tile, lanes) as at:
        sums[at] = start(*at)
    steps = tiles.largest_divisor(depth, micro.unroll(tile)) if isinstance(depth, int) else 1
    with code.loop(depth // steps) as rolled, code.unrolled(steps) as step:
        term = rolled * steps + step
        with each_sum(code, tile, lanes) as (pixel, block, lane):
            product = scalar(pixel, term) * vector(term, block, lane)
            sums[pixel, block, lane] = sums[pixel, block, lane] + product
    return sums


def pixels_for(micro: Microkernel, blocks: int, pixels: int) -> int:
    """The height of the cheapest tile that is `blocks` wide, for a row of `pixels`."""
    fitting = [n for n in range(1, min(pixels, 16) + 1) if micro.fits(Tile(n, blocks))] or [1]
    return min(fitting, key=lambda n: tiles.row_cost(micro, Tile(n, blocks), pixels, blocks))


def clamped(at: Index, size: int, needed: bool = True) -> Index:
    """`at`, or the last position if it may lie beyond that."""
    return tirx.min(at, size - 1) if needed else at
