"""Evaluates functions of one 8-bit tensor on all of its 256 values."""

import re
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tvm_ext.passes import algebra
from tvm_ext.passes.graph import Anchor, Dequantize, Elementwise, Grid, Opaque, Value
from tvm_ext.support.relax_utils import op_name
from tvm_ext.workloads import Relu, Step
from tvm_ext.workloads.epilogue import KINDS

#: Relax operators that stay opaque in the graph, but treat each element alone.
_OPAQUE: dict[str, Callable[..., np.ndarray]] = {
    "where": np.where,
    "round": np.rint,
    "isnan": np.isnan,
    "isinf": np.isinf,
    **{
        name: getattr(np, name)
        for name in (
            *("less", "less_equal", "greater", "greater_equal", "equal", "not_equal", "sign"),
            *("logical_and", "logical_or", "logical_not", "sin", "cos", "tan", "sinh", "cosh"),
            *("asin", "acos", "atan", "asinh", "acosh", "atanh"),
        )
    },
}
#: The kernels that `ops.arithmetic` writes, by their names.
_KERNELS = re.compile(r"(log1p|expm1)\d*")
#: The most operators between the bytes and a result.
_DEEPEST = 64


class Table(NamedTuple):
    """A value is `values` of the bytes of `root`, read as unsigned."""

    root: Value
    values: np.ndarray


def every_byte(dtype: str) -> np.ndarray:
    return np.arange(256, dtype="uint8").view(dtype)


def reals(grid: Grid) -> np.ndarray:
    return (every_byte(grid.dtype).astype("float32") - grid.zero) * np.float32(grid.scale)


def _function(value: Value) -> tuple[Callable[..., np.ndarray], list[Value]] | None:
    match value.op:
        case Elementwise(name):
            return algebra.ELEMENTWISE[name], value.inputs
        case Step(kind, params):
            return lambda *given: KINDS[kind].reference(*given, *params), value.inputs
        case Anchor(workload=Relu() as relu):
            return relu.reference, value.inputs
        case Opaque(binding) if op_name(binding.value) == "relax.call_tir":
            kernel = _KERNELS.fullmatch(binding.value.args[0].name_hint)
            return (
                (getattr(np, kernel[1]), value.inputs)
                if kernel and len(value.inputs) == 1
                else None
            )
        case Opaque(binding, _, arguments):
            known = _OPAQUE.get(op_name(binding.value).removeprefix("relax."))
            return (known, list(arguments)) if known else None
    return None


class Tables:
    """Remembers the tables that became layers, so that a run of them is composed into one."""

    def __init__(self) -> None:
        self._known: dict[Value, Table | None] = {}
        #: The grids that each root was read on.
        self.grids: dict[Value, list[Grid]] = defaultdict(list)

    def note(self, made: Value, root: Value, table: np.ndarray) -> None:
        self._known[made] = Table(root, table)

    def of(self, value: Value, depth: int = _DEEPEST) -> Table | None:
        if value not in self._known and depth:
            self._known[value] = self._evaluated(value, depth)
        return self._known.get(value)

    def _evaluated(self, value: Value, depth: int) -> Table | None:
        if isinstance(value.op, Dequantize):
            (data,), grid = value.inputs, value.op.grid
            root, table = self._known.get(data) or Table(data, every_byte(grid.dtype))
            self.grids[data].append(grid)
            return Table(root, reals(grid)[table.view("uint8")])
        if not (found := _function(value)):
            return None
        roots, given = set(), []
        for each in found[1]:
            if each.array is not None and each.array.size == 1:
                given.append(each.array.reshape(()))
            elif each.shape == value.shape and (known := self.of(each, depth - 1)):
                roots.add(known.root)
                given.append(known.values)
            else:
                return None
        if len(roots) != 1:
            return None
        with np.errstate(all="ignore"):
            return Table(roots.pop(), found[0](*given).astype(value.dtype))
