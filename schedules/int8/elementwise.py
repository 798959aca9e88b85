"""Rescaling, sums, products, tables and concatenation of 8-bit tensors, as they lie in memory."""

import itertools
import math
from collections.abc import Iterator

from tvm import te, tirx
from tvm.tirx import Expr

from tvm_ext.kernels.config import Config
from tvm_ext.schedules import vectors
from tvm_ext.schedules.cpu import written
from tvm_ext.schedules.cpu.loops import planned_work
from tvm_ext.schedules.cpu.tiles import ceil_div
from tvm_ext.schedules.instruction_sets import integer_unit
from tvm_ext.schedules.int8 import results, staging
from tvm_ext.schedules.int8.staging import Tensors, covering, start
from tvm_ext.support.code import Code, Index, Ref
from tvm_ext.support.sizes import is_open, smaller, whole
from tvm_ext.workloads.quantized import QBinary, QConcat, QRescale, QTable

VERSION = 1

#: The most elements in one task.
_STRETCH = 4096


def each_vector(
    code: Code, rows: int, length: int, width: int, cost: float
) -> Iterator[tuple[Index, Index, int]]:
    """The row, the start and the lanes of vectors that take `cost` instructions each."""
    if is_open(length):
        stretch = smaller(length, _STRETCH)
    else:
        stretch = min(ceil_div(length, ceil_div(length, _STRETCH) * width) * width, length)
    count = code.held(ceil_div(length, _STRETCH if is_open(length) else stretch))
    with written.spread(code, rows * count, planned_work(rows * length) / width * cost / 4) as task:
        if is_open(length):
            # The last stretch is what remains, but at least a vector.
            origin = task % count * _STRETCH
            stretch = tirx.min(tirx.max(length - origin, width), stretch)
            origin = code.held(tirx.min(origin, length - stretch))
        else:
            origin = start(task % count, stretch, length)
        for first, lanes in covering(code, stretch, width):
            yield task // count, origin + first, lanes


def compute_rescale(cfg: Config, layer: QRescale, *inputs: te.Tensor) -> te.Tensor:
    unit = integer_unit(cfg.hardware)

    def write(code: Code, out: Ref, given: Tensors) -> None:
        for _, at, lanes in each_vector(code, 1, math.prod(layer.shape), 4 * unit.lanes, 30):
            x = results.centred(given["data"].load(at, lanes), given["zero"])
            steps = x * vectors.like(given["factors"][0], x)
            out.store(at, results.to_bytes(code, unit, layer, steps, given["out_zero"]))

    return staging.kernel(layer, inputs, write)


def compute_binary(cfg: Config, layer: QBinary, *inputs: te.Tensor) -> te.Tensor:
    """Adjacent axes merge if the other tensor broadcasts along both, or along neither."""
    unit = integer_unit(cfg.hardware)
    pairs = zip(map(whole, inputs[0].shape), map(whole, inputs[1].shape), strict=True)
    kept = [(size, own != 1) for size, own in pairs if size != 1] or [(1, True)]
    *outer, (length, is_vector) = (
        (math.prod(size for size, _ in axes), varies)
        for varies, axes in itertools.groupby(kept, key=lambda axis: axis[1])
    )

    def write(code: Code, out: Ref, given: Tensors) -> None:
        rows = math.prod(size for size, _ in outer)
        for row, first, lanes in each_vector(code, rows, length, 4 * unit.lanes, 40):
            place, stride, rest = (first, length, row) if is_vector else (0, 1, row)
            for size, varies in reversed(outer):
                if varies:
                    place, stride = place + rest % size * stride, stride * size
                rest = rest // size

            def load(other: Ref, place: Index = place, lanes: int = lanes) -> Expr:
                return other.load(place, lanes) if is_vector else vectors.splat(other[place], lanes)

            x = given["data"].load(row * length + first, lanes)
            out.store(row * length + first, results.combined(code, unit, layer, given, x, load))

    return staging.kernel(layer, inputs, write)


def compute_table(cfg: Config, layer: QTable, *inputs: te.Tensor) -> te.Tensor:
    look_up, size = integer_unit(cfg.hardware).look_up, math.prod(layer.shape)

    def write(code: Code, out: Ref, given: Tensors) -> None:
        data, table = given["data"], given["table"]
        for _, first, lanes in each_vector(code, 1, size, 16, 40):
            if look_up and lanes == 16:
                entries = code.let(vectors.bits_as(table.load(0, 256), "uint8"))
                x = code.let(vectors.bits_as(data.load(first, lanes), "uint8"))
                out.store(first, vectors.bits_as(look_up(entries, x), out.dtype))
            else:
                with code.unrolled(lanes) as at:
                    out[first + at] = table[vectors.bits_as(data[first + at], "uint8")]

    return staging.kernel(layer, inputs, write)


def compute_concat(cfg: Config, layer: QConcat, *inputs: te.Tensor) -> te.Tensor:
    axis = (0, 3, 1, 2)[layer.axis] if layer.is_image else layer.axis
    lengths = [math.prod(map(whole, each.shape[axis:])) for each in inputs]
    rows, total = math.prod(map(whole, inputs[0].shape[:axis])), sum(lengths)

    def write(code: Code, out: Ref, given: Tensors) -> None:
        width = cfg.hardware.vector_bytes
        with written.spread(code, rows, planned_work(rows * total) / width) as row:
            firsts = itertools.accumulate(lengths, initial=0)
            for part, first, length in zip(given.values(), firsts, lengths, strict=False):
                for at, lanes in covering(code, length, width):
                    out.store(row * total + first + at, part.load(row * length + at, lanes))

    return staging.kernel(layer, inputs, write)
