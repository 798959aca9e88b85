"""nn.LSTM, nn.GRU and nn.RNN, which PyTorch would unroll step by step."""

import functools
from collections.abc import Sequence

from tvm_ext.frontends.refusals import training_mode
from tvm_ext.frontends.torch.ops.call import Rule, rules
from tvm_ext.ops import recurrent
from tvm_ext.ops.array import Array, concat, full, stack


def _direction(
    cell: str, x: Array, initial: list[Array], own: list[Array], biased: bool, backwards: bool
) -> list[Array]:
    weight, recalled = (each.transpose(1, 0) for each in own[:2])
    width = recalled.shape[1]
    outer, inner = own[2:4] if biased else [full([width], 0, x.dtype)] * 2
    weights = {"recurrent": recalled}
    if len(own) % 2:
        projection = own[-1].transpose(1, 0)
        zeros = full(projection.shape[1:], 0, x.dtype)
        weights |= {"projection": projection, "projection_bias": zeros}
    if cell == "gru":
        size = width // 3

        def update_first(each: Array) -> Array:
            """PyTorch has reset, update, new."""
            reset, update, new = each.split(-1, [size] * 3)
            return concat([update, reset, new], -1)

        weight, recalled, outer, inner = map(update_first, (weight, recalled, outer, inner))
        gates, new = recalled.split(1, [2 * size, size])
        inner, new_bias = inner.split(0, [2 * size, size])
        inner = concat([inner, full([size], 0, x.dtype)], 0)
        weights = {"gates": gates, "new": new, "new_bias": new_bias}
    projected = x @ weight + (outer + inner)
    return recurrent.run(recurrent.USUAL[cell], projected, initial, weights, backwards=backwards)


def layers(
    cell: str,
    x: Array,
    hx: Array | Sequence[Array],
    params: Sequence[Array],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Array]:
    if train and dropout:
        raise training_mode()
    states = [each.widened() for each in ([hx] if isinstance(hx, Array) else hx)]
    x, ways, finals = x.transpose(1, 0, 2) if batch_first else x, 1 + bidirectional, []
    each_has = len(params) // (num_layers * ways)
    for layer in range(num_layers):
        outputs = []
        for way in range(ways):
            number = layer * ways + way
            own = [each.widened() for each in params[number * each_has :][:each_has]]
            initial = [each.select(0, number) for each in states]
            output, *last = _direction(cell, x, initial, own, has_biases, bool(way))
            outputs.append(output)
            finals.append(last)
        x = concat(outputs, 2)
    sequence = x.transpose(1, 0, 2) if batch_first else x
    return [sequence, *(stack(each, 0) for each in zip(*finals, strict=True))]


_CELLS = {"lstm": "lstm", "gru": "gru", "rnn_tanh": "tanh", "rnn_relu": "relu"}
RULES: dict[str, Rule] = rules(
    "computed", {name: functools.partial(layers, cell) for name, cell in _CELLS.items()}
)
