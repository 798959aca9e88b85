"""The node tests again, with other types, values and opsets, against ONNX Runtime."""

import contextlib
import itertools
import random
import zlib
from dataclasses import replace

import numpy as np
import onnx
import pytest
from support import node_suite
from support.references import onnx_runtime

from tvm_ext.frontends.onnx import ops as onnx_ops

pytestmark = pytest.mark.filterwarnings("ignore::tvm_ext.Notice")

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
    "Clip",
}


def _chosen():
    """The cases of each operator that take floats."""
    by_op = {}
    for case in node_suite.cases():
        takes_floats = any(x.dtype == np.float32 for x in case.inputs.values())
        is_plain = len(case.model.graph.node) == 1 and takes_floats and "training" not in case.name
        if is_plain and case.op in onnx_ops.ACCEPTED - _LEFT_OUT:
            by_op.setdefault(case.op, []).append(case)
    return by_op


def _theirs(case):
    """ONNX Runtime's outputs, or None where it lacks the types or the opset."""
    from onnxruntime.capi import onnxruntime_pybind11_state as state

    lacks = (state.Fail, state.InvalidGraph, state.InvalidArgument, state.NotImplemented)
    with contextlib.suppress(*lacks, state.RuntimeException, RuntimeError):
        return onnx_runtime(case.model, *case.inputs.values())
    return None


def _is_trusted(case):
    try:
        node_suite.assert_right(case, _theirs(_varied(case, "float32")) or [])
    except AssertionError:
        return False
    return True


def _variants(op):
    # Where integers overflow, ONNX Runtime saturates and we wrap.
    overflows = op in ("Pow", "ReduceProd")
    left_out = {"int32", "int64"} if overflows else set()
    left_out |= set() if op in _ELEMENTWISE else {"special"}
    return [variant for variant in VARIANTS if variant not in left_out]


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


CASES = _chosen()
SHARE = set(random.Random(0).sample(sorted(CASES), 12))


@pytest.mark.parametrize(
    "op", [pytest.param(op, marks=() if op in SHARE else pytest.mark.full) for op in sorted(CASES)]
)
def test_variants(op):
    shuffled = random.Random(0).sample(CASES[op], len(CASES[op]))
    trusted, compared = itertools.islice(filter(_is_trusted, shuffled), 3), 0
    for case, variant in itertools.product(trusted, _variants(op)):
        with np.errstate(all="ignore"):
            varied = _varied(case, variant)
        if (expected := _theirs(varied)) is None:
            continue
        compared += 1
        for out, ref in zip(node_suite.run(varied, "run-time"), expected, strict=True):
            assert (out.shape, out.dtype) == (ref.shape, ref.dtype), (case.name, variant)
            largest = np.abs(ref[np.isfinite(ref)].astype("f8")).max(initial=0)
            bound = {"float16": 2e-3, "float32": 1e-5, "float64": 1e-5}.get(ref.dtype.name, 0)
            wide = out.astype("f8"), ref.astype("f8")
            np.testing.assert_allclose(*wide, 0, bound * largest, err_msg=f"{case.name}, {variant}")
    if not compared:
        pytest.skip("ONNX Runtime passes none of its node tests")
