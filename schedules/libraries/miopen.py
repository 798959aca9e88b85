"""conv2d through MIOpen."""

from tvm import te

from tvm_ext.kernels import layouts
from tvm_ext.kernels.config import Config
from tvm_ext.schedules.libraries import calls
from tvm_ext.workloads import Conv2D

VERSION = 1


def conv2d(
    transforms: bool,
    cfg: Config,
    conv: Conv2D,
    data: te.Tensor,
    weight: te.Tensor,
    *operands: te.Tensor,
) -> te.Tensor:
    """`transforms` lets the search choose FFTs and Winograd. The epilogue is one kernel of ours."""
    even, data = calls.evenly_padded(conv, data, layouts.PLAIN)
    numbers = (*calls.geometry(even), transforms)
    result = calls.call("miopen_conv2d", [data, weight], conv.out_shape, *numbers)
    return calls.finished(result, conv.epilogue, operands, axis=1)
