"""A resize whose scales, sizes or region arrive at run time. Its result's size depends on data."""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from tvm import relax, te, tirx
from tvm.tirx import Expr

from tvm_ext.ops import guards, resize, selection, size_tensors
from tvm_ext.ops.array import Array, Size, compute, kernels, site
from tvm_ext.ops.resize_taps import Axis, rounded_product
from tvm_ext.ops.size_tensors import Sizes
from tvm_ext.ops.tensors import value_of
from tvm_ext.support.errors import Error
from tvm_ext.support.named_sizes import MAX_ELEMENTS
from tvm_ext.support.relax_utils import op_name
from tvm_ext.workloads import Resize


@dataclass(frozen=True)
class Request:
    """`wanted` has a scale for each of `axes` if it holds floats, and else a size."""

    axes: Sequence[int]
    wanted: Array
    #: ONNX's, for sizes: "stretch", "not_larger" or "not_smaller".
    policy: str = "stretch"
    #: The starts, and then the ends.
    roi: Array | None = None


def at_run_time(x: Array, manner: Resize, request: Request) -> Array:
    """`manner` has the modes, and no shapes."""
    axes, count = list(request.axes), len(request.axes)
    for name, given, length in (
        ("scales or sizes", request.wanted, count),
        ("roi", request.roi, 2 * count),
    ):
        if given is not None and given.shape != (length,):
            raise Error(f"it needs {length} values in its {name}, not {list(given.shape)}.")
    old = Array(
        size_tensors.computed(Sizes(np.array([x.shape[at] for at in axes], object), "float32"))
    )
    scales, lengths = _geometry(request, old)
    others = math.prod(size for at, size in enumerate(x.shape) if at not in axes)
    counts = selection.sizes_of(_checked(lengths, old, others))
    moved = [number for number in range(count) if not _stays(x, request, number)]

    def define(
        counts: Sequence[Size], data: te.Tensor, by: te.Tensor, *roi: te.Tensor
    ) -> te.Tensor:
        # TFLite divides the old size by the new, which a stored scale cannot stand for.
        def axis(number: int, wanted: Size) -> Axis:
            span = (roi[0][number], roi[0][count + number]) if roi else None
            scale = None if manner.by_reciprocal else by[number]
            return Axis(manner, axes[number], data.shape[axes[number]], wanted, scale, span)

        made = {axes[at]: axis(at, it).tables() for at, it in zip(moved, counts, strict=True)}
        return resize.by_tables(manner, data, made)

    region = [request.roi.astype("float32")] if request.roi else []
    wanted = [counts[number] for number in moved]
    return kernels("resize", define, wanted, x, scales, *region)[0] if moved else x


def _geometry(request: Request, old: Array) -> tuple[Array, Array]:
    """The scales and the new sizes, both in float32, as ONNX Runtime works them out."""
    wanted, count = request.wanted.astype("float32"), len(request.axes)
    if request.wanted.is_float:
        return wanted, wanted * old
    if request.policy == "stretch":
        return wanted / old, request.wanted.astype("float64")
    pick = te.min if request.policy == "not_larger" else te.max

    def common(at: Sequence[Expr], ratios: te.Tensor) -> Expr:
        return functools.reduce(pick, (ratios[number] for number in range(count)))

    def length(at: Sequence[Expr], scales: te.Tensor, sizes: te.Tensor) -> Expr:
        return rounded_product(scales(*at), sizes(*at)) + 0.5

    scales = compute("common_scale", [count], common, wanted / old)
    return scales, compute("lengths", [count], length, scales, old)


def _checked(lengths: Array, old: Array, others: Size) -> Array:
    """As integers; or ones, where a device cannot raise the error."""

    def holds(at: Sequence[Expr], new: te.Tensor, before: te.Tensor, rest: Size) -> Expr:
        each = [new[number].astype("float32") for number in range(int(new.shape[0]))]
        # That covers the tensors between two axes' passes.
        widest = (te.max(size, before[number]) for number, size in enumerate(each))
        total = functools.reduce(operator.mul, widest, tirx.convert(rest).astype("float32"))
        return tirx.all(total <= MAX_ELEMENTS, *(size >= 1 for size in each))

    complaint = f"the scales or sizes ask for no elements, or for over {MAX_ELEMENTS:,}"
    is_fine = guards.requiring(compute("fits", [1], holds, lengths, old, others), complaint)

    def whole(at: Sequence[Expr], new: te.Tensor, fine: te.Tensor) -> Expr:
        return tirx.Select(fine[0] != 0, new(*at), tirx.const(1, new.dtype)).astype("int64")

    return compute("counts", lengths.shape, whole, lengths, is_fine)


def _stays(x: Array, request: Request, number: int) -> bool:
    """Exporters join constants for the batch and the channels to what is computed."""
    made = request.wanted.expr
    made = site.get().builder.lookup_binding(made) if isinstance(made, relax.Var) else made
    if op_name(made) != "relax.concat" or request.policy != "stretch" or request.roi:
        return False
    known: list[float | None] = []
    for part in map(Array, made.args[0].fields):
        values = value_of(part.expr)
        known += [None] * part.shape[0] if values is None else values.tolist()
    size = x.shape[request.axes[number]]
    return bool(
        known[number] == 1
        if request.wanted.is_float
        else isinstance(size, int) and known[number] == size
    )
