"""From sums or floats to what a layer stores: requantizing, and what is fused after it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np
from tvm import te, tirx
from tvm.tirx import Expr

from tvm_ext.kernels import epilogue
from tvm_ext.kernels.config import Config
from tvm_ext.schedules import vectors
from tvm_ext.schedules.cpu import written
from tvm_ext.schedules.dots import IntegerUnit
from tvm_ext.schedules.instruction_sets import integer_unit
from tvm_ext.schedules.int8 import staging
from tvm_ext.schedules.int8.staging import Tensors, floor_power
from tvm_ext.schedules.vectors import cast, like
from tvm_ext.support.code import Code, Index, Ref
from tvm_ext.workloads import Workload, operands
from tvm_ext.workloads.quantized import BYTES, QBinary, Requantized, bounds
from tvm_ext.workloads.quantized_products import Product

#: Vector instructions to requantize one vector of sums.
COST = 6


def to_bytes(code: Code, unit: IntegerUnit, layer: Requantized, steps: Expr, zero: Ref) -> Expr:
    """Each narrowing saturates, which is one instruction with x86's packs and NEON's `sqxtn`."""
    whole = vectors.by_parts(unit.nearest, code.let(steps), unit.lanes)
    if unit.lanes == 1:
        words = whole + like(zero[0], whole)
    else:
        words = cast(vectors.clamp(whole, *bounds("int16")), "int16")
        words = vectors.intrinsic(
            "sadd.sat", "int16", vectors.count(words), words, like(zero[0], words)
        )
    return cast(vectors.clamp(words, *(layer.limits or bounds(layer.out_dtype))), layer.out_dtype)


def real(x: Expr) -> Expr:
    return cast(x if vectors.element(x) == "float32" else cast(x, "int32"), "float32")


def centred(x: Expr, zero: Ref) -> Expr:
    return real(x) - like(real(zero[0]), real(x))


def combined(
    code: Code,
    unit: IntegerUnit,
    binary: QBinary,
    given: Tensors,
    x: Expr,
    load: Callable[[Ref], Expr],
) -> Expr:
    """The result of `binary` for a vector. `load` gives what goes with it in another tensor."""
    factors, x, other = given["factors"], real(x), real(load(given["other"]))
    if binary.kind == "add":
        shift = real(given["zero"][0]) * factors[0] + real(given["other_zero"][0]) * factors[1]
        steps = x * like(factors[0], x) + (other * like(factors[1], x) + like(-shift, x))
    else:
        steps = centred(x, given["zero"]) * centred(other, given["other_zero"])
        steps = steps * like(factors[0], x)
        steps = steps + load(given["shift"]) if "shift" in given else steps
    return to_bytes(code, unit, binary, steps, given["out_zero"])


@dataclass(frozen=True)
class Writer:
    """Finishes the sums of `links[0]`, and applies the sum or product that may follow it."""

    code: Code
    unit: IntegerUnit
    links: Sequence[Workload]
    tensors: Sequence[Tensors]
    out: Ref
    #: Whether the code is part of a task already, and so for one core.
    is_in_task: bool = False

    def spread(self, count: int, work: float) -> AbstractContextManager[tirx.Var]:
        return written.spread(self.code, count, 0 if self.is_in_task else work)

    @property
    def is_long(self) -> bool:
        """Whether its code is worth a loop, in place of a copy for each pixel."""
        return len(self.links) > 1 or bool(operands.steps(self.links[0])) or self.unit.lanes == 1

    def write(
        self, sums: Sequence[Expr], scales: Sequence[Expr], at: Index, channel: Index, kept: int
    ) -> None:
        """Store the first `kept` of some vectors of adjacent channels, from the place `at` on."""
        lanes, done = vectors.count(sums[0]), 0
        while done * lanes < kept:
            # Four vectors of sums narrow to one of bytes.
            most = min(len(sums) - done, max(4 * self.unit.lanes // lanes, 1))
            taken, first = slice(done, done + floor_power(most)), done * lanes
            group = vectors.joined(sums[taken])
            if scales:
                group = real(group) * vectors.joined(scales[taken])
            count = min(vectors.count(group), kept - first)
            self._store(group, at + first, channel + first, count)
            done = taken.stop

    def _store(self, values: Expr, at: Index, channel: Index, count: int) -> None:
        (layer, *followers), code = self.links, self.code
        assert isinstance(layer, Requantized)
        if layer.out_dtype in BYTES:
            values = to_bytes(code, self.unit, layer, values, self.tensors[0]["out_zero"])
        values = vectors.part(values, 0, count)
        for binary, given in zip(followers, self.tensors[1:], strict=True):
            assert isinstance(binary, QBinary)
            values = combined(code, self.unit, binary, given, values, lambda it: it.load(at, count))
        if not (steps := operands.steps(layer)):
            self.out.store(at, values)
            return
        floats = code.local(count)
        floats.store(0, values)
        others = staging.numbered(self.tensors[0])
        with code.lanes(count) as lane:
            place = at + lane
            self.out[place] = epilogue.apply(steps, floats[lane], others, [place], channel + lane)


def product_of(workload: Workload) -> Product:
    """The workload itself, or the first link of a chain."""
    product = operands.links(workload)[0]
    assert isinstance(product, Product)
    return product


def product_kernel(
    cfg: Config,
    workload: Workload,
    inputs: Sequence[te.Tensor],
    write: Callable[[Config, Product, Writer], None],
) -> te.Tensor:
    def with_writer(code: Code, out: Ref, *tensors: Tensors) -> None:
        writer = Writer(code, integer_unit(cfg.hardware), operands.links(workload), tensors, out)
        write(cfg, product_of(workload), writer)

    return staging.kernel(workload, inputs, with_writer)


def wrapped(sums: np.ndarray) -> np.ndarray:
    """As int32. Only the finished sum has to fit, so a part of it may wrap."""
    return sums.astype("int64").astype("int32")


def zeros(lanes: int) -> Expr:
    return vectors.splat(tirx.const(0, "int32"), lanes)
