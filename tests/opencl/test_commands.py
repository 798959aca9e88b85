"""`tvm-ext` with OpenCL."""

import json

import numpy as np
import pytest
from support.tuning import command

import tvm_ext
from tvm_ext import opencl
from tvm_ext.runtime import saved


def test_compile_explain_and_run(net, tmp_path, capsys):
    library, name = tmp_path / "net.so", opencl.devices()[0].name
    flags = ["--target", "opencl", "--device", name, "--on-host", "resize", "--strict"]
    status, _, errors = command(
        capsys, "compile", net.onnx, *flags, "-o", library, "--dump-code", "cl,ll"
    )
    assert status == 0, errors
    kernels, host = ((tmp_path / f"net.so.{form}").read_text() for form in ("cl", "ll"))
    assert "__kernel void conv2d_0" in kernels and "resize" not in kernels
    assert "define " in host and "resize_0" in host
    printed = command(capsys, "explain", library)[1]
    assert printed == command(capsys, "explain", net.onnx, *flags)[1]
    assert "-> host" in printed
    arrays = ["-i", net.inputs, "-o", tmp_path / "y.npy"]
    assert f"Ran on {name}" in command(capsys, "run", library, "--device", 0, *arrays)[1]
    net.check([np.load(tmp_path / "y.npy")])


def test_a_preset_is_cross_compiled_and_exported(net, tmp_path, capsys):
    flags = ["--target", "mali", "--target-host", "rk3399", "--on-host", "resize"]
    status, _, errors = command(capsys, "export", net.onnx, *flags, "-o", tmp_path / "out")
    assert status == 0, errors
    assert saved.read_manifest(tmp_path / "out/model.so").arch == "aarch64"
    elf_machine = (tmp_path / "out/lib/libtvm_ext_opencl.so").read_bytes()[18]
    assert elf_machine == 183


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("compile {onnx} --dump-code cl", "Add --target opencl"),
        ("run {onnx} --device 0", 'Use "opencl" or "cuda"'),
        ("run {onnx} --target opencl --device mali", "Known: 0: "),
        ("run {saved} --device mali", "Known: 0: "),
        ("run {saved} --on-host resize", "already compiled"),
        ("tune {onnx} --target mali", "Use the target opencl"),
    ],
)
def test_bad_flags(net, capsys, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    status, _, errors = command(capsys, *(each.format(**vars(net)) for each in arguments.split()))
    assert status == 1
    assert message in errors


def test_doctor_names_the_device(capsys):
    assert f"device 0, {opencl.devices()[0]}" in command(capsys, "doctor")[1]


def test_tuned_knobs_reach_the_compiled_model(net, tmp_path, capsys):
    log = tmp_path / "log.jsonl"
    search = ["--tuner", "gridsearch", "--trials", 4, "--layers", "conv2d_1,resize_0", "-o", log]
    status, printed, errors = command(capsys, "tune", net.onnx, "--target", "opencl", *search)
    assert status == 0, errors
    assert "--target opencl" in printed.splitlines()[-1]
    model = tvm_ext.compile(net.onnx, "opencl", records=log)
    assert model.explain().count("record in log.jsonl") == 2
    net.check(model.run(net.x))


@pytest.mark.full
def test_bench(net, tmp_path, capsys):
    flags = ["--target", "opencl", "--on-host", "resize", "--against", "tvm,tvm.compile"]
    flags += ["--rounds", 1, "--json", tmp_path / "bench.json"]
    status, _, errors = command(capsys, "bench", net.onnx, *flags)
    assert status == 0, errors
    outcome = json.loads((tmp_path / "bench.json").read_text())
    assert outcome["hardware"] == str(opencl.devices()[0])
    assert [(each["failure"], each["wrong"]) for each in outcome["entries"]] == [("", False)] * 3
