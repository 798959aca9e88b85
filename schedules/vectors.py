"""Explicit vectors in TIR, for instructions whose operands differ in their numbers of lanes."""

import functools
from collections.abc import Callable, Iterable, Sequence

from tvm import tirx
from tvm.tirx import Expr


def count(vector: Expr) -> int:
    return int(vector.ty.dtype.lanes)


def element(vector: Expr) -> str:
    return str(vector.ty.dtype).partition("x")[0]


def typed(dtype: str, lanes: int) -> str:
    return f"{dtype}x{lanes}" if lanes > 1 else dtype


def cast(vector: Expr, dtype: str) -> Expr:
    return vector if element(vector) == dtype else tirx.Cast(typed(dtype, count(vector)), vector)


def bits_as(vector: Expr, dtype: str) -> Expr:
    """The same bits, as however many integers of `dtype` they make."""
    if element(vector) == dtype:
        return vector
    bits = count(vector) * vector.ty.dtype.bits
    return tirx.reinterpret(typed(dtype, bits // int(dtype.partition("int")[2])), vector)


def splat(value: Expr, lanes: int) -> Expr:
    return tirx.Broadcast(value, lanes) if lanes > 1 else value


def like(value: "Expr | float", vector: Expr) -> Expr:
    """A scalar in every lane, with the type of `vector`."""
    dtype = element(vector)
    scalar = tirx.const(value, dtype) if isinstance(value, int | float) else cast(value, dtype)
    return splat(scalar, count(vector))


def clamp(vector: Expr, low: float, high: float) -> Expr:
    return tirx.Min(tirx.Max(vector, like(low, vector)), like(high, vector))


@functools.cache
def _position(at: int) -> Expr:
    return tirx.const(at, "int32")


def shuffle(vectors: Sequence[Expr], positions: Iterable[int]) -> Expr:
    """Some of the elements of `vectors`, which are counted through."""
    wanted = list(positions)
    if len(vectors) == 1 and wanted == list(range(count(vectors[0]))):
        return vectors[0]
    # TVM refuses to make more elements than it is given.
    copies = -(-len(wanted) // sum(map(count, vectors)))
    return tirx.Shuffle(list(vectors) * copies, list(map(_position, wanted)))


def part(vector: Expr, first: int, lanes: int) -> Expr:
    return shuffle([vector], range(first, first + lanes))


def parts(vector: Expr, lanes: int) -> list[Expr]:
    return [part(vector, first, lanes) for first in range(0, count(vector), lanes)]


def joined(vectors: Sequence[Expr]) -> Expr:
    return shuffle(vectors, range(sum(map(count, vectors))))


def interleaved(vectors: Sequence[Expr]) -> Expr:
    """The first element of each, then the second, and so on."""
    lanes = count(vectors[0])
    return shuffle(
        vectors, (at * lanes + lane for lane in range(lanes) for at in range(len(vectors)))
    )


def widened(vector: Expr, lanes: int) -> Expr:
    """`vector`, with its last element repeated to fill `lanes`."""
    last = count(vector) - 1
    return (
        shuffle([vector], (min(at, last) for at in range(lanes))) if last else splat(vector, lanes)
    )


def by_parts(function: Callable[[Expr], Expr], vector: Expr, lanes: int) -> Expr:
    """`function`, which takes exactly `lanes` elements, of any number of them."""
    total = count(vector)
    filled = parts(widened(vector, total + -total % lanes), lanes)
    return shuffle(list(map(function, filled)), range(total))


def intrinsic(name: str, dtype: str, lanes: int, *arguments: Expr) -> Expr:
    """A call of LLVM's intrinsic `name`."""
    return tirx.call_llvm_pure_intrin(typed(dtype, lanes), f"llvm.{name}", *arguments)
