"""Add a route to another library. Here dense layers go to the BLAS that NumPy is built with.

A route is an ordinary implementation whose compute is one call. As a plugin, this file also gives
the command line its library:

    tvm-ext bench dense shape=64x512 --libs numpy --plugin tutorials/route_to_another_library.py
"""

import ctypes

import numpy as np
import tvm
from tvm import relax, te, tirx

import tvm_ext


# 1. The call. A kernel finds a global function by its name, whichever language registered it. In
# C++ that is `tvm::ffi::reflection::GlobalDef`, and it would take a GPU's stream from
# `TVMFFIEnvGetStream`. Whoever runs a saved model must have registered the function too.
@tvm.register_global_func("tutorial.numpy.matmul", override=True)
def matmul(data, weight, out):
    np.matmul(borrowed(data), borrowed(weight), out=borrowed(out))


def borrowed(tensor):
    """A kernel only lends its tensors, so go by their addresses, as a C library would."""
    address = ctypes.cast(tensor.data_ptr(), ctypes.POINTER(ctypes.c_float))
    return np.ctypeslib.as_array(address, tuple(tensor.shape))


# 2. The weights in the form that the library likes. This runs once, when the model is compiled.
def pack(cfg, dense, weight):
    return weight.transpose(1, 0)


# 3. The compute is that call. The passes add the bias and the activation after it.
def compute(cfg, dense, data, weight):
    return te.extern(
        dense.out_shape,
        [data, weight],
        lambda ins, outs: tirx.call_packed("tutorial.numpy.matmul", *ins, *outs),
        name="blas",
    )


def schedule(cfg, dense, sch):
    """A call has no loops to schedule."""


# 4. The key "lib:numpy" makes "numpy" a name for `libs`. Without it there, nothing changes.
@tvm_ext.register_strategy("dense", "lib:numpy")
def strategy(dense, target):
    found = tvm_ext.OpStrategy()
    if dense.out_channels < 16:
        found.decline("dense.numpy", "the call would cost more than the product")
    else:
        found.add_implementation(compute, schedule, "dense.numpy", plevel=20, pack=pack)
    return found


def main():
    rng = np.random.default_rng(0)
    x, first, second = (rng.random(shape, "float32") for shape in ((4, 32), (32, 64), (64, 10)))
    builder, data = relax.BlockBuilder(), relax.Var("x", relax.TensorType(x.shape, "float32"))
    with builder.function("main", [data]):
        hidden = relax.op.nn.relu(relax.op.matmul(data, relax.const(first)))
        builder.emit_func_output(relax.op.matmul(hidden, relax.const(second)))

    model = tvm_ext.compile(builder.get(), tvm_ext.target("host", libs=["numpy"]))
    print(model.explain())
    print("agrees:", np.allclose(model.run(x)[0], np.maximum(x @ first, 0) @ second, rtol=1e-5))


if __name__ == "__main__":
    main()
