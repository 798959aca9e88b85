"""A saved model stores Winograd's weights plain, and transforms them to the same bits."""

import contextlib
import os
import subprocess
import sys

import numpy as np
import pytest
import tvm
from support import graphs, open_models, relative_error
from tvm import relax

import tvm_ext
from tvm_ext.workloads import Conv2D

SHAPE, CHANNELS = (1, 94, 13, 11), 94
X = graphs.random(*SHAPE, seed=9)


def network(kernel, strides):
    """Other constants lie between the weights, which layers of one shape share."""
    first, second = (graphs.random(CHANNELS, CHANNELS, *kernel, seed=x) / 30 for x in (0, 1))
    # The sums of such unequal weights are rounded, so their order shows.
    first[:, :, 0, 1], first[:, :, 0, 2] = first[:, :, 0, 1] * 1e-12, -first[:, :, 0, 0]

    def body(x):
        for weight in (first, second, first)[: 4 - strides]:
            x = graphs.emit(x)
            x += graphs.const(*map(int, x.ty.shape))
            x = relax.op.nn.conv2d(x, relax.const(weight), strides, [k // 2 for k in kernel])
        return x

    return graphs.module(body, x=SHAPE), first.nbytes + second.nbytes


def compiled(module, implementation, target="host", *shapes):
    with contextlib.ExitStack() as stack:
        for layer in tvm_ext.compile(module, target, *shapes).layers:
            if isinstance(layer.workload, Conv2D) and layer.workload.kernel[1] >= 3:
                stack.enter_context(tvm_ext.pin(layer, implementation))
        return tvm_ext.compile(module, target, *shapes)


OTHERS = [("f2x3", (3, 3), 1), ("f4x5", (5, 5), 1), ("f2x7", (1, 7), 1), ("f4x3s2", (3, 3), 2)]


@pytest.mark.parametrize(
    ("name", "kernel", "stride"),
    [("f6x3", (3, 3), 1), *(pytest.param(*each, marks=pytest.mark.full) for each in OTHERS)],
)
def test_the_file_is_as_large_as_the_weights_and_loaders_agree(name, kernel, stride, tmp_path):
    module, weight_bytes = network(kernel, stride)
    model, path = compiled(module, f"conv2d.winograd_{name}"), tmp_path / "model.so"
    model.save(path)
    assert path.stat().st_size < 1.1 * weight_bytes + 300_000
    (expected,) = model.run(X)
    assert (
        relative_error(expected, tvm_ext.compile(module, tvm_ext.target(winograd=False)).run(X)[0])
        < 1e-4
    )

    machine = relax.VirtualMachine(tvm.runtime.load_module(str(path)), tvm.cpu())
    assert np.array_equal(machine["main"](tvm.runtime.tensor(X)).numpy(), expected)
    np.save(tmp_path / "x.npy", X)
    program = (
        "import sys, numpy, tvm_ext; y, = tvm_ext.load('model.so').run(numpy.load('x.npy'));"
        "numpy.save('y.npy', y); assert 'tvm' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    assert np.array_equal(np.load(tmp_path / "y.npy"), expected)


@pytest.mark.full
def test_with_named_sizes(tmp_path):
    model = compiled(open_models.skipping(), "conv2d.winograd_f4x3", "host", open_models.SHAPES)
    model.save(tmp_path / "model.so")
    open_models.check_skipping(tvm_ext.load(tmp_path / "model.so").run, (2, 3, 12, 20))


def test_each_load_gives_its_memory_back_and_a_lack_of_it_is_an_error(tmp_path):
    module = graphs.module(lambda x: graphs.conv(x, 512, 512), x=(1, 512, 6, 6))
    compiled(module, "conv2d.winograd_f6x3").save(tmp_path / "model.so")
    # The file has 9 MiB, and its weights become 64.
    program = """
import gc, resource, numpy, tvm_ext
def run():
    tvm_ext.load("model.so").run(numpy.zeros((1, 512, 6, 6), "float32"))
    gc.collect()
def allow(more):
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + more * 2**20, resource.RLIM_INFINITY))
run(), allow(120), run(), run(), run(), allow(40)
try:
    run()
except tvm_ext.Error as error:
    print(error)
"""
    command, env = [sys.executable, "-c", program], os.environ | {"TVM_NUM_THREADS": "1"}
    said = subprocess.check_output(command, cwd=tmp_path, env=env, text=True)
    assert "no memory for the model's weights" in said
