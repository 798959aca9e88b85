"""Share a model between an OpenCL device and the CPU, and see what the copies cost.

Run it with `python tutorials/host_fallback.py`. It needs an OpenCL driver; without a GPU,
`apt install pocl-opencl-icd` gives one.
"""

import numpy as np
from tvm import relax

import tvm_ext

# Enlarge an image, find its edges, and sort each row of those. A sort has no GPU schedule.
builder = relax.BlockBuilder()
image = relax.Var("image", relax.TensorType((1, 4, 16, 16), "float32"))
with builder.function("main", [image]):
    rng = np.random.default_rng(0)
    filters = relax.const(rng.standard_normal((8, 4, 3, 3), "float32"))
    large = relax.op.image.resize2d(relax.op.nn.relu(image), (32, 32))
    edges = relax.op.nn.conv2d(large, filters, strides=2)
    builder.emit_func_output(relax.op.nn.softmax(relax.op.sort(edges)))
module = builder.get()
x = rng.standard_normal((1, 4, 16, 16), "float32")
(expected,) = tvm_ext.compile(module, "host").run(x)


def show(title: str, **placement: object) -> None:
    model = tvm_ext.compile(module, tvm_ext.target("opencl", **placement))
    print(f"\n== {title}\n{model.explain()}")
    print(f"agrees: {np.allclose(model.run(x)[0], expected, atol=1e-5)}")


# 1. What the device cannot run goes to the CPU by itself. `explain` gives each layer's device, and
# a row for each copy with its size.
show("The sort falls back")

# 2. `on_host` takes ops, or the names of layers as `explain` prints them. The softmax follows the
# sort and ends the model, so on the host it saves the copy back to the device.
show("The softmax joins it", on_host=["softmax"])

# 3. A layer in the middle costs a copy each way. That is the way round a driver that fails on one
# kernel. The shell has the same: tvm-ext run MODEL --target opencl --on-host resize
show("The resize on the host", on_host=["resize"])

# 4. `strict` turns a fallback that you did not ask for into an error.
try:
    show("Nothing on the host", strict=True)
except tvm_ext.Error as error:
    print(f"\nrefused: {error}")
