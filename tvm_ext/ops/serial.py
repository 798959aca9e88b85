"""Kernels whose steps depend on one another, written as plain loops. They run on a CPU."""

from collections.abc import Callable, Sequence

from tvm import te

from tvm_ext.ops.array import Array, Size, kernels
from tvm_ext.support.code import written


def kernel(
    name: str,
    write: Callable[..., None],
    inputs: Sequence[Array],
    outputs: Sequence[tuple[Sequence[Size], str]],
) -> list[Array]:
    """Outputs of these shapes and types, filled by what `write(code, *inputs, *outputs)` adds."""

    def define(
        shapes: Sequence[Sequence[Size]], *tensors: te.Tensor
    ) -> te.Tensor | Sequence[te.Tensor]:
        typed = [(shape, dtype) for shape, (_, dtype) in zip(shapes, outputs, strict=True)]
        return written(name, write, tensors, typed, "int64")

    return kernels(name, define, [list(shape) for shape, _ in outputs], *inputs)
