"""Schedule primitives that `s_tir.Schedule` lacks. Each is a loop annotation that `lower` obeys."""

from collections.abc import Iterable

from tvm import s_tir, tirx
from tvm.s_tir.schedule import LoopRV

from tvm_ext.support.sizes import is_open

PEEL = "tvm_ext.peel"
VERSION = "tvm_ext.version"
SHARE = "tvm_ext.share"
SKIP = "tvm_ext.skip"
PREFETCH = "tvm_ext.prefetch"
PREFETCH_HERE = "tvm_ext.prefetch_here"
LOOK_AHEAD = "tvm_ext.look_ahead"
FETCH = "tvm_ext.fetch"
FETCH_HERE = "tvm_ext.fetch_here"
ASSEMBLE = "tvm_ext.assemble"

#: The pipelines that `assemble` knows.
OUT_OF_ORDER, LIKE_A53, LIKE_A55 = "out of order", "like A53", "like A55"
LINE_BYTES = 64
#: As the length of an axis of a stage that is placed within another: whatever that one reads.
#: It is only a mark, which lowering removes; it leaves TVM room to multiply it by a stride.
ENDLESS = 2**24 + 4099
#: Positions among a kernel's arguments.
INPUT, WEIGHTS = 0, 1


def peel(sch: s_tir.Schedule, loop: LoopRV, first: int = 0, last: int = 0) -> None:
    """Give the first and last iterations of a serial loop their own code.

    The bounds checks and clamps of a border or a tail then vanish from the loop that remains. In
    a peeled tail they become constants, so that the part of a tile past the end is never computed.
    With open sizes, each iteration chooses at run time between code with the checks and without.
    """
    if is_open((first, last)) or not isinstance(sch.get(loop).extent, tirx.IntImm):
        version(sch, loop)
    elif first or last:
        sch.annotate(loop, PEEL, f"{first} {last}")


def version(sch: s_tir.Schedule, loop: LoopRV) -> None:
    """Have each iteration test once whether it meets a border, and else run code without tests."""
    sch.annotate(loop, VERSION, 1)


def peel_tail(sch: s_tir.Schedule, loop: LoopRV, size: int, step: int) -> None:
    """`peel` the last iteration of a loop that takes `size` in steps, if it may be partial."""
    peel(sch, loop, last=size % step if is_open(size) else min(size % step, 1))


def share(sch: s_tir.Schedule, loops: Iterable[LoopRV]) -> None:
    """Fuse these loops of open length and run them in parallel, once all else is scheduled.

    TVM could not follow the divisions of the fused loop. Nor does it check that this is safe.
    """
    for loop in loops:
        sch.annotate(loop, SHARE, 1)


def skip_border(sch: s_tir.Schedule, loop: LoopRV) -> None:
    """Skip an iteration whose bounds checks fail throughout. It must then have no effect."""
    sch.annotate(loop, SKIP, 1)


def assemble(sch: s_tir.Schedule, pixel: LoopRV, pipeline: str) -> None:
    """Write the reduction around a tile's loop `pixel` in AArch64's assembly, for this `pipeline`.

    Pixels that a clamp makes repeat another are left out. Irregular loops stay as they are.
    """
    sch.annotate(pixel, ASSEMBLE, pipeline)


def prefetch(sch: s_tir.Schedule, argument: int, piece_loop: LoopRV, inner_loop: LoopRV) -> None:
    """While an iteration of `piece_loop` works on one piece of an argument, fetch the next.

    `argument` is its position. The requests are spread evenly over the iterations of `inner_loop`,
    so that memory is kept busy and arithmetic never waits. Pieces must be contiguous and adjacent.
    """
    sch.annotate(piece_loop, PREFETCH, argument)
    sch.annotate(inner_loop, PREFETCH_HERE, 1)


def fetch_input(sch: s_tir.Schedule, loop: LoopRV, spot: LoopRV, most: int) -> None:
    """While an iteration of `loop` is busy within `spot`, fetch the input of the next.

    That is the box which its first read covers. One of over `most` bytes is left alone.
    """
    sch.annotate(loop, FETCH, most)
    sch.annotate(spot, FETCH_HERE, 1)


def look_ahead(
    sch: s_tir.Schedule, argument: int, loop: LoopRV, starts: Iterable[int], length: int
) -> None:
    """In each iteration of `loop`, fetch `length` bytes of `argument` from each of `starts`.

    Those count bytes from the iteration's first read. It is for reads that hop among more planes
    than the hardware's prefetcher can follow. A loop that reads a copy instead is left alone.
    """
    offsets = (start + line for start in starts for line in range(0, length, LINE_BYTES))
    sch.annotate(loop, LOOK_AHEAD, " ".join(map(str, [argument, *offsets])))
