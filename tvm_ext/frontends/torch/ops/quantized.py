"""The quantize and dequantize operators of PyTorch's exported graphs."""

from tvm_ext.frontends.torch.ops.call import Result, as_array, rules
from tvm_ext.ops import arithmetic, reductions
from tvm_ext.ops.array import Array
from tvm_ext.ops.quantization import Quantization
from tvm_ext.support.errors import Error

NAMESPACE = "quantized_decomposed::"
Number = Array | float


def _grid(name: str, scale: Number, zero: Number | None, dtype: str, **how: int) -> Quantization:
    """A zero point that is computed takes the type of its tensor, as integer layers need it."""
    is_computed = isinstance(zero, Array) and not zero.is_constant
    point = as_array(0 if zero is None else zero, dtype if is_computed else "int64")
    return Quantization(as_array(scale, "float32"), point, **how, name=name)  # type: ignore[arg-type]


def _limits(*bounds: Number) -> tuple[int, int]:
    low, high = (int(x.known().item() if isinstance(x, Array) else x) for x in bounds)
    return low, high


def _source(result: Result) -> str:
    return str(result.node.args[0])


def quantize(
    x: Array,
    scale: Number,
    zero_point: Number,
    quant_min: Number,
    quant_max: Number,
    result: Result,
) -> Array:
    grid = _grid(result.node.name, scale, zero_point, result.dtype)
    return grid.quantize(x.astype("float32"), result.dtype, _limits(quant_min, quant_max))


def dequantize(
    x: Array,
    scale: Number,
    zero_point: Number,
    quant_min: Number,
    quant_max: Number,
    out_dtype: object,
    result: Result,
) -> Array:
    return _grid(_source(result), scale, zero_point, x.dtype).dequantize(x)


def quantize_channels(
    x: Array,
    scales: Array,
    zero_points: Array,
    axis: int,
    quant_min: int,
    quant_max: int,
    result: Result,
) -> Array:
    grid = _grid(result.node.name, scales, zero_points, result.dtype, axis=axis)
    return grid.quantize(x.astype("float32"), result.dtype, (quant_min, quant_max))


def dequantize_channels(
    x: Array,
    scales: Array,
    zero_points: Array | None,
    axis: int,
    quant_min: int,
    quant_max: int,
    out_dtype: object,
    result: Result,
) -> Array:
    return _grid(_source(result), scales, zero_points, x.dtype, axis=axis).dequantize(x)


def dequantize_groups(
    x: Array,
    scales: Array,
    zero_points: Array | None,
    quant_min: int,
    quant_max: int,
    group_size: int,
    output_dtype: object,
    result: Result,
) -> Array:
    if x.rank != 2:
        raise Error("its weights are not a matrix.")
    block = min(group_size, x.shape[1])
    scales, zeros = (
        scales.reshape(x.shape[0], -1),
        zero_points and zero_points.reshape(x.shape[0], -1),
    )
    return _grid(_source(result), scales, zeros, x.dtype, axis=1, block=block).dequantize(x)


def choose_parameters(x: Array, quant_min: int, quant_max: int, eps: float) -> list[Array]:
    """The scale and the zero point for the range of `x`, with zero in it."""
    low = reductions.smallest(x, range(x.rank)).minimum(0).astype("float32")
    span = reductions.largest(x, range(x.rank)).maximum(0).astype("float32") - low
    scale = (span / (quant_max - quant_min)).maximum(eps)
    zero = arithmetic.clip(quant_min - arithmetic.rint(low / scale), quant_min, quant_max)
    return [scale.reshape(1), zero.reshape(1)]


_CONVERTERS = {
    "choose_qparams": choose_parameters,
    "dequantize_per_channel": dequantize_channels,
    "dequantize_per_channel_group": dequantize_groups,
    "dequantize_per_tensor": dequantize,
    "quantize_per_channel": quantize_channels,
    "quantize_per_tensor": quantize,
}
RULES = {NAMESPACE + name: rule for name, rule in rules("", _CONVERTERS).items()}  # type: ignore[arg-type]
