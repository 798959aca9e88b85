"""Dense layers through cuBLAS. Its matmul is that of any BLAS."""

import math

from tvm import te

from tvm_ext.kernels.config import Config
from tvm_ext.schedules.gpu.conv2d_direct import flat_operands
from tvm_ext.schedules.libraries import calls, products
from tvm_ext.schedules.libraries.products import Factor
from tvm_ext.workloads import Dense

VERSION = 1

GEMM = "cublas_gemm"
#: Not its relu, which drops a NaN.
FUSED = (["bias", "residual"], ["bias"])


def dense(
    tf32: bool, cfg: Config, layer: Dense, data: te.Tensor, weight: te.Tensor, *operands: te.Tensor
) -> te.Tensor:
    rows, depth, columns = math.prod(layer.shape[:-1]), layer.shape[-1], layer.out_channels
    factors = Factor.plain(1, rows, depth), Factor(0, 1, 0, depth, transposed=True)
    fused = calls.leading(layer.epilogue, FUSED)
    given = [data, weight, *calls.as_data(operands[:fused], layer.dtype)]
    sums = products.product(GEMM, given, factors, 1, (rows, depth, columns), tf32)
    rest = flat_operands(layer.epilogue[fused:], operands[fused:], (1, rows, columns))
    return calls.finished(sums, layer.epilogue[fused:], rest, 2)
