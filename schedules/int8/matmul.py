"""Products of two computed 8-bit tensors. Both are staged as words, less their zero points."""

from collections.abc import Iterator

from tvm import te, tirx

from tvm_ext.kernels.config import Config
from tvm_ext.schedules import vectors
from tvm_ext.schedules.cpu import written
from tvm_ext.schedules.cpu.loops import planned_work
from tvm_ext.schedules.cpu.tiles import ceil_div
from tvm_ext.schedules.dots import WORDS
from tvm_ext.schedules.instruction_sets import integer_unit
from tvm_ext.schedules.int8 import results, staging, tile
from tvm_ext.schedules.int8.staging import Tensors, start
from tvm_ext.schedules.microkernel import Tile
from tvm_ext.support.code import Code, Index, Ref
from tvm_ext.support.sizes import is_open, larger, typical
from tvm_ext.workloads.quantized_products import QMatmul

VERSION = 1


def _panels(code: Code, columns: int, width: int) -> Iterator[tuple[Index, int]]:
    """The first column of each, and how many of its columns count."""
    if not is_open(columns):
        with code.loop(ceil_div(columns, width)) as number:
            yield start(number, width, columns), min(width, columns)
        return
    with code.when(code.index(columns) >= width), code.loop(ceil_div(columns, width)) as number:
        yield start(number, width, columns), width
    yield from code.pieces(code.held(tirx.Select(code.index(columns) < width, columns, 0)), 4)


def compute(cfg: Config, layer: QMatmul, *inputs: te.Tensor) -> te.Tensor:
    """A task stages a band of rows, and then one panel of columns after another."""
    cpu, matmul, unit = cfg.hardware, layer.layer, integer_unit(cfg.hardware)
    dot, (batch, rows, columns) = next(it for it in unit.dots if it.types == WORDS), matmul.sizes

    def cost(it: Tile) -> float:
        count = ceil_div(rows, it.pixels) * ceil_div(columns, it.blocks * dot.lanes)
        return typical(count) * dot.step_cost(it)

    tiles = tile.candidates(dot, typical(rows), typical(columns))
    chosen = cfg.define_knob("tile", sorted(tiles, key=cost)[:8])
    steps, width = ceil_div(matmul.depth, dot.depth), chosen.blocks * dot.lanes
    steps = ceil_div(steps, dot.reach) * dot.reach if is_open(steps) else steps
    depth, size = steps * dot.depth, dot.lanes * dot.depth
    bands = larger(ceil_div(cpu.cores, typical(batch)), ceil_div(rows * depth, cpu.l2 // 8))
    tallest = larger(ceil_div(rows, bands), chosen.pixels)

    def write(code: Code, out: Ref, given: Tensors) -> None:
        def word(name: str, zero: str, at: Index) -> tirx.Expr:
            return given[name][at].astype("int16") - given[zero][0].astype("int16")

        writer = results.Writer(code, unit, [layer], [given], out)
        height, bands = code.held(tallest), code.held(ceil_div(rows, tallest))
        with written.spread(code, batch * bands, planned_work(matmul.flops) / 2 / size) as task:
            matrix, top = task // bands, start(task % bands, height, rows)
            band = code.local(tallest * depth, dtype="int16")
            panel = code.local(depth * width, dtype="int16")
            with code.loop(height) as row:
                # Open rows may be fewer than a tile's.
                real = written.clamped(top + row, rows, is_open(rows))
                for first, count in code.pieces(matmul.depth, 2 * unit.lanes):
                    with code.lanes(count) as lane:
                        at = matmul.left.at(matrix, real, first + lane)
                        band[row * depth + first + lane] = word("data", "zero", at)
                if is_open(depth):
                    with code.loop(depth - matmul.depth) as spare:
                        band[row * depth + matmul.depth + spare] = 0
                for term in () if is_open(depth) else range(matmul.depth, depth):
                    band[row * depth + term] = 0
            for left, kept in _panels(code, columns, width):
                with code.loop(steps) as step:
                    lines = [code.local(kept, dtype="int16") for _ in range(dot.depth)]
                    for offset, line in enumerate(lines):
                        term = tirx.min(step * dot.depth + offset, matmul.depth - 1)
                        with code.lanes(kept) as lane:
                            at = matmul.right.at(matrix, term, left + lane)
                            line[lane] = word("other", "other_zero", at)
                    whole = [vectors.widened(line.load(0, kept), width) for line in lines]
                    panel.store(step * width * dot.depth, vectors.interleaved(whole))
                with code.loop(ceil_div(height, chosen.pixels)) as at:
                    row = start(at, chosen.pixels, height)
                    sums = tile.Sums(code, dot, chosen, [results.zeros(dot.lanes)] * chosen.blocks)
                    places = [(row + pixel) * depth for pixel in range(chosen.pixels)]
                    sums.add(
                        band,
                        places,
                        steps,
                        lambda i, b: panel.load((i * chosen.blocks + b) * size, size),
                    )
                    scales = []
                    if "factors" in given:
                        scales = [vectors.splat(given["factors"][0], dot.lanes)] * chosen.blocks
                    with sums.each_pixel(rolled=True) as (pixel, totals):
                        line = matrix * rows + top + row + pixel
                        to = (
                            written.clamped(line, (matrix + 1) * rows, is_open(rows)) * columns
                            + left
                        )
                        writer.write(totals, scales, to, left, kept)

    return staging.kernel(layer, inputs, write)
