"""Reductions, orderings, norms and products of matrices."""

import functools
import math
from collections.abc import Callable, Sequence

import torch
from tvm import relax

from tvm_ext.frontends.refusals import training_mode
from tvm_ext.frontends.torch.ops.call import Converter, Result, Rule, as_array, dtype_name, rules
from tvm_ext.ops import arithmetic, indexing, reductions
from tvm_ext.ops.array import Array, call, where
from tvm_ext.ops.tensors import static

Dims = int | Sequence[int] | None


def _axes(x: Array, dim: Dims) -> list[int]:
    """No axes mean all. PyTorch lets a scalar have an axis, which changes nothing."""
    given = [dim] if isinstance(dim, int) else dim
    return list(given if given and x.rank else range(x.rank))


def _reduce(reduction: Callable[..., Array]) -> Converter:
    return lambda x, dim=None, keepdim=False: reduction(x, _axes(x, dim), keepdim)


def _along(convert: Callable[..., Array | list[Array]]) -> Converter:
    """For a converter that needs its axis: a scalar is given one."""

    @functools.wraps(convert)
    def of_any_rank(x: Array, **arguments: object) -> Array | list[Array]:
        if x.rank:
            return convert(x, **arguments)
        found = convert(x.reshape(1), **arguments)
        return [each.reshape() for each in (found if isinstance(found, list) else [found])]

    return of_any_rank


def total(x: Array, result: Result, dim: Dims = None, keepdim: bool = False) -> Array:
    """A sum of booleans must not wrap back to false."""
    reduction = reductions.largest if result.dtype == "bool" else reductions.total
    return reduction(x, _axes(x, dim), keepdim)


def any_(x: Array, dim: Dims = None, keepdim: bool = False) -> Array:
    axes = [] if dim in ([], ()) else _axes(x, dim)
    return reductions.largest(arithmetic.cast(x, "bool"), axes, keepdim)


def variance(
    x: Array, dim: Dims = None, correction: float | None = None, keepdim: bool = False
) -> Array:
    axes = _axes(x, dim)
    deviations = reductions.centred(x, axes)
    freedom = as_array(reductions.count(x, axes), x.dtype) - (
        1 if correction is None else correction
    )
    return reductions.total(deviations * deviations, axes, keepdim) / freedom.maximum(0)


def vector_norm(x: Array, ord: float, dim: Dims, keepdim: bool) -> Array:
    axes = _axes(x, dim)
    if math.isinf(ord):
        return (reductions.largest if ord > 0 else reductions.smallest)(abs(x), axes, keepdim)
    if ord in (0, 1):
        return reductions.total(abs(x) if ord else x.differs(0).astype(x.dtype), axes, keepdim)
    sums = reductions.total(arithmetic.power(abs(x), x.like(ord)), axes, keepdim)
    return arithmetic.sqrt(sums) if ord == 2 else arithmetic.power(sums, x.like(1 / ord))


def _place_of(name: str) -> Converter:
    def convert(x: Array, dim: int | None, keepdim: bool) -> Array:
        if dim is not None:
            return reductions.place_of(name, x, dim, keepdim)
        return reductions.place_of(name, x.reshape(x.size), 0).reshape(*[1] * x.rank * keepdim)

    return _along(convert)


def _extreme(name: str, reduction: Callable[..., Array]) -> Converter:
    def convert(x: Array, dim: int | None = None, keepdim: bool = False) -> list[Array]:
        values = reduction(x, _axes(x, dim), keepdim)
        return [values] if dim is None else [values, reductions.place_of(name, x, dim, keepdim)]

    return _along(convert)


def median(x: Array, dim: int | None = None, keepdim: bool = False) -> list[Array]:
    """The lower of two middle values, or the first NaN."""
    x, axis = (x.reshape(x.size), 0) if dim is None else (x, dim)
    middle = (static([x.shape[axis]])[0] - 1) // 2
    places = reductions.order(x, axis, False).slice(axis, middle, middle + 1)
    has_nan = reductions.largest(arithmetic.isnan(x), [axis], True)
    places = where(has_nan, reductions.place_of("max", x, axis, True), places)
    return [
        each if keepdim else each.squeeze(axis) for each in (indexing.pick(x, places, axis), places)
    ]


def sort(x: Array, dim: int, descending: bool, stable: bool | None = None) -> list[Array]:
    """Always stable."""
    places = reductions.order(x, dim, descending)
    return [indexing.pick(x, places, dim), places]


def top_k(x: Array, k: int, dim: int, largest: bool, sorted: bool) -> list[Array]:
    """Always sorted."""
    return reductions.top(x, k, dim, largest)


