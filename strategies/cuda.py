"""The strategies for NVIDIA's GPUs: channels last, and on tensor cores if the precision allows."""

import functools
import math
from dataclasses import replace

from tvm.target import Target

from tvm_ext import targets
from tvm_ext.kernels.layouts import CHANNELS_LAST, PLAIN
from tvm_ext.kernels.registry import Compute, OpStrategy, Pack, register_strategy, takes_open_sizes
from tvm_ext.schedules.cpu import written
from tvm_ext.schedules.cuda import attention, cores, launch, products, windows
from tvm_ext.schedules.gpu import norm, relu, resize
from tvm_ext.strategies import tolerances
from tvm_ext.strategies.gpu_conv2d import IMAGE_CHANNELS
from tvm_ext.strategies.half_storage import FLOATS, gpu_strategy
from tvm_ext.support.sizes import is_open, typical
from tvm_ext.workloads import (
    Attention,
    Conv2D,
    Dense,
    GatedConv2D,
    Matmul,
    Norm,
    Pool2D,
    Relu,
    Resize,
    Workload,
)
from tvm_ext.workloads.epilogue import ALL_STEPS

#: Above the templates for any GPU. TF32, where it is allowed, is one higher.
_PLEVEL = 16
_FEW_ROWS = 16


def _plevel(target: Target) -> int:
    """All of the kernels for NHWC lead or none, so that no layout is converted between them.

    Without tensor cores, Winograd on blocked channels is the faster.
    """
    precision = targets.precision(target)
    leads = precision != "float32" and cores.available(targets.gpu(target), precision)
    return _PLEVEL if leads else 5


def lowest_precision(workload: Workload, target: Target) -> str:
    """The least in which the user lets the workload's tensors be multiplied."""
    rounds = workload.dtype == "float32" and targets.precision(target) == "tf32"
    return "tf32" if rounds else workload.dtype


def tolerance_in(precision: str) -> float | None:
    return tolerances.TF32 if precision == "tf32" else None


def _precisions(workload: Workload, target: Target) -> list[str]:
    """Those in which this device may multiply the workload's tensors."""
    allowed = dict.fromkeys([workload.dtype, lowest_precision(workload, target)])
    return [each for each in allowed if cores.available(targets.gpu(target), each)]


def _products(
    name: str,
    compute: Compute,
    precisions: list[str],
    pack: Pack | None = None,
    layouts: tuple[str, str] = (PLAIN, PLAIN),
    plevel: int = _PLEVEL,
) -> OpStrategy:
    strategy = OpStrategy()
    for precision in precisions:
        rounds = precision == "tf32"
        strategy.add_implementation(
            functools.partial(compute, precision),
            launch.schedule,
            name + "_tf32" * rounds,
            plevel + rounds,
            layout=layouts[0],
            out_layout=layouts[1],
            pack=pack,
            fuses=ALL_STEPS,
            tolerance=tolerance_in(precision),
        )
    return strategy


@register_strategy("conv2d", "cuda", dtypes=FLOATS)
@takes_open_sizes
def conv2d(conv: Conv2D, target: Target) -> OpStrategy:
    """An image is turned as it is padded, so the first layer reads it as it arrives."""
    if windows.suits_depthwise(conv):
        strategy = OpStrategy()
        strategy.add_implementation(
            *(windows.depthwise, launch.schedule, "conv2d.depthwise_nhwc", _plevel(target) + 1),
            layout=CHANNELS_LAST,
            pack=windows.pack,
            fuses=ALL_STEPS,
        )
        return strategy
    precisions, pack = _precisions(conv, target), products.pack_conv2d
    if conv.in_channels <= IMAGE_CHANNELS:
        layouts = PLAIN, CHANNELS_LAST
        # Patches that do not overlap become tokens, which are read with channels last.
        plevel = _PLEVEL if conv.kernel == conv.strides != (1, 1) else _plevel(target)
        first = _products(
            "conv2d.gemm_first_layer", products.first_layer, precisions, pack, layouts, plevel
        )
        first.implementations = [replace(each, converts=True) for each in first.implementations]
        return first
    layouts = CHANNELS_LAST, CHANNELS_LAST
    return _products("conv2d.gemm", products.conv2d, precisions, pack, layouts, _plevel(target))


@register_strategy("gated_conv2d", "cuda", dtypes=FLOATS)
@takes_open_sizes
def gated_conv2d(conv: GatedConv2D, target: Target) -> OpStrategy:
    """Where it declines, the gate stays a pass of its own."""
    precisions = _precisions(conv, target) if products.takes_gate(conv) else []
    layouts, pack = (CHANNELS_LAST, CHANNELS_LAST), products.pack_conv2d
    return _products("gated_conv2d.gemm", products.conv2d, precisions, pack, layouts)


@register_strategy("dense", "cuda", dtypes=FLOATS)
@takes_open_sizes
def dense(layer: Dense, target: Target) -> OpStrategy | None:
    """Without tensor cores, a tile's empty rows take their time; TF32 would only cost digits."""
    if is_open(layer.weight_shape):
        return None
    few = typical(math.prod(layer.shape[:-1])) < _FEW_ROWS and layer.dtype == "float32"
    precisions, plevel = _precisions(layer, target), 5 if few else _PLEVEL
    return _products("dense.gemm", products.dense, precisions, products.pack_dense, plevel=plevel)


@register_strategy("matmul", "cuda", dtypes=FLOATS)
@takes_open_sizes
def matmul(layer: Matmul, target: Target) -> OpStrategy:
    return _products("matmul.gemm", products.matmul, _precisions(layer, target))


@register_strategy("attention", "cuda", dtypes=FLOATS)
@takes_open_sizes
def attention_strategy(layer: Attention, target: Target) -> OpStrategy:
    gpu = targets.gpu(target)
    usable = [each for each in _precisions(layer, target) if attention.applies(each, gpu, layer)]
    return _products("attention.fragments", attention.compute, usable)


@register_strategy("pool2d", "cuda", dtypes=FLOATS)
@takes_open_sizes
def pool2d(pool: Pool2D, target: Target) -> OpStrategy:
    strategy = OpStrategy()
    strategy.add_implementation(
        windows.pool2d, launch.schedule, "pool2d.nhwc", _plevel(target), layout=CHANNELS_LAST
    )
    return strategy


@gpu_strategy("norm", ("cuda",))
def norm_strategy(layer: Norm, target: Target) -> OpStrategy:
    strategy = OpStrategy()
    if layer.channels:
        strategy.add_implementation(
            *(norm.compute, written.schedule, "norm.nhwc", _plevel(target)),
            layout=CHANNELS_LAST,
            fuses=ALL_STEPS,
        )
    return strategy


@gpu_strategy("relu", ("cuda",))
def relu_strategy(layer: Relu, target: Target) -> OpStrategy:
    strategy = OpStrategy()
    if len(layer.shape) == 4:
        strategy.add_implementation(
            relu.compute, relu.schedule, "relu.nhwc", _plevel(target), layout=CHANNELS_LAST
        )
    return strategy


@gpu_strategy("resize", ("cuda",))
def resize_strategy(layer: Resize, target: Target) -> OpStrategy:
    """An image's few channels would leave the vectors short."""
    strategy = OpStrategy()
    if len(layer.shape) == 4 and 1 not in layer.axes:
        plevel = _plevel(target) if layer.shape[1] > IMAGE_CHANNELS else 5
        strategy.add_implementation(
            *(resize.compute_channels_last, resize.schedule, "resize.nhwc", plevel),
            layout=CHANNELS_LAST,
            tables=resize.tables,
        )
    return strategy
