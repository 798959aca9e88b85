"""Between integers and the real numbers that they stand for. Operators compute on the latter.

Bytes go through Relax's own quantize and dequantize, of which the passes make integer layers.
"""

from dataclasses import dataclass

import numpy as np
from tvm import relax

from tvm_ext.ops import arithmetic, indexing
from tvm_ext.ops.array import Array, call, constant
from tvm_ext.ops.tensors import static
from tvm_ext.support.errors import Error
from tvm_ext.workloads.quantized import BYTES, bounds

_REMEDY = "Quantize the model again."


def bad_scale(name: str, scale: float) -> Error:
    return Error(f"the tensor {name!r} has the scale {scale:g}, not a positive number.", _REMEDY)


@dataclass(frozen=True)
class Quantization:
    """real = (integer - zero) * scale.

    There is one scale in all, or one for each index of `axis`, or for each `block` of its indices.
    """

    scale: Array
    zero: Array
    axis: int = 0
    block: int = 0
    #: Whether ties round away from zero, and not to even.
    ties_away: bool = False
    #: The tensor's, if the model states these parameters. Those are checked.
    name: str | None = None

    def dequantize(self, x: Array) -> Array:
        """The float32 values."""
        self._check(x, x.dtype)
        if x.dtype in BYTES and self._is_known and not x.is_empty:
            if x.is_constant and x.rank > 1 and (weights := self._weights(x)):
                return weights
            if not x.is_constant and self.scale.size == self.zero.size == 1:
                return call(relax.op.dequantize, x, *self._scalars())
        scale, zero = self._spread(self.scale, x), self._spread(self.zero, x)
        real = x.astype("float32")
        return (real if zero.is_constant and not zero.known().any() else real - zero) * scale

    def quantize(self, x: Array, dtype: str, limits: tuple[int, int] | None = None) -> Array:
        """The nearest integers, held within `limits` or those of `dtype`."""
        self._check(x, dtype)
        low, high = limits or bounds(dtype)
        # The next float outwards of a tie is no tie.
        nudge = 1 + 2**-23 if self.ties_away else 1
        is_simple = self._is_known and self.scale.size == self.zero.size == 1
        if dtype in BYTES and is_simple and not x.is_constant and x.dtype == "float32":
            scale, zero = (each.known().item() for each in self._scalars())
            if (low, high) != bounds(dtype):
                x = arithmetic.clip(x, (low - zero) * scale, (high - zero) * scale)
            grid = constant(scale / nudge, "float32"), constant(zero, "int32")
            return call(relax.op.quantize, x, *grid, out_dtype=dtype)
        # The largest int32 rounds up in float32, and would then wrap.
        high = min(high, 2**31 - 128)
        steps, zero = x / self._spread(self.scale, x), self._spread(self.zero, x)
        if self.ties_away:
            steps *= nudge
        if steps.is_constant and zero.is_constant:
            return constant(np.clip(np.rint(steps.known()) + zero.known(), low, high), dtype)
        return arithmetic.clip(arithmetic.rint(steps) + zero, low, high).astype(dtype)

    @property
    def _is_known(self) -> bool:
        return self.scale.is_constant and self.zero.is_constant

    def _scalars(self) -> tuple[Array, Array]:
        return self.scale.astype("float32").reshape(), self.zero.astype("int32").reshape()

    def _weights(self, x: Array) -> Array | None:
        """Relax has a scale for each index of one axis, so blocks become rows for a moment."""
        if self.scale.size == self.zero.size == 1:
            return call(relax.op.dequantize, x, *self._scalars())
        scale, zero = np.broadcast_arrays(self.scale.known(), self.zero.known())
        axis = self.axis % x.rank
        if not self.block:
            grid = constant(scale, "float32"), constant(zero, "int32")
            return call(relax.op.dequantize, x, *grid, axis) if scale.ndim == 1 else None
        shape = static(x.shape)
        if scale.shape != (*shape[:axis], shape[axis] / self.block, *shape[axis + 1 :]):
            return None
        scale, zero = (np.moveaxis(each, axis, -1).reshape(-1) for each in (scale, zero))
        turned = x.moveaxis(axis, -1)
        grid = constant(scale, "float32"), constant(zero, "int32")
        rows = call(relax.op.dequantize, turned.reshape(len(scale), self.block), *grid, 0)
        return rows.reshape(*turned.shape).moveaxis(-1, axis)

    def _check(self, x: Array, dtype: str) -> None:
        if self.name is None:
            return
        tensor = f"the tensor {self.name!r}"
        for what, values in (("scales", self.scale), ("zero points", self.zero)):
            if values.rank == 1 and values.size != 1 and not self.block:
                channels = x.shape[self.axis % x.rank] if x.rank else 1
                if isinstance(channels, int) and values.size != channels:
                    raise Error(
                        f"{tensor} has {values.size} {what} for {channels} channels.", _REMEDY
                    )
        if self.scale.is_constant:
            scales = self.scale.known().astype("float32")
            # A symmetric block's scale has a sign, which puts its peak on the longer side.
            sizes = np.abs(scales) if self.block else scales
            for scale in scales[~((sizes > 0) & np.isfinite(scales))][:1]:
                raise bad_scale(self.name, scale)
        if self.zero.is_constant and "int" in dtype:
            zeros, (low, high) = self.zero.known(), bounds(dtype)
            for zero in zeros[(zeros < low) | (zeros > high)][:1]:
                raise Error(f"{tensor} has the zero point {zero}, which no {dtype} holds.", _REMEDY)

    def _spread(self, values: Array, x: Array) -> Array:
        """`values` as float32 that broadcast against `x`."""
        values = values.astype("float32")
        if values.size == 1:
            return values.reshape()
        if self.block:
            (extent,) = static([x.shape[self.axis]])
            if values.rank != x.rank or values.shape[self.axis] != -(-extent // self.block):
                raise Error(f"its {list(values.shape)} scales do not suit blocks of {self.block}.")
            own = constant(np.arange(extent) // self.block)
            return indexing.index(values, [own], x.axis(self.axis))
        # Converters leave a bias with the axis of its weights.
        return values.along(self.axis % x.rank, x.rank) if values.rank == 1 else values
