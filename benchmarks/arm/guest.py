"""Runs under the emulator: one runtime, one thread, and a mark on each side of the second run."""

import ctypes
import os
import sys
from collections.abc import Callable

import numpy as np

Run = Callable[[np.ndarray], np.ndarray]


def load_tvm_ext(out: np.ndarray) -> Run:
    """The exported folder, through its C interface."""
    library = ctypes.CDLL("export/lib/libtvm_ext.so")
    library.tvm_ext_open.restype = ctypes.c_void_p
    model = ctypes.c_void_p(library.tvm_ext_open(b"export/model.so"))

    def run(x: np.ndarray) -> np.ndarray:
        y = np.empty_like(out)
        pointers = (ctypes.byref(ctypes.c_void_p(each.ctypes.data)) for each in (x, y))
        if library.tvm_ext_run(model, *pointers):
            sys.exit("tvm_ext_run failed")
        return y

    return run


def load_onnxruntime(out: np.ndarray) -> Run:
    """ONNX Runtime's CPU provider."""
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession("model.onnx", settings)
    return lambda x: session.run(None, {"x": x})[0]


def load_litert(out: np.ndarray) -> Run:
    """LiteRT with XNNPACK."""
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter("model.tflite", num_threads=1)
    interpreter.allocate_tensors()
    (source,), (result,) = interpreter.get_input_details(), interpreter.get_output_details()

    def run(x: np.ndarray) -> np.ndarray:
        interpreter.set_tensor(source["index"], x)
        interpreter.invoke()
        return interpreter.get_tensor(result["index"])

    return run


def load_ncnn(out: np.ndarray) -> Run:
    """ncnn, whose floats are held to float32."""
    import ncnn

    net = ncnn.Net()
    net.opt.num_threads = 1
    for narrow in ("fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_storage"):
        setattr(net.opt, f"use_{narrow}", False)
    net.load_param("model.ncnn.param")
    net.load_model("model.ncnn.bin")

    def run(x: np.ndarray) -> np.ndarray:
        with net.create_extractor() as extractor:
            extractor.input("in0", ncnn.Mat(x[0]).clone())
            return np.array(extractor.extract("out0")[1])

    return run


def main(runtime: str, out_size: str, dtype: str) -> None:
    """Leaves the result in the file `runtime`.npy."""
    run, x = globals()[f"load_{runtime}"](np.empty(int(out_size), dtype)), np.load("x.npy")
    run(x)
    os.getppid()
    y = run(x)
    os.getppid()
    np.save(runtime, y)


if __name__ == "__main__":
    main(*sys.argv[1:])
