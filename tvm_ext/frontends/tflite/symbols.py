"""Evaluates the body of a WHILE on symbols, to find out what kind of loop it is.

Whatever is linear in the step's input and the states is held as a matrix. So a recurrent layer's
weights come out the same, however its products and splits are spelt.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import tflite

from tvm_ext.frontends.tflite.ops import operator as schema

#: Stands for the number of the step. It only meets constants, so one value speaks for all.
STEP = 1_000_003

_OPTIONS = {
    "ADD": tflite.AddOptions,
    "SUB": tflite.SubOptions,
    "MUL": tflite.MulOptions,
    "FULLY_CONNECTED": tflite.FullyConnectedOptions,
}
_FUSED = {tflite.ActivationFunctionType.RELU: "RELU", tflite.ActivationFunctionType.TANH: "TANH"}


@dataclass(frozen=True, eq=False)
class Linear:
    """[the step's input, the states, 1] @ matrix, for each of a batch."""

    matrix: np.ndarray


@dataclass(frozen=True, eq=False)
class Call:
    """An operator that is neither linear nor constant here. Without a name, any value at all."""

    name: str
    operands: Sequence["Term"] = ()
    proto: tflite.Operator | None = None


@dataclass(frozen=True, eq=False)
class Steps:
    """A sequence whose current step is `value`."""

    value: Linear


Term: TypeAlias = np.ndarray | Linear | Call | Steps


def operands(term: Term, name: str) -> Sequence[Term]:
    """Those of `term`, if it is a call of that operator."""
    return term.operands if isinstance(term, Call) and term.name == name else ()


def either_way(term: Term, name: str) -> Iterator[tuple[Term, Term]]:
    """The two operands of a commutative call, in both orders."""
    if len(given := operands(term, name)) == 2:
        yield from ((given[0], given[1]), (given[1], given[0]))


def equals(term: Term, *numbers: int) -> bool:
    return isinstance(term, np.ndarray) and term.ravel().tolist() == list(numbers)


def evaluate(
    model: tflite.Model,
    graph: tflite.SubGraph,
    name_of: Callable[[tflite.Operator], str],
    given: Sequence[Term],
) -> list[Term]:
    """The graph's outputs."""
    known = dict(zip(schema.inputs_of(graph), given, strict=True))

    def term(index: int) -> Term:
        if index not in known:
            tensor = graph.Tensors(index)
            stored = None if schema.is_quantized(tensor) else schema.stored_value(model, tensor)
            known[index] = Call("") if stored is None else stored
        return known[index]

    for proto in map(graph.Operators, range(graph.OperatorsLength())):
        name, inputs = name_of(proto), [term(x) for x in schema.inputs_of(proto) if x >= 0]
        results = _simplified(name, graph, proto, inputs) or [Call(name, inputs, proto)]
        options = schema.options_of(proto, _OPTIONS[name]) if name in _OPTIONS else None
        if options and (code := options.FusedActivationFunction()):
            results = [Call(_FUSED.get(code, ""), results)]
        if len(results) == proto.OutputsLength():
            known.update(zip(schema.outputs_of(proto), results, strict=True))
    return list(map(term, schema.outputs_of(graph)))


def _simplified(
    name: str, graph: tflite.SubGraph, proto: tflite.Operator, inputs: Sequence[Term]
) -> list[Term] | None:
    shape = schema.tensor_shape(graph.Tensors(proto.Outputs(0))) if proto.OutputsLength() else []
    match name, inputs:
        case "ADD", [np.ndarray() as a, np.ndarray() as b]:
            return [np.asarray(a + b)]
        case "RESHAPE", [np.ndarray() as a, *_] if a.size == 1:
            return [a.reshape([1] * len(shape))]
        case "CONCATENATION", _ if all(isinstance(x, np.ndarray) and x.ndim == 1 for x in inputs):
            return [np.concatenate(inputs)]  # type: ignore[arg-type]
        case "CONCATENATION", [_, whole, _] if all(
            0 in schema.tensor_shape(graph.Tensors(proto.Inputs(at))) for at in (0, 2)
        ):
            return [whole]
        case "GATHER", [Steps(value), np.ndarray() as at] if at.shape == () and at == STEP:
            options = schema.options_of(proto, tflite.GatherOptions)
            return None if options and (options.Axis() or options.BatchDims()) else [value]
        case "ADD", [Linear(a), Linear(b)] if a.shape == b.shape:
            return [Linear(a + b)]
        case "ADD", [Linear(a), np.ndarray() as b] | [np.ndarray() as b, Linear(a)]:
            return (
                [Linear(_shifted(a, b))] if b.shape in ((), a.shape[1:], (1, a.shape[1])) else None
            )
        case "FULLY_CONNECTED", [Linear(a), np.ndarray() as weight, *bias] if len(shape) == 2:
            if a.shape[1] == weight.shape[1] and all(isinstance(x, np.ndarray) for x in bias):
                return [Linear(_shifted(a @ weight.T, np.asarray(bias[0] if bias else 0)))]
        case "SPLIT", [axis, Linear(a)] if equals(axis, 1) or equals(axis, -1):
            return list(map(Linear, np.split(a, proto.OutputsLength(), 1)))
        case "STRIDED_SLICE", [Linear(a), np.ndarray() as first, np.ndarray(), steps]:
            options = schema.options_of(proto, tflite.StridedSliceOptions)
            source = schema.tensor_shape(graph.Tensors(proto.Inputs(0)))
            masks = options.EllipsisMask() | options.NewAxisMask() | options.ShrinkAxisMask()
            if equals(steps, 1, 1) and not masks and shape[0] == source[0]:
                start = 0 if options.BeginMask() & 2 else first[1]
                return [Linear(a[:, start:][:, : shape[1]])]
    return None


def _shifted(matrix: np.ndarray, bias: np.ndarray) -> np.ndarray:
    return np.vstack([matrix[:-1], matrix[-1:] + bias])
