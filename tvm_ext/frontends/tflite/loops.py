"""The WHILE that TensorFlow makes of a loop over a sequence, such as Keras's recurrent layers.

A usual cell becomes our recurrent kernel. Any other, such as one with a mask, is unrolled.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import tflite

from tvm_ext.frontends.tflite import cells, symbols
from tvm_ext.frontends.tflite.ops.operator import Operator, inputs_of, needed, outputs_of
from tvm_ext.frontends.tflite.symbols import STEP, Call, Linear, Steps, Term, equals, operands
from tvm_ext.ops import recurrent
from tvm_ext.ops.array import Array, concat, constant
from tvm_ext.ops.size_tensors import Sizes, computed, of
from tvm_ext.support.errors import Error
from tvm_ext.support.sizes import is_open

_MOST_STEPS = 1024

#: Converts as much of a subgraph as some of its tensors need, given its inputs.
RunBody = Callable[[tflite.SubGraph, Sequence[Array], Sequence[int]], list[Array]]


def convert(
    op: Operator, model: tflite.Model, name_of: Callable[[tflite.Operator], str], run: RunBody
) -> list[Array] | None:
    """None, unless the loop takes a known number of steps, and each reads or writes a row."""
    options, given = op.options(tflite.WhileOptions), [Array(computed(x)) for x in op.inputs]
    test, body = map(model.Subgraphs, (options.CondSubgraphIndex(), options.BodySubgraphIndex()))
    changes = [a != b for a, b in zip(inputs_of(body), outputs_of(body), strict=True)]
    before = _symbols(given, changes)
    # An open number of steps is only compared, so a number that no model holds can stand for it.
    counts = {
        STEP - 1 - at: x.array.item()
        for at, x in enumerate(op.inputs)
        if isinstance(x, Sizes) and x.array.size == 1 and not changes[at]
    }
    for number in counts:
        before[STEP - 1 - number] = np.array(number)
    after = symbols.evaluate(model, body, name_of, before)
    counters = [at for at, each in enumerate(before) if changes[at] and equals(each, STEP)]
    steps = _bound(symbols.evaluate(model, test, name_of, before)[0])
    if not steps or not all(equals(after[at], STEP + 1) for at in counters):
        return None
    steps = counts.get(steps, steps)
    rows = {at: _written(before[at], after[at]) for at in range(len(given)) if changes[at]}
    written = {at: row for at, row in rows.items() if row and given[at].shape[0] == steps}
    if not written and not any(isinstance(each, Steps) for each in before):
        return None
    loop = _Loop(given, before, after, steps, written)
    carried = [at for at in rows if at not in written and at not in counters]
    found = loop.as_kernel(carried) or loop.unrolled(body, carried, counters, run)
    found |= {at: Array(computed(of(steps, given[at].dtype))) for at in counters}
    return [found.get(at, each) for at, each in enumerate(given)]


def _symbols(given: Sequence[Array], changes: Sequence[bool]) -> list[Term]:
    """A sequence is [time, batch, size], and a state [batch, size]."""
    varying = [
        x.dtype == "float32" and x.rank == 3 - it for x, it in zip(given, changes, strict=True)
    ]
    sizes = [int(x.shape[-1]) if varies else 0 for x, varies in zip(given, varying, strict=True)]
    basis = np.split(np.eye(sum(sizes) + 1, dtype="float32"), np.cumsum(sizes), 1)
    terms: list[Term] = []
    for x, changing, varies, own in zip(given, changes, varying, basis, strict=False):
        if varies:
            terms.append(Linear(own) if changing else Steps(Linear(own)))
        elif x.is_constant and not changing:
            terms.append(x.known())
        else:
            is_counter = x.is_constant and x.dtype == "int32" and equals(x.known(), 0)
            terms.append(np.full(x.shape, STEP) if is_counter else Call(""))
    return terms


def _bound(test: Term) -> int:
    """n, if the loop goes on while the step is less than n."""
    if both := operands(test, "LOGICAL_AND"):
        return min(map(_bound, both))
    match operands(test, "LESS"):
        case [step, np.ndarray() as limit] if equals(step, STEP) and limit.size == 1:
            return max(int(limit.item()), 0) if limit.item() < STEP else 0
    return 0


def _written(before: Term, after: Term) -> Call | None:
    """The row, if `after` is `before` with that in the place of this step's."""
    match operands(after, "CONCATENATION"):
        case [Call("SLICE", [a, start, size]), Call() as row, Call("SLICE", [b, resume, rest])]:
            others = len(start) - 1 if isinstance(start, np.ndarray) else 0
            head = equals(start, 0, *[0] * others) and equals(size, STEP, *[-1] * others)
            tail = equals(resume, STEP + 1, *[0] * others) and equals(rest, -1, *[-1] * others)
            return row if a is before is b and head and tail and row.proto else None
    return None


