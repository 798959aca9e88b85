"""The routes to cuDNN and cuBLAS. They take a layer only where they are expected to be faster."""

import functools
import math

from tvm.target import Target

from tvm_ext import targets, workloads
from tvm_ext.kernels.layouts import CHANNELS_LAST, PLAIN
from tvm_ext.kernels.registry import OpStrategy, register_strategy
from tvm_ext.schedules.cuda import cores, gemm_tiling
from tvm_ext.schedules.cuda import products as ours
from tvm_ext.schedules.cuda.gemm_tiling import Sizes
from tvm_ext.schedules.libraries import calls, cublas, cudnn, products
from tvm_ext.strategies import tolerances
from tvm_ext.strategies.cuda import lowest_precision, tolerance_in
from tvm_ext.strategies.half_storage import FLOATS
from tvm_ext.strategies.libraries import (
    NO_TRANSPOSED,
    OFFERED,
    PLEVEL,
    add,
    route,
    transforms_apply,
)
from tvm_ext.workloads import Conv2D, Dense, Matmul, Resize, Workload, operands

#: What a library's large products reach of the cores' peak, and its start in cycles, on an H100.
_SHARE = {"cublas": 0.68, "cudnn": 0.42}
_START = 9000
#: The bytes that a compute unit moves in a cycle, when all are at it.
_BANDWIDTH = 12


def _plevel(library: str, workload: Workload, sizes: Sizes, target: Target, fused: int) -> int:
    """What the library does not fuse takes one more pass over the result."""
    gpu = targets.gpu(target)
    if not (fastest := cores.available(gpu, sizes.precision)):
        return PLEVEL
    # Unlike ours, its TF32 runs on Hopper's fastest instructions.
    rate = (
        cores.available(gpu, "float16")[0].rate / 2
        if sizes.precision == "tf32"
        else fastest[0].rate
    )
    tensors = (*workloads.arguments(workload), *workloads.results(workload))
    moving = sum(map(operands.size_in_bytes, tensors)) / _BANDWIDTH / gpu.cores
    theirs = _START + math.hypot(workload.flops / 2 / (rate * _SHARE[library] * gpu.cores), moving)
    if operands.steps(workload)[fused:]:
        theirs += _START / 2 + 2 * operands.size_in_bytes(tensors[-1]) / _BANDWIDTH / gpu.cores
    return PLEVEL if theirs < gemm_tiling.least_cost(gpu, sizes) else OFFERED


@register_strategy("conv2d", "lib:cudnn", dtypes=FLOATS)
def cudnn_conv2d(conv: Conv2D, target: Target) -> OpStrategy:
    """FFTs and Winograd are less exact, so the search among them is an implementation apart.

    In strict float32 our own Winograd was ahead on every model tried.
    """
    strategy, precision = OpStrategy(), lowest_precision(conv, target)
    if conv.transposed:
        strategy.decline("conv2d.cudnn", NO_TRANSPOSED)
        return strategy
    last = OFFERED
    if precision != "float32" and conv.groups == 1 and conv.in_channels % 8 == 0:
        fused = calls.leading(conv.epilogue, cudnn.FUSED)
        last = _plevel("cudnn", conv, ours.conv2d_sizes(precision, conv), target, fused)
    forms = [("cudnn_nhwc", CHANNELS_LAST, False, last)]
    if precision != "float16":
        forms.append(("cudnn", PLAIN, False, OFFERED))
        forms += [("cudnn_winograd", PLAIN, True, OFFERED)] * transforms_apply(conv, target)
    for suffix, layout, transforms, plevel in forms:
        form = cudnn.Convolution(layout, transforms, precision == "tf32")
        tolerance = tolerance_in(precision) or (tolerances.WINOGRAD if transforms else None)
        options = {"plevel": plevel, "layout": layout, "pack": form.pack, "tolerance": tolerance}
        add(strategy, conv, suffix + "_tf32" * form.tf32, form.compute, "", **options)
    return strategy


@register_strategy("resize", "lib:cudnn")
def cudnn_resize(resize: Resize, target: Target) -> OpStrategy:
    """The spatial sampler is a bilinear resize, given a grid."""
    reason = cudnn.declines_resize(resize)
    return route(resize, "cudnn", cudnn.resize, reason, tables=cudnn.grid, plevel=OFFERED)


@register_strategy("dense", "lib:cublas", dtypes=FLOATS)
def cublas_dense(layer: Dense, target: Target) -> OpStrategy:
    precision, fused = lowest_precision(layer, target), calls.leading(layer.epilogue, cublas.FUSED)
    return route(
        *(layer, "cublas" + "_tf32" * (precision == "tf32")),
        functools.partial(cublas.dense, precision == "tf32"),
        plevel=_plevel("cublas", layer, ours.dense_sizes(precision, layer), target, fused),
        tolerance=tolerance_in(precision),
    )


@register_strategy("matmul", "lib:cublas", dtypes=FLOATS)
def cublas_matmul(layer: Matmul, target: Target) -> OpStrategy:
    precision = lowest_precision(layer, target)
    return route(
        *(layer, "cublas" + "_tf32" * (precision == "tf32")),
        functools.partial(products.matmul, cublas.GEMM, [precision == "tf32"]),
        plevel=_plevel("cublas", layer, ours.matmul_sizes(precision, layer), target, 0),
        tolerance=tolerance_in(precision),
    )
