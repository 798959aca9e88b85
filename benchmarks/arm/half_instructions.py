"""Counts a Cortex-A76's instructions under qemu, in float16 and in float32, on one thread."""

import argparse
import os
import tempfile
from pathlib import Path

import instructions
import numpy as np
import onnxruntime

import tvm_ext
from tvm_ext import deploy, zoo
from tvm_ext.accuracy.bounds import TOLERANCE

CPU = "cortex-a76"
#: Of the whole model, against ONNX Runtime in float32.
BOUNDS = {"float32": TOLERANCE, "float16": 2e-3}


def count(name: str, precision: str) -> int:
    model = tvm_ext.compile(name, tvm_ext.target(CPU, threads=1, precision=precision))
    x = np.random.default_rng(0).random(model.signature.inputs[0].shape, "float32")
    reference = onnxruntime.InferenceSession(zoo.build(name).SerializeToString())
    (expected,) = reference.run(None, {"x": x})
    with tempfile.TemporaryDirectory() as scratch:
        deploy.export(model, Path(scratch, "export"))
        np.save(Path(scratch, "x.npy"), x)
        return instructions.count("tvm_ext", Path(scratch), expected, CPU, BOUNDS[precision])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["mobilenetv2", "resnet18"])
    os.environ["TVM_EXT_RECORDS"] = "none"
    for name in parser.parse_args().models:
        single, half = (count(name, precision) / 1e6 for precision in BOUNDS)
        print(f"{name}: {half:.1f} / {single:.1f} million = {half / single:.2f}", flush=True)


if __name__ == "__main__":
    main()
