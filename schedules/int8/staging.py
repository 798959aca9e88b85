"""Moves bytes into a task's scratch memory, in the type that a microkernel multiplies."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tvm import te, tirx
from tvm.tirx import Expr

from tvm_ext import workloads
from tvm_ext.schedules import vectors
from tvm_ext.schedules.cpu import written
from tvm_ext.schedules.cpu.tiles import ceil_div
from tvm_ext.schedules.dots import IntegerUnit
from tvm_ext.support import code as coding
from tvm_ext.support.code import Code, Index, Ref
from tvm_ext.support.sizes import Open, Size, least
from tvm_ext.workloads import Workload, operands

#: One layer's tensors, flat, by the names of its operands.
Tensors = dict[str, Ref]


def kernel(
    workload: Workload, inputs: Sequence[te.Tensor], write: Callable[..., None]
) -> te.Tensor:
    """`write(code, out, *links)` gets the tensors of each link. Any others are numbered."""
    (result,) = workloads.results(workload)

    def by_name(code: Code, *refs: Ref) -> None:
        given, links = iter(refs[:-1]), list[Tensors]()
        for link in operands.links(workload):
            links.append({each.name: next(given) for each in link.inputs[bool(links) :]})
        links[-1] |= {str(number): ref for number, ref in enumerate(given)}
        write(code, refs[-1], *links)

    flat = list(map(_flat, inputs))
    return coding.written(workload.op, by_name, flat, [([math.prod(result.shape)], result.dtype)])


def _flat(tensor: te.Tensor) -> te.Tensor:
    if isinstance(tensor.op, te.PlaceholderOp):
        return written.flat(tensor)
    rows, columns = tensor.shape  # A table that an earlier stage makes.
    return te.compute([rows * columns], lambda at: tensor[at // columns, at % columns], "table")


def numbered(tensors: Tensors) -> list[Ref]:
    """The operands of an epilogue's steps."""
    return [ref for name, ref in tensors.items() if name.isdigit()]


def floor_power(number: int) -> int:
    return 1 << (number.bit_length() - 1)


def start(number: Index, step: Index, size: Index) -> Index:
    """Where a piece begins. The last moves back to end with the whole, so none has a tail.

    An open `size` may be less than `step`. The one piece then reaches past it.
    """
    if not isinstance(size, int) or not isinstance(step, int):
        return tirx.max(tirx.min(number * step, size - step), 0)
    if size <= step:
        return 0
    return tirx.min(number * step, size - step) if size % step != 0 else number * step


def evenly(size: Size, total: Size, most: int, multiple: int) -> tuple[Size, Size]:
    """The count and the length of equal pieces of `size`, each with at most `most` of `total`.

    Where `size` allows, the count is a multiple of `multiple`, so that the cores end together.
    """
    length = ceil_div(size, multiple * ceil_div(total, multiple * most))
    return ceil_div(size, length), length


def covering(code: Code, length: Index, width: int) -> Iterator[tuple[Index, int]]:
    """Loops over vectors of at most `width` lanes, of which the last two may overlap."""

    def vectors_of(lanes: int) -> Iterator[tuple[Index, int]]:
        with code.loop(ceil_div(length, lanes)) as number:
            yield start(number, lanes, length), lanes

    shortest = least(length) if isinstance(length, int | Open) else 0
    width = floor_power(width)
    if isinstance(length, int) or shortest >= width:
        yield from vectors_of(floor_power(min(width, shortest))) if shortest > 0 else ()
        return
    length = code.held(length)
    with code.when(length >= width):
        yield from vectors_of(width)
    with code.when(length < width):
        yield from vectors_of(floor_power(max(shortest, 1)))


@dataclass(frozen=True)
class Conversion:
    """From the bytes of a tensor to `dtype`, in which each is larger by `shift`."""

    dtype: str
    shift: int = 0

    @classmethod
    def between(cls, source: str, dtype: str) -> "Conversion":
        shifts = {("uint8", "int8"): -128, ("int8", "uint8"): 128}
        return cls(dtype, shifts.get((source, dtype), 0))

    def __call__(self, x: Expr) -> Expr:
        if not self.shift:
            return vectors.cast(x, self.dtype)
        flipped = vectors.bits_as(x, "uint8")
        flipped = flipped ^ vectors.like(128, flipped)
        signed = vectors.bits_as(flipped, "int8" if self.shift < 0 else "uint8")
        return vectors.cast(signed, self.dtype)


@dataclass(frozen=True)
class Stager:
    """Fills `dest` from `source`, or with its zero point."""

    code: Code
    dest: Ref
    source: Ref
    zero: Expr
    convert: Conversion
    unit: IntegerUnit

    @property
    def width(self) -> int:
        return self.unit.lanes * (2 if self.dest.dtype == "int16" else 4)

    def copy(self, to: Index, origin: Index, length: Index) -> None:
        for first, lanes in covering(self.code, length, self.width):
            self.dest.store(to + first, self.convert(self.source.load(origin + first, lanes)))

    def fill(self, to: Index, length: Index) -> None:
        for first, lanes in covering(self.code, length, self.width):
            self.dest.store(to + first, vectors.splat(self.convert(self.zero), lanes))

    @contextlib.contextmanager
    def unless_padding(self, inside: Expr, to: Index, length: Index) -> Iterator[None]:
        """The block copies a stretch that lies `inside`. Any other is filled."""
        with self.code.when(inside):
            yield
        with self.code.when(tirx.Not(inside)):
            self.fill(to, length)
