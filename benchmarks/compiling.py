"""Seconds for `tvm-ext compile MODEL.onnx`: with an empty cache, a warm one, and other weights."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx

ROUNDS = 3


def retrained(path: str, folder: str) -> Path:
    model = onnx.load(path)
    for tensor in model.graph.initializer:
        if (weights := onnx.numpy_helper.to_array(tensor)).ndim == 4:
            tensor.CopyFrom(onnx.numpy_helper.from_array(weights * np.float32(1.01), tensor.name))
    onnx.save(model, changed := Path(folder, "retrained.onnx"))
    return changed


times: dict[str, list[float]] = {"empty cache": [], "warm cache": [], "other weights": []}
for _ in range(ROUNDS):
    with tempfile.TemporaryDirectory() as folder:
        models = sys.argv[1], sys.argv[1], retrained(sys.argv[1], folder)
        for seconds, model in zip(times.values(), models, strict=True):
            command = [sys.executable, "-m", "tvm_ext", "compile", model, "-o", f"{folder}/net.so"]
            start, env = time.perf_counter(), os.environ | {"TVM_EXT_CACHE": folder}
            subprocess.run(command, env=env, check=True, capture_output=True)
            seconds.append(time.perf_counter() - start)
for label, seconds in times.items():
    print(f"{label}: {statistics.median(seconds):.1f} s")
