"""Sizes that are known only at run time, as polynomials of named sizes and of their quotients.

An `Open` never passes for a number: whatever needs its value raises `NotStatic`, and only `typical`
gives one, for plans. `==` says that two sizes are surely equal, so `!=` says that they may differ.
"""

import contextlib
import dataclasses
import functools
import itertools
import math
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, NoReturn, TypeAlias, TypeVar, cast

import numpy as np
import tvm
from tvm import tirx
from tvm_ffi import ObjectConvertible

from tvm_ext.support.named_sizes import Named

#: An int or an `Open`. Code that is written for ints takes either, or else raises `NotStatic`.
Size: TypeAlias = Any
_Value = TypeVar("_Value")


class NotStatic(Exception):
    """A size or a value is known only at run time."""


@dataclass(frozen=True, order=True)
class Atom:
    """A name; the "//", "min" or "max" of two sizes; or one rounded to "float32"."""

    text: str
    kind: str = field(default="name", compare=False)
    operands: tuple[Size, ...] = field(default=(), compare=False)


#: Each product of atoms, with its coefficient.
Terms = Mapping[tuple[Atom, ...], int]


class Space:
    """The named sizes of one model, and what its rules make known of them."""

    def __init__(self, names: Mapping[str, Named]) -> None:
        self.names = dict(names)
        self.variables = {
            dtype: {name: tirx.Var(name, dtype) for name in names} for dtype in ("int32", "int64")
        }
        #: By an expression's text: another that equals it, and the least that it can be.
        self.equal: dict[str, Size] = {}
        self.least: dict[str, int] = {}
        #: Results of arithmetic, until a rule changes what follows.
        self.known: dict[Hashable, Size] = {}

    def size(self, name: str) -> Size:
        return _made(self, {(Atom(name),): 1})

    @property
    def key(self) -> str:
        """All that a kernel may have relied on."""
        return repr([list(self.names.values()), self.equal, self.least])

    def name_of(self, var: tirx.Var) -> str | None:
        own = self.variables.get(str(var.ty.dtype), {})
        return next((name for name, each in own.items() if each.same_as(var)), None)


current: ContextVar[Space | None] = ContextVar("tvm_ext_sizes", default=None)
_index_type = ContextVar("tvm_ext_index_type", default="int64")


@contextlib.contextmanager
def in_a_kernel(inside: bool = True) -> Iterator[None]:
    """Within this block a size becomes an expression of int32, and not of Relax's int64.

    Nor do the model's equations respell a result, since TVM could then not follow the arithmetic.
    """
    token = _index_type.set("int32" if inside else "int64")
    try:
        yield
    finally:
        _index_type.reset(token)


def _arithmetic(
    combine: Callable[[Size, Size], Size], plain: Callable[[Size, Size], Size], swap: bool = False
) -> Callable[["Open", Size], Size]:
    def method(self: "Open", other: Size) -> Size:
        step = -1 if swap else 1
        if isinstance(other, tvm.ir.Expr | tirx.IterVar):
            return plain(*(self.asobject(), other)[::step])
        if isinstance(other, float):
            self.refuse()
        known, key = self.space.known, (method, self, whole(other), _index_type.get())
        if key not in known:
            known[key] = combine(*key[1:3][::step])
        return known[key]

    return method


def _sum(a: Size, b: Size) -> Size:
    total = Counter(terms(a))
    total.update(terms(b))
    return _made(_space(a, b), total)


def _product(a: Size, b: Size) -> Size:
    total: Counter[tuple[Atom, ...]] = Counter()
    for one, first in terms(a).items():
        for other, second in terms(b).items():
            total[tuple(sorted(one + other))] += first * second
    return _made(_space(a, b), total)


def _difference(a: Size, b: Size) -> Size:
    return a + b * -1


def _remainder(a: Size, b: Size) -> Size:
    return a - a // b * b


