"""Every TFLite builtin that we accept, against LiteRT's reference kernels."""

import numpy as np
import pytest
from support.onnx_models import normal
from support.references import assert_match, litert, steps_apart
from support.tflite_cases import CASES, TANH, X, ints, quantized
from support.tflite_models import Builder, schema

import tvm_ext
from tvm_ext import api
from tvm_ext.frontends.tflite import ops as tflite_ops

pytestmark = pytest.mark.filterwarnings("ignore::tvm_ext.Notice")
PLAIN = "BUILTIN_REF"


def name_of(case):
    return case.op.replace("TFLite_Detection_PostProcess", "DETECTION_POSTPROCESS")


def check(path, *inputs, kernels=PLAIN, **bound):
    assert_match(
        tvm_ext.compile(path).run(*inputs), litert(path, *inputs, kernels=kernels), **bound
    )


@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_builtin(tmp_path, case):
    # LiteRT's reference kernel for this one is a channel short of its others, and of TensorFlow.
    kernels = "BUILTIN" if case.op == "LOCAL_RESPONSE_NORMALIZATION" else PLAIN
    check(case.model(tmp_path), *case.inputs, kernels=kernels)


GRID = (1 / 32, -5)
# LiteRT prescribes these outputs' scales.
FIXED_GRIDS = {
    "L2_NORMALIZATION": (1 / 128, 0),
    "LOG_SOFTMAX": (1 / 16, 127),
    "LOGISTIC": (1 / 256, -128),
    "SOFTMAX": (1 / 256, -128),
    "TANH": (1 / 128, 0),
}
# Their weights and biases need scales of their own; other tests have them.
WEIGHTED = {*tflite_ops.BIASES, "DETECTION_POSTPROCESS", "EMBEDDING_LOOKUP"}
ON_REALS = [
    case
    for case in CASES
    if name_of(case) in tflite_ops.QUANTIZED - WEIGHTED and any(x.dtype == "f" for x in case.inputs)
]


@pytest.mark.parametrize("case", ON_REALS, ids=name_of)
def test_int8_builtin_is_within_one_step(tmp_path, case):
    path = case.model(tmp_path, (GRID, FIXED_GRIDS.get(case.op, GRID)))
    inputs = [quantized(x, GRID) for x in case.inputs]
    outputs, expected = tvm_ext.compile(path).run(*inputs), litert(path, *inputs, kernels=PLAIN)
    for out, ref in zip(outputs, expected, strict=True):
        assert steps_apart(out, ref).max() <= (ref.dtype == np.int8)


def test_quantize_rounds_ties_away_from_zero(tmp_path):
    b, x = Builder(), np.arange(-300, 300, dtype="f") / 4
    y = b.op("QUANTIZE", [b.input(x)], b.tensor(x.shape, "int8", scale=0.5, zero=3))
    check(b.save(tmp_path, y, b.op("DEQUANTIZE", [y], b.tensor(x.shape))), x, bound=0)


def test_int8_resize_is_within_one_step_of_the_exact_one(tmp_path):
    """LiteRT's built-in kernels hold the ratio of the sizes in ten bits, and so drift."""
    x = np.random.default_rng(0).integers(-128, 128, (1, 33, 33, 2), np.int8)

    def resize(dtype, **grid):
        b = Builder()
        operands = [b.input(x.astype(dtype), **grid), b.constant([224, 224], "int32")]
        y = b.tensor([1, 224, 224, 2], dtype, **grid)
        b.op("RESIZE_BILINEAR", operands, y, "ResizeBilinearOptions", halfPixelCenters=True)
        return b.save(tmp_path, y)

    (exact,) = litert(resize("float32"), x.astype("f"), kernels=PLAIN)
    path = resize("int8", scale=1.0)
    (ours,) = tvm_ext.compile(path).run(x)
    assert np.abs(ours - exact).max() <= 0.51
    assert steps_apart(ours, litert(path, x)[0]).max() <= 1
    assert steps_apart(ours, litert(path, x, kernels=PLAIN)[0]).max() > 1


