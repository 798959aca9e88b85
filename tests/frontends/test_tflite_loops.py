"""Loops over sequences as TensorFlow's converter writes them, against LiteRT."""

import numpy as np
import pytest
from support.onnx_models import normal
from support.references import assert_match, litert
from support.tflite_models import Builder

import tvm_ext

STEPS, BATCH, SIZE = 5, 2, 6
X = normal(STEPS, BATCH, 4)


class Body(Builder):
    def rows(self, name, *inputs, width=SIZE, options=None, **fields):
        options = options or (f"{name.title()}Options" if name in ("ADD", "MUL", "SUB") else None)
        return self.op(name, list(inputs), self.tensor([BATCH, width]), options, **fields)

    def parts(self, x, depth, count):
        weights = [self.constant(normal(count * SIZE, *shape) / 2) for shape in ([depth], [])]
        sums = self.rows(
            "FULLY_CONNECTED", x, *weights, width=count * SIZE, options="FullyConnectedOptions"
        )
        results = [self.tensor([BATCH, SIZE]) for _ in range(count)]
        return self.op("SPLIT", [self.ints(1), sums], results, "SplitOptions", numSplits=count)

    def ints(self, value):
        return self.constant(value, "int32")

    def slice(self, whole, *bounds):
        """The rows from a first one on, and so many of them."""

        def vector(first, rest):
            first = self.op("RESHAPE", [first, self.ints([1])], self.tensor([1], "int32"))
            joined = self.tensor([3], "int32")
            return self.op(
                "CONCATENATION", [first, self.ints([rest] * 2)], joined, "ConcatenationOptions"
            )

        part = self.tensor([1, BATCH, SIZE])
        self._graph.tensors[part].shapeSignature = [-1, BATCH, SIZE]
        return self.op("SLICE", [whole, *map(vector, bounds, (0, -1))], part)


def lstm(body, x, h, c, gate="LOGISTIC"):
    sums = [
        body.rows("ADD", *pair)
        for pair in zip(body.parts(x, 4, 4), body.parts(h, SIZE, 4), strict=True)
    ]
    stay, leave, enter = (body.rows(gate, each) for each in sums[:3])
    c = body.rows(
        "ADD", body.rows("MUL", body.rows("TANH", sums[3]), enter), body.rows("MUL", stay, c)
    )
    return body.rows("MUL", leave, body.rows("TANH", c)), c


def gru(body, x, h, one=1.0):
    given, past = body.parts(x, 4, 3), body.parts(h, SIZE, 3)
    update, reset = (body.rows("LOGISTIC", body.rows("ADD", given[at], past[at])) for at in (0, 1))
    new = body.rows("TANH", body.rows("ADD", given[2], body.rows("MUL", reset, past[2])))
    rest = body.rows("SUB", body.constant(one, "float32"), update)
    return [body.rows("ADD", body.rows("MUL", update, h), body.rows("MUL", rest, new))]


def rnn(body, x, h):
    return [
        body.rows("ADD", *body.parts(x, 4, 1), *body.parts(h, SIZE, 1), fusedActivationFunction=1)
    ]


CELLS = {
    "lstm": (lstm, 2, True),
    "gru": (gru, 1, True),
    "rnn": (rnn, 1, True),
    "other gates": (lambda *given: lstm(*given, gate="TANH"), 2, False),
    "nearly a gru": (lambda *given: gru(*given, one=0.9), 1, False),
    "the cell feeds the gates": (lambda body, x, h, c: lstm(body, x, c, c), 2, False),
}


@pytest.mark.parametrize("name", CELLS)
def test_a_usual_cell_is_a_kernel_and_any_other_is_unrolled(name, tmp_path):
    cell, count, is_usual = CELLS[name]
    states = [normal(BATCH, SIZE, seed=seed) for seed in range(count)]
    carried = [np.zeros((), "int32"), np.zeros((STEPS, BATCH, SIZE), "float32"), X, *states]
    main = Builder()
    test, body = Builder(main), Body(main)
    step, *_ = map(test.input, carried)
    goes_on = test.op("LESS", [step, test.constant(STEPS, "int32")], test.tensor([], "bool"))
    step, rows, x, *before = map(body.input, carried)
    after = cell(body, body.rows("GATHER", x, step, width=4, options="GatherOptions"), *before)
    following = body.op("ADD", [step, body.ints(1)], body.tensor([], "int32"), "AddOptions")
    row = body.op("RESHAPE", [after[0], body.ints([1, BATCH, SIZE])], body.tensor([1, BATCH, SIZE]))
    parts = [body.slice(rows, body.ints(0), step), row, body.slice(rows, following, body.ints(-1))]
    rows = body.op("CONCATENATION", parts, body.tensor(carried[1].shape), "ConcatenationOptions")
    graphs = {
        "condSubgraphIndex": test.returns(goes_on),
        "bodySubgraphIndex": body.returns(following, rows, x, *after),
    }
    given = [*map(main.constant, carried[:2]), *map(main.input, carried[2:])]
    results = main.op(
        "WHILE", given, [main.tensor(x.shape, x.dtype) for x in carried], "WhileOptions", **graphs
    )
    path = main.save(tmp_path, results[1], *results[3:])
    model = tvm_ext.compile(path)
    assert_match(model.run(X, *states), litert(path, X, *states, kernels="BUILTIN_REF"))
    assert any(each.implementation == "recurrent.steps" for each in model.layers) == is_usual
