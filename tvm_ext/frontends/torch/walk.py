"""Converts an FX graph node by node. What has constant inputs is computed by PyTorch itself."""

import contextlib
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, MutableMapping
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
import torch
from torch import fx
from tvm import relax

from tvm_ext.frontends import limits, provenance, refusals
from tvm_ext.frontends.torch import ops as torch_ops
from tvm_ext.frontends.torch import symbols
from tvm_ext.frontends.torch.ops.call import Result, Traced, as_array, dtype_name
from tvm_ext.ops import arithmetic
from tvm_ext.ops.array import Array, emitting, full, iota, site
from tvm_ext.ops.tensors import NotStatic, const
from tvm_ext.support import size_rules
from tvm_ext.support.errors import Error
from tvm_ext.support.sizes import Open, latest, whole

#: What a node holds for TVM. A branch of `cond` is a graph.
Value: TypeAlias = "relax.Expr | fx.GraphModule | Traced"

_NUMBERS = {torch.SymInt: "int64", torch.SymFloat: "float64"}


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """A dense array, also of bfloat16."""
    dense = (tensor if tensor.layout == torch.strided else tensor.to_dense()).detach().cpu()
    name = dtype_name(dense.dtype)
    return dense.float().numpy().astype(name) if name == "bfloat16" else dense.resolve_neg().numpy()


def folded(nodes: Iterable[fx.Node], weights: Collection[str]) -> set[fx.Node]:
    """The nodes whose values follow from the `weights` alone. Quantized ones stay integers."""
    found: set[fx.Node] = set()
    for node in nodes:
        tags = getattr(node.target, "tags", None)
        is_pure = tags is not None and torch.Tag.nondeterministic_seeded not in tags
        computes = (
            is_pure and not node.target._schema.is_mutable
        ) or node.target is operator.getitem
        computes = computes and "decomposed.dequantize_per_" not in str(node.target)
        if node.name in weights or (computes and found.issuperset(node.all_input_nodes)):
            found.add(node)
    return found


def needed(graph: fx.Graph) -> list[fx.Node]:
    """The nodes, less the checks on sizes that tracing adds, and what only they use."""
    checks = {torch.ops.aten._assert_scalar.default, torch.ops.aten._assert_tensor_metadata.default}
    checks.add(torch.ops.aten.sym_constrain_range_for_size.default)
    unused: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        if node.target in checks or (node.users and unused.issuperset(node.users)):
            unused.add(node)
    return [node for node in graph.nodes if node not in unused]


def refuse_unsupported(
    module: fx.GraphModule, weights: Collection[str], custom: Collection[str]
) -> None:
    missing = defaultdict(list)
    for graph in (each.graph for each in module.modules() if isinstance(each, fx.GraphModule)):
        known = folded(graph.nodes, weights if graph is module.graph else ())
        for node in needed(graph):
            if node.op != "call_function" or node in known or torch_ops.rule_for(node.target):
                continue
            name = node.target.__name__
            if name not in torch_ops.LEFT_TO_TVM and name not in custom:
                missing[name].append(repr(node.name))
    refusals.refuse_unsupported(missing)