def sequence_lstm(folder, *, integer):
    """With int8 weights, and either float or int8 activations."""
    b, random, x = Builder(), np.random.default_rng(0), normal(2, 9, 5)
    source, out = {"scale": 1 / 32, "zero": -5}, {"scale": 1 / 128, "zero": 3}
    x = quantized(x, (1 / 32, -5)) if integer else x
    operands = [b.input(x, **source) if integer else b.input(x)]
    scales = random.uniform(0.003, 0.005, 8)
    for scale, width in zip(scales, [5] * 4 + [8] * 4, strict=True):
        operands.append(b.constant(random.integers(-127, 128, (8, width)), "int8", scale=scale))
    operands += [-1] * 3
    for scale, bias in zip(scales[:4] / 32, normal(4, 8) / 2, strict=True):
        operands.append(
            b.constant(bias / scale, "int32", scale=scale) if integer else b.constant(bias)
        )
    hidden, cell = (
        ({"dtype": "int8", **out}, {"dtype": "int16", "scale": 2**-11}) if integer else ({}, {})
    )
    operands += [
        -1,
        -1,
        b.tensor([2, 8], state=True, **hidden),
        b.tensor([2, 8], state=True, **cell),
    ]
    inner = [b.tensor([0]) for _ in range(4)] + [b.tensor([0], **hidden)] if integer else None
    y, options = b.tensor([2, 9, 8], **hidden), "UnidirectionalSequenceLSTMOptions"
    settings = {"inner": inner, "fusedActivationFunction": TANH, "cellClip": 10.0}
    b.op("UNIDIRECTIONAL_SEQUENCE_LSTM", operands + [-1] * 4, y, options, **settings)
    return b.save(folder, y), x


def test_int8_sequence_lstm_is_within_one_step(tmp_path):
    path, x = sequence_lstm(tmp_path, integer=True)
    (out,), (ref,) = tvm_ext.compile(path).run(x), litert(path, x, kernels=PLAIN)
    assert len(np.unique(ref)) > 30
    assert steps_apart(out, ref).max() <= 1


def test_sequence_lstm_with_int8_weights(tmp_path):
    """LiteRT rounds the activations to eight bits on the way, and we do not."""
    path, x = sequence_lstm(tmp_path, integer=False)
    with pytest.warns(tvm_ext.Notice, match="start from zero"):
        check(path, x, bound=4 / 255)


def test_embedding_of_int8_rows(tmp_path):
    b, ids = Builder(), ints(2, 0, 2)
    table = b.constant(normal(3, 4) * 40, "int8", scale=[0.1, 0.2, 0.3])
    check(b.save(tmp_path, b.op("EMBEDDING_LOOKUP", [b.input(ids), table], b.tensor([3, 4]))), ids)


def _unary_graph(outer, op):
    b = Builder(outer)
    return b.returns(b.op(op, [b.input(X)], b.tensor(X.shape)))


@pytest.mark.parametrize("holds", [True, False])
def test_if(tmp_path, holds):
    b, condition = Builder(), np.array(holds)
    branches = {
        "thenSubgraphIndex": _unary_graph(b, "NEG"),
        "elseSubgraphIndex": _unary_graph(b, "ABS"),
    }
    y = b.op("IF", [b.input(condition), b.input(X)], b.tensor(X.shape), "IfOptions", **branches)
    check(b.save(tmp_path, y), condition, X)


def test_while(tmp_path):
    b, count = Builder(), np.array(3, np.int32)
    test, body = Builder(b), Builder(b)
    left, _ = test.input(count), test.input(X)
    going = test.op("GREATER", [left, test.constant(0, "int32")], test.tensor([], "bool"))
    less = body.op(
        "SUB",
        [body.input(count), body.constant(1, "int32")],
        body.tensor([], "int32"),
        "SubOptions",
    )
    graphs = {"condSubgraphIndex": test.returns(going)}
    graphs["bodySubgraphIndex"] = body.returns(
        less, body.op("SIN", [body.input(X)], body.tensor(X.shape))
    )
    outputs = [b.tensor([], "int32"), b.tensor(X.shape)]
    b.op("WHILE", [b.input(count), b.input(X)], outputs, "WhileOptions", **graphs)
    check(b.save(tmp_path, *outputs), count, X)


