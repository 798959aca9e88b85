"""The patches of TVM's own frontends, and what they assume of TVM."""

import subprocess
import sys

import pytest
import tvm
from support import relative_error
from support.onnx_models import floats, normal, single
from support.references import assert_match, litert, onnx_runtime, stock_tvm
from support.tflite_models import Builder
from tvm import relax

import tvm_ext

X = normal(1, 2, 5, 7)
FRACTIONAL = single("Resize", X, None, floats(1, 1, 2.5, 2.5), mode="linear")

EARLY = "from tvm.relax.frontend.onnx import from_onnx; import tvm_ext"
# TVM's FFI imports PyTorch by itself, where that is installed.
LATE = """import tvm
before = set(sys.modules)
import tvm_ext
assert not {"torch", "onnx", "tflite"} & (set(sys.modules) - before)
from tvm.relax.frontend.onnx import from_onnx"""
CHECK = """
import onnx
assert "resize" in [name.name_hint for name in from_onnx(onnx.load(sys.argv[1])).functions]
assert "tvm.relax.frontend.torch" not in sys.modules"""


@pytest.mark.parametrize("imports", [EARLY, LATE], ids=["frontend first", "tvm_ext first"])
def test_either_order_of_imports(tmp_path, imports):
    (tmp_path / "m.onnx").write_bytes(FRACTIONAL.SerializeToString())
    script = f"import sys\n{imports}{CHECK}"
    subprocess.run([sys.executable, "-c", script, tmp_path / "m.onnx"], check=True)


def test_from_onnx_is_mended_unless_disabled():
    from tvm.relax.frontend.onnx import from_onnx

    (expected,) = onnx_runtime(FRACTIONAL, X)
    assert_match(stock_tvm(from_onnx(FRACTIONAL), X), [expected])
    with tvm_ext.disabled():
        module = tvm_ext.import_model(FRACTIONAL)
    assert relative_error(stock_tvm(module, X)[0], expected) > 0.01


def test_weights_kept_as_parameters_keep_the_signature():
    from tvm.relax.frontend.onnx import from_onnx

    module, params = relax.frontend.detach_params(from_onnx(FRACTIONAL, keep_params_in_input=True))
    (scales,) = params["main"]
    assert_match(stock_tvm(module, X, scales.numpy()), onnx_runtime(FRACTIONAL, X))


def test_unsupported_operators_raise_tvms_exception_too():
    from tvm.relax.frontend.onnx import from_onnx

    with pytest.raises(tvm.error.OpNotImplemented, match="Det"):
        from_onnx(single("Det", [3, 3]))


def test_from_tflite_is_mended_unless_disabled(tmp_path):
    import tflite
    from tvm.relax.frontend.tflite import from_tflite

    b = Builder()
    y = b.op("SOFTMAX", [b.input(X)], b.tensor(X.shape), "SoftmaxOptions", beta=3.0)
    path = b.save(tmp_path, y)
    flat, (expected,) = tflite.Model.GetRootAs(path.read_bytes()), litert(path, X)
    assert_match(stock_tvm(from_tflite(flat), X), [expected])
    with tvm_ext.disabled():
        module = from_tflite(flat)
    assert relative_error(stock_tvm(module, X)[0], expected) > 0.01


def test_our_tflite_operator_names_are_tvms():
    from tvm.relax.frontend.tflite.tflite_frontend import OperatorConverter

    from tvm_ext.frontends.tflite import ops as tflite_ops

    known = OperatorConverter(None, None, None, relax.BlockBuilder()).convert_map
    assert tflite_ops.ACCEPTED - set(tflite_ops.CONVERTERS) <= set(known)
