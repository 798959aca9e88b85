"""Forms of ONNX's operators that its node tests lack, against ONNX Runtime."""

import itertools

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.helper import make_node
from support.onnx_models import floats, ints, model, normal, single
from support.references import assert_match, onnx_runtime, steps_apart

import tvm_ext
from tvm_ext import Error

RANDOM = np.random.default_rng(0)
X, HALF = normal(2, 3, 4), np.float16


class Given:
    """An operand that arrives at run time. Plain arrays after the first are constants."""

    def __init__(self, value):
        self.value = np.asarray(value)


def check(op, x, *operands, outputs=("y",), opset=18, bound=1e-5, **attrs):
    names = ["" if each is None else f"p{at}" for at, each in enumerate(operands)]
    pairs = [(name, each) for name, each in zip(names, operands, strict=True) if name]
    inputs = {"x": x} | {name: each.value for name, each in pairs if isinstance(each, Given)}
    weights = {name: each for name, each in pairs if name not in inputs}
    node = make_node(op, ["x", *names], outputs, **attrs)
    compare(
        model([node], inputs, [name for name in outputs if name], weights, opset),
        *inputs.values(),
        bound=bound,
    )


def compare(proto, *inputs, **bound):
    assert_match(tvm_ext.compile(proto).run(*inputs), onnx_runtime(proto, *inputs), **bound)


def test_half_floats_are_summed_in_float32():
    terms = (RANDOM.random((2, 4096)) * 1.5).astype(HALF)
    exact = terms.astype("f8")
    for proto, inputs, expected in [
        (single("CumSum", terms, np.int64(1)), [terms], exact.cumsum(1)),
        (single("Einsum", terms, terms.T, equation="ik,kj->ij"), [terms], exact @ exact.T),
        (single("ReduceLogSumExp", terms, ints(1)), [terms], np.log(np.exp(exact).sum(1))[:, None]),
    ]:
        assert_match(tvm_ext.compile(proto).run(*inputs), [expected.astype(HALF)], 1e-3)
    check("LpNormalization", (normal(2, 64) * 100).astype(HALF), bound=1e-3)


@pytest.mark.parametrize(
    ("shape", "axes"), [((3, 400_003), (1,)), ((5000, 3, 7), (0, 2)), ((3000, 5), (0,))]
)
def test_long_sums_keep_their_digits(shape, axes):
    x = np.full(shape, 0.1, "f") + (normal(*shape) > 3)
    (out,) = tvm_ext.compile(single("ReduceMean", x, ints(*axes), keepdims=0)).run(x)
    assert_match([out], [x.mean(axes, "f8").astype("f")])


@pytest.mark.parametrize("shape", [(1, 4, 6, 6), (2, 4, 131, 67)])
@pytest.mark.parametrize("op", ["Group", "Instance", "Layer"])
def test_norms_of_a_large_mean(op, shape):
    x, scale, shift = normal(*shape) + 1000, normal(4, 1, 1), normal(4, 1, 1, seed=1)
    rows = x.astype("f8").reshape(len(x), {"Group": 2, "Instance": 4, "Layer": 1}[op], -1)
    normalized = (rows - rows.mean(2, keepdims=True)) / np.sqrt(rows.var(2, keepdims=True) + 1e-5)
    attrs = {"Group": {"num_groups": 2}, "Instance": {}, "Layer": {"axis": 1}}[op]
    weights = (scale, shift) if op == "Layer" else (scale.ravel(), shift.ravel())
    outputs = tvm_ext.compile(single(f"{op}Normalization", x, *weights, opset=21, **attrs)).run(x)
    assert_match(outputs, [(normalized.reshape(shape) * scale + shift).astype("f")])


def test_layer_norm_statistics_and_broadcast_scale():
    check("LayerNormalization", X, normal(4), normal(4), outputs=["y", "mean", "inverse"])
    check("LayerNormalization", X, normal(4), axis=1)


def test_batch_norm_of_a_vector():
    check("BatchNormalization", normal(5), floats(2), floats(1), floats(0.5), floats(3))


@pytest.mark.parametrize("op", ["ReduceL1", "ReduceSumSquare"])
def test_no_axes_still_apply_the_function(op):
    check(op, X, ints(), keepdims=0, noop_with_empty_axes=1)