def test_composite(tmp_path):
    b = Builder()
    fields = {
        "name": "test.neg",
        "decompositionSubgraphIndex": _unary_graph(b, "NEG"),
        "compositeAttributes": [],
    }
    y = b.op(
        "STABLEHLO_COMPOSITE",
        [b.input(X)],
        b.tensor(X.shape),
        "StableHLOCompositeOptions",
        **fields,
    )
    check(b.save(tmp_path, y), X)


def test_variable_that_is_set_once(tmp_path):
    def handle(b):
        return b.op(
            "VAR_HANDLE",
            [],
            b.tensor([], "resource"),
            "VarHandleOptions",
            container="",
            sharedName="v",
        )

    b = Builder()
    start = Builder(b)
    start.op("ASSIGN_VARIABLE", [handle(start), start.constant(X)], [])
    b.op("CALL_ONCE", [], [], "CallOnceOptions", initSubgraphIndex=start.returns())
    value = b.op("READ_VARIABLE", [handle(b)], b.tensor(X.shape))
    check(b.save(tmp_path, b.op("MUL", [b.input(X), value], b.tensor(X.shape), "MulOptions")), X)


def test_spectrum(tmp_path):
    b, x = Builder(), normal(2, 4, 8)
    spectrum = b.op(
        "RFFT2D", [b.input(x), b.constant([4, 8], "int32")], b.tensor([2, 4, 5], "complex64")
    )
    parts = [b.op(op, [spectrum], b.tensor([2, 4, 5])) for op in ("REAL", "IMAG", "COMPLEX_ABS")]
    check(b.save(tmp_path, *parts), x)


def test_sparse_weights(tmp_path):
    b, x = Builder(), normal(3, 4)
    sparse = b.constant([1.5, -2, 3], "float32")
    segments, indices = (schema.Int32VectorT(values=each) for each in ([0, 2, 2, 3], [0, 3, 1]))
    columns = schema.DimensionMetadataT(1, 0, 1, segments, 1, indices)
    tensor = b._graph.tensors[sparse]
    tensor.shape = [3, 4]
    tensor.sparsity = schema.SparsityParametersT(
        [0, 1], [], [schema.DimensionMetadataT(0, 3), columns]
    )
    dense = b.op("DENSIFY", [sparse], b.tensor([3, 4]))
    check(b.save(tmp_path, b.op("MUL", [b.input(x), dense], b.tensor([3, 4]), "MulOptions")), x)


def test_every_accepted_operator_is_tested():
    apart = {"ASSIGN_VARIABLE", "CALL_ONCE", "READ_VARIABLE", "VAR_HANDLE", "IF", "WHILE"}
    apart |= {"COMPLEX_ABS", "IMAG", "REAL", "RFFT2D", "DENSIFY", "STABLEHLO_COMPOSITE"}
    apart |= {"DEQUANTIZE", "QUANTIZE"}
    mediapipe = {"Convolution2DTransposeBias", "MaxPoolingWithArgmax2D", "MaxUnpooling2D"}
    assert {*map(name_of, CASES), *apart, *mediapipe} == tflite_ops.ACCEPTED


def test_the_usual_sequence_layers_take_the_recurrent_kernel(tmp_path):
    """Of the LSTMs, those with a clip, coupled gates, peepholes or a projection do not."""
    counts = {}
    for case in (each for each in CASES if "DIRECTIONAL" in each.op):
        layers = api.schedule(api.prepare(case.model(tmp_path)), tvm_ext.target("host")).layers
        kernels = sum(each.implementation == "recurrent.steps" for each in layers)
        counts.setdefault(case.op.replace("DIRECTIONAL_SEQUENCE", ""), []).append(kernels)
    assert counts == {"UNI_LSTM": [1, 0, 0], "UNI_RNN": [1, 1], "BI_RNN": [2, 2], "BI_LSTM": [1, 1]}
