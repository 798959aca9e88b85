"""A stand-in for weights that arrive at run time, so that NumPy packing code can pack them too."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
from tvm import relax

from tvm_ext.support.errors import Error
from tvm_ext.support.sizes import whole


def _flat(args: Sequence[Any]) -> list[int]:
    return [int(each) for each in (args[0] if isinstance(args[0], tuple | list) else args)]


class RuntimeArray:
    """Offers `reshape`, `transpose`, `np.pad` and `np.flip`, and emits them as Relax operators."""

    def __init__(self, builder: relax.BlockBuilder, expr: relax.Expr) -> None:
        self._builder = builder
        self.expr = expr if isinstance(expr, relax.Var) else builder.emit(expr)
        self.shape = tuple(map(whole, self.expr.ty.shape.values))
        self.dtype = np.dtype(str(self.expr.ty.dtype))

    def reshape(self, *shape: int | Sequence[int]) -> "RuntimeArray":
        """As NumPy's."""
        sizes = _flat(shape)
        rest = math.prod(self.shape) // abs(math.prod(sizes))
        sizes = [rest if size == -1 else size for size in sizes]
        return RuntimeArray(self._builder, relax.op.reshape(self.expr, sizes))

    def transpose(self, *axes: int | Sequence[int]) -> "RuntimeArray":
        """As NumPy's."""
        return RuntimeArray(self._builder, relax.op.permute_dims(self.expr, _flat(axes)))

    def __array_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[Any],
        kwargs: Mapping[str, object],
    ) -> "RuntimeArray":
        if function is np.pad and len(args) == 2 and not kwargs:
            widths = np.broadcast_to(args[1], (len(self.shape), 2)).reshape(-1).tolist()
            return RuntimeArray(self._builder, relax.op.nn.pad(self.expr, widths))
        if function is np.flip and len(args) == 2:
            return RuntimeArray(self._builder, relax.op.flip(self.expr, args[1]))
        if function in (np.reshape, np.transpose) and len(args) == 2:
            return getattr(self, function.__name__)(args[1])
        return self if function is np.ascontiguousarray else self.__array__()

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise Error(
            "Weights that arrive at run time can only be reshaped, transposed, padded or flipped.",
            "Bind them with params=, or decline when `workload.constant_weights` is false.",
        )
