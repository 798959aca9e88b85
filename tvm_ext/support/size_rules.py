"""The rules that a model's named sizes must meet. A module keeps them in an attribute of "main"."""

import ast
import contextlib
import json
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from tvm import relax, tirx

from tvm_ext.support import sizes
from tvm_ext.support.errors import Error
from tvm_ext.support.named_sizes import MAX_ELEMENTS, Named, Rule, is_name, usual_value
from tvm_ext.support.sizes import Open, Size

ATTR = "tvm_ext.sizes"
_FORMAT = 1
_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}


@dataclass(frozen=True)
class Condition:
    """`left` equals `right`, or else is at least that. It may rely on the conditions before it."""

    left: Size
    right: Size
    is_equation: bool
    text: str

    @property
    def rule(self) -> Rule:
        return Rule(tuple(sorted(sizes.names(self.left, self.right))), self.text)


class Rules(sizes.Space):
    def __init__(self, names: Iterable[Named]) -> None:
        super().__init__({each.name: each for each in names})
        self.conditions: list[Condition] = []
        self._limited: set[Size] = set()

    @property
    def stated(self) -> tuple[Rule, ...]:
        """Each name's range, the conditions, and the rule on memory: all that a call must meet."""
        ranges = (
            Rule((name,), f"{name} must be from 1 to {it.limit:,}")
            for name, it in self.names.items()
        )
        memory = Rule(tuple(self.names), "the model's tensors are too large to be indexed")
        return (*ranges, *(each.rule for each in self.conditions), memory)

    def add(self, condition: Condition) -> None:
        """From here on, sizes are worked out as if it held."""
        left, right = condition.left, condition.right
        if left == right or (not condition.is_equation and sizes.at_most(right, left)):
            return
        usual = sizes.typical((left, right))
        if usual[0] < usual[1] or (condition.is_equation and usual[0] != usual[1]):
            at = ", ".join(f"{x}={self.names[x].typical}" for x in condition.rule.names)
            raise Error(
                f"{condition.text}{f', which fails at the typical {at}' if at else ''}.",
                'Give other sizes, or typical values that suit the model, as in "h=256".',
            )
        self.conditions.append(condition)
        if condition.is_equation:
            simple, other = sorted((left, right), key=_complexity)
            self.equal[other.text] = simple
        else:
            self._never_negative(left - right)
        self.known.clear()

    def _never_negative(self, room: Size) -> None:
        """The least of a quotient also tells that of what is divided."""
        if not isinstance(room, Open) or sizes.least(room) >= 0:
            return
        self.least[sizes.varying(room)] = least = -room.terms.get((), 0)
        match [(key, n) for key, n in room.terms.items() if key]:
            case [((sizes.Atom(kind="//", operands=(above, int(below))),), 1)]:
                self._never_negative(above - least * below)

    def hold(self, what: str, shape: Sequence[Size]) -> None:
        """A tensor is not empty, and kernels can index it."""
        for size in filter(sizes.is_open, shape):
            self.add(Condition(size, 1, False, f"{what} would be empty unless {size} >= 1"))
        if sizes.is_open(count := math.prod(shape)) and count not in self._limited:
            self._limited.add(count)
            text = f"{what} may have at most {MAX_ELEMENTS:,} elements"
            self.add(Condition(MAX_ELEMENTS, count, False, text))

    def attached(self, main: relax.Function) -> relax.Function:
        stored = {
            "format": _FORMAT,
            "names": list(map(str, self.names.values())),
            "rules": [[str(x.left), str(x.right), x.is_equation, x.text] for x in self.conditions],
        }
        return main.with_attr(ATTR, json.dumps(stored))

    @classmethod
    def of(cls, main: relax.Function) -> "Rules | None":
        """The inverse of `attached`."""
        if ATTR not in main.attrs:
            return None
        stored = json.loads(str(main.attrs[ATTR]))
        if stored["format"] != _FORMAT:
            raise Error("The module's named sizes are in a newer format.", "Upgrade tvm_ext.")
        rules = cls(map(Named.parse, stored["names"]))
        rules.variables["int64"] |= {var.name: var for var in _open_variables(main)}
        with within(rules):
            for left, right, *rest in stored["rules"]:
                rules.add(Condition(rules.parsed(left), rules.parsed(right), *rest))
        return rules

    @classmethod
    def of_variables(cls, main: relax.Function) -> "Rules | None":
        """Without conditions, for the symbolic sizes of its parameters, if they can be names."""
        found = _open_variables(main)
        variables = {var.name: var for var in found if str(var.ty.dtype) == "int64"}
        if not found or len(variables) < len(found) or not all(map(is_name, variables)):
            return None
        rules = cls(Named(var.name, usual) for var, usual in found.items())
        rules.variables["int64"] |= variables
        return rules

    def parsed(self, text: str) -> Size:
        """The size that has this text."""

        def value(node: ast.expr) -> Size:
            match node:
                case ast.Constant(number):
                    return number
                case ast.Name(name):
                    return self.size(name)
                case ast.UnaryOp(_, operand):
                    return -value(operand)
                case ast.BinOp(left, op, right):
                    return _OPERATORS[type(op)](value(left), value(right))
                case ast.Call(ast.Name("float32"), [size]):
                    return sizes.in_float32(value(size))
                case ast.Call(ast.Name(kind), [one, other]):
                    pick = sizes.smaller if kind == "min" else sizes.larger
                    return pick(value(one), value(other))
            raise Error(f"The module's rule on {text} is damaged.", "Import the model again.")

        return value(ast.parse(text, mode="eval").body)


def _complexity(size: Size) -> tuple[int, int, str]:
    return sum(abs(n) * len(key) for key, n in sizes.terms(size).items()), len(str(size)), str(size)


def _open_variables(main: relax.Function) -> dict[tirx.Var, int]:
    """The variables that are whole axes of its parameters, each with the usual size there."""
    found: dict[tirx.Var, int] = {}
    for param in main.params:
        shape = getattr(getattr(param.ty, "shape", None), "values", ())
        for axis, size in enumerate(shape):
            if isinstance(size, tirx.Var):
                found.setdefault(size, usual_value(axis, len(shape)))
    return found


def active() -> Rules | None:
    rules = sizes.current.get()
    return rules if isinstance(rules, Rules) else None


@contextlib.contextmanager
def within(rules: Rules | None) -> Iterator[None]:
    """In this block, expressions of these named sizes count as known."""
    token = sizes.current.set(rules)
    try:
        yield
    finally:
        sizes.current.reset(token)


def require_equal(what: str, left: Size, right: Size) -> None:
    """`what` is the subject of "needs"."""
    _require(Condition(left, right, True, f"{what} needs {left} = {right}"))


def require_at_least(what: str, left: Size, right: Size) -> None:
    _require(Condition(left, right, False, f"{what} needs {left} >= {right}"))


def _require(condition: Condition) -> None:
    (active() or Rules(())).add(condition)
