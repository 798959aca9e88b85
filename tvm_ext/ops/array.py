"""A Relax tensor with NumPy's manners, in which the converters are written.

Each operation is emitted at once, into the builder of the node that is being converted.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import NamedTuple, TypeAlias

import numpy as np
import tvm
from numpy.typing import ArrayLike
from tvm import relax, te, tirx

from tvm_ext.ops import origin, tensors
from tvm_ext.ops.tensors import NotStatic, static
from tvm_ext.support import size_rules, sizes
from tvm_ext.support.errors import Error
from tvm_ext.support.named_sizes import MAX_ELEMENTS
from tvm_ext.support.relax_utils import is_static
from tvm_ext.workloads import Workload

#: A size that is known, or an expression for one that is not.
Size: TypeAlias = "int | tirx.Expr"
Operand: TypeAlias = "Array | float"


class Site(NamedTuple):
    """Where operations go, and the node that they stand for, as in "Gather node 'embed'"."""

    builder: relax.BlockBuilder
    node: str


site: ContextVar[Site] = ContextVar("tvm_ext_site")


@contextlib.contextmanager
def emitting(builder: relax.BlockBuilder, node: str) -> Iterator[None]:
    """Within this block, arrays emit into `builder` on behalf of `node`."""
    token = site.set(Site(builder, node))
    try:
        yield
    finally:
        site.reset(token)


def _binary(
    operator: Callable[..., relax.Expr], fold: np.ufunc, *, swap: bool = False
) -> Callable[["Array", Operand], "Array"]:
    def method(self: "Array", other: Operand) -> "Array":
        left, right = (self.like(other), self) if swap else (self, self.like(other))
        if left.is_constant and right.is_constant:
            with np.errstate(all="ignore"):
                return constant(fold(left.known(), right.known()))
        return call(operator, left, right)

    return method


class Array:
    """A tensor of known rank. Numbers in arithmetic take the array's type."""

    def __init__(self, expr: relax.Expr) -> None:
        builder = site.get().builder
        expr = builder.normalize(expr)
        if not isinstance(expr.ty, relax.TensorType):
            raise NotStatic
        self.shape: tuple[Size, ...] = tensors.dims(expr)
        self.dtype = tensors.dtype_of(expr)
        if self.is_empty and all(isinstance(size, int) for size in self.shape):
            expr = tensors.const(np.zeros(self.shape, self.dtype))
        self.expr = (
            expr if isinstance(expr, relax.Var | tvm.ir.GenericConst) else builder.emit(expr)
        )

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Size:
        return math.prod(self.shape)

    @property
    def is_empty(self) -> bool:
        return any(isinstance(size, int) and size == 0 for size in self.shape)

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype

    @property
    def is_constant(self) -> bool:
        return isinstance(self.expr, tvm.ir.GenericConst)

    def known(self) -> np.ndarray:
        """The values, which must not wait for run time."""
        if (value := tensors.value_of(self.expr)) is None:
            raise NotStatic
        return value

    def like(self, other: Operand) -> "Array":
        """`other` as an array. An integer that is too large for this type wraps."""
        if isinstance(other, Array):
            return other
        with np.errstate(all="ignore"):
            return constant(np.array(other).astype(self.dtype))

    def axis(self, axis: int) -> int:
        """`axis` counted from the front."""
        if not -self.rank <= axis < self.rank:
            raise Error(f"a tensor of shape {list(self.shape)} has no axis {axis}.")
        return int(axis) % self.rank

    def astype(self, dtype: str) -> "Array":
        return self if dtype == self.dtype else Array(tensors.cast(self.expr, dtype))

    def widened(self) -> "Array":
        """Half floats as float32, in which sums and functions are worked out."""
        return self.astype("float32") if self.dtype in ("float16", "bfloat16") else self

    def reshape(self, *shape: Size) -> "Array":
        return self if same(shape, self.shape) else Array(tensors.reshape(self.expr, shape))

    def unsqueeze(self, axis: int) -> "Array":
        at = range(self.rank + 1)[axis]
        return self.reshape(*self.shape[:at], 1, *self.shape[at:])

    def squeeze(self, *axes: int) -> "Array":
        gone = set(map(self.axis, axes))
        return self.reshape(*(size for axis, size in enumerate(self.shape) if axis not in gone))

    def along(self, axis: int, rank: int) -> "Array":
        """A vector, shaped to broadcast along `axis` of a tensor of `rank`."""
        return self.reshape(self.size, *[1] * (rank - 1 - axis % rank))

    def transpose(self, *axes: int) -> "Array":
        order = list(map(self.axis, axes))
        return self if order == [*range(self.rank)] else Array(tensors.transpose(self.expr, order))

    def moveaxis(self, source: int, destination: int) -> "Array":
        order = [axis for axis in range(self.rank) if axis != self.axis(source)]
        order.insert(self.axis(destination), self.axis(source))
        return self.transpose(*order)

    def broadcast_to(self, shape: Sequence[Size]) -> "Array":
        if same(shape, self.shape):
            return self
        if sizes.is_open((self.shape, shape)):
            for own, size in zip(self.shape[::-1], shape[::-1], strict=False):
                if own != 1:
                    size_rules.require_equal(
                        site.get().node, *map(sizes.latest, tensors.named([own, size]))
                    )
            return call(
                relax.op.broadcast_to,
                self._restated(),
                relax.ShapeExpr(list(map(sizes.latest, shape))),
            )
        return call(relax.op.broadcast_to, self, relax.ShapeExpr(list(shape)))

    def slice(self, axis: int, start: int | None, stop: int | None, step: int = 1) -> "Array":
        """Python's slice, along one axis."""
        axis = self.axis(axis)
        if sizes.is_open((self.shape, start, stop)):
            return self._open_slice(axis, start, stop, step)
        (extent,) = static([self.shape[axis]])
        kept = range(extent)[start:stop:step]
        if kept == range(extent):
            return self
        if self.is_constant:
            return constant(self.known().take(np.array(kept, np.int64), axis))
        end = kept.stop if kept.stop >= 0 else -extent - 1
        first, last = (kept.start, min(end, extent)) if kept else (0, 0)
        return call(relax.op.strided_slice, self, [axis], [first], [last], [step])

    def _open_slice(self, axis: int, start: Size, stop: Size, step: int) -> "Array":
        (extent,), back = tensors.named([self.shape[axis]]), int(step < 0)

        def position(given: Size, default: Size) -> Size:
            if given is None:
                return default
            if sizes.typical(given) < 0:
                size_rules.require_at_least(site.get().node, -given, 1)
                ahead = max(given, -2 * MAX_ELEMENTS) if isinstance(given, int) else given
                return sizes.larger(ahead + extent, -back)
            size_rules.require_at_least(site.get().node, given, 0)
            return sizes.smaller(given, extent - back)

        ends = (extent - 1, -1) if back else (0, extent)
        first, last = map(position, (start, stop), ends)
        count = -((first - last) // step)
        if (first, count, step) == (0, extent, 1):
            return self
        shape = [*self.shape[:axis], count, *self.shape[axis + 1 :]]
        if isinstance(count, int) and isinstance(first, int) and count > 0 and not back:
            bounds = [axis], [first], [first + (count - 1) * step + 1], [step]
            return call(relax.op.strided_slice, self, *bounds, assume_inbound=True)

        def value(at: Sequence[tirx.Expr], source: te.Tensor, begin: Size) -> tirx.Expr:
            return source(*at[:axis], at[axis] * step + begin, *at[axis + 1 :])

        shape[axis] = max(count, 0) if isinstance(count, int) else count
        return compute("slice", shape, value, self, first)

    def select(self, axis: int, index: int) -> "Array":
        """One entry along `axis`, without that axis."""
        (extent,) = tensors.named([self.shape[axis]])
        if sizes.is_open(extent):
            size_rules.require_at_least(site.get().node, extent, max(index + 1, -index))
            first = index if index >= 0 else extent + index
            return self.slice(axis, first, first + 1).squeeze(axis)
        if not -extent <= index < extent:
            raise Error(f"its index {index} is out of range for an axis of {extent}.")
        return self.slice(axis, index % extent, index % extent + 1).squeeze(axis)

    def split(self, axis: int, parts: Sequence[int]) -> list["Array"]:
        ends, (extent,) = [0, *itertools.accumulate(parts)], tensors.named([self.shape[axis]])
        if sizes.is_open((extent, ends)):
            size_rules.require_equal(site.get().node, extent, ends[-1])
        elif extent != ends[-1] or min(parts) < 0:
            raise Error(f"it cannot split an axis of {self.shape[axis]} into {list(parts)}.")
        return [self.slice(axis, ends[at], ends[at + 1]) for at in range(len(parts))]

    def flip(self, axis: int) -> "Array":
        return call(relax.op.flip, self, self.axis(axis))

    __add__ = __radd__ = _binary(relax.op.add, np.add)
    __sub__ = _binary(relax.op.subtract, np.subtract)
    __rsub__ = _binary(relax.op.subtract, np.subtract, swap=True)
    __mul__ = __rmul__ = _binary(relax.op.multiply, np.multiply)
    #: For floats. `arithmetic` divides integers.
    __truediv__ = _binary(relax.op.divide, np.divide)
    __rtruediv__ = _binary(relax.op.divide, np.divide, swap=True)
    __lt__ = _binary(relax.op.less, np.less)
    __le__ = _binary(relax.op.less_equal, np.less_equal)
    __gt__ = _binary(relax.op.greater, np.greater)
    __ge__ = _binary(relax.op.greater_equal, np.greater_equal)
    equal = _binary(relax.op.equal, np.equal)
    differs = _binary(relax.op.not_equal, np.not_equal)
    maximum = _binary(relax.op.maximum, np.maximum)
    minimum = _binary(relax.op.minimum, np.minimum)

    def __neg__(self) -> "Array":
        return 0 - self if self.dtype.startswith("uint") else call(relax.op.negative, self)

    def __abs__(self) -> "Array":
        return self if self.dtype.startswith(("uint", "bool")) else call(relax.op.abs, self)

    def __and__(self, other: Operand) -> "Array":
        return self._bits("and", self.like(other))

    def __or__(self, other: Operand) -> "Array":
        return self._bits("or", self.like(other))

    def __xor__(self, other: Operand) -> "Array":
        return self._bits("xor", self.like(other))

    def __invert__(self) -> "Array":
        return self._bits("not")

    def _bits(self, name: str, *others: "Array") -> "Array":
        if all(each.is_constant for each in (self, *others)):
            return constant(getattr(np, f"bitwise_{name}")(*(x.known() for x in (self, *others))))
        kind = "logical" if self.dtype == "bool" else "bitwise"
        return call(getattr(relax.op, f"{kind}_{name}"), self, *others)

    def _restated(self) -> "Array":
        """Under the one spelling of each size, which a rule may have given it since."""
        return Array(tensors.restated(self.expr, tensors.dims(self.expr)))

    def __matmul__(self, other: "Array") -> "Array":
        if sizes.is_open((self.shape, other.shape)):
            depth = other.shape[-min(other.rank, 2)]
            size_rules.require_equal(site.get().node, *tensors.named([self.shape[-1], depth]))
            broadcast_shape(self.shape[:-2], other.shape[:-2])
            return Array(relax.op.matmul(self._restated().expr, other._restated().expr))
        product = site.get().builder.normalize(relax.op.matmul(self.expr, other.expr))
        return full(tensors.dims(product), 0, self.dtype) if self.is_empty else Array(product)


def same(one: Sequence[Size], other: Sequence[Size]) -> bool:
    """Whether two shapes are known to be equal."""
    return len(one) == len(other) and all(
        a.same_as(b) if isinstance(a, tvm.ir.Expr) else not isinstance(b, tvm.ir.Expr) and a == b
        for a, b in zip(one, other, strict=True)
    )


def constant(value: ArrayLike, dtype: str | None = None) -> Array:
    return Array(tensors.const(value, dtype))


def full(shape: Sequence[Size], value: float, dtype: str) -> Array:
    if all(isinstance(size, int) for size in shape):
        return constant(np.full(shape, value, dtype))
    return constant(value, dtype).broadcast_to(shape)


def iota(size: Size) -> Array:
    """0 to `size` - 1, as int64."""
    if isinstance(size, int):
        return constant(np.arange(size))
    return Array(relax.op.arange(0, sizes.expressions(size), 1, "int64"))


def call(operator: Callable[..., relax.Expr], *args: object, **kwargs: object) -> Array:
    """A Relax operator, some of whose arguments are arrays."""
    made = operator(*(arg.expr if isinstance(arg, Array) else arg for arg in args), **kwargs)
    shapes = [arg.shape for arg in args if isinstance(arg, Array)]
    if len(shapes) > 1 and sizes.is_open(shapes):
        made = site.get().builder.normalize(made)
        if not is_static(made.ty):  # Relax cannot tell that the operands broadcast.
            broadcast_shape(*shapes)
            given = (arg._restated().expr if isinstance(arg, Array) else arg for arg in args)
            made = operator(*given, **kwargs)
    return Array(made)


def where(condition: Array, chosen: Operand, other: Operand) -> Array:
    typed = chosen if isinstance(chosen, Array) else other
    assert isinstance(typed, Array)
    return call(relax.op.where, condition, typed.like(chosen), typed.like(other))


def concat(parts: Sequence[Array], axis: int) -> Array:
    filled = [part for part in parts if not same([part.shape[axis]], [0])] or list(parts[:1])
    if len(filled) == 1:
        return filled[0]
    if sizes.is_open([part.shape for part in filled]):
        for part, other in itertools.product(filled[1:], range(filled[0].rank)):
            if other != part.axis(axis):
                pair = (tensors.dims(each.expr)[other] for each in (filled[0], part))
                size_rules.require_equal(site.get().node, *tensors.named(list(pair)))
        filled = [part._restated() for part in filled]
    return call(relax.op.concat, [part.expr for part in filled], filled[0].axis(axis))


def stack(parts: Sequence[Array], axis: int) -> Array:
    return concat([part.unsqueeze(axis) for part in parts], axis)


def broadcast_shape(*shapes: Sequence[Size]) -> tuple[Size, ...]:
    """NumPy's rule. Symbolic sizes must be the same ones; for named ones, that becomes a rule."""
    result = []
    for axis in range(-max(map(len, shapes)), 0):
        wide = [shape[axis] for shape in shapes if -axis <= len(shape)]
        wide = [size for size in wide if not same([size], [1])] or [1]
        if not all(same([size], wide[:1]) for size in wide):
            if not sizes.is_open(tensors.named(wide)):
                listed = " and ".join(str(list(shape)) for shape in shapes)
                raise Error(f"the shapes {listed} do not match.")
            for size in wide[1:]:
                size_rules.require_equal(site.get().node, *map(sizes.latest, (wide[0], size)))
            wide[0] = sizes.latest(wide[0])
        result.append(wide[0])
    return tuple(result)


def element(tensor: te.Tensor, at: Sequence[tirx.Expr]) -> tirx.Expr:
    """The element that broadcasting puts at `at`."""
    own = zip(at[len(at) - len(tensor.shape) :], tensor.shape, strict=True)
    return tensor(*(0 if getattr(size, "value", None) == 1 else index for index, size in own))


def kernels(
    name: str,
    define: Callable[..., te.Tensor | Sequence[te.Tensor]],
    *args: object,
    **attrs: object,
) -> list[Array]:
    """The results of a PrimFunc. `define` gets TE tensors for the arrays, and returns others."""
    builder = site.get().builder
    given = (arg.expr if isinstance(arg, Array) else sizes.expressions(arg) for arg in args)
    result = builder.emit_te(define, *given, primfunc_name_hint=name, primfunc_attrs=attrs)
    if isinstance(result.ty, relax.TupleType):
        return [Array(relax.TupleGetItem(result, at)) for at in range(len(result.ty.fields))]
    return [Array(result)]


def note_workload(result: Array, workload: Workload) -> None:
    """Say that the kernel behind one of several results computes `workload`."""
    builder = site.get().builder
    if not result.is_constant:  # An empty one is.
        results = builder.lookup_binding(result.expr).tuple_value
        origin.record_workload(builder, builder.lookup_binding(results), workload)


def compute(
    name: str,
    shape: Sequence[Size],
    value: Callable[..., tirx.Expr],
    *args: object,
    **attrs: object,
) -> Array:
    """The array whose element `at` is `value(at, *args)`, with TE tensors for the arrays."""

    def define(extents: Sequence[Size], *given: object) -> te.Tensor:
        return te.compute(list(extents), lambda *at: value(at, *given), name)

    return kernels(name, define, list(shape), *args, **attrs)[0]


def pointwise(name: str, function: Callable[..., tirx.Expr], *operands: Array) -> Array:
    """`function` of each set of elements that broadcasting brings together."""

    def value(at: Sequence[tirx.Expr], *sources: te.Tensor) -> tirx.Expr:
        return function(*map(functools.partial(element, at=at), sources))

    return compute(name, broadcast_shape(*(each.shape for each in operands)), value, *operands)
