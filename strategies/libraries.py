"""The routes to vendor libraries, each switched on by its name in the target's `libs`."""

import functools
import math
from typing import Any

from tvm.target import Target

from tvm_ext import targets, workloads
from tvm_ext.kernels.layouts import ANY, CHANNELS_LAST
from tvm_ext.kernels.registry import Compute, OpStrategy, register_strategy
from tvm_ext.schedules.libraries import calls, dnnl, miopen, opencl_blas, products
from tvm_ext.strategies import tolerances
from tvm_ext.workloads import Conv2D, Dense, Matmul, Relu, Resize, Softmax, Workload, operands
from tvm_ext.workloads.quantized import BYTES
from tvm_ext.workloads.quantized_products import QConv2D

#: Whoever asks for a library gets it in place of our schedules, but not of their own.
PLEVEL = 18
#: For pins and the tuner only.
OFFERED = 4
NO_TRANSPOSED = "this route has no transposed convolution"


def route(
    workload: Workload, library: str, compute: Compute, reason: str = "", **options: Any
) -> OpStrategy:
    """A strategy with the library's implementation, or else with the `reason` against it."""
    strategy = OpStrategy()
    add(strategy, workload, library, compute, reason, **options)
    return strategy


def add(
    strategy: OpStrategy,
    workload: Workload,
    suffix: str,
    compute: Compute,
    reason: str,
    **options: Any,
) -> None:
    name = f"{workload.op}.{suffix}"
    tensors = (*workloads.arguments(workload), *workloads.results(workload))
    if max(math.prod(each.shape) for each in tensors) > calls.MOST_ELEMENTS:
        reason = "the tensor is too large for it"
    if reason:
        strategy.decline(name, reason)
        return
    fuses = "all" if operands.takes_steps(workload) else ()
    options = {"plevel": PLEVEL, "fuses": fuses} | options
    strategy.add_implementation(compute, calls.schedule, name, **options)


def transforms_apply(conv: Conv2D, target: Target) -> bool:
    return targets.allows_winograd(target) and conv.kernel != (1, 1) and conv.groups == 1


def _register_softmax_and_relu(library: str, plevel: int = PLEVEL) -> None:
    @register_strategy("softmax", f"lib:{library}")
    def softmax(workload: Softmax, target: Target) -> OpStrategy:
        return route(workload, library, functools.partial(calls.softmax, library), plevel=plevel)

    @register_strategy("relu", f"lib:{library}")
    def relu(workload: Relu, target: Target) -> OpStrategy:
        return route(
            workload, library, functools.partial(calls.relu, library), layout=ANY, plevel=plevel
        )


def _register_products(library: str) -> None:
    @register_strategy("conv2d", f"lib:{library}")
    def conv2d(conv: Conv2D, target: Target) -> OpStrategy:
        compute = functools.partial(opencl_blas.conv2d, library == "clblas")
        return route(conv, library, compute, opencl_blas.declines_conv2d(conv))

    @register_strategy("dense", f"lib:{library}")
    def dense(workload: Dense, target: Target) -> OpStrategy:
        compute = functools.partial(opencl_blas.dense, library == "clblas")
        return route(workload, library, compute, pack=opencl_blas.pack_dense)

    @register_strategy("matmul", f"lib:{library}")
    def matmul(workload: Matmul, target: Target) -> OpStrategy:
        compute = functools.partial(products.matmul, opencl_blas.GEMM, [library == "clblas"])
        return route(workload, library, compute)


# Ours fuse with their neighbours, and were as fast alone.
_register_softmax_and_relu("cudnn", OFFERED)
for _library in ("dnnl", "miopen"):
    _register_softmax_and_relu(_library)
for _library in ("clblas", "clblast"):
    _register_products(_library)


@register_strategy("conv2d", "lib:dnnl")
def dnnl_conv2d(conv: Conv2D, target: Target) -> OpStrategy:
    """oneDNN reads and writes our blocked layout."""
    cpu = targets.hardware(target)
    return route(
        *(conv, "dnnl", dnnl.conv2d, dnnl.declines_conv2d(conv)),
        layout=dnnl.layout(cpu, conv.in_channels),
        out_layout=dnnl.layout(cpu, conv.out_channels),
        pack=dnnl.pack,
    )


@register_strategy(QConv2D, "lib:dnnl", dtypes=BYTES)
def dnnl_qconv2d(conv: QConv2D, target: Target) -> OpStrategy:
    """Only where its sums are exact."""
    reason = dnnl.declines_qconv2d(targets.cpu(target), conv)
    return route(conv, "dnnl", dnnl.qconv2d, reason, layout=CHANNELS_LAST, pack=dnnl.pack_quantized)


@register_strategy("matmul", "lib:dnnl")
def dnnl_matmul(workload: Matmul, target: Target) -> OpStrategy:
    """One primitive for the whole stack."""
    return route(workload, "dnnl", functools.partial(products.matmul, "dnnl_matmul", []))


@register_strategy("resize", "lib:dnnl")
def dnnl_resize(resize: Resize, target: Target) -> OpStrategy:
    """Lanes do not mix in a resize, so it takes either layout."""
    return route(resize, "dnnl", dnnl.resize, dnnl.declines_resize(resize), layout=ANY)


@register_strategy("conv2d", "lib:miopen")
def miopen_conv2d(conv: Conv2D, target: Target) -> OpStrategy:
    """As for cuDNN, the search among FFTs and Winograd is an implementation apart."""
    compute = functools.partial(miopen.conv2d, False)
    strategy = route(conv, "miopen", compute, NO_TRANSPOSED * conv.transposed)
    if transforms_apply(conv, target) and not conv.transposed:
        compute = functools.partial(miopen.conv2d, True)
        add(
            strategy,
            conv,
            "miopen_winograd",
            compute,
            "",
            plevel=PLEVEL + 1,
            tolerance=tolerances.WINOGRAD,
        )
    return strategy
