"""LSTM, GRU and RNN."""

import functools
from collections.abc import Callable, Iterator, Sequence

from tvm import tirx

from tvm_ext.frontends.onnx.ops.node import Converter, Node
from tvm_ext.ops import recurrent
from tvm_ext.ops.array import Array, concat, full, stack
from tvm_ext.ops.recurrent import Function
from tvm_ext.support import scalar
from tvm_ext.support.errors import Error
from tvm_ext.support.scalar import number

#: Each activation, with the defaults of the alpha and beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., tirx.Expr], tuple[float, ...]]] = {
    "affine": (lambda x, a, b: x * a + b, (1, 0)),
    "elu": (lambda x, a: tirx.Select(x > 0, x, a * scalar.expm1(x)), (1,)),
    "hardsigmoid": (lambda x, a, b: scalar.clip(x * a + b, 0, 1), (0.2, 0.5)),
    "leakyrelu": (lambda x, a: tirx.Select(x < 0, x * a, x), (0.01,)),
    "relu": (scalar.relu, ()),
    "scaledtanh": (lambda x, a, b: a * tirx.tanh(b * x), (1, 1)),
    "sigmoid": (tirx.sigmoid, ()),
    "softplus": (lambda x: scalar.relu(x) + scalar.log1p(tirx.exp(-tirx.abs(x))), ()),
    "softsign": (lambda x: x / (tirx.abs(x) + number(1, x)), ()),
    "tanh": (tirx.tanh, ()),
    "thresholdedrelu": (lambda x, a: tirx.Select(x > a, x, number(0, x)), (1,)),
}
_USUAL = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}


def _activations(node: Node, directions: int) -> Iterator[Function]:
    """Those of each direction in turn. Each uses up the alphas and betas that it takes."""
    given = [iter(node.attr(f"activation_{name}", [])) for name in ("alpha", "beta")]
    names = [name.decode() for name in node.attr("activations", [])]
    for name in names or _USUAL[node.proto.op_type] * directions:
        if name.lower() not in _ACTIVATIONS:
            raise Error(f"its activation {name!r} is not one of ONNX's.")
        function, defaults = _ACTIVATIONS[name.lower()]
        settings = [next(values, usual) for values, usual in zip(given, defaults, strict=False)]
        yield functools.partial(_applied, function, settings) if settings else function


def _applied(function: Callable[..., tirx.Expr], settings: list[float], x: tirx.Expr) -> tirx.Expr:
    return function(x, *(number(each, x) for each in settings))


def _parts(x: Array, order: Sequence[int]) -> Array:
    """The equal parts of the first axis, in another order."""
    parts = x.split(0, [x.shape[0] // len(order)] * len(order))
    return concat([parts[at] for at in order], 0)


def _direction(
    node: Node, which: int, functions: list[Function]
) -> tuple[recurrent.Cell, Array, Array, dict[str, Array]]:
    """The cell of one direction, the weights and the bias of its input, and its own weights."""
    weight, own = (node.array(number).select(0, which) for number in (1, 2))
    rows, size = own.shape
    biases = node.optional(3) or full([which + 1, 2 * rows], 0, own.dtype)
    outer, inner = biases.select(0, which).split(0, [rows, rows])
    if node.proto.op_type == "RNN":
        return (
            recurrent.Plain(*functions),
            weight,
            outer + inner,
            {"recurrent": own.transpose(1, 0)},
        )
    if node.proto.op_type == "GRU":
        gates, new = own.transpose(1, 0).split(1, [2 * size, size])
        gates_bias, new_bias = inner.split(0, [2 * size, size])
        bias = outer + concat([gates_bias, full([size], 0, own.dtype)], 0)
        gru = recurrent.Gru(functions[0], functions[1], bool(node.attr("linear_before_reset")))
        return gru, weight, bias, {"gates": gates, "new": new, "new_bias": new_bias}
    order = [0, 2, 3, 1]  # ONNX has input, output, forget, cell.
    weights = {"recurrent": _parts(own, order).transpose(1, 0)}
    if peepholes := node.optional(7):
        enter, leave, stay = peepholes.select(0, which).split(0, [size] * 3)
        weights["peephole"] = stack([enter, stay, stay, leave], 0)
    gate, activation, last = functions
    lstm = recurrent.Lstm(gate, activation, last, "forget" if node.attr("input_forget") else "")
    return lstm, _parts(weight, order), _parts(outer + inner, order), weights


def layer(node: Node) -> list[Array]:
    direction = node.choice("direction", "forward", "reverse", "bidirectional")
    ways = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]

    def time_first(x: Array) -> Array:
        return x.transpose(1, 0, 2) if node.attr("layout") else x

    x, size, is_lstm = (
        time_first(node.array()),
        node.array(2).shape[2],
        node.proto.op_type == "LSTM",
    )
    zeros = full([len(ways), x.shape[1], size], 0, x.dtype)
    initial = [time_first(s) if (s := node.optional(n)) else zeros for n in (5, 6)[: 1 + is_lstm]]
    activations, limit, results = _activations(node, len(ways)), node.attr("clip"), []
    for which, backwards in enumerate(ways):
        functions = [next(activations) for _ in _USUAL[node.proto.op_type]]
        if limit is not None:
            functions[:2] = (functools.partial(_clipped, each, limit) for each in functions[:2])
        cell, weight, bias, weights = _direction(node, which, functions)
        projected, states = x @ weight.transpose(1, 0) + bias, [s.select(0, which) for s in initial]
        lengths = node.optional(4)
        results.append(
            recurrent.run(cell, projected, states, weights, lengths=lengths, backwards=backwards)
        )
    outputs, *finals = zip(*results, strict=True)
    sequence = stack(outputs, 1)
    sequence = sequence.transpose(2, 0, 1, 3) if node.attr("layout") else sequence
    return [sequence, *(time_first(stack(each, 0)) for each in finals)]


def _clipped(function: Function, limit: float, x: tirx.Expr) -> tirx.Expr:
    return function(scalar.clip(x, -limit, limit))


#: All work half floats out in float32.
FUNCTIONS: dict[str, Converter] = dict.fromkeys(_USUAL, layer)
