"""Constructors of graph values that simplify as they build.

Constants fold in NumPy. A transpose to NHWC is pushed towards the outputs until it meets the
transpose back, so that an NHWC model becomes an NCHW one with a transpose at each end.
Likewise a volume that is a stack of planes stays one, between its 3-D convolutions.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from tvm_ext.passes.graph import (
    TO_NCHW,
    TO_NHWC,
    Concat,
    Constant,
    Dequantize,
    Elementwise,
    Grid,
    Pad,
    Quantize,
    Reshape,
    Transpose,
    Value,
    constant,
)
from tvm_ext.support.sizes import broadcast, is_open
from tvm_ext.workloads.epilogue import KINDS, Step

#: Relax's float operators that treat each element alone and take no attributes.
ELEMENTWISE: dict[str, Callable[..., np.ndarray]] = {
    "subtract": np.subtract,
    "divide": np.divide,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "power": np.power,
    **{kind.operator: kind.reference for kind in KINDS.values() if kind.operator},
}
#: Each GELU, by the curve that it is spelt with.
_GELUS = {"erf": "gelu", "tanh": "gelu_tanh"}
_SMOOTH = ("add", "subtract", "multiply", "divide", "power", "square", *_GELUS)
_LONGEST_SPELLING = 10
#: Between NCDHW and NDCHW, either way.
_BY_PLANE = (0, 2, 1, 3, 4)


def reshape(value: Value, shape: Sequence[int]) -> Value:
    """`value` under another shape."""
    shape = tuple(shape)
    if isinstance(value.op, Reshape):
        value = value.inputs[0]
    if value.shape == shape:
        return value
    if isinstance(value.op, Constant):
        return _moved(value.op, lambda array: array.reshape(shape))
    return Value(Reshape(), [value], shape, value.dtype)


def transpose(value: Value, axes: Sequence[int]) -> Value:
    """`value` with its axes in another order."""
    if isinstance(value.op, Transpose):
        inner = value.op.axes
        value, axes = value.inputs[0], [inner[axis] for axis in axes]
    axes = tuple(axes)
    if axes == tuple(range(len(axes))):
        return value
    if isinstance(value.op, Constant):
        return _moved(value.op, lambda array: array.transpose(axes))
    shape = tuple(value.shape[axis] for axis in axes)
    return Value(Transpose(axes), [value], shape, value.dtype)


def _moved(known: Constant, move: Callable[[np.ndarray], np.ndarray]) -> Value:
    return constant(move(known.array), None if known.steps is None else move(known.steps))


def is_nhwc(value: Value) -> bool:
    """Whether `value` is an NCHW value seen as NHWC."""
    return value.op == Transpose(TO_NHWC)


def in_nchw(inputs: Sequence[Value], build: Callable[..., Value]) -> Value:
    """`build` applied to the NCHW form of NHWC `inputs`, seen as NHWC again."""
    return transpose(build(*(transpose(with_rank(each, 4), TO_NCHW) for each in inputs)), TO_NHWC)


def stack(planes: Value, volumes: int) -> Value:
    """The NCDHW value whose planes are these images."""
    count, *rest = planes.shape
    return transpose(reshape(planes, [volumes, count // volumes, *rest]), _BY_PLANE)


def planes_of(value: Value) -> Value:
    """The inverse of `stack`, for whatever broadcasts against a volume."""
    turned = transpose(with_rank(value, 5), _BY_PLANE)
    return reshape(turned, [math.prod(turned.shape[:2]), *turned.shape[2:]])


def is_stack(value: Value) -> bool:
    """Whether `value` is what `stack` makes, at fixed sizes."""
    if value.op != Transpose(_BY_PLANE) or value.inputs[0].op != Reshape() or is_open(value.shape):
        return False
    return planes_of(value) is value.inputs[0].inputs[0]


def _in_planes(inputs: Sequence[Value], build: Callable[..., Value]) -> Value | None:
    """`build` applied to the planes of `inputs`, if one is a stack and the others suit that."""
    shape = next((each.shape for each in inputs if is_stack(each)), None)
    if not shape or any(len(each.shape) > 5 or is_open(each.shape) for each in inputs):
        return None
    if any(with_rank(each, 5).shape[:3:2] not in (shape[:3:2], (1, 1)) for each in inputs):
        return None
    return stack(build(*map(planes_of, inputs)), shape[0])


def with_rank(value: Value, rank: int) -> Value:
    """`value` with the leading axes that broadcasting would give it."""
    return reshape(value, (1,) * (rank - len(value.shape)) + value.shape)


def along(vector: Value, axis: int, rank: int) -> Value:
    """A vector, shaped to broadcast along `axis`."""
    size = math.prod(vector.shape)
    return reshape(vector, [size if each == axis else 1 for each in range(rank)])


def scalar(value: Value) -> float | None:
    """The number, if `value` is a constant with one element."""
    return float(value.array.item()) if value.array is not None and value.array.size == 1 else None


def elementwise(name: str, *inputs: Value) -> Value:
    """One of `ELEMENTWISE`, with broadcasting."""
    if all(each.array is not None for each in inputs):
        with np.errstate(all="ignore"):
            result = ELEMENTWISE[name](*(each.array for each in inputs))
        return constant(np.asarray(result, inputs[0].dtype))
    shape = broadcast(*(each.shape for each in inputs))
    if len(shape) == 4 and any(map(is_nhwc, inputs)):
        return in_nchw(inputs, lambda *turned: elementwise(name, *turned))
    if stacked := _in_planes(inputs, lambda *planes: elementwise(name, *planes)):
        return stacked
    if name in ("add", "multiply", "maximum", "minimum") and inputs[0].array is not None:
        inputs = inputs[::-1]
    plain = Value(Elementwise(name), list(inputs), shape, inputs[0].dtype)
    simpler = _activation(name, plain)
    return simpler if simpler and simpler.shape == shape else plain


def step(kind: str, data: Value, *params: float, operand: Value | None = None) -> Value:
    """An activation. A PReLU's `operand` broadcasts against `data`."""
    inputs = [data] if operand is None else [data, operand]

    def moved(x: Value, slope: Value | None = None) -> Value:
        return step(kind, x, *params, operand=slope)

    if is_nhwc(data):
        return in_nchw(inputs, moved)
    if is_stack(data) and (stacked := _in_planes(inputs, moved)):
        return stacked
    if kind == "clip" and (inner := _step_of(data, "clip")):
        low, high = (min(max(bound, params[0]), params[1]) for bound in inner.params)
        inputs, params = [data.inputs[0]], (low, high)
    return Value(Step(kind, params), inputs, data.shape, data.dtype)


