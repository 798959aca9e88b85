"""The exported folder for CUDA: built for a Jetson anywhere, and run where there is a GPU."""

import sys

import numpy as np
import pytest
import tvm
from support import small_model
from support.standalone import run

import tvm_ext
from tvm_ext import deploy
from tvm_ext.boards.emulator import qemu_command


def test_a_jetson_gets_its_runtime_and_says_what_else_it_needs(tmp_path):
    target = tvm_ext.target({"kind": "cuda", "arch": "sm_87"}, host="cortex-a76")
    deploy.export(tvm_ext.compile(small_model.onnx_path(), target), folder := tmp_path / "net")
    assert "AArch64" in run("readelf", "-h", folder / "lib/libtvm_runtime_cuda.so")
    assert not (folder / "lib/libtvm_ext_opencl.so").exists()
    run("make", cwd=folder)
    told = run(*qemu_command("cortex-a76"), "./example", "model.so", status=1, cwd=folder)
    assert "it needs NVIDIA's driver and CUDA 13" in told


@pytest.mark.skipif(not tvm.cuda().exist, reason="no NVIDIA GPU")
@pytest.mark.parametrize("on_host", [[], ["softmax"]])
def test_the_example_runs_on_a_gpu(on_host, tmp_path):
    model = tvm_ext.compile(small_model.onnx_path(), tvm_ext.target("cuda", on_host=on_host))
    deploy.export(model, folder := tmp_path / "net")
    run("make", cwd=folder)
    feed = small_model.inputs()
    for name, array in feed.items():
        array.tofile(folder / name)
    run("./example", "model.so", *feed, *small_model.OUTPUTS, cwd=folder)
    outputs = (
        np.fromfile(folder / x, "float32").reshape(s) for x, s in small_model.OUTPUTS.items()
    )
    small_model.check(list(outputs), feed)

    # From its second run on, the model is replayed as a graph.
    program = """
import ctypes as c
api = c.CDLL("./lib/libtvm_ext.so")
api.tvm_ext_open.restype, api.tvm_ext_last_error.restype = c.c_void_p, c.c_char_p
model = c.c_void_p(api.tvm_ext_open(b"model.so"))
inputs = (c.c_char_p * 2)(*(open(name, "rb").read() for name in ("image", "offset")))
for _ in range(4):
    outputs = [c.create_string_buffer(1 << 16) for _ in range(2)]
    pointers = (c.c_void_p * 2)(*map(c.addressof, outputs))
    assert api.tvm_ext_run(model, inputs, pointers) == 0, api.tvm_ext_last_error()
    assert outputs[1].raw == open("scores", "rb").read()
api.tvm_ext_close(model)
"""
    run(sys.executable, "-c", program, cwd=folder)
