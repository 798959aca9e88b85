"""OpenCL over RPC: this machine behind an sshd, and an emulated AArch64 board."""

import json
import shlex
import subprocess

import numpy as np
import onnx
import pytest
from support import boards as lab
from support import open_models
from support.tuning import command

import tvm_ext
from tvm_ext import boards, opencl
from tvm_ext.native.toolchain import cxx

#: A driver that describes one Mali and can do nothing else.
MALI = """
#include <cstdint>
#include <cstring>
static int Answer(const void* value, size_t size, size_t room, void* out, size_t* told) {
  if (told) *told = size;
  if (out) std::memcpy(out, value, room < size ? room : size);
  return 0;
}
extern "C" {
int clGetPlatformIDs(uint32_t, void**, uint32_t* count) { return count ? *count = 1, 0 : 0; }
int clGetDeviceIDs(void*, uint64_t, uint32_t, void**, uint32_t* count) {
  return clGetPlatformIDs(0, nullptr, count);
}
int clGetPlatformInfo(void*, uint32_t, size_t room, void* out, size_t* told) {
  return Answer("ARM", 4, room, out, told);
}
int clGetDeviceInfo(void*, uint32_t what, size_t room, void* out, size_t* told) {
  uint64_t number = what == 0x1000 ? 4 : what == 0x1002 ? 6 : 32;
  if (what >= 0x102B && what <= 0x1030) return Answer("Mali-G52", 9, room, out, told);
  return Answer(&number, sizeof number, room, out, told);
}
}
"""
UNUSED = """CreateContext CreateCommandQueue Finish CreateBuffer CreateImage ReleaseMemObject
EnqueueReadBuffer EnqueueWriteBuffer EnqueueCopyBuffer CreateProgramWithSource
CreateProgramWithBinary BuildProgram GetProgramInfo GetProgramBuildInfo ReleaseProgram CreateKernel
GetKernelWorkGroupInfo SetKernelArg EnqueueNDRangeKernel ReleaseKernel WaitForEvents
GetEventProfilingInfo ReleaseEvent"""


@pytest.fixture(scope="module")
def board():
    with lab.sshd() as server, server.board(lab.unique_key()) as board:
        yield board


@pytest.fixture
def on_board(board):
    return ["--target", "opencl", "--rpc-tracker", board.tracker, "--rpc-key", board.key]


def test_a_model_runs_on_the_device_of_a_board(board, net):
    with boards.connect(board.tracker, board.key) as session:
        gpu = session.gpu()
        assert gpu.name in [each.name for each in opencl.devices()]
        target = tvm_ext.target(gpu, host=session.cpu, on_host="conv2d_1")
        model = session.load(tvm_ext.compile(net.onnx, target), device=gpu.name)
        net.check(model.run(net.x))
        assert min(model.time([net.x], runs=2)) > 0
        with pytest.raises(tvm_ext.Error, match=r"^On board \S+ There is no .*'mali'.\nGive a"):
            session.load(net.saved, device="mali")
        net.check(model.run(net.x))


def test_run_and_bench_take_the_board_s_device(on_board, net, tmp_path, capsys):
    arrays = ["-i", net.inputs, "-o", tmp_path / "y.npy"]
    status, printed, errors = command(capsys, "run", net.onnx, *on_board, *arrays)
    assert status == 0, errors
    assert f"Ran on {opencl.devices()[0].name}" in printed
    net.check([np.load(tmp_path / "y.npy")])
    report = ["--against", "tvm_ext", "--rounds", 1, "--json", tmp_path / "bench.json"]
    status, _, errors = command(capsys, "bench", net.onnx, *on_board, *report)
    assert status == 0, errors
    assert "(OpenCL" in json.loads((tmp_path / "bench.json").read_text())["hardware"]


@pytest.mark.full
def test_tuning_on_a_board(on_board, net, tmp_path, capsys):
    search = ["--ops", "resize", "--tuner", "random", "--trials", 2, "-o", tmp_path / "log.jsonl"]
    status, printed, errors = command(capsys, "tune", net.onnx, *on_board, *search)
    assert status == 0, errors
    _, _, *arguments = shlex.split(printed.partition("Compile with: ")[2])
    assert "record in log.jsonl" in command(capsys, "explain", *arguments)[1]


def test_an_aarch64_board_without_a_loader_still_runs_other_models(net):
    with lab.emulated_board() as board, boards.connect(board.tracker, board.key) as session:
        with pytest.raises(tvm_ext.Error, match=r"no OpenCL loader.*\nRun: apt install ocl-icd"):
            session.gpu()
        net.check(session.load(tvm_ext.compile(net.onnx, session.cpu)).run(net.x))


def test_the_runtime_for_aarch64_describes_a_mali(tmp_path, monkeypatch):
    failing = (f'extern "C" int cl{name}() {{ return -1; }}' for name in UNUSED.split())
    (tmp_path / "mali.cc").write_text("\n".join([MALI, *failing]))
    library = tmp_path / "libmali.so"
    building = [cxx("aarch64"), "-shared", "-fPIC", tmp_path / "mali.cc", "-o", library]
    subprocess.run(building, check=True)
    monkeypatch.setenv("TVM_EXT_OPENCL_LIBRARY", str(library))
    with lab.emulated_board() as board, boards.connect(board.tracker, board.key) as session:
        gpu = session.gpu()
    assert (gpu.name, gpu.family, gpu.cores, gpu.max_threads) == ("Mali-G52", "mali", 6, 32)


@pytest.mark.full
def test_named_sizes_here_and_on_a_board(board, on_board, tmp_path, capsys):
    onnx.save(open_models.skipping(), source := tmp_path / "net.onnx")
    flags, saved = ["--input-shapes", "x:[n,3,h=24,w=32]"], tmp_path / "net.so"
    for arguments in (
        ["compile", source, *flags, "--target", "opencl", "-o", saved, "--dump-code", "cl"],
        ["run", saved],
        ["bench", source, *flags, "--target", "opencl", "--rounds", 1],
    ):
        status, _, errors = command(capsys, *arguments)
        assert status == 0, errors
    with boards.connect(board.tracker, board.key) as session:
        remote = session.load(saved)
        open_models.check_skipping(remote.run, *open_models.TRIED)
        with pytest.raises(tvm_ext.Error, match="Add node"):
            remote.run(np.zeros((1, 3, 26, 32), "float32"))