def quantize(value: Value, grid: Grid) -> Value:
    if is_nhwc(value):
        return in_nchw([value], lambda x: quantize(x, grid))
    return Value(Quantize(grid), [value], value.shape, grid.dtype)


def dequantize(value: Value, grid: Grid) -> Value:
    """Numbers that were only moved are not rounded again, so a pad stays beside its reader."""
    if is_nhwc(value):
        return in_nchw([value], lambda x: dequantize(x, grid))
    if value.op == Quantize(grid):
        moved = value.inputs[0]
        while isinstance(moved.op, Reshape | Transpose | Pad):
            moved = moved.inputs[0]
        if moved.op == Dequantize(grid):
            return value.inputs[0]
    return Value(Dequantize(grid), [value], value.shape, "float32")


def concat(parts: Sequence[Value], axis: int) -> Value:
    """`parts` joined along a non-negative axis."""
    arrays = [each.array for each in parts if each.array is not None]
    if len(arrays) == len(parts):
        return constant(np.concatenate(arrays, axis))
    if any(map(is_nhwc, parts)):
        return in_nchw(parts, lambda *turned: concat(turned, TO_NHWC[axis]))
    if axis == 1 and (stacked := _in_planes(parts, lambda *planes: concat(planes, 1))):
        return stacked
    shape = list(parts[0].shape)
    shape[axis] = sum(each.shape[axis] for each in parts)
    return Value(Concat(axis), list(parts), tuple(shape), parts[0].dtype)


def pad(value: Value, widths: Sequence[tuple[int, int]]) -> Value:
    """`value` within a border of zeros."""
    if set(map(tuple, widths)) <= {(0, 0)}:
        return value
    if value.array is not None:
        return constant(np.pad(value.array, widths))
    if is_nhwc(value):
        return in_nchw([value], lambda x: pad(x, [widths[axis] for axis in TO_NCHW]))
    shape = tuple(size + sum(width) for size, width in zip(value.shape, widths, strict=True))
    return Value(Pad(tuple(widths)), [value], shape, value.dtype)


