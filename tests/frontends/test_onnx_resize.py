"""Resize and Upsample against ONNX Runtime."""

import numpy as np
import pytest
from onnx import helper
from support.onnx_models import floats, ints, model, normal, single
from support.references import ONE_OPERATOR, assert_match, onnx_runtime, steps_apart, stock_tvm

import tvm_ext
from tvm_ext.frontends import import_model

X = normal(1, 2, 5, 7)
EMPTY = floats()
ASYMMETRIC = {"coordinate_transformation_mode": "asymmetric"}
CASES = {
    "linear_fractional": single("Resize", X, None, floats(1, 1, 2.5, 2.5), mode="linear"),
    "nearest_fractional": single("Resize", X, None, floats(1, 1, 2.5, 2.5)),
    "opset10": single("Resize", X, floats(1, 1, 2, 2), opset=10),
    "opset10_shrinking": single("Resize", X, floats(1, 1, 0.7, 1.5), opset=10),
    "opset10_linear": single("Resize", X, floats(1, 1, 0.7, 1.5), opset=10, mode="linear"),
    "empty_scales": single("Resize", X, EMPTY, EMPTY, ints(1, 2, 9, 12), opset=11, mode="linear"),
    "channel_axis": single("Resize", X, None, floats(1, 2, 2, 1)),
    "upsample7": single("Upsample", X, opset=7, scales=[1.0, 1.0, 2.0, 2.0]),
    "upsample9": single("Upsample", X, floats(1, 1, 2, 2), opset=9),
    "upsample9_linear": single("Upsample", X, floats(1, 1, 1.5, 3), opset=9, mode="linear"),
    "tie_missed_by_float32": single(
        "Resize", X, None, None, ints(1, 2, 24, 7), **ASYMMETRIC, nearest_mode="round_prefer_ceil"
    ),
    "unchanged": single("Resize", X, None, floats(1, 1, 1, 1)),
}
COORDINATE_MODES = [
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_crop_and_resize",
]


def check(proto, x):
    nearest = not any(a.name == "mode" and a.s != b"nearest" for a in proto.graph.node[0].attribute)
    outputs = tvm_ext.compile(import_model(proto)).run(x)
    assert_match(outputs, onnx_runtime(proto, x), 0 if nearest else ONE_OPERATOR)


@pytest.mark.parametrize("name", CASES)
def test_case(name):
    check(CASES[name], X)


def random_resize(seed):
    random = np.random.default_rng(seed)

    def pick(*options):
        return options[random.integers(len(options))]

    x = normal(pick(1, 2), pick(1, 3, 8), *random.integers(3, 14, 2), seed=seed)
    mode, coordinates = pick("nearest", "linear", "cubic"), pick(*COORDINATE_MODES)
    attrs = {"mode": mode, "coordinate_transformation_mode": coordinates, "axes": [2, 3]}
    roi = scales = sizes = None
    if mode == "nearest":
        attrs["nearest_mode"] = pick("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    elif coordinates != "tf_crop_and_resize":
        attrs["antialias"] = pick(0, 1)
    if mode == "cubic":
        attrs.update(cubic_coeff_a=pick(-0.75, -0.5), exclude_outside=pick(0, 1))
    if coordinates == "tf_crop_and_resize":
        roi = floats(*random.uniform(-0.2, 0.4, 2), *random.uniform(0.6, 1.2, 2))
        attrs["extrapolation_value"] = 10.0
    # ONNX Runtime copies an axis of scale 1, and an image that keeps its size, whatever the rest
    # of the node says. ONNX does not, so both axes change here.
    if pick(True, False):
        scales = floats(pick(0.4, 0.5, 0.75, 1.5, 1.7, 2, 3), pick(0.6, 1.4, 2, 2.5))
    else:
        sizes = ints(*(pick(*(n for n in range(1, 25) if n != old)) for old in x.shape[2:]))
        attrs["keep_aspect_ratio_policy"] = pick("stretch", "stretch", "not_smaller")
    return single("Resize", x, roi, scales, sizes, opset=19, **attrs), x


@pytest.mark.parametrize(
    "seed", [*range(40), *(pytest.param(seed, marks=pytest.mark.full) for seed in range(40, 400))]
)
def test_random_settings(seed):
    check(*random_resize(seed))


@pytest.mark.parametrize(
    ("shape", "scales"), [((6, 5), (1.5, 2.5)), ((1, 2, 3, 4, 5), (1, 1, 2, 0.6, 1.5))]
)
def test_other_ranks(shape, scales):
    x = normal(*shape)
    check(single("Resize", x, None, floats(*scales), mode="linear"), x)


def test_a_wide_antialiasing_filter():
    x = normal(1, 1, 2, 600)
    check(single("Resize", x, None, None, ints(1, 1, 2, 5), mode="linear", antialias=1), x)


def test_integers_are_rounded_once():
    x = np.random.default_rng(0).integers(0, 256, X.shape, np.uint8)
    proto = single("Resize", x, None, floats(1, 1, 1.5, 2.5), mode="linear")
    assert steps_apart(stock_tvm(import_model(proto), x)[0], onnx_runtime(proto, x)[0]).max() <= 1


def test_a_symbolic_batch_survives_tvms_own_frontend():
    from tvm.relax.frontend.onnx import from_onnx

    proto = single("Resize", ["batch", 2, 5, 7], None, floats(1, 1, 2.5, 2.5), mode="linear")
    x = normal(3, 2, 5, 7)
    assert_match(stock_tvm(from_onnx(proto), x), onnx_runtime(proto, x))
    with pytest.raises(tvm_ext.Error, match="symbolic size"):
        from_onnx(single("Resize", [1, 2, "height", 7], None, floats(1, 1, 2.5, 2.5)))


@pytest.mark.parametrize(
    ("opset", "attrs"),
    [(19, {"mode": "cubic", "antialias": 1}), (19, {"nearest_mode": "ceil"}), (10, {})],
)
def test_scales_that_arrive_at_run_time(opset, attrs):
    node = helper.make_node("Resize", ["x", *[""] * (opset > 10), "scales"], ["y"], "grow", **attrs)
    proto = model([node], {"x": [1, 2, 10, 7], "scales": [4]}, opset=opset)
    compiled, x = tvm_ext.compile(proto), normal(1, 2, 10, 7)
    for scales in (floats(1, 1, 0.7, 2.3), floats(1, 1, 1, 1), floats(1, 1, 3, 0.3)):
        assert_match(compiled.run(x, scales), onnx_runtime(proto, x, scales))
    for bad in (0, -1, np.nan, 1e9):
        with pytest.raises(tvm_ext.Error, match=r"Resize node 'grow'.*no elements, or for over"):
            compiled.run(x, floats(1, 1, bad, 1))


def test_layers_follow_sizes_that_arrive_at_run_time():
    nodes = [
        helper.make_node("Concat", ["outer", "size"], ["sizes"], axis=0),
        helper.make_node("Resize", ["x", "", "", "sizes"], ["large"], mode="linear"),
        helper.make_node("Conv", ["large", "weight"], ["y"], pads=[1] * 4),
    ]
    weights = {"outer": np.int64([1, 2]), "weight": normal(3, 2, 3, 3)}
    proto = model(nodes, {"x": [1, 2, 5, 7], "size": [2]}, ["y"], weights)
    proto.graph.input[1].type.tensor_type.elem_type = helper.TensorProto.INT64
    compiled, x = tvm_ext.compile(proto), normal(1, 2, 5, 7)
    for size in np.int64([[9, 4], [1, 30]]):
        assert_match(compiled.run(x, size), onnx_runtime(proto, x, size))
