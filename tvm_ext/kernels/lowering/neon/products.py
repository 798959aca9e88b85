"""A register tile's reduction as plain numbers, and the registers that it is given."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

VECTOR_BYTES, REGISTERS = 16, 32
#: What is known of the sums beforehand. A bias is adjacent vectors, the same for each pixel.
Start = Literal["zero", "bias"] | None
#: As the extent of the outermost loop: it is passed at run time, and is at least 1.
PASSED = 0


class Loop(NamedTuple):
    """A loop of the reduction, and the floats by which an iteration moves in each factor."""

    extent: int
    pixels: int
    weights: int

    def split(self, inner: int) -> tuple["Loop", "Loop"]:
        outer = Loop(self.extent // inner, self.pixels * inner, self.weights * inner)
        return outer, self._replace(extent=inner)


@dataclass(frozen=True)
class Reduction:
    """Each step multiplies a float for each of `pixels` by `blocks` adjacent vectors of weights."""

    #: Their offsets, in the first step.
    pixels: tuple[int, ...]
    blocks: int
    #: The outermost first.
    loops: tuple[Loop, ...]
    prefetch: bool = False
    start: Start = None
    #: Whether a pixel has a float for each lane instead, as in a depthwise convolution.
    is_lanewise: bool = False
    #: Pairs of a pixel and a step of the innermost loop that lie in the padding, and add nothing.
    padding: frozenset[tuple[int, int]] = frozenset()
    #: Eight if the floats are halves.
    lanes: int = 4

    @property
    def item_bytes(self) -> int:
        return VECTOR_BYTES // self.lanes

    @property
    def arrangement(self) -> str:
        return "4s" if self.lanes == 4 else "8h"

    @property
    def sums(self) -> int:
        return len(self.pixels) * self.blocks

    def sum_register(self, pixel: int, block: int) -> int:
        return REGISTERS - self.sums + pixel * self.blocks + block

    def reads(self, steps: int) -> dict[tuple[int, int], int]:
        """The offset for each pixel and each of the first steps, less the padding."""
        pairs = itertools.product(range(len(self.pixels)), range(steps))
        kept = (each for each in pairs if each not in self.padding)
        return {(at, step): self.pixels[at] + step * self.loops[-1].pixels for at, step in kept}


class Product(NamedTuple):
    """One `fmla`. Its last factor lies in the register `holder`."""

    pixel: int
    holder: int
    #: Given the register of its weights.
    text: Callable[[int], str]


@dataclass(frozen=True)
class Chunk:
    """The steps whose pixels are in registers at once: from v0 up, a vector from each of `starts`.

    So neighbouring taps share their loads, as the channels of a block do. Offsets count from the
    first float that is read.
    """

    reduction: Reduction
    starts: tuple[int, ...]
    #: The offset of each vector of weights, in the order of use, and what it takes part in.
    weights: dict[int, list[Product]]
    #: The loops around it, the outermost first.
    loops: tuple[Loop, ...]

    @property
    def spare(self) -> int:
        """The registers that are left for weights. They follow the pixels'."""
        return REGISTERS - self.reduction.sums - len(self.starts)

    @property
    def products(self) -> int:
        return sum(map(len, self.weights.values()))


def chunk_of(reduction: Reduction) -> Chunk | None:
    """The most steps of the innermost loop that leave two registers for weights."""
    extent = reduction.loops[-1].extent
    for steps in [extent] if reduction.padding else range(extent, 0, -1):
        if extent % steps == 0 and (chunk := _chunk(reduction, steps)) and chunk.spare >= 2:
            return chunk
    return None


def _chunk(reduction: Reduction, steps: int) -> Chunk | None:
    reads, (*outer, last) = reduction.reads(steps), reduction.loops
    offsets, lanes, whole = sorted(set(reads.values())), reduction.lanes, reduction.arrangement
    starts = offsets if reduction.is_lanewise else _cover(offsets, lanes)
    # Only the first sixteen registers can have a half indexed.
    if starts[0] < offsets[0] or (lanes == 8 and len(starts) > 16 and not reduction.is_lanewise):
        return None
    weights: dict[int, list[Product]] = {}
    for (pixel, step), offset in reads.items():
        holder = next(at for at, start in enumerate(starts) if 0 <= offset - start < lanes)
        part = whole if reduction.is_lanewise else f"{whole[1]}[{offset - starts[holder]}]"
        for block in range(reduction.blocks):
            sums = reduction.sum_register(pixel, block)
            text = f"fmla v{sums}.{whole}, v{{}}.{whole}, v{holder}.{part}"
            product = Product(pixel, holder, text.format)
            weights.setdefault(step * last.weights + block * lanes, []).append(product)
    loops = tuple(each for each in (*outer, last.split(steps)[0]) if each.extent != 1)
    weights = {offset - min(weights): weights[offset] for offset in sorted(weights)}
    return Chunk(reduction, tuple(each - starts[0] for each in starts), weights, loops)


def _cover(offsets: Sequence[int], lanes: int) -> list[int]:
    """The starts of the fewest vectors that hold these floats, and none beyond the last."""
    starts: list[int] = []
    for offset in offsets:
        if not starts or offset >= starts[-1] + lanes:
            starts.append(min(offset, offsets[-1] - lanes + 1))
    return starts
