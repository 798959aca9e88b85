"""One saved file for each real model, beside ONNX Runtime in a seeded sweep of sizes."""

import functools
import random
import runpy
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper
from support import real_model
from support.references import WHOLE_MODEL, assert_match

import tvm_ext

pytestmark = pytest.mark.full
MODELS = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "sized_models.py"))
# With one level less, it takes multiples of 8, as 1080 is.
CASES = MODELS["CASES"] | {
    "unet3": MODELS["CASES"]["unet"]._replace(load=functools.partial(MODELS["unet"], 3))
}
rng = random.Random(0)


def images(step, least, largest):
    drawn = [tuple(step * rng.randint(1, 400 // step) for _ in "hw") for _ in range(6)]
    return [(least, least), (16 + -16 % step,) * 2, *drawn, largest]


LENGTHS = [(n,) for n in (1, 2, 3, 512, *rng.sample(range(4, 512), 8))]
SIZES = {
    "superres": images(1, 1, (1080, 1920)),
    "yunet": [*images(32, 32, (1088, 1920)), (255, 95)],
    "unet": images(16, 16, (1088, 1920)),
    "unet3": images(8, 8, (1080, 1920)),
    "resnet50": [(n,) for n in (1, 2, 3, 7, 13, 32)],
    "minilm": LENGTHS,
}


def saved(model, names, case, folder):
    tvm_ext.compile(model, shapes=dict.fromkeys(names, case.named)).save(folder / "model.so")
    return tvm_ext.load(folder / "model.so")


def peer(model, fuses=True):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    if not fuses:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return functools.partial(session.run, None)


@pytest.mark.parametrize("name", SIZES)
def test_float_models(name, tmp_path):
    if name in ("superres", "yunet"):
        real_model("yunet_n_dynamic.onnx")  # It skips without their folder.
    model, names = (case := CASES[name]).unshaped()
    ours, theirs = saved(model, names, case, tmp_path), peer(model)
    for sizes in SIZES[name]:
        feed = case.feed(names, *sizes)
        assert_match(ours.run(feed), theirs(feed), WHOLE_MODEL)


def test_quantized_minilm_is_as_near_as_onnx_runtime_is_to_itself(tmp_path):
    """A last digit can move a value to the next step, and six layers amplify that."""
    model, names = (case := CASES["minilm_int8"]).unshaped()
    runs = saved(model, names, case, tmp_path).run, peer(model), peer(model, fuses=False)
    exact = peer(CASES["minilm"].unshaped()[0])
    gaps = []
    for sizes in LENGTHS:
        feed = case.feed(names, *sizes)
        ours, fused, plain, real = (run(feed)[0] for run in (*runs, exact))
        pairs = (ours, plain), (fused, plain), (ours, real), (plain, real)
        gaps.append([np.abs(a - b).mean() for a, b in pairs])
    from_theirs, their_own, from_floats, theirs_from_floats = np.transpose(gaps)
    assert from_theirs.mean() < 2 * their_own.mean()
    assert np.allclose(from_floats, theirs_from_floats, rtol=0.1)


def test_quantized_minilm_agrees_from_each_rounding_to_the_next(tmp_path):
    """Each quantizer is given ONNX Runtime's own floats, so no difference can build up."""
    model, names = (case := CASES["minilm_int8"]).unshaped()
    rounders = [node for node in model.graph.node if node.op_type == "DynamicQuantizeLinear"]
    model.graph.output.extend(helper.make_empty_tensor_value_info(x.input[0]) for x in rounders)
    theirs, given = peer(model, fuses=False), [f"given{at}" for at in range(len(rounders))]
    for node, name in zip(rounders, given, strict=True):
        node.input[0] = name
        model.graph.input.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, None))
    widths = (each.shape[-1] for each in theirs(case.feed(names, 1))[1:])
    shapes = {name: (1, "t", width) for name, width in zip(given, widths, strict=True)}
    ours = tvm_ext.compile(model, shapes=dict.fromkeys(names, case.named) | shapes)
    assert sum(each.implementation == "qdense.direct" for each in ours.layers) == 36
    for sizes in LENGTHS:
        expected = theirs(feed := case.feed(names, *sizes))
        assert_match(ours.run(feed | dict(zip(given, expected[1:], strict=True))), expected, 1e-5)
