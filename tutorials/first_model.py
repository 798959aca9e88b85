"""A first model: compile it, run it, see what was chosen, and save it.

    python tutorials/first_model.py [MODEL]

MODEL is an .onnx or .tflite file, or a built-in name. The default is MobileNetV2 with seeded
weights, which needs no download.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import tvm

import tvm_ext

source = sys.argv[1] if len(sys.argv) > 1 else "mobilenetv2"

# One call imports the model, fuses its layers, and schedules them for this machine.
model = tvm_ext.compile(source, target="host")

# Arrays go in by position or by name, and a list of arrays comes out.
rng = np.random.default_rng(0)
inputs = [rng.random(port.shape).astype(port.dtype) for port in model.signature.inputs]
outputs = model.run(*inputs)
print("outputs:", [output.shape for output in outputs])

# Each layer, the implementation that it got, and why.
print(model.explain())

# A saved model is one file with the weights inside. Loading it compiles nothing.
with tempfile.TemporaryDirectory() as folder:
    model.save(Path(folder) / "model.so")
    again = tvm_ext.load(Path(folder) / "model.so").run(*inputs)
print("the saved model agrees:", np.array_equal(again[0], outputs[0]))

# Code that calls TVM itself needs only the import. `disabled()` gives stock TVM back.
mod = tvm_ext.import_model(source)
with tvm_ext.disabled():
    executable = tvm.compile(mod, tvm_ext.target("host"))
result = tvm.relax.VirtualMachine(executable, tvm.cpu())["main"](*map(tvm.runtime.tensor, inputs))
stock = (result if isinstance(result, tvm.runtime.Tensor) else result[0]).numpy()
print("stock TVM agrees:", np.abs(stock - outputs[0]).max() <= 5e-4 * np.abs(stock).max())