@pytest.mark.parametrize("op", ["ReduceL2", "ReduceMean"])
def test_reductions_of_integers(op):
    check(op, (X * 12).astype(np.int32), ints(1))


def test_extremes_keep_infinities_and_nans():
    x = floats([-np.inf, -np.inf], [1, np.nan], [np.nan, 1], [np.inf, np.inf], [-np.inf, 2])
    for op, expected in (("ReduceMax", x.max(1)), ("ReduceMin", x.min(1))):
        assert_match(tvm_ext.compile(single(op, x, ints(1), keepdims=0)).run(x), [expected], 0)


def test_a_negated_comparison_with_a_nan_is_true():
    x = floats(np.nan, 1, 2)
    for op in ("Less", "Equal"):
        nodes = [make_node(op, ["x", "two"], ["holds"]), make_node("Not", ["holds"], ["y"])]
        compare(model(nodes, {"x": x}, weights={"two": np.float32(2)}), x)


def test_a_nan_does_not_equal_itself():
    x = floats(np.nan, 1)
    compare(model([make_node("Equal", ["x", "x"], ["y"])], {"x": x}), x)


def test_arithmetic_with_the_number_zero():
    x = floats(np.nan, np.inf, -1, 0)
    check("Mul", x, np.float32(0), bound=0)
    check("Div", x, np.float32(0), bound=0)


def test_powers():
    check("Pow", ints(2, -3, 7, 3), ints(3, 3, 0, 30))
    check("Pow", normal(5), np.int64(3))
    x = ints(3, 1, -1, 5)
    (out,) = tvm_ext.compile(single("Pow", x, ints(39, -4, -3, -1))).run(x)
    assert out.tolist() == [3**39, 1, -1, 0]


def test_one_hot():
    check("OneHot", ints([0, -2], [3, 9]), np.int64(4), floats(-1, 2), axis=1)
    nodes = [
        make_node("OneHot", ["x", "depth", "values"], ["o"]),
        make_node("MatMul", ["o", "w"], ["y"]),
    ]
    weights = {"depth": np.int64(3), "values": floats(0, 1), "w": normal(3, 2)}
    compare(model(nodes, {"x": ints(0, 2, 1)}, weights=weights), ints(0, 2, 1))


def test_pad_with_a_value_that_arrives_at_run_time():
    check("Pad", X, ints(1, 0, -1, 0, 2, 1), Given(np.float32(2.5)))


@pytest.mark.parametrize("target", ["host", "opencl"])
def test_empty_results(target):
    proto = single("Split", X, ints(0, 3), outputs=["y", "z"], axis=1)
    assert_match(tvm_ext.compile(proto, target).run(X), [X[:, :0], X])


def test_top_k_unsorted():
    check("TopK", X, ints(1), outputs=["y", "i"], sorted=0)


def test_scatter_with_fewer_indices_than_data():
    check("ScatterElements", X, Given(ints([[3, -4]], [[1, 0]])), normal(2, 1, 2), axis=2)


