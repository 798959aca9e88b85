"""PyTorch's symbolic sizes as named ones, and what its tracing assumed of them as rules."""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar

import sympy
import torch
from torch.export import ExportedProgram

from tvm_ext.support import size_rules, sizes
from tvm_ext.support.errors import Error
from tvm_ext.support.named_sizes import MAX_ELEMENTS, Named, usual_value
from tvm_ext.support.size_scaling import scaled
from tvm_ext.support.sizes import NotStatic, Size

_values: ContextVar[Mapping[sympy.Expr, Size]] = ContextVar("tvm_ext_torch_symbols")
#: As Relax takes them.
input_shapes: ContextVar[Mapping[str, list[Size]]] = ContextVar("tvm_ext_torch_inputs")
_FUNCTIONS: dict[str, Callable[[Size, Size], Size]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Pow": lambda base, power: math.prod([base] * power) if power > 0 else base.refuse(),
    "Max": sizes.larger,
    "Min": sizes.smaller,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
}
_WHO = "PyTorch's trace"


def named(
    program: ExportedProgram, inputs: Mapping[str, torch.Tensor]
) -> dict[str, list[int | str]]:
    """The shapes of `inputs`, each symbol named after the first axis that has it."""
    names: dict[sympy.Expr, str] = {}

    def name(put: str, axis: int, size: torch.SymInt) -> str:
        bounds = program.range_constraints.get(size.node.expr)
        most = int(bounds.upper) if bounds and bounds.upper < MAX_ELEMENTS else None
        usual = size.node.hint or min(usual_value(axis, inputs[put].ndim), most or MAX_ELEMENTS)
        return names.setdefault(size.node.expr, str(Named(f"{put}_{axis}", int(usual), most)))

    return {
        put: [x if isinstance(x, int) else name(put, at, x) for at, x in enumerate(value.shape)]
        for put, value in inputs.items()
    }


@contextlib.contextmanager
def standing_for(
    program: ExportedProgram,
    inputs: Mapping[str, torch.Tensor],
    shapes: Mapping[str, Sequence[Size]],
) -> Iterator[None]:
    """In this block the symbols of `inputs` have the values in `shapes`."""
    pairs = [pair for x in inputs for pair in zip(inputs[x].shape, shapes[x], strict=True)]
    traced = [(size.node, value) for size, value in pairs if isinstance(size, torch.SymInt)]
    values: dict[sympy.Expr, Size] = {}
    for node, value in sorted(traced, key=lambda pair: not pair[0].expr.is_Symbol):
        # A derived Dim is a multiple of a symbol, plus a constant.
        for symbol in node.expr.free_symbols:
            shift, times = int(node.expr.subs(symbol, 0)), int(node.expr.coeff(symbol))
            values.setdefault(symbol, (value - shift) // times)
    token = _values.set(values)
    given = input_shapes.set({name: sizes.expressions(list(shapes[name])) for name in inputs})
    try:
        for node, value in traced:
            size_rules.require_equal(_WHO, sizes.latest(value), _size(node.expr))
        for expr, bounds in program.range_constraints.items():
            # It takes every size to be at least 2, only to tell it from one that broadcasts.
            if expr in values and bounds.lower > 2:
                size_rules.require_at_least(_WHO, _size(expr), int(bounds.lower))
            if expr in values and bounds.upper < MAX_ELEMENTS:
                size_rules.require_at_least(_WHO, int(bounds.upper), _size(expr))
        asserted = program.graph.find_nodes(
            op="call_function", target=torch.ops.aten._assert_scalar.default
        )
        facts = [each.args[0].meta["val"].node.expr for each in asserted if each.all_input_nodes]
        facts += [each.expr for node, _ in traced[:1] for each in node.shape_env.guards]
        for fact in facts:
            if fact.free_symbols <= values.keys():
                _require(fact)
        yield
    finally:
        _values.reset(token)
        input_shapes.reset(given)


def _require(fact: sympy.Basic) -> None:
    """The model's own Python may have branched on it."""
    kind = type(fact).__name__
    if kind == "And":
        for each in fact.args:
            _require(each)
        return
    with contextlib.suppress(NotStatic):
        if isinstance(fact, sympy.Rel):
            left, right = map(_size, fact.args)
            low, high = (left, right) if kind.endswith("LessThan") else (right, left)
            least = low + kind.startswith("Strict")
            if kind == "Equality":
                size_rules.require_equal(_WHO, left, right)
            elif kind == "Unequality" and not {left, right} & {0, 1}:
                distance = sizes.larger(left - right, right - left)
                size_rules.require_at_least(f"{_WHO}, in which {left} is not {right},", distance, 1)
            elif kind != "Unequality" and least not in (1, 2):
                size_rules.require_at_least(_WHO, high, least)
            return
    if kind == "Or":  # The part that held for the example is enough.
        usual = {symbol: sizes.typical(value) for symbol, value in _values.get().items()}
        if held := [each for each in fact.args if each.subs(usual)]:
            return _require(held[0])
    raise Error(f"{_WHO} assumes {fact}, which cannot be checked.", "Export it with static sizes.")


def _size(expr: sympy.Expr) -> Size:
    if expr.is_Integer:
        return int(expr)
    if expr in _values.get({}):
        return sizes.latest(_values.get()[expr])
    if type(expr).__name__ == "TruncToInt":  # As `interpolate` scales a size.
        factor, real = expr.args[0].as_coeff_Mul()
        if type(real).__name__ == "ToFloat" and factor > 0:
            return scaled(_WHO, "float64", _size(real.args[0]), float(factor))
    if type(expr).__name__ not in _FUNCTIONS:
        raise NotStatic
    return functools.reduce(_FUNCTIONS[type(expr).__name__], map(_size, expr.args))


def size_of(traced: int | torch.SymInt) -> Size:
    """Raises `NotStatic` unless it is fixed, or follows from named sizes."""
    return _size(traced.node.expr) if isinstance(traced, torch.SymInt) else traced
