"""Products whose right side is computed at run time, and so is packed panel by panel."""

import math
from collections.abc import Callable, Sequence

from tvm import te, tirx

from tvm_ext.hardware.cpus import FLOAT_BYTES, Cpu
from tvm_ext.kernels import epilogue
from tvm_ext.kernels.config import Config
from tvm_ext.schedules.cpu import loops, tiles, written
from tvm_ext.schedules.cpu.tiles import ceil_div
from tvm_ext.schedules.cpu.written import clamped
from tvm_ext.schedules.instruction_sets import microkernel
from tvm_ext.schedules.microkernel import Tile
from tvm_ext.support import code as coding
from tvm_ext.support.code import Code, Index, Ref
from tvm_ext.support.scalar import balanced_sum
from tvm_ext.support.sizes import at_most, is_open, typical
from tvm_ext.workloads import Matmul

VERSION = 1

#: The rows that one task of dot products takes at once, to hide the latency of the sums.
_DOTS = 8


def _store(matmul: Matmul, operands: Sequence[Ref], out: Ref, at: Index, total: tirx.Expr) -> None:
    out[at] = epilogue.apply(matmul.epilogue, total * matmul.scale, operands, [at], 0)


def compute_tiles(cfg: Config, matmul: Matmul, *inputs: te.Tensor) -> te.Tensor:
    """A task packs as many panels as its L2 holds, and runs its share of the rows over them."""
    cpu, micro, (batch, rows, columns) = cfg.hardware, microkernel(cfg.hardware), matmul.sizes
    lanes, depth = cpu.lanes, matmul.depth
    choices = tiles.candidates(micro, *typical((rows, ceil_div(columns, lanes))))
    tile = Tile(*cfg.define_knob("tile", choices))
    width = tile.blocks * lanes
    panels = ceil_div(columns, width)
    # Each core needs a task, and it is cheaper to give it panels than rows, which pack them again.
    room = cpu.l2 / 2 / (typical(depth) * width * FLOAT_BYTES)
    most = min(room, typical(batch * panels) / cpu.cores)
    per_task = 1 if is_open(panels) else tiles.largest_divisor(panels, most)
    groups, row_tiles = panels // per_task, ceil_div(rows, tile.pixels)
    bands = min(ceil_div(cpu.cores, typical(batch * groups)), typical(row_tiles))
    per_band = ceil_div(row_tiles, bands)
    # Packing would not pay for a single tile of rows.
    in_place = row_tiles == 1 and matmul.right.column == 1 and columns % width == 0

    def write(code: Code, left: Ref, right: Ref, *rest: Ref) -> None:
        with written.spread(
            code, batch * groups * bands, loops.planned_work(matmul.flops) / 2 / lanes
        ) as task:
            matrix, band = task // (groups * bands), task % bands
            start = task // bands % groups * per_task * width

            def given(panel: Index, term: Index, at: Index) -> tirx.Expr:
                column = clamped(start + panel * width + at, columns, columns % width != 0)
                return right[matmul.right.at(matrix, term, column)]

            if not in_place:
                packed = code.local(per_task, depth, width)
                with code.loop(per_task) as panel, code.loop(depth) as term:  # noqa: SIM117
                    with code.lanes(width) as at:
                        packed[panel, term, at] = given(panel, term, at)
            factor = given if in_place else packed
            count = tirx.min(row_tiles - band * per_band, per_band)
            with code.loop(count) as number, code.loop(per_task) as panel:

                def row(pixel: Index) -> Index:
                    at = (band * per_band + number) * tile.pixels + pixel
                    return clamped(at, rows, rows % tile.pixels != 0)

                sums = written.multiply(
                    *(code, micro, tile, lanes, depth),
                    scalar=lambda pixel, term: left[matmul.left.at(matrix, row(pixel), term)],
                    vector=lambda term, block, lane: factor(panel, term, block * lanes + lane),
                )
                done, first = code.local(tile.pixels, width), start + panel * width
                with written.each_sum(code, tile, lanes) as (pixel, block, lane):
                    done[pixel, block * lanes + lane] = sums[pixel, block, lane]
                whole = first + width <= columns
                for taken, length in ((whole, width), (tirx.Not(whole), columns % width)):
                    if length == 0 or at_most(columns + 1, length):
                        continue
                    with (
                        code.when(taken),
                        code.loop(tile.pixels) as pixel,
                        (code.loop if is_open(length) else code.lanes)(length) as at,
                    ):
                        place = (matrix * rows + row(pixel)) * columns + first + at
                        _store(matmul, rest[:-1], rest[-1], place, done[pixel, at])

    return _kernel(matmul, write, inputs)


def suits_dots(cpu: Cpu, matmul: Matmul) -> bool:
    """Whether both sides are contiguous along a depth that fills a vector."""
    is_long = not is_open(matmul.depth) and matmul.depth >= cpu.lanes
    return is_long and matmul.left.column == matmul.right.row == 1


def compute_dots(cfg: Config, matmul: Matmul, *inputs: te.Tensor) -> te.Tensor:
    """The matrix-vector form: the lanes run along the depth, and nothing is packed."""
    lanes, (batch, rows, columns) = cfg.hardware.lanes, matmul.sizes
    is_tall = typical(rows) > typical(columns)
    long, short = (rows, columns) if is_tall else (columns, rows)
    dots = cfg.define_knob("dots", (2, 4, _DOTS), _DOTS)
    groups = ceil_div(long, dots)

    def write(code: Code, left: Ref, right: Ref, *rest: Ref) -> None:
        work = loops.planned_work(matmul.flops) / 2 / lanes * tiles.FAR_COST / typical(short)
        with written.spread(code, batch * groups, work) as task, code.loop(short) as other:
            matrix, sums = task // groups, code.local(dots, lanes)

            def place(dot: Index) -> tuple[Index, Index]:
                own = clamped(task % groups * dots + dot, long, long % dots != 0)
                return (own, other) if is_tall else (other, own)

            with code.unrolled(dots) as dot, code.lanes(lanes) as lane:
                sums[dot, lane] = 0
            for first, count in code.pieces(matmul.depth, lanes):
                with code.unrolled(dots) as dot, code.lanes(count) as lane:
                    (row, column), term = place(dot), first + lane
                    factor = left[matmul.left.at(matrix, row, term)]
                    product = factor * right[matmul.right.at(matrix, term, column)]
                    sums[dot, lane] = sums[dot, lane] + product
            totals = code.local(dots)
            with code.unrolled(dots) as dot:
                totals[dot] = balanced_sum([sums[dot, lane] for lane in range(lanes)])
            with code.loop(dots) as dot:
                row, column = place(dot)
                at = (matrix * rows + row) * columns + column
                _store(matmul, rest[:-1], rest[-1], at, totals[dot])

    return _kernel(matmul, write, inputs)


def _kernel(matmul: Matmul, write: Callable[..., None], inputs: Sequence[te.Tensor]) -> te.Tensor:
    result = [math.prod(matmul.shape)], "float32"
    return coding.written("matmul", write, list(map(written.flat, inputs)), [result])