@pytest.mark.parametrize("equation", ["abc,Bcd->dBa", "...c,dcB", "aab,cbc", "abc, ...b->...a"])
def test_einsum(equation):
    first, second = normal(3, 3, 3), normal(3, 3, 3, seed=1)
    assert_match(
        tvm_ext.compile(single("Einsum", first, second, equation=equation)).run(first),
        [np.einsum(equation, first, second)],
    )


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("limit", [3, 2**63 - 1])
def test_non_max_suppression(seed, limit):
    corners = np.random.default_rng(seed).random((2, 20, 2), "f")
    boxes, scores = np.concatenate([corners, corners + 0.4], 2), normal(2, 3, 20, seed=seed) - 1
    overlap, floor = (Given(value) if seed % 2 else value for value in (floats(0.3), floats(-1.5)))
    check("NonMaxSuppression", boxes, Given(scores), ints(limit), overlap, *[floor][: seed // 2])


def test_work_on_a_result_whose_length_depends_on_the_data():
    nodes = [
        make_node("Greater", ["x", "zero"], ["mask"]),
        make_node("NonZero", ["mask"], ["places"]),
        make_node("Transpose", ["places"], ["rows"]),
        make_node("GatherND", ["x", "rows"], ["found"]),
        make_node("Sqrt", ["found"], ["y"]),
        make_node("Shape", ["found"], ["count"]),
        make_node("Gather", ["count", "first"], ["n"]),
    ]
    proto = model(nodes, {"x": X}, ["y", "n"], {"zero": np.float32(0), "first": ints(0)})
    for x in (X, -abs(X)):
        compare(proto, x)


RECURRENT = [
    ("RNN", {}),
    ("RNN", {"activations": ["Relu"], "clip": 0.7}),
    ("GRU", {"linear_before_reset": 1}),
    (
        "GRU",
        {
            "activations": ["HardSigmoid", "Softsign"],
            "activation_alpha": [0.3],
            "activation_beta": [0.4],
        },
    ),
    ("GRU", {"clip": 0.5}),
    ("LSTM", {}),
    ("LSTM", {"clip": 0.5}),
    ("LSTM", {"input_forget": 1}),
    ("LSTM", {"activations": ["Sigmoid", "Softplus", "LeakyRelu"], "activation_alpha": [0.2]}),
]


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(("op", "attrs"), RECURRENT)
def test_recurrent(op, attrs, direction):
    ways, rows = 1 + (direction == "bidirectional"), 4 * {"RNN": 1, "GRU": 3, "LSTM": 4}[op]
    attrs = {
        name: value * ways if isinstance(value, list) else value for name, value in attrs.items()
    }
    operands = [normal(ways, rows, 3) / 2, normal(ways, rows, 4) / 2, normal(ways, 2 * rows) / 2]
    operands += [Given(np.array([5, 2, 4], np.int32)), Given(normal(ways, 3, 4, seed=1))]
    operands += [normal(ways, 3, 4, seed=2), normal(ways, 12)] * (op == "LSTM")
    outputs = ["y", "h", "c"][: 2 + (op == "LSTM")]
    check(
        op, normal(5, 3, 3), *operands, outputs=outputs, direction=direction, hidden_size=4, **attrs
    )


def test_dynamic_quantization_of_zeros():
    check("DynamicQuantizeLinear", np.zeros((2, 3), "f"), outputs=["y", "scale", "zero"])


def test_blocked_quantization():
    x, zeros = (normal(4, 7) * 40).astype(np.int8), (normal(4, 2) * 20).astype(np.int8)
    check("DequantizeLinear", x, abs(normal(4, 2)), zeros, opset=21, axis=1, block_size=4)


@pytest.mark.parametrize("kind", [TensorProto.INT4, TensorProto.UINT4])
def test_four_bit_weights_and_activations(kind):
    nodes = [
        make_node("QuantizeLinear", ["x", "step", "zero"], ["q"]),
        make_node("DequantizeLinear", ["q", "step", "zero"], ["real"]),
        make_node("DequantizeLinear", ["packed", "scales"], ["w"], axis=0, block_size=2),
        make_node("MatMul", ["real", "w"], ["y"]),
    ]
    proto = model(
        nodes, {"x": X}, weights={"step": np.float32(0.1), "scales": normal(2, 3)}, opset=21
    )
    proto.graph.initializer.append(helper.make_tensor("zero", kind, [], [3]))
    proto.graph.initializer.append(helper.make_tensor("packed", kind, [4, 3], np.arange(12) % 8))
    proto.ir_version = 10
    compare(proto, X)
    proto.graph.output[0].name = "q"
    with pytest.raises(Error, match=r"Output 'q' is a tensor of u?int4"):
        tvm_ext.import_model(proto)


@pytest.mark.parametrize(
    "ops", [["Add", "Sigmoid", "Mul"], ["Conv", "Sigmoid", "Mul"], ["Add", "Mul", "Add"]]
)
def test_chains_of_quantized_operators(ops):
    x, other = (RANDOM.integers(0, 256, (1, 16, 8, 8), np.uint8) for _ in range(2))
    nodes = [
        make_node("DequantizeLinear", [name, "step", "zero"], [real]) for name, real in ("xa", "wu")
    ]
    for op, (before, after) in zip(ops, itertools.pairwise("abcd"), strict=True):
        operands = {"Sigmoid": [], "Conv": ["kernel"]}.get(op, ["u"])
        nodes.append(make_node(op, [before, *operands], [f"{after}_exact"]))
        nodes.append(
            make_node("QuantizeLinear", [f"{after}_exact", "coarse", "zero"], [f"{after}_q"])
        )
        nodes.append(make_node("DequantizeLinear", [f"{after}_q", "coarse", "zero"], [after]))
    weights = {"step": np.float32(0.02), "coarse": np.float32(0.0437), "zero": np.uint8(128)}
    proto = model(
        nodes, {"x": x, "w": other}, ["d_q"], weights | {"kernel": normal(16, 16, 1, 1) / 4}
    )
    (out,), (ref,) = tvm_ext.compile(proto).run(x, other), onnx_runtime(proto, x, other)
    assert steps_apart(out, ref).mean() < 0.01


@pytest.mark.parametrize("indices", [ints(1, 5, 11), ints([0, 1], [1, 1], [2, 3])])
def test_sparse_initializer(indices):
    proto = model([make_node("Add", ["x", "w"], ["y"])], {"x": X})
    parts = numpy_helper.from_array(floats(1, 2, 3), "w"), numpy_helper.from_array(indices)
    proto.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [3, 4]))
    dense = np.zeros(12, "f")
    dense[[1, 5, 11]] = 1, 2, 3
    assert_match(tvm_ext.compile(proto).run(X), [X + dense.reshape(3, 4)])


