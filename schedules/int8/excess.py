"""Exact sums for any weights from an instruction that saturates the sum of two products.

Two products fit if their two pixels add up to at most `Dot.pair_bound`. After a relu nearly all
pairs do. From the few others, what exceeds half the bound moves to a second band. Each tile lists
the steps in which it has any, and takes those steps once more.
"""

import functools
import operator
from collections.abc import Callable, Sequence

from tvm import tirx

from tvm_ext.schedules import vectors
from tvm_ext.schedules.dots import Dot
from tvm_ext.schedules.int8.tile import Sums
from tvm_ext.schedules.vectors import bits_as, like
from tvm_ext.support.code import Code, Index, Ref
from tvm_ext.support.sizes import Size

#: Vector instructions to split and to scan one vector of a band.
COST = 12


class Excess:
    """Splits the first `size` bytes of `band` in place. A tile has `runs` runs of `steps` steps."""

    def __init__(
        self, code: Code, dot: Dot, band: Ref, size: Size, tiles: Size, runs: int, steps: int
    ) -> None:
        self._code, self._dot, self._runs, self._steps = code, dot, runs, steps
        self._band = code.local(size, dtype="uint8")
        self._counts = code.local(tiles, dtype="int32")
        self._lists = code.local(tiles * runs * steps, dtype="int32")
        for first, count in code.pieces(size, dot.lanes * dot.depth, last=dot.depth):
            x = code.let(band.load(first, count))
            pairs = code.let(bits_as(x, "uint16"))
            totals = (pairs & like(255, pairs)) + (pairs >> like(8, pairs))
            over = bits_as(x - tirx.Min(x, like(dot.pair_bound // 2, x)), "uint16")
            moved = tirx.Select(totals > like(dot.pair_bound, pairs), over, like(0, pairs))
            moved = code.let(bits_as(moved, "uint8"))
            self._band.store(first, moved)
            band.store(first, x - moved)

    def note(self, tile: Index, places: Sequence[Index], offset: Callable[[Index], Index]) -> None:
        """List the steps of a tile. `offset` leads from its pixels' places to a run."""
        code, depth = self._code, self._dot.depth
        self._counts[tile] = 0
        with code.loop(self._runs) as run:

            def any_within(step: Index, steps: int) -> tirx.Expr:
                starts = (each + offset(run) + step * depth for each in places)
                loads = (self._band.load(each, steps * depth) for each in starts)
                bits = bits_as(functools.reduce(operator.or_, loads), "int32")
                return (
                    vectors.intrinsic("vector.reduce.or", "int32", 1, bits) if steps > 1 else bits
                ) != 0

            for first, count in code.pieces(self._steps, self._dot.lanes):
                with (
                    code.when(any_within(first, count)),
                    code.loop(count) as at,
                    code.when(any_within(first + at, 1)),
                ):
                    place = tile * self._runs * self._steps + self._counts[tile]
                    self._lists[place] = run * self._steps + first + at
                    self._counts[tile] = self._counts[tile] + 1

    def add(
        self,
        sums: Sums,
        tile: Index,
        places: Sequence[Index],
        offset: Callable[[Index], Index],
        weights: Callable[[Index, int], tirx.Expr],
    ) -> None:
        """`weights` counts its steps through the runs."""
        code = self._code
        with code.loop(code.let(self._counts[tile])) as number:
            step = code.let(self._lists[tile * self._runs * self._steps + number])
            within = code.let(offset(step // self._steps) + step % self._steps * self._dot.depth)
            shifted = [each + within for each in places]
            sums.add_loaded(self._band, shifted, 0, 1, lambda _, block: weights(step, block))
