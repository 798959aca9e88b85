"""States convolutions and matrix products on bytes, with what can be proven of their weights."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from tvm_ext import workloads
from tvm_ext.passes import algebra, recognisers, viewing
from tvm_ext.passes.anchors import Anchors, NotApplicableError
from tvm_ext.passes.graph import (
    Anchor,
    Constant,
    Elementwise,
    Grid,
    Opaque,
    Reshape,
    Users,
    Value,
    called,
    constant,
)
from tvm_ext.support import sizes
from tvm_ext.workloads import Conv2D, Dense, Matmul, Workload
from tvm_ext.workloads.quantized import BYTES, bounds
from tvm_ext.workloads.quantized_products import (
    WEIGHT_BOUNDS,
    QConv2D,
    QDense,
    QMatmul,
)

#: In steps of the output, how far rounding a float bias to the sums' grid may move a result.
_BIAS_ERROR = 0.02


class Declined(Exception):
    """Says why a layer has no integer form."""


def check_range(largest: float) -> None:
    if not largest < 2**31:
        raise Declined("a sum could overflow 32 bits")


def _check_depth(depth: int, factor: float) -> None:
    """For a product of two computed tensors. An open depth counts with its maximum."""
    try:
        check_range(255 * 255 * sizes.most(depth) * max(factor, 1))
    except Declined as reason:
        remedy = ', unless its size has a maximum, as in "t<=512"'
        raise Declined(f"{reason}{remedy * sizes.is_open(depth)}") from None


class Source(NamedTuple):
    data: Value
    grid: Grid


@dataclass(frozen=True)
class Output:
    """A grid, and the reals that a result is clipped to before it is rounded."""

    grid: Grid
    low: float = -np.inf
    high: float = np.inf

    def within(self, low: float, high: float) -> "Output":
        """For the input of a clip."""
        return Output(self.grid, *np.clip([low, high], self.low, self.high).tolist())

    def round(self, reals: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            steps = np.clip(reals, self.low, self.high).astype("float32") / np.float32(
                self.grid.scale
            )
        whole = np.rint(np.nan_to_num(steps)) + self.grid.zero
        return np.clip(whole, *bounds(self.grid.dtype)).astype(self.grid.dtype)

    @property
    def fields(self) -> dict[str, Any]:
        """Those of a `Requantized`."""
        limits = tuple(self.round(np.array([-np.inf, np.inf])).tolist())
        is_narrow = limits != bounds(self.grid.dtype)
        return {"out_dtype": self.grid.dtype, "limits": limits if is_narrow else ()}


class _Affine(NamedTuple):
    """A value is `layer` * gain + bias, with one of each for every index of `axis`."""

    layer: Value
    axis: int
    gain: np.ndarray
    bias: np.ndarray


def _affine(value: Value, users: Users, depth: int = 8) -> _Affine | None:
    if Products.is_product(value):
        axis = workloads.results(value.anchor.workload)[0].channel_axis or 0
        size = 1 if isinstance(value.anchor.workload, Matmul) else value.shape[axis]
        return _Affine(value, axis, np.ones(size), np.zeros(size))
    steps = (Reshape(), *map(Elementwise, ("add", "subtract", "multiply", "divide")))
    if (
        not depth
        or value.op not in steps
        or len(users[value]) > 1
        or len(users[value.inputs[0]]) > 1
    ):
        return None
    before, *others = value.inputs
    if any(each.array is None for each in others) or not (
        inner := _affine(before, users, depth - 1)
    ):
        return None
    if not others:
        after = np.prod(before.shape[inner.axis + 1 :])
        for axis, size in enumerate(value.shape):
            if (size, np.prod(value.shape[axis + 1 :])) == (before.shape[inner.axis], after):
                return inner._replace(axis=axis)
        return inner._replace(axis=0) if inner.gain.size == 1 else None
    operand = algebra.with_rank(others[0], len(value.shape))
    assert isinstance(value.op, Elementwise) and operand.array is not None
    is_vector = operand.array.size == operand.shape[inner.axis] == inner.gain.size
    if value.shape != before.shape or not (is_vector or operand.array.size == 1):
        return None
    apply, vector = algebra.ELEMENTWISE[value.op.name], operand.array.reshape(-1)
    with np.errstate(all="ignore"):
        gain = inner.gain if value.op.name in ("add", "subtract") else apply(inner.gain, vector)
        return inner._replace(gain=gain, bias=apply(inner.bias, vector))


def whole_weights(weight: Value) -> tuple[np.ndarray, np.ndarray]:
    """The weights less their zero points, and the scale of each output channel."""
    if not isinstance(weight.op, Constant) or weight.op.steps is None:
        raise Declined("its weights are not 8-bit constants")
    steps = weight.op.steps
    scales = steps[(slice(None), *[slice(1)] * (steps.ndim - 1))]
    if any(steps.strides[1:]) and (steps != scales).any():
        raise Declined("its weights have several scales in one output channel")
    whole = np.rint(weight.op.array / scales).astype("int16")
    return whole, scales.reshape(-1).astype("float64")


def _less_zero(value: Value) -> tuple[Value, Value] | None:
    """The bytes and the zero point, if `value` is their difference in a wider type."""
    subtracted = value.inputs if value.op == Elementwise("subtract") else called(value, "subtract")
    wide, zero = subtracted or (value, constant(0))
    data = (called(wide, "astype") or [wide])[0]
    if data.dtype not in BYTES or data.shape != value.shape or np.prod(zero.shape) != 1:
        return None
    if zero.array is not None:
        narrow = zero.array.astype(data.dtype)
        return (data, constant(narrow.reshape(1))) if narrow == zero.array else None
    while zero.dtype != data.dtype and (isinstance(zero.op, Reshape) or called(zero, "astype")):
        zero = zero.inputs[0]
    return (data, algebra.reshape(zero, [1])) if zero.dtype == data.dtype else None


class Products:
    """`source` gives the bytes that a float value stands for."""

    def __init__(self, anchors: Anchors, source: Callable[[Value], Source]) -> None:
        self._anchors, self._source = anchors, source
        #: The layers that the user has singled out.
        self.kept: set[Value] = set()

    @staticmethod
    def is_product(value: Value) -> bool:
        kinds = (Conv2D, Dense, Matmul)
        return isinstance(value.op, Anchor) and type(value.op.workload) in kinds

    def rounded(self, value: Value, out: Output, users: Users) -> Value | None:
        """The bytes of `value`, if it is a product with constant scales and biases."""
        if not (found := _affine(value, users)):
            return None
        if found.layer in self.kept:
            raise Declined("it is pinned or overridden")
        gain, bias = found.gain / out.grid.scale, found.bias / out.grid.scale
        made = self._on_grids(found.layer, gain, bias, out.fields, constant(out.grid.zero_array))
        return algebra.reshape(made, value.shape)

    def real(self, layer: Value) -> Value:
        """A product whose sums are integers, and whose result is float32."""
        real, fields = layer.inputs[0], {"out_dtype": "float32"}
        workload, real = layer.anchor.workload, real.inputs[0] if real.op == Reshape() else real
        is_scaled = real.op == Elementwise("multiply") and np.prod(real.inputs[1].shape) == 1
        if (
            not is_scaled
            or isinstance(workload, Matmul)
            or not (found := _less_zero(real.inputs[0]))
        ):
            return self._on_grids(layer, np.ones(1), np.zeros(1), fields)
        assert isinstance(workload, Conv2D | Dense)
        whole, scales = whole_weights(layer.inputs[1])
        data = algebra.reshape(found[0], workload.shape)
        sums = self._product(workload, data, found[1], whole, 0, np.ones(len(whole)), fields)
        axis, scale = workload.outputs[0].channel_axis or 0, algebra.reshape(real.inputs[1], [1])
        scale = algebra.elementwise("multiply", scale, constant(scales.astype("float32")))
        return algebra.elementwise("multiply", sums, algebra.along(scale, axis, len(sums.shape)))

    def of_integers(self, value: Value, dtype: str) -> Value | None:
        """An opaque product of int32 tensors that are bytes less their zero points, as `dtype`."""
        given = called(value, "matmul") or called(value, "nn.conv2d")
        if value.dtype != "int32" or not given or not (left := _less_zero(given[0])):
            return None
        assert isinstance(value.op, Opaque)
        weight, layer = given[1].array, _constant_product(value.op, *given)
        if weight is None or layer is None:
            return self._of_two(value, left, _less_zero(given[1]), dtype)
        weight = weight.T if isinstance(layer, Dense) else weight
        return self._product(layer, *left, weight, 0, np.ones(len(weight)), {"out_dtype": dtype})

    def _of_two(
        self, value: Value, left: tuple[Value, Value], right: tuple[Value, Value] | None, dtype: str
    ) -> Value | None:
        if (
            not right
            or not called(value, "matmul")
            or min(len(left[0].shape), len(right[0].shape)) < 2
        ):
            return None
        sides = [viewing.see(each[0], value.shape[:-2]) for each in (left, right)]
        matmul = Matmul(value.shape, left[0].shape[-1], sides[0].view, sides[1].view)
        _check_depth(matmul.depth, 1)
        ones = [constant(np.ones(1, "float32"))] * (dtype != "int32")
        layer = QMatmul(matmul, right[0].dtype, out_dtype=dtype)
        return self.layer(layer, *(each.base for each in sides), left[1], right[1], *ones)

    def _on_grids(
        self, layer: Value, gain: np.ndarray, bias: np.ndarray, fields: dict[str, Any], *rest: Value
    ) -> Value:
        """`layer` * gain + bias, whose inputs are on grids that are known now."""
        workload, real = layer.anchor.workload, layer.inputs[0]
        if isinstance(workload, Conv2D) and sizes.is_open(workload):
            workload, real = recognisers.with_border(workload, real)
        data, grid = self._source(real)
        zero = constant(grid.zero_array)
        if isinstance(workload, Matmul):
            other, other_grid = self._source(layer.inputs[1])
            factor = gain * grid.scale * other_grid.scale * workload.scale
            if bias.any():
                raise Declined("it adds a number to a product of two computed tensors")
            _check_depth(workload.depth, abs(factor.item()))
            matmul = QMatmul(replace(workload, scale=1.0), other.dtype, **fields)
            given = map(constant, (other_grid.zero_array, factor.astype("float32")))
            return self.layer(matmul, data, other, zero, *given, *rest)
        assert isinstance(workload, Conv2D | Dense)
        whole, scales = whole_weights(layer.inputs[1])
        scales = scales * grid.scale * gain
        with np.errstate(all="ignore"):
            starts = np.rint(bias / scales)
            if not (np.abs(starts * scales - bias) <= _BIAS_ERROR).all():
                raise Declined("its bias does not lie on the grid of its sums")
        return self._product(workload, data, zero, whole, starts, scales, fields, *rest)

    def _product(
        self,
        layer: Conv2D | Dense,
        data: Value,
        zero: Value,
        whole: np.ndarray,
        bias: np.ndarray | int,
        scales: np.ndarray,
        fields: dict[str, Any],
        *rest: Value,
    ) -> Value:
        rows = whole.reshape(len(whole), -1)
        least, most = rows.min(1).astype("int64"), rows.max(1).astype("int64")
        if (most - least > 255).any() or max(most.max(), -least.min()) > 255:
            raise Declined("its weights are not 8-bit constants")
        sums, reach = np.abs(rows).sum(1, "int64"), 255
        if zero.array is not None:
            reach = max(abs(end - int(zero.array.item())) for end in bounds(data.dtype))
        is_low = zero.array is not None and int(zero.array.item()) - bounds(data.dtype)[0] < 32
        check_range(((reach * sums + np.abs(bias)) * np.maximum(np.abs(scales), 1)).max())
        # 128 fits a byte only as -128.
        needed = max(-least.min(), most.max() + (most.max() > 127))
        bound = next(each for each in WEIGHT_BOUNDS if each >= min(needed, 255))
        kind = QConv2D if isinstance(layer, Conv2D) else QDense
        product = kind(layer, bound, zero.array is None, **fields)  # type: ignore[arg-type]
        product = replace(product, rectified=is_low)
        given = [constant(np.broadcast_to(bias, len(whole)).astype("int32")), zero]
        if product.has_weight_zero:
            offsets = np.clip(-128 - least, -128, 127)
            whole = (whole.T + offsets.astype("int16")).T
            given.append(constant(offsets.astype("int8")))
        given += [constant(scales.astype("float32"))] * (product.out_dtype != "int32")
        return self.layer(product, data, constant(whole.astype("int8")), *given, *rest)

    def layer(self, workload: Workload, *inputs: Value) -> Value:
        try:
            return self._anchors.layer(workload, *inputs)
        except NotApplicableError:
            raise Declined("no integer kernel takes it") from None


def _constant_product(call: Opaque, data: Value, weight: Value) -> Conv2D | Dense | None:
    attrs = call.binding.value.attrs
    if not hasattr(attrs, "groups"):
        return Dense(data.shape, weight.shape[1]) if len(weight.shape) == 2 else None
    if (attrs.data_layout, attrs.kernel_layout, attrs.out_layout) != ("NCHW", "OIHW", "NCHW"):
        return None
    window = (tuple(map(int, each)) for each in (attrs.strides, attrs.padding, attrs.dilation))
    strides, padding, dilation = window
    return Conv2D(
        data.shape, weight.shape[0], weight.shape[2:], strides, padding, dilation, int(attrs.groups)
    )
