"""Norms along adjacent values, or across the blocked channels of each pixel."""

import math
from collections.abc import Callable, Sequence

from tvm import te, tirx

from tvm_ext.kernels import epilogue
from tvm_ext.kernels.config import Config
from tvm_ext.schedules.cpu import loops, written
from tvm_ext.support import code as coding
from tvm_ext.support.code import Code, Index, Ref
from tvm_ext.support.scalar import balanced_sum
from tvm_ext.support.sizes import expressions, typical
from tvm_ext.workloads import Norm

VERSION = 1

#: A long row is summed in runs of this many steps, which bounds the rounding error.
_RUN = 64
#: Vector operations for each vector of a row.
_COST = 10


def compute(cfg: Config, norm: Norm, data: te.Tensor, *operands: te.Tensor) -> te.Tensor:
    """Rows across the cores; each is read from the cache for its second and third pass.

    Across channels it reads NCHWc and writes NHWC, so the dense layers that follow need no copy.
    """
    lanes, length = cfg.hardware.lanes, norm.shape[norm.axis]
    rows, pixels = math.prod(norm.shape) // length, math.prod(norm.shape[2:])
    # Several vectors hide the latency of the sums.
    vectors = cfg.define_knob("vectors", (1, 2, 4), 4 if typical(length) >= 16 * lanes else 1)

    def write(code: Code, *refs: Ref) -> None:
        parts, rest = refs[: len(norm.inputs)], refs[len(norm.inputs) :]
        with written.spread(code, rows, loops.planned_work(rows * length) / lanes * _COST) as row:

            def value(first: Index, lane: Index) -> tirx.Expr:
                """`first` begins a vector."""
                block = row // pixels * -(-length // lanes) + first // lanes
                at = (
                    (block * pixels + row % pixels) * lanes
                    if norm.channels
                    else row * length + first
                )
                return balanced_sum([part[at + lane] for part in parts])

            def means(*terms: Callable[[tirx.Expr], tirx.Expr]) -> list[tirx.Expr]:
                return _means(code, length, lanes, vectors, value, terms)

            rough, shift, factor = written.ZERO, written.ZERO, code.local(1)
            if norm.centred:
                # The deviations' own mean takes away the rounding error of a large first one.
                (rough,) = means(lambda x: x)
                shift, spread = means(lambda x: x - rough, lambda x: (x - rough) * (x - rough))
                spread = tirx.abs(spread - shift * shift)
            else:
                (spread,) = means(lambda x: x * x)
            factor[0] = tirx.const(1, "float32") / tirx.sqrt(spread + norm.epsilon)
            for first, count in code.pieces(length, lanes):
                with code.lanes(count) as lane:
                    normal = value(first, lane)
                    normal = (normal - rough - shift if norm.centred else normal) * factor[0]
                    at = row * length + first + lane
                    rest[-1][at] = epilogue.apply(
                        norm.epilogue, normal, rest[:-1], [at], first + lane
                    )

    inputs = list(map(written.flat, (data, *operands)))
    return coding.written("norm", write, inputs, [([rows * length], "float32")])


def _means(
    code: Code,
    length: int,
    lanes: int,
    vectors: int,
    value: Callable[[Index, Index], tirx.Expr],
    terms: Sequence[Callable[[tirx.Expr], tirx.Expr]],
) -> list[tirx.Expr]:
    """The mean of each of `terms` over a row, in one pass."""
    totals, means = code.local(len(terms), lanes), code.local(len(terms))
    with code.unrolled(len(terms)) as which, code.lanes(lanes) as lane:
        totals[which, lane] = 0
    for run, size in code.pieces(length, _RUN * vectors * lanes, 8 * lanes, lanes):
        sums = code.local(len(terms) * vectors, lanes)
        with code.unrolled(len(terms) * vectors) as which, code.lanes(lanes) as lane:
            sums[which, lane] = 0
        for step, count in code.pieces(size, vectors * lanes):
            for vector, start in enumerate(range(0, count, lanes)):
                with code.lanes(min(count - start, lanes)) as lane:
                    for number, term in enumerate(terms):
                        at = number * vectors + vector, lane
                        sums[at] = sums[at] + term(value(run + step + start, lane))
        with code.lanes(lanes) as lane:
            for number in range(len(terms)):
                own = [sums[number * vectors + vector, lane] for vector in range(vectors)]
                totals[number, lane] = totals[number, lane] + balanced_sum(own)
    for number in range(len(terms)):
        total = balanced_sum([totals[number, lane] for lane in range(lanes)])
        means[number] = total / expressions(length)
    return [means[number] for number in range(len(terms))]
