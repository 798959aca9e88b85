"""Finds the 8-bit layers that compute a float value, as that is once it is rounded to a grid."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from tvm.target import Target

from tvm_ext.passes import algebra, select, tables
from tvm_ext.passes.anchors import Anchors
from tvm_ext.passes.graph import (
    TO_NCHW,
    TO_NHWC,
    Anchor,
    Concat,
    Dequantize,
    Elementwise,
    Grid,
    Pad,
    Quantize,
    Reshape,
    Transpose,
    Users,
    Value,
    constant,
)
from tvm_ext.passes.integer_products import Declined, Output, Products, Source, check_range
from tvm_ext.support.sizes import is_open
from tvm_ext.workloads import Pool2D, Relu, Resize, Softmax, Step
from tvm_ext.workloads import quantized as q
from tvm_ext.workloads.quantized_products import Product, QConv2D

_DEEPEST = 32


def is_image(value: Value) -> bool:
    """Whether an 8-bit value will be NHWC in memory."""
    if isinstance(value.op, Quantize):
        return value.inputs[0].op == Transpose(TO_NCHW)
    if not isinstance(value.op, Anchor):
        return value.op == Transpose(TO_NCHW)
    workload = value.op.workload
    return getattr(workload, "is_image", isinstance(workload, QConv2D | q.QPool2D | q.QResize))


def _reshaped(value: Value, shape: Sequence[int]) -> Value:
    """A single pixel is the same in any layout, so it needs no conversion."""
    is_pixel = is_image(value) and value.shape[2:] == (1, 1)
    return algebra.reshape(algebra.transpose(value, TO_NHWC) if is_pixel else value, shape)


def _floats(numbers: Sequence[float]) -> np.ndarray:
    return np.array(numbers, "float32")


def _clip_of(value: Value) -> tuple[float, ...] | None:
    if isinstance(value.op, Anchor) and isinstance(value.op.workload, Relu):
        return 0, math.inf
    return value.op.params if isinstance(value.op, Step) and value.op.kind == "clip" else None


def _on_bytes(layer: Pool2D | Resize) -> q.QPool2D | q.QResize:
    return q.QPool2D(layer) if isinstance(layer, Pool2D) else q.QResize(layer)


class Requantizer:
    """Its methods raise `Declined` for what has to stay in float32."""

    def __init__(self, anchors: Anchors, target: Target, users: Users) -> None:
        self._target, self._users = target, users
        self._tables, self._depth = tables.Tables(), 0
        self._sources: dict[Value, Source] = {}
        self.products = Products(anchors, self.source)

    def source(self, value: Value) -> Source:
        """The bytes that a float value stands for exactly."""
        if value not in self._sources:
            with self._deeper():
                self._sources[value] = self._source(value)
        return self._sources[value]

    def _source(self, value: Value) -> Source:
        if isinstance(value.op, Dequantize):
            return Source(value.inputs[0], value.op.grid)
        layer = self._workload(value)
        if isinstance(layer, Pool2D | Resize) and _on_bytes(layer).picks:
            data, grid = self.source(value.inputs[0])
            return Source(
                self.products.layer(replace(_on_bytes(layer), out_dtype=grid.dtype), data), grid
            )
        if not isinstance(value.op, Reshape | Transpose | Pad | Concat) and not isinstance(
            layer, Relu
        ):
            raise Declined("its input is not 8 bits with one scale")
        first, *others = map(self.source, value.inputs)
        if any(each.grid != first.grid for each in others):
            raise Declined("the parts of its input have different scales")
        return Source(self.rounded(value, Output(first.grid)), first.grid)

    def rounded(self, value: Value, out: Output) -> Value:
        """The bytes of `value` on a grid."""
        with self._deeper():
            return self._rounded(value, out)

    @contextlib.contextmanager
    def _deeper(self) -> Iterator[None]:
        if self._depth == _DEEPEST:
            raise Declined("too many operators lie between it and a quantized tensor")
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    def _rounded(self, value: Value, out: Output) -> Value:
        if value.array is not None:
            return constant(out.round(value.array))
        if found := self._tables.of(value):
            return self._mapped(found.root, out.round(found.values), out)
        if len(self._users[value]) > 1 and self.products.is_product(value):
            raise Declined("its result is read in float32 too")
        if product := self.products.rounded(value, out, self._users):
            return product
        layer, (first, *_) = self._workload(value), [*value.inputs, value]
        if bounds := _clip_of(value):
            if len(self._users[value]) > 1:
                raise Declined("its result is read in float32 too")
            return self.rounded(first, out.within(*bounds))
        match value.op:
            case Reshape():
                return _reshaped(self.rounded(first, out), value.shape)
            case Transpose(axes):
                return algebra.transpose(self.rounded(first, out), axes)
            case Concat(axis):
                return self._joined([self.rounded(each, out) for each in value.inputs], axis)
            case Pad(widths):
                return self._padded(self.rounded(first, out), widths, out)
            case Elementwise("add") if first.op == Elementwise("multiply"):
                return self._affine(value, out)
            case Elementwise("add" | "subtract" | "multiply" as name):
                return self._binary(name, value, out)
        if isinstance(layer, Pool2D | Resize) and _on_bytes(layer).picks:
            data, grid = self.source(value)
            self._tables.grids[data].append(grid)
            return self._mapped(data, out.round(tables.reals(grid)), out)
        if isinstance(layer, Pool2D | Resize):
            return self._mixed(layer, first, out)
        if isinstance(layer, Softmax):
            return self._softmax(layer, first, out)
        raise Declined("it has no integer form")

    def _workload(self, value: Value) -> object:
        if not isinstance(value.op, Anchor):
            return None
        if not select.is_ours(value.op, self._target):
            raise Declined("it is pinned or overridden")
        return value.op.workload

    def _mapped(self, root: Value, table: np.ndarray, out: Output) -> Value:
        """Arithmetic is faster than a table, and is taken where it gives the very same bytes."""
        every = tables.every_byte(root.dtype)
        if table.dtype == every.dtype and np.array_equal(table, every):
            return root
        limits = (int(table.min()), int(table.max()))
        rescale = q.QRescale(root.shape, is_image(root), out_dtype=out.grid.dtype, limits=limits)
        made = None
        for grid in self._tables.grids.get(root, ()):
            given = [
                grid.zero_array,
                _floats([grid.scale / out.grid.scale]),
                out.grid.zero_array,
            ]
            wide = (each.astype("float64") for each in (every, *given))
            if given[1] < 2**20 and np.array_equal(rescale.reference(*wide), table):
                made = self.products.layer(rescale, root, *map(constant, given))
                break
        looked_up = q.QTable(root.shape, out.grid.dtype, is_image(root))
        made = made or self.products.layer(looked_up, root, constant(table))
        self._tables.note(made, root, table)
        return made

    def _joined(self, parts: Sequence[Value], axis: int) -> Value:
        shapes = tuple(each.shape for each in parts)
        return self.products.layer(q.QConcat(shapes, axis, any(map(is_image, parts))), *parts)

    def _padded(self, data: Value, widths: Sequence[tuple[int, int]], out: Output) -> Value:
        if is_open((data.shape, widths)):
            raise Declined("its input is padded, at open sizes")
        for axis, (before, after) in enumerate(widths):
            shapes = (
                (*data.shape[:axis], size, *data.shape[axis + 1 :]) for size in (before, after)
            )
            first, last = (constant(out.round(np.zeros(shape, "float32"))) for shape in shapes)
            parts = [each for each in (first, data, last) if each.shape[axis]]
            data = self._joined(parts, axis) if parts[1:] else data
        return data

    def _operand(self, value: Value) -> Source:
        """A constant stays as it is."""
        if value.array is None:
            return self.source(value)
        return Source(value, Grid(1.0, 0, value.dtype))

    def _binary(self, name: str, value: Value, out: Output) -> Value:
        def preference(side: tuple[Value, Source, int]) -> tuple[bool, bool]:
            """The first has the result's shape. If it is a product, this can join its kernel."""
            real, (data, _), _ = side
            is_product = isinstance(data.op, Anchor) and isinstance(data.op.workload, Product)
            is_whole = data.shape == value.shape and data.array is None
            return not is_whole, not (
                is_product and len(self._users[real]) == len(self._users[data]) == 1
            )

        signs = (1, -1 if name == "subtract" else 1)
        sides = zip(value.inputs, map(self._operand, value.inputs), signs, strict=True)
        first, second = sorted(sides, key=preference)
        if preference(first)[0]:
            raise Declined("both of its inputs are broadcast")
        (data, grid), (other, other_grid) = first[1], second[1]
        largest = 255.0 if other.array is None else float(np.abs(other.array).max())
        if name == "multiply":
            factors = [grid.scale * other_grid.scale / out.grid.scale]
            check_range(factors[0] * 255 * largest)
        else:
            factors = [sign * it.grid.scale / out.grid.scale for _, it, sign in (first, second)]
            # The terms cancel in float32, whose last digits must then still be far below a step.
            check_range(2**12 * (abs(factors[0]) * 255 + abs(factors[1]) * largest))
        other = algebra.with_rank(other, len(value.shape))
        kind, image = "multiply" if name == "multiply" else "add", is_image(data)
        binary = q.QBinary(kind, value.shape, other.shape, other.dtype, image, **out.fields)
        given = grid.zero_array, other_grid.zero_array, _floats(factors), out.grid.zero_array
        return self.products.layer(binary, data, other, *map(constant, given))

    def _affine(self, value: Value, out: Output) -> Value:
        """A batch norm that the quantizer did not fold."""
        (real, gain), shift = value.inputs[0].inputs, value.inputs[1]
        if gain.array is None or shift.array is None or real.shape != value.shape:
            raise Declined("its input is not 8 bits with one scale")
        (data, grid), rank = self.source(real), len(value.shape)
        arrays = np.broadcast_arrays(gain.array, shift.array / np.float32(out.grid.scale))
        factor = grid.scale / out.grid.scale
        check_range(2**12 * (255 * factor * np.abs(arrays[0]).max() + np.abs(arrays[1]).max()))
        gain, shift = (algebra.with_rank(constant(each), rank) for each in arrays)
        layer = q.QBinary(
            "affine", value.shape, gain.shape, "float32", is_image(data), **out.fields
        )
        given = grid.zero_array, _floats([0]), _floats([factor]), out.grid.zero_array
        return self.products.layer(layer, data, gain, *map(constant, given), shift)

    def _mixed(self, layer: Pool2D | Resize, real: Value, out: Output) -> Value:
        data, grid = self.source(real)
        factor = grid.scale / out.grid.scale
        check_range(2**12 * factor)
        if isinstance(layer, Pool2D) and not is_open(layer.kernel):  # Else it sums in 64 bits.
            check_range(255 * math.prod(layer.kernel))
        given = grid.zero_array, _floats([factor]), out.grid.zero_array
        return self.products.layer(
            replace(_on_bytes(layer), **out.fields), data, *map(constant, given)
        )

    def _softmax(self, layer: Softmax, real: Value, out: Output) -> Value:
        data, grid = self.source(real)
        check_range((256 * grid.scale * layer.log + 32) / out.grid.scale)
        order = [axis for axis in range(len(layer.shape)) if axis != layer.axis] + [layer.axis]
        rows = algebra.transpose(data, order)
        given = _floats([grid.scale, 1 / out.grid.scale]), out.grid.zero_array
        softmax = q.QSoftmax(rows.shape, layer.log, **out.fields)
        return algebra.transpose(
            self.products.layer(softmax, rows, *map(constant, given)), np.argsort(order).tolist()
        )
