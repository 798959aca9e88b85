"""Asks whether a template's VERSION must rise, whenever the code that it generates changes."""

import hashlib
import json
import os
import re
from pathlib import Path

import numpy as np
import pytest
from support import templates
from tvm import tirx

from tvm_ext import targets
from tvm_ext.kernels.config import Config
from tvm_ext.kernels.kernel import Kernel
from tvm_ext.kernels.lowering import vector_math
from tvm_ext.records import versions
from tvm_ext.workloads import reference

GOLDEN = Path(__file__).parents[1] / "data" / "template_hashes.json"
ADVICE = """The code of these templates has changed. If a knob now means something else, raise the
module's VERSION, and tune the shipped records again. Either way, run this test alone with
TVM_EXT_UPDATE_HASHES=1 to store the new hashes."""


def lowered_hash(implementation, workload, target):
    kernel = Kernel(implementation, workload, Config(targets.hardware(target)))
    arguments = kernel.numpy_arguments(reference.inputs(workload))
    return hashlib.sha256(kernel.define(arguments).lowered().script().encode()).hexdigest()[:12]


@pytest.mark.parametrize("label", templates.TARGETS)
def test_the_lowered_forms_are_those_of_their_versions(label):
    target, golden = templates.TARGETS[label](), json.loads(GOLDEN.read_text())
    found = {
        form: f"{versions.code_hash(it)} {lowered_hash(it, workload, target)}"
        for form, (it, workload) in sorted(templates.forms(label).items())
    }
    if os.environ.get("TVM_EXT_UPDATE_HASHES"):
        GOLDEN.write_text(json.dumps(golden | {label: found}, indent=1) + "\n")
    assert found == golden.get(label), ADVICE


@pytest.mark.parametrize("function", vector_math.REPLACEMENTS.values())
def test_no_constant_has_digits_that_a_float32_lacks(function):
    """Those of a fitted series depend on the CPU, and so would the hashes."""
    found = re.findall(r"T\.float32\(([^)]+)\)", function(tirx.Var("x", "float32")).script())
    constants = np.array(found, "float64")
    assert len(constants) > 5
    np.testing.assert_allclose(constants, constants.astype("float32"), rtol=1e-12)
