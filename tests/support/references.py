"""Runs a model in an independent runtime, or in TVM, and compares the results."""

import numpy as np
import tvm
from tvm import relax

import tvm_ext
from support import relative_error

ONE_OPERATOR = 1e-5
WHOLE_MODEL = 5e-4


def onnx_runtime(model, *arrays, optimized=False):
    """The outputs of ONNX Runtime for a ModelProto or a path."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    # Without this, its 8-bit kernels saturate on an x86 CPU that lacks VNNI.
    options.add_session_config_entry("session.x64quantprecision", "1")
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if hasattr(model, "graph") else str(model)
    session = onnxruntime.InferenceSession(source, options)
    names = [put.name for put in session.get_inputs()]
    return session.run(None, dict(zip(names, arrays, strict=True)))


def litert(path, *arrays, kernels="AUTO"):
    """The outputs of LiteRT's default kernels (XNNPACK), or with "BUILTIN_REF" its plain ones."""
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    interpreter = Interpreter(str(path), experimental_op_resolver_type=OpResolverType[kernels])
    inputs = list(zip(interpreter.get_input_details(), arrays, strict=True))
    for detail, array in inputs:
        if tuple(detail["shape"]) != array.shape:
            interpreter.resize_tensor_input(detail["index"], array.shape)
    interpreter.allocate_tensors()
    for detail, array in inputs:
        interpreter.set_tensor(detail["index"], array)
    interpreter.invoke()
    return [interpreter.get_tensor(detail["index"]) for detail in interpreter.get_output_details()]


def stock_tvm(module, *arrays):
    """The outputs of an imported module under TVM's own pipeline, which tests the import alone."""
    with tvm_ext.disabled():
        machine = relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())
    result = machine["main"](*(tvm.runtime.tensor(np.array(a, order="C")) for a in arrays))
    return [result.numpy()] if hasattr(result, "numpy") else [part.numpy() for part in result]


def assert_match(outputs, expected, bound=ONE_OPERATOR):
    """Same count, shapes and types; floats within `bound`, and everything else equal."""
    assert len(outputs) == len(expected)
    for out, ref in zip(outputs, expected, strict=True):
        assert (out.shape, out.dtype) == (ref.shape, ref.dtype)
        if bound and ref.dtype.kind == "f" and ref.size:
            assert relative_error(out, ref) <= bound
        else:
            np.testing.assert_array_equal(out, ref)


def steps_apart(out, ref):
    """The distance of two quantized tensors, element by element."""
    assert (out.shape, out.dtype) == (ref.shape, ref.dtype)
    return np.abs(out.astype(np.int64) - ref.astype(np.int64))
