"""The CPU strategies of the layers on 8-bit tensors. Images are NHWC from one to the next."""

import functools

from tvm.target import Target

from tvm_ext import targets
from tvm_ext.kernels import registry
from tvm_ext.kernels.layouts import CHANNELS_LAST, PLAIN
from tvm_ext.kernels.registry import (
    Compute,
    OpStrategy,
    Tables,
    never_declines,
    register_strategy,
    takes_open_sizes,
)
from tvm_ext.schedules.cpu.written import schedule
from tvm_ext.schedules.int8 import (
    chain,
    depthwise,
    direct,
    direct_plan,
    elementwise,
    extreme,
    matmul,
    narrow_weights,
    pool2d,
    resize,
    softmax,
    transforms,
    winograd,
)
from tvm_ext.workloads import Chain, Workload
from tvm_ext.workloads.epilogue import ALL_STEPS
from tvm_ext.workloads.extreme import Extreme
from tvm_ext.workloads.narrow_weights import NarrowConv2D, NarrowDense
from tvm_ext.workloads.quantized import (
    BYTES,
    QBinary,
    QConcat,
    QPool2D,
    QRescale,
    QResize,
    QSoftmax,
    QTable,
)
from tvm_ext.workloads.quantized_products import Product, QConv2D, QDense, QMatmul

_on_bytes = functools.partial(register_strategy, target="cpu", dtypes=BYTES)


def _of_product(product: Product, target: Target) -> OpStrategy:
    cpu, strategy, is_image = targets.cpu(target), OpStrategy(), isinstance(product, QConv2D)
    add = functools.partial(
        strategy.add_implementation, layout=CHANNELS_LAST if is_image else PLAIN, fuses=ALL_STEPS
    )
    add(direct.compute, schedule, f"{product.op}.direct", 10, pack=direct.pack)
    if depthwise.applies(product):
        add(depthwise.compute, schedule, "qconv2d.depthwise", 15, pack=depthwise.pack)
    # These sums are exact, so `winograd=False` has nothing to forbid.
    usable = [transforms.F2, transforms.F4] if winograd.applies(product) else []
    costs = [winograd.ranked(each, cpu, product)[0][0] for each in usable]
    for each, cost in zip(usable, costs, strict=True):
        wins = cost == min(*costs, direct_plan.ranked(cpu, product)[0][0])
        name, template = f"qconv2d.winograd_f{each.outputs}x3", winograd.Winograd(each)
        add(template.compute, schedule, name, 13 if wins else 5, pack=template.pack)
    return strategy


for _kind in (QConv2D, QDense):
    _on_bytes(_kind)(never_declines(takes_open_sizes(_of_product)))


@_on_bytes("chain")
@takes_open_sizes
def product_and_binary(workload: Chain[Workload], target: Target) -> OpStrategy | None:
    """A residual sum, or a gate, follows requantizing within the product's kernel."""
    product, binary, *others = workload.links
    if others or not isinstance(product, Product) or not isinstance(binary, QBinary):
        return None
    if binary.shape != binary.other_shape or binary.is_image != isinstance(product, QConv2D):
        return None
    return _of_product(product, target)


@_on_bytes("chain")
def inverted_residual(workload: Chain[Workload], target: Target) -> OpStrategy | None:
    """Offered only if the cost model expects as much of it as of any shorter chain, or of none."""
    cpu, links = targets.cpu(target), workload.links
    saving, *others = (chain.saving(cpu, Chain(it)) for it in (links, links[:-1], links[1:]))
    if saving <= 0 or saving < max(others):
        return None
    strategy, name = OpStrategy(), "qconv2d_chain.bands"
    strategy.add_implementation(
        chain.compute, schedule, name, layout=CHANNELS_LAST, pack=chain.pack
    )
    return strategy


def _only(compute: Compute, name: str, is_image: bool, tables: Tables | None = None) -> OpStrategy:
    strategy, layout = OpStrategy(), CHANNELS_LAST if is_image else PLAIN
    strategy.add_implementation(compute, schedule, name, layout=layout, tables=tables)
    return strategy


@_on_bytes(QMatmul)
@takes_open_sizes
def matmul_strategy(layer: QMatmul, target: Target) -> OpStrategy:
    return _only(matmul.compute, "qmatmul.tiles", False)


@_on_bytes(QRescale)
@takes_open_sizes
def rescale_strategy(layer: QRescale, target: Target) -> OpStrategy:
    return _only(elementwise.compute_rescale, "qrescale.vector", layer.is_image)


@_on_bytes(QBinary)
@takes_open_sizes
def binary_strategy(layer: QBinary, target: Target) -> OpStrategy:
    return _only(elementwise.compute_binary, "qbinary.vector", layer.is_image)


@_on_bytes(QTable)
@takes_open_sizes
def table_strategy(layer: QTable, target: Target) -> OpStrategy:
    return _only(elementwise.compute_table, "qtable.lookup", layer.is_image)


@_on_bytes(QConcat)
@takes_open_sizes
def concat_strategy(layer: QConcat, target: Target) -> OpStrategy:
    return _only(elementwise.compute_concat, "qconcat.rows", layer.is_image)


@_on_bytes(QPool2D)
@takes_open_sizes
def pool2d_strategy(layer: QPool2D, target: Target) -> OpStrategy:
    return _only(pool2d.compute, "qpool2d.windows", True)


@_on_bytes(QResize)
@takes_open_sizes
def resize_strategy(layer: QResize, target: Target) -> OpStrategy | None:
    if not resize.applies(layer):
        return None
    return _only(resize.compute, "qresize.separable", True, resize.tables)


@_on_bytes(QSoftmax)
@takes_open_sizes
def softmax_strategy(layer: QSoftmax, target: Target) -> OpStrategy:
    return _only(softmax.compute, "qsoftmax.rows", False)


@register_strategy(Extreme, "cpu")
@takes_open_sizes
def extreme_strategy(layer: Extreme, target: Target) -> OpStrategy:
    return _only(extreme.compute, "extreme.vector", False)


@register_strategy(NarrowDense, "cpu")
@takes_open_sizes
def narrow_dense_strategy(layer: NarrowDense, target: Target) -> OpStrategy:
    strategy, name = OpStrategy(), "narrow_dense.unpacking"
    compute, pack = narrow_weights.compute_dense, narrow_weights.pack_dense
    strategy.add_implementation(compute, schedule, name, pack=pack, fuses=ALL_STEPS)
    return strategy


@register_strategy(NarrowConv2D, "cpu")
@takes_open_sizes
def narrow_conv2d_strategy(conv: NarrowConv2D, target: Target) -> OpStrategy | None:
    """The float templates that multiply with the weights as they are, if the best is one."""
    offered = [each for each in registry.implementations(conv.in_floats, target) if each.is_builtin]
    if not offered or "winograd" in offered[0].name:
        return None
    strategy = OpStrategy()
    for each in (each for each in offered if "winograd" not in each.name):
        template = narrow_weights.Convolution(each)
        strategy.add_implementation(
            *(template.compute, template.schedule, f"narrow_{each.name}", each.plevel),
            layout=each.layout,
            out_layout=each.out_layout,
            pack=template.pack,
            fuses=each.fuses,
        )
    return strategy
