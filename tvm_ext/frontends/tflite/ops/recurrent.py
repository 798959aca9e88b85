"""LSTM and RNN layers over whole sequences. Their states start from zero in each run."""

import functools
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import tflite
from tvm import tirx

from tvm_ext.frontends.tflite.ops.operator import Converter, Operator
from tvm_ext.ops import recurrent
from tvm_ext.ops.array import Array, concat, full, stack
from tvm_ext.ops.recurrent import Function
from tvm_ext.support import scalar
from tvm_ext.support.errors import Error
from tvm_ext.support.scalar import number

LstmOptions: TypeAlias = (
    tflite.UnidirectionalSequenceLSTMOptions | tflite.BidirectionalSequenceLSTMOptions
)
RnnOptions: TypeAlias = tflite.SequenceRNNOptions | tflite.BidirectionalSequenceRNNOptions

Weights = Sequence[Array | None]


def _activation(options: LstmOptions | RnnOptions) -> Function:
    kinds = tflite.ActivationFunctionType
    functions: dict[int, Function] = {
        kinds.NONE: lambda x: x,
        kinds.RELU: scalar.relu,
        kinds.RELU6: lambda x: scalar.clip(x, 0, 6),
        kinds.RELU_N1_TO_1: lambda x: scalar.clip(x, -1, 1),
        kinds.TANH: tirx.tanh,
    }
    if (code := options.FusedActivationFunction()) not in functions:
        raise Error(f"its activation {code} is not supported.")
    return functions[code]


def _keeping(op: Operator, state: int, limit: float) -> Function:
    """What becomes of a value that is stored in a state: it is clipped, and maybe quantized."""
    grid = op.grid(state)
    if grid is None and limit <= 0:
        return recurrent.unchanged

    def keep(x: tirx.Expr) -> tirx.Expr:
        x = scalar.clip(x, -limit, limit) if limit > 0 else x
        if grid is None:
            return x
        scale, zero, dtype = grid
        limits, step = np.iinfo(dtype), number(scale, x)
        return tirx.round(scalar.clip(x / step, limits.min - zero, limits.max - zero)) * step

    return keep


def _lstm(
    op: Operator,
    options: LstmOptions,
    x: Array,
    first: int,
    state: int,
    norms: Weights,
    backwards: bool,
) -> Array:
    """One direction, time first. Its 17 weights start at input `first`."""
    given = [op.optional(first + at) for at in range(17)]
    forget = op.array(first + 1)
    size = forget.shape[0]

    def gates(parts: Weights) -> list[Array]:
        """Where the input gate is coupled and has no weights, the forget gate's stand in."""
        assert parts[1] is not None
        return [part or parts[1] for part in parts]

    own, biases = concat(gates(given[4:8]), 0).transpose(1, 0), gates(given[11:15])
    weights, projected = {"recurrent": own}, x @ concat(gates(given[:4]), 0).transpose(1, 0)
    if given[9]:
        weights["peephole"] = stack(gates([given[8], given[9], None, given[10]]), 0)
    if any(norms):
        weights |= {"norm": stack(gates(norms), 0), "norm_bias": stack(biases, 0)}
    else:
        projected += concat(biases, 0)
    if projection := given[15]:
        weights["projection"] = projection.transpose(1, 0)
        weights["projection_bias"] = given[16] or full(own.shape[:1], 0, x.dtype)
    if op.grid(state) and (given[9] or any(norms) or projection):
        raise Error("a quantized LSTM with peepholes, norms or a projection is not supported.")
    cell = recurrent.Lstm(
        tirx.sigmoid,
        _activation(options),
        _activation(options),
        coupled="" if given[0] else "input",
        keep_cell=_keeping(op, state + 1, options.CellClip()),
        keep_output=_keeping(op, state, options.ProjClip() if projection else 0),
    )
    initial = [full([x.shape[1], width], 0, x.dtype) for width in (own.shape[0], size)]
    return recurrent.run(cell, projected, initial, weights, backwards=backwards)[0]


def _rnn(op: Operator, options: RnnOptions, x: Array, first: int, backwards: bool) -> Array:
    weight, own, bias = (op.array(first + at) for at in range(3))
    cell, initial = recurrent.Plain(_activation(options)), full([x.shape[1], bias.size], 0, x.dtype)
    projected, weights = x @ weight.transpose(1, 0) + bias, {"recurrent": own.transpose(1, 0)}
    return recurrent.run(cell, projected, [initial], weights, backwards=backwards)[0]


def layer(kind: type[LstmOptions | RnnOptions], op: Operator) -> list[Array]:
    """`kind` is the class of its options, which tells which operator it is."""
    options, x, name = op.options(kind), op.array(), kind.__name__
    both, is_lstm = "Bidirectional" in name, "LSTM" in name
    if both and any(map(op.optional, range(39, 48) if is_lstm else range(9, 12))):
        raise Error("auxiliary inputs are not supported.")
    if name.startswith("Uni") and options.DiagonalRecurrentTensors():
        raise Error("diagonal recurrent weights are not supported.")
    order = (0, 1, 2) if options.TimeMajor() else (1, 0, 2)
    steps = x.transpose(*order)
    if not is_lstm:
        results = [_rnn(op, options, steps, 1 + 4 * back, bool(back)) for back in range(1 + both)]
    elif both:
        results = [
            _lstm(op, options, steps, 1 + 17 * back, 35 + 2 * back, [], bool(back))
            for back in (0, 1)
        ]
    else:
        results = [_lstm(op, options, steps, 1, 18, list(map(op.optional, range(20, 24))), False)]
    results = [concat(results, 2)] if both and options.MergeOutputs() else results
    return [each.transpose(*order) for each in results]


CONVERTERS: dict[str, Converter] = {
    name: functools.partial(layer, kind)
    for name, kind in {
        "BIDIRECTIONAL_SEQUENCE_LSTM": tflite.BidirectionalSequenceLSTMOptions,
        "BIDIRECTIONAL_SEQUENCE_RNN": tflite.BidirectionalSequenceRNNOptions,
        "UNIDIRECTIONAL_SEQUENCE_LSTM": tflite.UnidirectionalSequenceLSTMOptions,
        "UNIDIRECTIONAL_SEQUENCE_RNN": tflite.SequenceRNNOptions,
    }.items()
}