def test_local_function_at_another_opset_with_external_data(tmp_path):
    from tvm.relax.frontend.onnx import from_onnx

    leaky = make_node("LeakyRelu", ["sum"], ["bent"])
    leaky.attribute.append(helper.make_attribute_ref("alpha", onnx.AttributeProto.FLOAT))
    leaky.attribute[0].ref_attr_name = "slope"
    nodes = [
        make_node("Constant", [], ["w"], value=numpy_helper.from_array(normal(3, 4), "w")),
        make_node("Add", ["a", "w"], ["sum"]),
        leaky,
        make_node("Softmax", ["bent"], ["b"], axis=1),  # At opset 11, over the last two axes.
    ]
    function = helper.make_function(
        "mine", "Block", ["a"], ["b"], nodes, [helper.make_opsetid("", 11)], ["slope"]
    )
    proto = model([make_node("Block", ["x"], ["y"], domain="mine", slope=0.3)], {"x": X})
    proto.functions.append(function)
    assert from_onnx(proto)["main"].ret_ty.ndim == 3
    onnx.save(
        proto,
        tmp_path / "m.onnx",
        save_as_external_data=True,
        size_threshold=0,
        convert_attribute=True,
    )
    assert len(list(tmp_path.iterdir())) == 2
    powers = np.exp(np.where((total := X + normal(3, 4)) < 0, total * np.float32(0.3), total))
    assert_match(
        tvm_ext.compile(tmp_path / "m.onnx").run(X), [powers / powers.sum((1, 2), keepdims=True)]
    )


def _loop(limit, gathers=False):
    """Halves x and adds `step`, until the largest falls below 1 or `limit` steps are done."""

    def typed(name, kind, *shape):
        return helper.make_tensor_value_info(name, kind, shape)

    nodes = [
        make_node("Mul", ["value", "half"], ["halved"]),
        make_node("Add", ["halved", "step"], ["next"]),
        make_node("ReduceMax", ["next"], ["top"], keepdims=0),
        make_node("Greater", ["top", "one"], ["going"]),
    ]
    inputs = [
        typed("i", TensorProto.INT64),
        typed("was", TensorProto.BOOL),
        typed("value", 1, *X.shape),
    ]
    outputs = [
        typed("going", TensorProto.BOOL),
        typed("next", 1, *X.shape),
        *[typed("top", 1)] * gathers,
    ]
    results = ["y", "tops"][: 1 + gathers]
    loop = make_node(
        "Loop",
        ["limit", "yes", "x"],
        results,
        "halving",
        body=helper.make_graph(nodes, "body", inputs, outputs),
    )
    weights = {"half": np.float32(0.5), "one": np.float32(1), "yes": np.array(True)}
    given = {"x": X, "step": X[0, 0], "limit": np.array(limit)}
    return model([loop], given, results, weights)


