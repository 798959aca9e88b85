"""Small Relax modules, and ways to run them."""

import numpy as np
import tvm
from tvm import relax

import tvm_ext
from support import relative_error


def random(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype("float32")


def const(*shape, seed=0, scale=1.0):
    return relax.const(random(*shape, seed=seed) * np.float32(scale))


def number(value):
    return relax.const(np.float32(value))


def conv(x, inputs, outputs, kernel=3, seed=0, **options):
    """A convolution that keeps the size of its input, and roughly its magnitude."""
    depth = inputs // options.get("groups", 1)
    weight = const(outputs, depth, kernel, kernel, seed=seed, scale=(depth * kernel**2) ** -0.5)
    return relax.op.nn.conv2d(x, weight, **{"padding": kernel // 2} | options)


def module(body, **shapes):
    """`main` is `body` of one float32 tensor for each keyword; `body` may use `emit` to share."""
    builder = relax.BlockBuilder()
    params = [relax.Var(name, relax.TensorType(shape, "float32")) for name, shape in shapes.items()]
    with builder.function("main", params):
        with builder.dataflow():
            out = builder.emit_output(body(*params))
        builder.emit_func_output(out)
    return builder.get()


def emit(expr):
    return relax.BlockBuilder.current().emit(expr)


def inputs_for(mod):
    shapes = [tuple(map(int, param.ty.shape.values)) for param in mod["main"].params]
    return [random(*shape, seed=100 + index) for index, shape in enumerate(shapes)]


def run_executable(executable, arrays):
    result = relax.VirtualMachine(executable, tvm.cpu())["main"](*map(tvm.runtime.tensor, arrays))
    return [each.numpy() for each in ([result] if hasattr(result, "numpy") else result)]


def run_stock(mod, arrays):
    with tvm_ext.disabled():
        return run_executable(tvm.compile(mod, "llvm"), arrays)


def assert_close(outputs, references, bound=1e-4):
    assert len(outputs) == len(references)
    for out, ref in zip(outputs, references, strict=True):
        assert relative_error(out, ref) <= bound


def compile_checked(mod, target="host"):
    """The compiled model, once it has given the same results as stock TVM."""
    model, arrays = tvm_ext.compile(mod, target), inputs_for(mod)
    assert_close(model.run(*arrays), run_stock(mod, arrays))
    return model


def implementations(model):
    return [layer.implementation for layer in model.layers]


def steps(layer):
    return [step.kind for step in layer.workload.epilogue]
