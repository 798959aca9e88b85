"""Counts AArch64 instructions of the int8 MobileNetV2 under qemu, beside LiteRT and ncnn.

LiteRT and we run one TFLite file, which is made in FOLDER unless it is there. ncnn runs the same
network in its own int8 format. This needs TensorFlow, and what instructions.py needs but pnnx.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import instructions
import ncnn_int8
import numpy as np
import onnxruntime
from ai_edge_litert.interpreter import Interpreter

import tvm_ext
from tvm_ext import deploy

sys.path.append(str(Path(__file__).parents[1]))
import quantized_models

#: Rounding differences grow through a quantized model.
BOUND = 0.15


def ours_and_litert(source: Path, runtime: str, cpu: str, folder: Path) -> int:
    interpreter = Interpreter(str(source))
    interpreter.allocate_tensors()
    (given,), (result,) = interpreter.get_input_details(), interpreter.get_output_details()
    scale, zero = given["quantization"]
    x = np.rint(quantized_models.samples()[0].transpose(0, 2, 3, 1) / scale + zero)
    np.save(folder / "x.npy", x := np.ascontiguousarray(x.clip(-128, 127), "int8"))
    interpreter.set_tensor(given["index"], x)
    interpreter.invoke()
    (folder / "model.tflite").symlink_to(source.resolve())
    if runtime == "tvm_ext":
        deploy.export(tvm_ext.compile(source, tvm_ext.target(cpu, threads=1)), folder / "export")
    return instructions.count(runtime, folder, interpreter.get_tensor(result["index"]), cpu, BOUND)


def ncnn(cpu: str, folder: Path) -> int:
    model, x = (
        quantized_models.folded("mobilenetv2", folder / "m.onnx"),
        quantized_models.samples()[0],
    )
    ncnn_int8.write(model, quantized_models.nodes(model), x, folder)
    np.save(folder / "x.npy", x)
    (expected,) = onnxruntime.InferenceSession(folder / "m.onnx").run(None, {"x": x})
    return instructions.count("ncnn", folder, expected, cpu, BOUND)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cpus", nargs="*", choices=instructions.CPUS, default=instructions.CPUS)
    parser.add_argument("--runtimes", nargs="*", default=["tvm_ext", "litert", "ncnn"])
    args = parser.parse_args()
    os.environ["TVM_EXT_RECORDS"] = "none"
    if not (source := args.folder / "mobilenetv2_int8.tflite").exists():
        args.folder.mkdir(parents=True, exist_ok=True)
        quantized_models.tflite_mobilenet(source)
    for cpu in args.cpus:
        for runtime in args.runtimes:
            with tempfile.TemporaryDirectory() as scratch:
                if runtime == "ncnn":
                    count = ncnn(cpu, Path(scratch))
                else:
                    count = ours_and_litert(source, runtime, cpu, Path(scratch))
            print(f"{cpu} {runtime}: {count / 1e6:.1f} million", flush=True)


if __name__ == "__main__":
    main()