def test_loop_that_ends_at_run_time():
    proto = _loop(0)
    compiled = tvm_ext.compile(proto)
    for step, limit in [(0.1, 2**63 - 1), (0.1, 0), (0.1, 3), (2, 20_000)]:
        inputs = abs(X) * 1000, np.full(4, step, "f"), np.array(limit)
        assert_match(compiled.run(*inputs), onnx_runtime(proto, *inputs))
    with pytest.raises(Error, match=r"Loop node 'halving'.*known only at run time"):
        tvm_ext.import_model(_loop(0, gathers=True))


def test_sequences():
    nodes = [
        make_node("SplitToSequence", ["x"], ["parts"], axis=1),
        make_node("SequenceErase", ["parts", "zero"], ["fewer"]),
        make_node("SequenceAt", ["parts", "last"], ["end"]),
        make_node("SequenceInsert", ["fewer", "end", "zero"], ["more"]),
        make_node("ConcatFromSequence", ["more"], ["y"], axis=0),
        make_node("SequenceLength", ["fewer"], ["n"]),
        make_node("SequenceEmpty", [], ["none"]),
        make_node("SequenceInsert", ["none", "x"], ["one"]),
        make_node("SequenceAt", ["one", "zero"], ["again"]),
        make_node("Optional", ["again"], ["maybe"]),
        make_node("OptionalGetElement", ["maybe"], ["there"]),
        make_node("SequenceConstruct", ["x", "there"], ["pair"]),
        make_node("ConcatFromSequence", ["pair"], ["z"], axis=-1, new_axis=1),
    ]
    compare(model(nodes, {"x": X}, ["y", "n", "z"], {"zero": np.int64(0), "last": np.int64(-1)}), X)


def test_pooling_over_boxes():
    image, boxes = normal(2, 3, 9, 11), floats([0, 1, 7, 9], [-3, 2.5, 30, 6], [4, 4, 4, 4])
    check(
        "MaxRoiPool",
        image,
        Given(np.c_[floats(1, 0, 1), boxes]),
        pooled_shape=[2, 3],
        spatial_scale=0.8,
    )
    for mode in ("half_pixel", "output_half_pixel"):
        attrs = {"output_height": 2, "output_width": 3, "coordinate_transformation_mode": mode}
        check("RoiAlign", image, Given(boxes), ints(1, 0, 1), spatial_scale=0.8, **attrs)


RUNTIME = {"domain": "com.microsoft"}


def test_onnx_runtimes_fused_operators():
    ids, mask = (
        np.array([[1, 4, 0], [2, 2, 3]], np.int32),
        np.array([[1, 1, 0], [1, 1, 1]], np.int32),
    )
    gamma, beta = normal(4), normal(4, seed=1)
    check("BiasGelu", X, gamma, **RUNTIME)
    check("FastGelu", X, gamma, **RUNTIME)
    check(
        "SkipLayerNormalization",
        X,
        Given(X[::-1]),
        gamma,
        beta,
        gamma,
        outputs=["y", "", "", "sum"],
        **RUNTIME,
    )
    tables = normal(5, 4), normal(3, 4, seed=1), normal(2, 4, seed=2)
    check(
        "EmbedLayerNormalization",
        ids,
        Given(mask),
        *tables,
        gamma,
        beta,
        Given(mask),
        outputs=["y", "n"],
        **RUNTIME,
    )
    for attrs in ({}, {"unidirectional": 1, "scale": 0.3}):
        check(
            "Attention", X, normal(4, 12), normal(12), Given(mask), num_heads=2, **attrs, **RUNTIME
        )
    check(
        "MatMulInteger16",
        (X * 900).astype(np.int16),
        (normal(4, 2) * 900).astype(np.int16),
        **RUNTIME,
    )


def test_an_opset_that_is_too_new_is_refused():
    with pytest.raises(Error, match=r"Relu node 'only'.*opset 99"):
        tvm_ext.import_model(single("Relu", X, opset=99))
