"""ONNX's own node tests: each is right, or else refused for a reason that is listed here."""

import random
import re
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
from support import node_suite

from tvm_ext import Error
from tvm_ext.frontends.onnx import ops as onnx_ops

pytestmark = pytest.mark.filterwarnings("ignore::tvm_ext.Notice")

CASES = {case.name: case for case in node_suite.cases()}
# What a refusal may say, and of which cases.
REFUSALS = {
    "unsupported operators": "ada(grad|m)|momentum|onnx_ml|bernoulli|_?packed|det_|decoder|tfidf",
    r"(float8\w+|float[46]e\w+|u?int[24])\b.* not supported": "cast|quantizelinear",
    "training mode": "training",
    "disagree": "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
}

# ONNX Runtime's outputs stand in for those that these store: a softmax that was rounded to float16
# at each step, and so is further from the truth than ours, or digits that the spelt-out sum loses.
BEYOND_REACH = re.compile(r"4d_causal_fp16|small_log_probability_float(32|64).*expanded(_ver18)?$")


def _share():
    """Seeded: one case of each operator, all of those with schedules of ours, and a few more."""
    ours = re.compile("(Conv|Softmax|Relu|Resize|Upsample|(Max|Average)Pool|MaxUnpool|Gemm)$")
    plain = [
        case
        for case in CASES.values()
        if "expanded" not in case.name and "logcumsum" not in case.name
    ]
    random.Random(0).shuffle(plain)
    chosen = [*{case.op: case for case in plain}.values(), *plain[:40]]
    return {case.name for case in (*chosen, *(case for case in plain if ours.match(case.op)))}


SHARE = _share()


def _runs():
    for case in CASES.values():
        for mode in case.modes:
            in_ci = case.name in SHARE and mode != "open"
            yield pytest.param(case.name, mode, marks=() if in_ci else pytest.mark.full)


@pytest.mark.parametrize(("name", "mode"), list(_runs()))
def test_node(name, mode, record_property):
    try:
        outputs = node_suite.run(CASES[name], mode)
    except Error as error:
        record_property("refused", str(error))
        reasons = [reason for reason, names in REFUSALS.items() if re.search(names, name)]
        # Shapes that arrive at run time may always be refused.
        assert mode == "open" or any(re.search(reason, str(error)) for reason in reasons), error
    else:
        case = CASES[name]
        if BEYOND_REACH.search(name):
            theirs = onnxruntime.InferenceSession(case.model.SerializeToString())
            case = replace(case, outputs=theirs.run(None, case.inputs))
        node_suite.assert_right(case, outputs)


def test_every_accepted_operator_is_tested():
    """These others are in test_onnx_ops.py and test_onnx_variants.py."""
    with_cases = {onnx_ops.name_of(case.model.graph.node[0]) for case in CASES.values()}
    apart = re.compile("com.microsoft|.*Sequence|Optional|MaxRoiPool")
    assert [name for name in onnx_ops.ACCEPTED - with_cases if not apart.match(name)] == []
    assert len(CASES) > 2000


def test_the_comparison_can_fail():
    case = CASES["test_add"]
    for wrong in (case.outputs[0] + 0.1, case.outputs[0].astype(np.float64)):
        with pytest.raises(AssertionError):
            node_suite.assert_right(case, [wrong])
