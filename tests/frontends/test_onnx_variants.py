"""The node tests again, with other types, values and opsets, against ONNX Runtime."""

import random
import zlib
from dataclasses import replace

import numpy as np
import onnx
import pytest
from support import node_suite
from support.references import onnx_runtime

from tvm_ext import Error
from tvm_ext.frontends import onnx_ops

pytestmark = pytest.mark.filterwarnings("ignore::tvm_ext.errors.Notice")

VARIANTS = (
    "float16",
    "float64",
    "int32",
    "int64",
    "uint8",
    "wide",
    "special",
    "opset 9",
    "opset 12",
)
# These have tests of their own with many more forms, or inputs that must keep their meaning.
_LEFT_OUT = {"Resize", "Upsample", "MaxUnpool", "Dropout", "Loop", "Scan", "If", "Range"}
# Only elementwise operators say what becomes of an infinity or a NaN.
_ELEMENTWISE = {*onnx_ops.elementwise.FUNCTIONS, *onnx_ops.elementwise.CONVERTERS} - {
    "Cast",
    "CastLike",
    "BitCast",
}


def _chosen():
    by_op = {}
    for case in node_suite.cases():
        nodes = case.model.graph.node
        takes_floats = any(x.dtype == np.float32 for x in case.inputs.values())
        if (
            len(nodes) == 1
            and takes_floats
            and case.op in onnx_ops.ACCEPTED - _LEFT_OUT
            and "training" not in case.name
        ):
            by_op.setdefault(case.op, []).append(case)
    for op, cases in by_op.items():
        for case in random.Random(0).sample(cases, min(len(cases), 4)):
            yield from (
                (case, variant)
                for variant in VARIANTS
                if variant != "special" or op in _ELEMENTWISE
            )


def _varied(case, variant):
    model, rng = onnx.ModelProto(), np.random.default_rng(zlib.crc32(case.name.encode()))
    model.CopyFrom(case.model)
    latest = min(model.opset_import[0].version, 26)
    model.opset_import[0].version = int(variant[6:]) if "opset" in variant else latest
    model.ir_version, inputs = 10, dict(case.inputs)
    for at, put in enumerate(model.graph.input):
        x = inputs[put.name]
        if x.dtype != np.float32 or put.name in case.shaping or "opset" in variant:
            continue
        if variant == "wide":
            x = (rng.standard_normal(x.shape) * 30).astype("f") if at == 0 else x
        elif variant == "special":
            x = rng.choice(np.array([np.nan, np.inf, -np.inf, 0, -1, 0.5, 100, -100], "f"), x.shape)
        else:
            x = (
                x if "float" in variant else np.rint(abs(x) * 5 if variant == "uint8" else x * 5)
            ).astype(variant)
        inputs[put.name] = np.asarray(x)
        put.type.tensor_type.elem_type = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
    for put in model.graph.output:
        put.ClearField("type")
    return replace(case, model=model, inputs=inputs)


RUNS = list(_chosen())
SHARE = set(random.Random(0).sample(range(len(RUNS)), 150))


@pytest.mark.parametrize(
    ("case", "variant"),
    [
        pytest.param(
            *run, id=f"{run[0].name}-{run[1]}", marks=() if at in SHARE else pytest.mark.full
        )
        for at, run in enumerate(RUNS)
    ],
)
def test_variant(case, variant):
    from onnxruntime.capi import onnxruntime_pybind11_state as state

    with np.errstate(all="ignore"):
        varied = _varied(case, variant)
    try:
        expected = onnx_runtime(varied.model, *varied.inputs.values())
    except (state.Fail, state.InvalidGraph, state.InvalidArgument, state.NotImplemented):
        pytest.skip("ONNX Runtime does not take this variant")
    try:
        outputs = node_suite.run(varied, "run-time")
    except Error as error:
        assert "not supported" in str(error) or "disagree" in str(error)
        return
    for out, ref in zip(outputs, expected, strict=True):
        assert (out.shape, out.dtype) == (ref.shape, ref.dtype)
        largest = np.abs(ref[np.isfinite(ref)].astype("f8")).max(initial=0)
        bound = {"float16": 2e-3, "float32": 1e-5, "float64": 1e-5}.get(ref.dtype.name, 0)
        np.testing.assert_allclose(out.astype("f8"), ref.astype("f8"), 0, bound * largest)
