"""The register tile of every integer product: some pixels by some blocks of output channels."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from tvm import tirx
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
        if dot.fits(Tile(height + spare, blocks)) or (height, blocks) == (dot.pixels, 1)
    ]


def _hidden(number: int) -> Expr:
    """`number`, in a form that LLVM cannot see through."""
    fenced = vectors.intrinsic("arithmetic.fence", "float32", 1, tirx.const(number, "float32"))
    return fenced.astype("int32")


class _Accumulator:
    """A buffer for each of its registers. Within a longer vector, LLVM would copy them about."""

    def __init__(self, code: Code, dot: Dot, first: Expr) -> None:
        self._code, self._lanes = code, dot.pixels * dot.lanes // dot.registers
        self._parts = [code.local(self._lanes, dtype="int32") for _ in range(dot.registers)]
        self.set(first if dot.pixels == 1 else vectors.shuffle([first] * 2, _MATRICES))

    def get(self) -> Expr:
        return vectors.joined([each.load(0, self._lanes) for each in self._parts])

    def set(self, sums: Expr) -> None:
        halves = vectors.parts(self._code.let(sums), self._lanes)
        for each, half in zip(self._parts, halves, strict=True):
            each.store(0, half)


class Sums:
    """A tile's accumulators."""

    def __init__(self, code: Code, dot: Dot, tile: Tile, starts: Sequence[Expr]) -> None:
        """Every pixel's sums begin at `starts`, which has a vector for each block."""
        self._code, self._dot, self._tile = code, dot, tile
        rows = range(0, tile.pixels, dot.pixels)
        self._sums = [[_Accumulator(code, dot, first) for first in starts] for _ in rows]

    def add(
        self,
        source: Ref,
        places: Sequence[Index],
        steps: int,
        weights: Callable[[Index, int], Expr],
    ) -> None:
        """Add `steps` steps. Each pixel's terms lie one after the other in `source`.

        An open number of them must be a multiple of the microkernel's reach.
        """
        reach = self._dot.reach
        if steps >= reach:
            with self.loop(steps // reach) as number:
                self.add_loaded(source, places, number * reach, reach, weights)
        first = steps - steps % reach
        while first < steps:
            taken = floor_power(steps - first)
            self.add_loaded(source, places, first, taken, weights)
            first += taken

    @contextlib.contextmanager
    def loop(self, count: int) -> Iterator[tirx.Var]:
        """A loop of the reduction. LLVM would unroll it and then spill, unless it cannot count."""
        code, counter = self._code, self._code.local(1, dtype="int32")
        end = code.let(_hidden(count)) if isinstance(count, int) else code.held(count)
        step = code.let(_hidden(1))
        counter[0] = 0
        # TVM marks its other loops as hot, which would give them the first claim on registers.
        hot = tirx.const(True, "bool"), tirx.const(1 - 2**-24, "float64")
        more = vectors.intrinsic(
            "expect.with.probability", "bool", 1, counter[0] < tirx.max(end, 1), *hot
        )
        with code.repeating(more):
            yield code.let(counter[0])
            counter[0] = counter[0] + step

    def add_loaded(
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
                    each.set(dot.add(each.get(), terms, factor))

    def of(self, pixel: int) -> list[Expr]:
        """A pixel's sums, block by block."""
        row, at = divmod(pixel, self._dot.pixels)
        sums = [each.get() for each in self._sums[row]]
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
