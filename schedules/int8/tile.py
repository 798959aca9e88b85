"""The register tile of every integer product: some pixels by some blocks of output channels."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from tvm.tirx import Expr

from tvm_ext.schedules import vectors
from tvm_ext.schedules.dots import Dot
from tvm_ext.schedules.int8.staging import floor_power
from tvm_ext.schedules.microkernel import Tile
from tvm_ext.support.code import Code, Index, Ref

_MOST_PIXELS, _MOST_BLOCKS = 16, 8
#: Between two pixels' vectors one after the other and their 2 x 2 matrices, in either direction.
_MATRICES = (0, 1, 4, 5, 2, 3, 6, 7)


def candidates(dot: Dot, pixels: int, channels: int, spare: int = 0) -> list[Tile]:
    """The tiles that fit the layer, and the registers with `spare` more for each block."""
    return [
        Tile(height, blocks)
        for height in range(dot.pixels, min(pixels, _MOST_PIXELS) + 1, dot.pixels)
        for blocks in range(1, min(-(-channels // dot.lanes), _MOST_BLOCKS) + 1)
        if dot.fits(Tile(height + spare, blocks)) or height * blocks == 1
    ]


class Sums:
    """A tile's accumulators. Each is a buffer of its own, which LLVM makes a register."""

    def __init__(self, code: Code, dot: Dot, tile: Tile, start: Callable[[int, int], Expr]) -> None:
        self._code, self._dot, self._tile = code, dot, tile
        self._size = dot.pixels * dot.lanes
        self._sums = [
            [code.local(self._size, dtype="int32") for _ in range(tile.blocks)]
            for _ in range(0, tile.pixels, dot.pixels)
        ]
        for row, sums in enumerate(self._sums):
            for block, each in enumerate(sums):
                first = [start(row * dot.pixels + at, block) for at in range(dot.pixels)]
                each.store(0, first[0] if dot.pixels == 1 else vectors.shuffle(first, _MATRICES))

    def add(
        self,
        source: Ref,
        places: Sequence[Index],
        steps: int,
        weights: Callable[[Index, int], Expr],
    ) -> None:
        """Add `steps` steps. Each pixel's terms lie one after the other in `source`."""
        reach = self._dot.reach
        for first, count in self._code.pieces(steps, reach):
            while count:
                taken = floor_power(count)
                self._add_loaded(source, places, first, taken, weights)
                first, count = first + taken, count - taken

    def _add_loaded(
        self,
        source: Ref,
        places: Sequence[Index],
        first: Index,
        steps: int,
        weights: Callable[[Index, int], Expr],
    ) -> None:
        """The steps that one load of each pixel brings."""
        code, dot = self._code, self._dot
        # All the terms of a step are one element, so that a broadcast repeats them together.
        whole = f"int{dot.depth * (16 if source.dtype == 'int16' else 8)}"
        loads = [source.load(at + first * dot.depth, steps * dot.depth) for at in places]
        loads = [vectors.bits_as(each, whole) for each in loads]
        loads = list(map(code.let, loads)) if steps > 1 else loads

        def pixels(row: int, step: int) -> Expr:
            if dot.pixels == 2:
                spread = vectors.shuffle(loads[2 * row : 2 * row + 2], [step, steps + step])
            else:
                spread = vectors.splat(vectors.part(loads[row], step, 1), dot.lanes)
            return code.let(vectors.bits_as(spread, source.dtype))

        for begin in range(0, steps, dot.steps):
            together = range(begin, min(begin + dot.steps, steps))
            factors = [
                [code.let(weights(first + step, block)) for step in together]
                for block in range(self._tile.blocks)
            ]
            for row, sums in enumerate(self._sums):
                terms = [pixels(row, step) for step in together]
                for each, factor in zip(sums, factors, strict=True):
                    each.store(0, dot.add(each.load(0, self._size), terms, factor))

    def of(self, pixel: int) -> list[Expr]:
        """A pixel's sums, block by block."""
        row, at = divmod(pixel, self._dot.pixels)
        sums = [each.load(0, self._size) for each in self._sums[row]]
        if self._dot.pixels == 1:
            return sums
        return [vectors.shuffle([each], _MATRICES[4 * at : 4 * at + 4]) for each in sums]

    @contextlib.contextmanager
    def each_pixel(self, rolled: bool) -> Iterator[tuple[Index, list[Expr]]]:
        """A loop over the pixels and their sums. A `rolled` one takes them from memory."""
        (pixels, blocks), lanes, code = self._tile, self._dot.lanes, self._code
        done = [code.local(pixels * lanes, dtype="int32") for _ in range(blocks)]
        for pixel in range(pixels):
            for each, sums in zip(done, self.of(pixel), strict=True):
                each.store(pixel * lanes, sums)
        with code.loop(pixels) if rolled else code.unrolled(pixels) as number:
            yield number, [each.load(number * lanes, lanes) for each in done]