def _quotient(a: Size, b: Size) -> Size:
    """Rounds down. Whole multiples leave the quotient, and one of a quotient is a single one."""
    space = _space(a, b)
    if isinstance(b, Open):
        exact = _exactly(a, b)
        return _atom(space, "//", a, b) if exact is None else exact
    if b < 0:
        return -a // -b
    if all(n < 0 for key, n in terms(a).items() if key):  # TVM follows a ceiling only in this form.
        return -((b - 1 - a) // b)
    outside = {key: n // b for key, n in terms(a).items() if n % b == 0 or not key}
    rest = {key: n - outside.get(key, 0) * b for key, n in terms(a).items()}
    common = math.gcd(b, *(n for key, n in rest.items() if key))
    rest, b = {key: n // common for key, n in rest.items() if n}, b // common
    inside = _made(space, rest, as_it_is=True)
    if not isinstance(inside, Open):
        return _made(space, outside)
    for key, n in rest.items():
        if n == len(key) == 1 and key[0].kind == "//" and isinstance(key[0].operands[1], int):
            above, below = key[0].operands
            others = _made(space, {**rest, key: 0})
            return (above + others * below) // (below * b) + _made(space, outside)
    return _atom(space, "//", inside, b) + _made(space, outside)


def _exactly(a: Size, b: "Open") -> Size:
    """The polynomial a / b, or None."""

    def leading(given: Terms) -> tuple[Atom, ...]:
        return max((key for key, n in given.items() if n), key=lambda key: (len(key), key[::-1]))

    rest, found, head = Counter(terms(a)), {}, leading(b.terms)
    while any(rest.values()):
        key = leading(rest)
        if Counter(head) - Counter(key) or rest[key] % b.terms[head]:
            return None
        factor = tuple(sorted((Counter(key) - Counter(head)).elements()))
        found[factor] = times = rest[key] // b.terms[head]
        rest.subtract({tuple(sorted(own + factor)): n * times for own, n in b.terms.items()})
    return _made(b.space, found)


def _below(a: Size, b: Size) -> bool:
    if not at_most(a + 1, b) and not at_most(b, a):
        raise NotStatic(f"whether {a} is less than {b} is known only at run time")
    return at_most(a + 1, b)


class Open(ObjectConvertible):
    """Among TIR's expressions it becomes one."""

    def __init__(self, space: Space, given: Terms) -> None:
        self.space, self.terms = space, given
        parts = (
            "*".join([*[str(abs(n))] * (abs(n) != 1 or not key), *(each.text for each in key)])
            for key, n in given.items()
        )
        signs = ("+" if n > 0 else "-" for n in given.values())
        self.text = "".join(map(operator.add, signs, parts)).removeprefix("+")

    def __repr__(self) -> str:
        return self.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Open) and other.space is self.space and other.text == self.text

    def __deepcopy__(self, memo: object) -> "Open":
        return self

    def __bool__(self) -> bool:
        return _below(0, self) or _below(self, 0)

    def __neg__(self) -> Size:
        return self * -1

    def refuse(self, *_: object) -> NoReturn:
        raise NotStatic(f"the size {self} is known only at run time")

    __int__ = __index__ = __float__ = __truediv__ = __rtruediv__ = refuse
    __add__ = __radd__ = _arithmetic(_sum, operator.add)
    __mul__ = __rmul__ = _arithmetic(_product, operator.mul)
    __sub__ = _arithmetic(_difference, operator.sub)
    __rsub__ = _arithmetic(_difference, operator.sub, swap=True)
    __floordiv__ = _arithmetic(_quotient, operator.floordiv)
    __rfloordiv__ = _arithmetic(_quotient, operator.floordiv, swap=True)
    __mod__ = _arithmetic(_remainder, operator.mod)
    __rmod__ = _arithmetic(_remainder, operator.mod, swap=True)
    __lt__ = _arithmetic(_below, operator.lt)
    __gt__ = _arithmetic(_below, operator.lt, swap=True)
    __ge__ = _arithmetic(lambda a, b: not _below(a, b), operator.ge)
    __le__ = _arithmetic(lambda a, b: not _below(a, b), operator.ge, swap=True)

    def asobject(self) -> tirx.Expr:
        return in_tir(self, self.space.variables[_index_type.get()])

    def astype(self, dtype: str) -> tirx.Expr:
        return self.asobject().astype(dtype)


def terms(size: Size) -> Terms:
    return size.terms if isinstance(size, Open) else {(): size}


def _space(*given: Size) -> Space:
    (space,) = {each.space for each in given if isinstance(each, Open)}
    return space


def _made(space: Space, given: Terms, as_it_is: bool = False) -> Size:
    kept = {key: given[key] for key in sorted(given, key=lambda x: (-len(x), x)) if given[key]}
    if not any(kept):
        return kept.get((), 0)
    size: Size = Open(space, kept)
    as_it_is |= _index_type.get() == "int32"
    while not as_it_is and isinstance(size, Open) and size.text in space.equal:
        size = space.equal[size.text]
    return size


def _atom(space: Space, kind: str, a: Size, b: Size) -> Size:
    above, below = (
        str(x) if str(x).isidentifier() or str(x).isdigit() else f"({x})" for x in (a, b)
    )
    text = f"({above}//{below})" if kind == "//" else f"{kind}({a},{b})"
    return _made(space, {(Atom(text, kind, (a, b)),): 1})


_Operators = Mapping[str, Callable[..., Size]]


def in_float32(size: Size) -> Size:
    """The nearest number that float32 holds. It takes arrays and expressions too."""
    if isinstance(size, Open):
        return _made(size.space, {(Atom(f"float32({size})", "float32", (size,)),): 1})
    if isinstance(size, int | float):
        return int(np.float32(size))
    return size.astype("float32").astype("int64")


_IN_PYTHON: _Operators = {"//": operator.floordiv, "min": min, "max": max, "float32": in_float32}
_IN_TIR: _Operators = {**_IN_PYTHON, "min": tirx.min, "max": tirx.max}


def evaluated(size: Size, values: Mapping[str, Size], operators: _Operators = _IN_PYTHON) -> Size:
    """`size` where its names have `values`."""

    def of_atom(atom: Atom) -> Size:
        if atom.kind == "name":
            return values[atom.text]
        return operators[atom.kind](*(evaluated(x, values, operators) for x in atom.operands))

    products = (
        functools.reduce(operator.mul, [*map(of_atom, key), *[n] * (n != 1 or not key)])
        for key, n in terms(size).items()
    )
    return functools.reduce(operator.add, products)


def substituted(size: Size, values: Mapping[str, Size]) -> Size:
    """`size` where its names stand for other sizes."""
    return evaluated(size, values, {**_IN_PYTHON, "min": smaller, "max": larger})


def in_tir(size: Size, variables: Mapping[str, tirx.Var]) -> "tirx.Expr | int":
    if "float32(" not in str(size):
        return evaluated(size, variables, _IN_TIR)
    # What is rounded is a large multiple of a size.
    wide = {name: each.astype("int64") for name, each in variables.items()}
    return evaluated(size, wide, _IN_TIR).astype(next(iter(variables.values())).ty.dtype)


def names(*given: Size) -> set[str]:
    """The names that these sizes depend on."""
    atoms = {atom for size in given for key in terms(size) for atom in key}
    return {name for atom in atoms for name in names(*atom.operands) or [atom.text]}


def _bounds(size: Size) -> tuple[float, float]:
    def of_atom(atom: Atom) -> tuple[float, float]:
        if atom.kind == "name":
            low, high = 1.0, float(size.space.names[atom.text].limit)
        elif atom.kind != "//":
            low, high = map(_IN_PYTHON[atom.kind], *map(_bounds, atom.operands))
        else:
            (a, b), (c, d) = map(_bounds, atom.operands)
            c, d = max(c, 1), max(d, 1)  # A divisor is positive, or some rule is broken.
            low, high = min(a // c, a // d), max(b // c, b // d)
        return max(low, size.space.least.get(atom.text, low)), high

    low = high = 0.0
    for key, n in terms(size).items():
        ends = [float(n)]
        for atom in key:
            ends = [end * each for end in ends for each in of_atom(atom)]
        low, high = low + min(ends), high + max(ends)
    if isinstance(size, Open):
        shift = size.terms.get((), 0)
        low = max(low, size.space.least.get(varying(size), -math.inf) + shift)
    return low, high


def latest(size: Size) -> Size:
    """`size` as it is spelt now, which a rule may have changed since it was worked out."""
    return _made(size.space, size.terms) if isinstance(size, Open) else size


def varying(size: Open) -> str:
    """The text of `size` without its constant."""
    return str(_made(size.space, {**size.terms, (): 0}, as_it_is=True))


def at_most(a: Size, b: Size) -> bool:
    """Whether `a` is surely no more than `b`."""
    if isinstance(b - a, int):
        return bool(b - a >= 0)
    known, key = _space(a, b).known, (at_most, a, b, _index_type.get())
    if key not in known:
        known[key] = _is_proven(a, b)
    return bool(known[key])


def _is_proven(a: Size, b: Size) -> bool:
    if _bounds(b - a)[0] >= 0 or _bounds(a)[1] <= _bounds(b)[0]:
        return True
    slopes = _lower_line(b - a, Fraction(1))
    lowest = slopes.pop((), 0)
    for key, slope in slopes.items():
        ends = _bounds(Open(_space(a, b), {key: 1}))
        lowest += slope * int(ends[slope < 0])
    return bool(lowest > -1)


def _lower_line(size: Size, factor: Fraction) -> dict[tuple[Atom, ...], Fraction]:
    """Terms whose sum is at most `factor * size`. Quotients become fractions, and so can cancel."""
    found: dict[tuple[Atom, ...], Fraction] = defaultdict(Fraction)
    for key, n in terms(size).items():
        if len(key) == 1 and key[0].kind == "//" and isinstance(below := key[0].operands[1], int):
            above = key[0].operands[0]
            for own, slope in _lower_line(above, factor * n / below).items():
                found[own] += slope
            if factor * n > 0:
                found[()] -= factor * n * Fraction(below - 1, below)
        else:
            found[key] += factor * n
    return found


def least(size: Size) -> int:
    """A number that `size` is never below."""
    return int(_bounds(size)[0]) if isinstance(size, Open) else size


def most(size: Size) -> int:
    """A number that `size` is never above."""
    return int(_bounds(size)[1]) if isinstance(size, Open) else size


def smaller(a: Size, b: Size) -> Size:
    return a if at_most(a, b) else b if at_most(b, a) else _extreme("min", a, b)


def larger(a: Size, b: Size) -> Size:
    return b if at_most(a, b) else a if at_most(b, a) else _extreme("max", a, b)


def _extreme(kind: str, a: Size, b: Size) -> Size:
    return _atom(_space(a, b), kind, *sorted((a, b), key=str))


def capped(limit: int, size: Size) -> int:
    """The smaller of the two; but `limit` if `size` is open, since it may then reach that."""
    return limit if isinstance(size, Open) else min(limit, size)


_FROM_TIR: dict[type, Callable[[Size, Size], Size]] = {
    tirx.Add: operator.add,
    tirx.Sub: operator.sub,
    tirx.Mul: operator.mul,
    tirx.FloorDiv: operator.floordiv,
    tirx.FloorMod: operator.mod,
    tirx.Min: smaller,
    tirx.Max: larger,
}


def whole(given: Size, bound: Mapping[tirx.Var, Size] | None = None) -> Size:
    """`int`, but for an expression of named sizes, or of the variables in `bound`, its `Open`."""
    if isinstance(given, Open):
        return given
    if not isinstance(given, tvm.ir.Expr) or isinstance(given, tirx.IntImm):
        return int(given)
    if bound and given in bound:
        return bound[given]
    if type(given) in _FROM_TIR:
        return _FROM_TIR[type(given)](whole(given.a, bound), whole(given.b, bound))
    if isinstance(given, tirx.Cast) and "int" in str(given.value.ty.dtype):
        inner = whole(given.value, bound)
        return in_float32(inner) if str(given.ty.dtype) == "float32" else inner
    if isinstance(given, tirx.Cast) and isinstance(given.value, tirx.Cast):
        return whole(given.value, bound)
    space = current.get()
    if space and isinstance(given, tvm.ir.Var) and (name := space.name_of(given)):
        return space.size(name)
    raise NotStatic(f"the size {given} is known only at run time")


def _mapped(value: object, change: Callable[[Open], object]) -> object:
    """`value` itself if it holds no open size."""
    if isinstance(value, Open):
        return change(value)
    if isinstance(value, tuple | list):
        new = [_mapped(each, change) for each in value]
        same = all(map(operator.is_, new, value))
        return value if same else getattr(type(value), "_make", type(value))(new)
    if not dataclasses.is_dataclass(value) or isinstance(value, type):
        return value
    old = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    made = {name: _mapped(each, change) for name, each in old.items()}
    same = all(made[name] is old[name] for name in old)
    return value if same else dataclasses.replace(value, **made)


def at(value: _Value, values: Mapping[str, int]) -> _Value:
    """A size, a shape or a workload where the names have `values`."""
    return cast(_Value, _mapped(value, lambda size: evaluated(size, values)))


def typical(value: _Value, scale: float = 1) -> _Value:
    """The same where each name has `scale` times its typical value. It is only for plans."""

    def usual(size: Open) -> int:
        values = {
            name: min(math.ceil((it.typical or 1) * scale), it.limit)
            for name, it in size.space.names.items()
        }
        return int(evaluated(size, values))

    return cast(_Value, _mapped(value, usual))


def is_open(value: object) -> bool:
    """Whether a size, a shape or a workload depends on a named size."""
    if isinstance(value, tuple | list):
        return any(map(is_open, value))
    if dataclasses.is_dataclass(value):
        return any(is_open(getattr(value, each.name)) for each in dataclasses.fields(value))
    return isinstance(value, Open)


def broadcast(*shapes: tuple[Size, ...]) -> tuple[Size, ...]:
    """NumPy's rule, for shapes that are known to meet it."""
    if not is_open(shapes):
        return np.broadcast_shapes(*shapes)
    axes = itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
    wide = [set(axis) - {1} or {1} for axis in axes][::-1]
    if any(len(each) > 1 for each in wide):
        raise NotStatic(f"the shapes {shapes} may not broadcast")
    return tuple(each.pop() for each in wide)


def expressions(value: _Value) -> _Value:
    """A size or a shape with TIR's expressions for its open sizes."""
    return cast(_Value, _mapped(value, Open.asobject))