def _is_reshaped(term: Term, value: Term) -> bool:
    return any(
        each is value for name in ("RESHAPE", "EXPAND_DIMS") for each in operands(term, name)[:1]
    )


def _run(cell: cells.Cell, sequence: Array, starts: Sequence[Array]) -> list[Array]:
    matrix, bias = (
        constant(each, "float32") for each in (cell.projection[:-1], cell.projection[-1])
    )
    weights = {name: constant(each, "float32") for name, each in cell.weights.items()}
    return recurrent.run(recurrent.USUAL[cell.kind], sequence @ matrix + bias, starts, weights)


@dataclass(frozen=True)
class _Loop:
    """By their places: what enters the loop, and the symbols before and after a step."""

    given: Sequence[Array]
    before: Sequence[Term]
    after: Sequence[Term]
    steps: int
    #: The sequences that get a row in each step.
    written: dict[int, Call]

    def as_kernel(self, carried: list[int]) -> dict[int, Array]:
        """The results by their places, or nothing."""
        states = {at: x for at in carried if isinstance(x := self.before[at], Linear)}
        inputs = [(self.given[at], x) for at, x in enumerate(self.before) if isinstance(x, Steps)]
        if len(inputs) != 1 or len(states) not in (1, 2) or inputs[0][0].shape[0] != self.steps:
            return {}
        sequence, x = inputs[0]
        # Without the whole sequence, Keras keeps the last output as one of a single step.
        rows = {at: self.after[at] for at in carried if at not in states} | self.written
        for order in (list(states), list(states)[::-1]):
            starts, ends = [self.given[at] for at in order], [self.after[at] for at in order]
            cell = cells.find(x.value, [states[at] for at in order], ends)
            fits = all(each.shape[0] == sequence.shape[1] for each in starts)
            fits &= all(self.given[at].shape[1:] == starts[0].shape for at in rows)
            if cell and fits and all(_is_reshaped(row, ends[0]) for row in rows.values()):
                outputs, *finals = _run(cell, sequence, starts)
                last = finals[0].unsqueeze(0)
                found = {at: outputs if at in self.written else last for at in rows}
                return found | dict(zip(order, finals, strict=True))
        return {}

    def unrolled(
        self, body: tflite.SubGraph, carried: list[int], counters: list[int], run: RunBody
    ) -> dict[int, Array]:
        """The rows are joined at the end, rather than in each step."""
        if is_open(self.steps):
            raise Error(
                "it is no plain LSTM, GRU or RNN, so its steps must be unrolled.",
                "Give a number in place of the name of its length, or leave out its mask.",
            )
        if self.steps > _MOST_STEPS:
            raise Error(
                f"it is no plain LSTM, GRU or RNN, and has over {_MOST_STEPS} steps to unroll.",
                "Give it a shorter sequence, or leave out its mask.",
            )
        wanted = [body.Outputs(at) for at in carried]
        wanted += [row.proto.Outputs(0) for row in self.written.values() if row.proto]
        read = {x for at in needed(body, wanted) for x in inputs_of(body.Operators(at))}
        if any(body.Inputs(at) in (*read, *wanted) for at in self.written):
            raise Error("it reads a sequence while it writes it, which is not supported.")
        values, rows = list(self.given), []
        for step in range(self.steps):
            for at in counters:
                values[at] = constant(np.full(values[at].shape, step, "int32"))
            results = run(body, values, wanted)
            for at, result in zip(carried, results, strict=False):
                values[at] = result
            rows.append(results[len(carried) :])
        joined = (concat(each, 0) for each in zip(*rows, strict=True))
        return {at: values[at] for at in carried} | dict(zip(self.written, joined, strict=True))
