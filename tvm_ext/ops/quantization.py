"""Between integers and the real numbers that they stand for. Operators compute on the latter."""

from dataclasses import dataclass

import numpy as np
from tvm import relax

from tvm_ext.ops.tensors import const, dims, value_of


@dataclass(frozen=True)
class Quantization:
    """real = (integer - zero) * scale, with one scale in all, or one for each index of `axis`."""

    scale: np.ndarray
    zero: np.ndarray
    axis: int = 0

    def dequantize(self, tensor: relax.Expr) -> relax.Expr:
        """The float32 values of an integer tensor."""
        scale, zero = self._broadcast(tensor)
        value = value_of(tensor)
        if value is not None:
            return const((value.astype(np.float32) - zero) * scale)
        real = relax.op.astype(tensor, "float32")
        if zero.any():
            real = relax.op.subtract(real, const(zero))
        return relax.op.multiply(real, const(scale))

    def quantize(self, tensor: relax.Expr, dtype: str) -> relax.Expr:
        """The nearest integers, ties to even, saturated."""
        scale, zero = self._broadcast(tensor)
        limits = np.iinfo(dtype)
        # The largest int32 rounds up in float32, and would then wrap.
        top = min(limits.max, 2**31 - 128)
        value = value_of(tensor)
        if value is not None:
            return const(np.clip(np.rint(value / scale) + zero, limits.min, top), dtype)
        steps = relax.op.add(relax.op.round(relax.op.divide(tensor, const(scale))), const(zero))
        return relax.op.astype(relax.op.clip(steps, float(limits.min), float(top)), dtype)

    def _broadcast(self, tensor: relax.Expr) -> tuple[np.ndarray, np.ndarray]:
        def along_axis(values: np.ndarray) -> np.ndarray:
            if values.size == 1:
                return values.astype(np.float32).reshape(())
            rank = len(dims(tensor))
            # Converters leave a bias with the axis of its weights.
            trailing = rank - 1 - self.axis % rank
            return values.astype(np.float32).reshape([-1] + [1] * trailing)

        return along_axis(self.scale), along_axis(self.zero)
