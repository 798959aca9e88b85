"""Resize of NHWC bytes. Each output row is made from one blend of input rows, kept as floats."""

import math

import numpy as np
from tvm import te, tirx

from tvm_ext.kernels.config import Config
from tvm_ext.ops import resize_taps
from tvm_ext.schedules import vectors
from tvm_ext.schedules.cpu import written
from tvm_ext.schedules.cpu.loops import planned_work
from tvm_ext.schedules.instruction_sets import integer_unit
from tvm_ext.schedules.int8 import results, staging
from tvm_ext.schedules.int8.staging import Tensors, covering
from tvm_ext.support.code import Code, Index, Ref
from tvm_ext.support.scalar import balanced_sum
from tvm_ext.support.sizes import typical
from tvm_ext.workloads.quantized import QResize

VERSION = 1

#: Each tap is an instruction of its own.
_MOST_TAPS = 16


def applies(layer: QResize) -> bool:
    resize = layer.layer
    if len(resize.shape) != 4 or not set(resize.axes) <= {2, 3}:
        return False
    is_plain = resize.coordinate_mode != "tf_crop_and_resize" and not resize.antialias
    if not is_plain and (resize.is_open(2) or resize.is_open(3)):
        return False
    taps = [typical(resize).taps(axis) for axis in (2, 3)]
    return not any(each.outside.any() or each.index.shape[1] > _MOST_TAPS for each in taps)


def tables(cfg: Config, layer: QResize) -> list[np.ndarray]:
    """The taps' indices for the rows and the columns, and then any weights; unless open."""
    taps = [layer.layer.taps(axis) for axis in (2, 3) if not layer.layer.is_open(axis)]
    return [each.index for each in taps] + [each.weight for each in taps if not layer.picks]


def compute(cfg: Config, layer: QResize, *inputs: te.Tensor) -> te.Tensor:
    unit, resize = integer_unit(cfg.hardware), layer.layer
    (batch, channels, height, width), (rows, columns) = resize.shape, resize.out_shape[2:]
    own = len(layer.inputs)
    known = iter(inputs[own:])
    made = {
        axis: resize_taps.tables(resize, axis, *map(tirx.convert, sides))
        for axis, sides in ((2, (height, rows)), (3, (width, columns)))
        if resize.is_open(axis)
    }
    tables = [
        made[axis][part] if axis in made else next(known)
        for part in range(1 if layer.picks else 2)
        for axis in (2, 3)
    ]
    counts = [int(each.shape[1]) for each in tables[:2]]
    work = planned_work(math.prod(resize.out_shape)) / unit.lanes

    def write(code: Code, out: Ref, given: Tensors) -> None:
        data, length = given["data"], width * channels

        def taps(axis: int, at: Index) -> list[tuple[Index, Index]]:
            places = [at * counts[axis] + tap for tap in range(counts[axis])]
            indices, weights = given[str(axis)], given[str(2 + axis)]
            return [(code.let(indices[each]), code.let(weights[each])) for each in places]

        with written.spread(code, batch * rows, work) as line:
            top, to = line // rows * height, line * columns * channels
            if layer.picks:
                origin = code.let((top + given["0"][line % rows]) * length)
                with code.loop(columns) as at:
                    for i, lanes in covering(code, channels, 4 * unit.lanes):
                        x = data.load(origin + given["1"][at] * channels + i, lanes)
                        out.store(to + at * channels + i, x)
                return
            blend, above = code.local(length), taps(0, line % rows)
            for first, lanes in covering(code, length, unit.lanes):
                terms = []
                for row, weight in above:
                    x = results.centred(
                        data.load((top + row) * length + first, lanes), given["zero"]
                    )
                    terms.append(x * vectors.like(weight * given["factors"][0], x))
                blend.store(first, balanced_sum(terms))
            with code.loop(columns) as at:
                beside = taps(1, at)
                for first, lanes in covering(code, channels, 4 * unit.lanes):
                    terms = []
                    for column, weight in beside:
                        x = blend.load(column * channels + first, lanes)
                        terms.append(x * vectors.like(weight, x))
                    x = results.to_bytes(code, unit, layer, balanced_sum(terms), given["out_zero"])
                    out.store(to + at * channels + first, x)

    return staging.kernel(layer, [*inputs[:own], *tables], write)