@dataclass
class Walk:
    """`values` is shared with `stock`, TVM's converter. `custom` names the user's own operators."""

    builder: relax.BlockBuilder
    values: MutableMapping[fx.Node, Value]
    stock: Callable[[fx.Node], relax.Expr]
    custom: Collection[str]
    #: What PyTorch has computed. It becomes a constant when a kernel reads it.
    known: dict[fx.Node, Traced] = field(default_factory=dict)

    def run(self, module: fx.GraphModule, weights: dict[str, torch.Tensor]) -> list[relax.Expr]:
        """The graph's outputs. Its inputs are in `values` or in `weights`."""
        constant = folded(module.graph.nodes, weights)
        for node in needed(module.graph):
            if node.op == "placeholder" and node.name in weights:
                self.known[node] = weights[node.name]
            elif node.op == "get_attr":
                self.values[node] = getattr(module, node.target)
            elif node.op == "call_function":
                name = node.target.__name__
                with refusals.converting(self.builder, name, repr(node.name)):
                    if node in constant and name not in self.custom:
                        self.known[node] = self._fold(node)
                    else:
                        self.values[node] = self._convert(node)
                        provenance.note(node.name, self.values[node])
        outputs = fx.node.map_arg(module.graph.output_node().args[0], self._output)
        leaves = outputs if isinstance(outputs, list | tuple) else [outputs]
        return [const(each) if isinstance(each, int | float) else each for each in leaves]

    def _output(self, node: fx.Node) -> Value:
        """What `item()` gives has the type of Python's number."""
        value, dtype = self._value(node), _NUMBERS.get(type(node.meta.get("val")))
        if isinstance(value, Open):
            with emitting(self.builder, "an output"):
                return as_array(value, "int64").expr
        is_tensor = isinstance(getattr(value, "ty", None), relax.TensorType)
        return self.builder.emit(relax.op.astype(value, dtype)) if dtype and is_tensor else value

    def _fold(self, node: fx.Node) -> Traced:
        if isinstance(traced := node.meta.get("val"), torch.Tensor):
            limits.check_tensor("its result", [n for n in traced.shape if isinstance(n, int)])
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._known)
        with torch.no_grad():
            result = node.target(*args, **kwargs)
        return result.zero_() if "empty" in node.target.__name__ else result

    def _known(self, node: fx.Node) -> Traced:
        if node not in self.known:
            raise Error("it mixes a custom converter's constants with PyTorch's.")
        return self.known[node]

    def _value(self, node: fx.Node) -> Value:
        if node not in self.values:
            known = self.known[node]
            self.values[node] = const(to_numpy(known)) if isinstance(known, torch.Tensor) else known
        return self.values[node]

    def _convert(self, node: fx.Node) -> relax.Expr:
        if size_rules.active() and isinstance(number := node.meta.get("val"), torch.SymInt):
            with contextlib.suppress(NotStatic):
                return symbols.size_of(number)
        for each in node.all_input_nodes:
            self._value(each)
        if size_rules.active() and node.target is torch.ops.aten.arange.start_step:
            return self._range(node)
        rule = torch_ops.rule_for(node.target)
        if rule is None or node.target.__name__ in self.custom:
            return self.stock(node)
        traced = node.meta.get("val")
        expected = list(traced) if isinstance(traced, list | tuple) else [traced]
        try:
            found = _empty(expected) or rule(self._arguments(node), Result(node))
        except NotStatic:
            if (
                not any(map(_is_symbolic, (node, *node.all_input_nodes)))
                or "index" in node.target.__name__
                or size_rules.active()
            ):
                raise
            return self.stock(node)
        results = list(map(_as_traced, found if isinstance(found, list) else [found], expected))
        return relax.Tuple(results) if isinstance(traced, list | tuple) else results[0]

    def _range(self, node: fx.Node) -> relax.Expr:
        arguments, traced = self._arguments(node), node.meta["val"]
        start, step = (as_array(arguments[name], "int64") for name in ("start", "step"))
        if any(isinstance(arguments[name], float) for name in ("start", "step")):
            raise NotStatic
        return _as_traced(iota(symbols.size_of(traced.shape[0])) * step + start, traced)

    def _arguments(self, node: fx.Node) -> dict[str, object]:
        """All of them by name, with the defaults filled in."""

        def converted(each: fx.Node) -> "Array | Value":
            value = self.values[each]
            return (
                Array(value) if isinstance(getattr(value, "ty", None), relax.TensorType) else value
            )

        args, kwargs = fx.node.map_arg((node.args, node.kwargs), converted)
        return {
            each.name: args[at] if at < len(args) else kwargs.get(each.name, each.default_value)
            for at, each in enumerate(node.target._schema.arguments)
        }


def _is_symbolic(node: fx.Node) -> bool:
    traced = node.meta.get("val")
    sizes = traced.shape if isinstance(traced, torch.Tensor) else [traced]
    return any(isinstance(size, torch.SymInt) for size in sizes)


def _empty(expected: list[torch.Tensor]) -> list[Array]:
    """The results, if none has any element."""
    shapes = [getattr(each, "shape", ()) for each in expected]
    if not all(all(isinstance(size, int) for size in shape) and 0 in shape for shape in shapes):
        return []
    return [full(tuple(each.shape), 0, dtype_name(each.dtype)) for each in expected]


def _as_traced(found: "Array | relax.Expr", traced: Traced) -> relax.Expr:
    """A result in the type that PyTorch gives it. A wrong shape would be a fault of ours."""
    result = found if isinstance(found, Array) else Array(found)
    if not isinstance(traced, torch.Tensor):
        return result.expr
    refusals.check_result(result.expr)
    pairs = zip(result.shape, traced.shape, strict=False)
    clash = any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs)
    if size_rules.active() and result.rank == traced.ndim:
        for own, size in zip(result.shape, traced.shape, strict=True):
            with contextlib.suppress(NotStatic):
                size_rules.require_equal(site.get().node, latest(whole(own)), symbols.size_of(size))
    if clash or result.rank != traced.ndim:
        raise Error(
            f"its result has shape {list(result.shape)}, not PyTorch's {list(traced.shape)}."
        )
    return arithmetic.cast(result, dtype_name(traced.dtype)).expr