def bucketize(x: Array, boundaries: Array, right: bool, result: Result) -> Array:
    dtype = dtype_name(torch.result_type(result.traced(0), result.traced(1)))
    values, edges = as_array(x, dtype).unsqueeze(-1), boundaries.astype(dtype)
    return reductions.total((~(edges > values if right else edges >= values)).astype("int64"), [-1])


def _softmax(operator: Callable[..., relax.Expr]) -> Converter:
    return _along(lambda x, dim: call(operator, x, dim))


def _running(name: str) -> Converter:
    return _along(lambda x, dim: reductions.running(name, x, dim))


def _with_statistics(
    normal: Array, rows: Array, first: int, eps: float, result: Result
) -> list[Array]:
    """A norm's output, and if the model reads them, the mean and the inverse deviation."""
    if not (result.is_used(1) or result.is_used(2)):
        return [normal]
    shape, axes = static(result.node.meta["val"][1].shape), range(first, rows.rank)
    inverse = 1 / arithmetic.sqrt(reductions.variance(rows, axes) + eps)
    return [normal, reductions.mean(rows, axes).reshape(*shape), inverse.reshape(*shape)]


def layer_norm(
    x: Array,
    normalized_shape: Sequence[int],
    weight: Array | None,
    bias: Array | None,
    eps: float,
    result: Result,
) -> list[Array]:
    first = x.rank - len(normalized_shape)
    return _with_statistics(
        reductions.layer_norm(x, first, eps, weight, bias), x, first, eps, result
    )


def group_norm(
    x: Array,
    weight: Array | None,
    bias: Array | None,
    N: int,
    C: int,
    HxW: int,
    group: int,
    eps: float,
    result: Result,
) -> list[Array]:
    normal = reductions.group_norm(x, group, eps, weight, bias)
    return _with_statistics(normal, x.reshape(N, group, C // group * HxW), 2, eps, result)


def batch_norm(
    x: Array,
    weight: Array | None,
    bias: Array | None,
    eps: float,
    result: Result,
    running_mean: Array | None = None,
    running_var: Array | None = None,
    training: bool = False,
) -> list[Array]:
    """Without running statistics, as in an instance norm, both modes use the input's own."""
    if running_mean is None or running_var is None:
        rows = x.moveaxis(1, 0)
        normal = reductions.layer_norm(rows, 1, eps, None, None).moveaxis(0, 1)
        normal = reductions.affine(
            normal, *(each and each.along(1, x.rank) for each in (weight, bias))
        )
        return _with_statistics(normal, rows, 1, eps, result)
    if training:
        raise training_mode()
    scale = call(relax.op.rsqrt, running_var + eps)
    scale = scale if weight is None else scale * weight
    shift = -(running_mean * scale) if bias is None else bias - running_mean * scale
    return [reductions.affine(x, scale.along(1, x.rank), shift.along(1, x.rank))]


def add_product(x: Array, mat1: Array, mat2: Array, beta: float, alpha: float) -> Array:
    product = mat1 @ mat2 if alpha == 1 else mat1 @ mat2 * alpha
    return product + (x if beta == 1 else x * beta) if beta else product


def linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    product = x @ weight.transpose(*reversed(range(len(weight.shape))))
    return product if bias is None else product + bias


RULES: dict[str, Rule] = {
    **rules(
        "computed",
        {
            "_log_softmax": _softmax(relax.op.nn.log_softmax),
            "_native_batch_norm_legit": batch_norm,
            "_native_batch_norm_legit_functional": batch_norm,
            "_native_batch_norm_legit_no_training": batch_norm,
            "_softmax": _softmax(relax.op.nn.softmax),
            "_sparse_addmm": add_product,
            "addmm": add_product,
            "amax": _reduce(reductions.largest),
            "amin": _reduce(reductions.smallest),
            "bmm": lambda x, mat2: x @ mat2,
            "cumprod": _running("cumprod"),
            "cumsum": _running("cumsum"),
            "linalg_vector_norm": vector_norm,
            "linear": linear,
            "matmul": lambda x, other: x @ other,
            "max": _extreme("max", reductions.largest),
            "mean": _reduce(reductions.mean),
            "median": _along(median),
            "min": _extreme("min", reductions.smallest),
            "mm": lambda x, mat2: x @ mat2,
            "native_group_norm": group_norm,
            "native_layer_norm": layer_norm,
            "prod": _reduce(reductions.product),
            "sort": _along(sort),
            "sum": total,
            "topk": _along(top_k),
            "var": variance,
        },
    ),
    **rules(
        "",
        {
            "any": any_,
            "argmax": _place_of("max"),
            "argmin": _place_of("min"),
            "bucketize": bucketize,
        },
    ),
}
