"""Real TensorFlow and Caffe models, beside those that TVM_EXT_TEST_MODELS names."""

import os
from pathlib import Path

import numpy as np
import pytest
from support import standalone
from support.references import WHOLE_MODEL, assert_match
from support.tuning import command

import tvm_ext

MODELS = [
    "mtcnn_det1.caffemodel",
    "mtcnn_det2.prototxt",
    pytest.param("espcn_x2.pb", marks=pytest.mark.full),
]


def stored(name):
    """Its path, and the inputs and outputs that its own framework gave."""
    path = Path(os.environ.get("TVM_EXT_TEST_MODELS", "unset"), "..", "other-formats", name)
    if not path.is_file():
        pytest.skip("TVM_EXT_TEST_MODELS has no folder other-formats beside it")
    arrays = np.load(path.with_suffix(".npz"))
    sides = (
        {k.removeprefix(x): v for k, v in arrays.items() if k.startswith(x)}
        for x in ("in:", "out:")
    )
    return path, *sides


@pytest.mark.parametrize("name", MODELS)
def test_it_matches_its_framework_on_the_fast_path(name):
    path, inputs, outputs = stored(name)
    model = tvm_ext.compile(path, shapes={key: x.shape for key, x in inputs.items()})
    names = [port.name for port in model.signature.outputs]
    assert set(outputs) <= set(names)
    found = dict(zip(names, model.run(**inputs), strict=True))
    assert_match([found[key] for key in outputs], list(outputs.values()), WHOLE_MODEL)
    assert not any("conv" in each.name for each in model.layers if not each.workload)


@pytest.mark.parametrize("name", MODELS[1:])
def test_it_exports_as_a_standalone_library(name, tmp_path, capsys):
    path, inputs, outputs = stored(name)
    shapes = " ".join(f"{key}:{list(x.shape)}" for key, x in inputs.items())
    flags = ["--input-shapes", shapes, "--output-names", ",".join(outputs), "-o", tmp_path / "net"]
    assert command(capsys, "export", path, "--standalone", *flags)[0] == 0
    program, expected = standalone.guarded(tmp_path / "net", tmp_path), list(outputs.values())
    found, _ = standalone.through_files(
        lambda _: [program, "1", "back"], tmp_path, inputs.values(), expected
    )
    assert_match(found, expected, WHOLE_MODEL)
