"""Between integers and the real numbers that they stand for. Operators compute on the latter."""

from dataclasses import dataclass

import numpy as np

from tvm_ext.ops import arithmetic, indexing
from tvm_ext.ops.array import Array, constant
from tvm_ext.ops.tensors import static
from tvm_ext.support.errors import Error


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

    def dequantize(self, x: Array) -> Array:
        """The float32 values."""
        scale, zero = self._spread(self.scale, x), self._spread(self.zero, x)
        real = x.astype("float32")
        return (real if zero.is_constant and not zero.known().any() else real - zero) * scale

    def quantize(self, x: Array, dtype: str, limits: tuple[int, int] | None = None) -> Array:
        """The nearest integers, held within `limits` or those of `dtype`."""
        low, high = limits or (np.iinfo(dtype).min, np.iinfo(dtype).max)
        # The largest int32 rounds up in float32, and would then wrap.
        high = min(high, 2**31 - 128)
        steps, zero = x / self._spread(self.scale, x), self._spread(self.zero, x)
        if self.ties_away:  # The next float outwards of a tie is no tie.
            steps *= 1 + 2**-23
        if steps.is_constant and zero.is_constant:
            return constant(np.clip(np.rint(steps.known()) + zero.known(), low, high), dtype)
        return arithmetic.clip(arithmetic.rint(steps) + zero, low, high).astype(dtype)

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
