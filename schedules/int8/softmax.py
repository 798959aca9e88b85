"""Softmax of rows of bytes. The zero point cancels, and the largest byte is found as a byte."""

import functools
import math

from tvm import te, tirx

from tvm_ext.kernels.config import Config
from tvm_ext.schedules import vectors
from tvm_ext.schedules.cpu import written
from tvm_ext.schedules.cpu.loops import planned_work
from tvm_ext.schedules.instruction_sets import integer_unit
from tvm_ext.schedules.int8 import results, staging
from tvm_ext.schedules.int8.staging import Tensors, covering
from tvm_ext.support.code import Code, Ref
from tvm_ext.support.scalar import balanced_sum
from tvm_ext.support.sizes import capped, is_open
from tvm_ext.workloads.quantized import QSoftmax

VERSION = 1


def compute(cfg: Config, layer: QSoftmax, *inputs: te.Tensor) -> te.Tensor:
    unit, length = integer_unit(cfg.hardware), layer.shape[-1]
    rows, width = math.prod(layer.shape[:-1]), staging.floor_power(capped(unit.lanes, length))

    def write(code: Code, out: Ref, given: Tensors) -> None:
        data, factors = given["data"], given["factors"]
        with written.spread(code, rows, planned_work(rows * length) / width * 20) as row:
            most, sums = code.local(width, dtype=layer.dtype), code.local(width)
            known = data.load(row * length, 1 if is_open(length) else width)
            most.store(0, vectors.widened(known, width))
            for first, lanes in covering(code, length, width):
                most.store(0, tirx.Max(most.load(0, lanes), data.load(row * length + first, lanes)))
            largest = functools.reduce(tirx.Max, (most[lane] for lane in range(width)))
            largest = code.let(results.real(largest))
            values = code.local(length)
            sums.store(0, vectors.splat(written.ZERO, width))
            for first, count in code.pieces(length, width):
                with code.lanes(count) as lane:
                    x = (results.real(data[row * length + first + lane]) - largest) * factors[0]
                    values[first + lane] = x if layer.log else tirx.exp(x)
                    sums[lane] = sums[lane] + (tirx.exp(x) if layer.log else values[first + lane])
            total = balanced_sum([sums[lane] for lane in range(width)])
            total = code.let(tirx.log(total) if layer.log else factors[1] / total)
            for first, lanes in covering(code, length, 2 * unit.lanes):
                x = values.load(first, lanes)
                if layer.log:
                    x = (x - vectors.like(total, x)) * vectors.like(factors[1], x)
                steps = x if layer.log else x * vectors.like(total, x)
                result = results.to_bytes(code, unit, layer, steps, given["out_zero"])
                out.store(row * length + first, result)

    return staging.kernel(layer, inputs, write)