def split_spatial_pad(value: Value) -> tuple[Value, tuple[int, ...]]:
    """An NCHW value without its explicit border, and that as (top, left, bottom, right)."""
    padded = value.inputs[0] if value.op == Transpose(TO_NCHW) else value
    if isinstance(padded.op, Pad):
        widths = [padded.op.widths[axis] for axis in (range(4) if padded is value else TO_NCHW)]
        if not np.any(widths[:2]):
            inner = padded.inputs[0] if padded is value else transpose(padded.inputs[0], TO_NCHW)
            (top, bottom), (left, right) = widths[2:]
            return inner, (top, left, bottom, right)
    return value, (0, 0, 0, 0)


def _step_of(value: Value, kind: str) -> Step | None:
    return value.op if isinstance(value.op, Step) and value.op.kind == kind else None


def _activation(name: str, value: Value) -> Value | None:
    """The activation that `value` is, or spells out in arithmetic."""
    inputs = value.inputs
    if name in ("sigmoid", "nn.silu", "nn.gelu", "nn.gelu_tanh"):
        return step(name.removeprefix("nn."), inputs[0])
    bound = scalar(inputs[-1])
    if name in ("maximum", "minimum") and bound is not None and not math.isnan(bound):
        limits = (bound, math.inf) if name == "maximum" else (-math.inf, bound)
        return step("clip", inputs[0], *limits)
    base, scale, shift = _affine(value)
    if (
        any(_step_of(base, kind) for kind in ("hard_swish", *_GELUS.values()))
        and shift == 0
        and _close(scale, 1)
    ):
        return base
    if name != "multiply":
        return None
    for x, gate in (inputs, inputs[::-1]):
        if _step_of(gate, "sigmoid") and gate.inputs[0] is x:
            return step("silu", x)
        if (gain := _hard_sigmoid_gain(gate, x)) is not None:
            swish = step("hard_swish", x)
            return elementwise("multiply", swish, constant(np.float32(gain)))
        if gelu := _gelu(value, x, gate):
            return gelu
    return None


def _affine(value: Value) -> tuple[Value, float, float]:
    """`value` as base * scale + shift, for the arithmetic with numbers that it ends in."""
    scale, shift = 1.0, 0.0
    while isinstance(value.op, Elementwise) and (number := scalar(value.inputs[-1])):
        if value.op.name in ("add", "subtract"):
            shift += scale * (number if value.op.name == "add" else -number)
        elif value.op.name in ("multiply", "divide"):
            scale *= number if value.op.name == "multiply" else 1 / number
        else:
            break
        value = value.inputs[0]
    return value, scale, shift


def _gelu(product: Value, x: Value, gate: Value) -> Value | None:
    """A multiple of a GELU, however it is spelt: the product is tried on some numbers."""
    curve = _affine(gate)[0].op
    if not isinstance(curve, Elementwise) or curve.name not in _GELUS:
        return None
    kind, samples = _GELUS[curve.name], np.linspace(-5.1, 6, 23)
    for source in (x, _affine(x)[0]):
        if (found := _tried(product, source, samples, _LONGEST_SPELLING)) is not None:
            gain, wanted = found[-1] / samples[-1], KINDS[kind].reference(samples)
            if np.allclose(found, gain * wanted, 0, 1e-6 * abs(gain)):
                return elementwise("multiply", step(kind, source), constant(np.float32(gain)))
    return None


def _tried(value: Value, source: Value, samples: np.ndarray, depth: int) -> np.ndarray | None:
    """`value` where `source` is `samples`, if it is a smooth function of nothing else."""
    if value is source or (number := scalar(value)) is not None:
        return samples if value is source else np.full_like(samples, number)
    if not depth or not isinstance(value.op, Elementwise) or value.op.name not in _SMOOTH:
        return None
    given = [_tried(each, source, samples, depth - 1) for each in value.inputs]
    with np.errstate(all="ignore"):
        return None if any(each is None for each in given) else ELEMENTWISE[value.op.name](*given)


def _hard_sigmoid_gain(gate: Value, x: Value) -> float | None:
    """g, if `gate` is g * clip(x / 6 + 1 / 2, 0, 1)."""
    clipped, gain, offset = _affine(gate)
    if offset or not (clip := _step_of(clipped, "clip")):
        return None
    (low, high), (base, slope, shift) = clip.params, _affine(clipped.inputs[0])
    x_base, x_slope, x_shift = _affine(x)
    if base is not x_base or low != 0 or not x_slope:
        return None
    slope, shift = slope / x_slope, shift - x_shift * slope / x_slope
    return gain * high if _close(6 * slope, high) and _close(2 * shift, high) else None


def _close(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=1e-6)
