"""An exported model, and with it the settings that the runtime reads as a process starts."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

import tvm_ext
from tvm_ext import deploy, opencl

NAMING = """
#include <stdio.h>
#include "tvm_ext.h"
int main(void) {
  TvmExtModel* model = tvm_ext_open("model.so");
  return puts(model ? tvm_ext_device_name(model) : tvm_ext_last_error()) < 0;
}
"""


def exported(model, folder):
    deploy.export(model, folder)
    subprocess.run(["make"], cwd=folder, check=True, capture_output=True)
    return folder


def run(folder, *command, **env):
    env = os.environ | {name: str(value) for name, value in env.items()}
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=300)


def check(folder, net, **env):
    net.x.tofile(folder / "x.bin")
    done = run(folder, "./example", "model.so", "x.bin", "y.bin", **env)
    assert done.returncode == 0, done.stderr
    net.check([np.fromfile(folder / "y.bin", "float32").reshape(net.shape)])


@pytest.fixture(scope="module")
def folder(net, tmp_path_factory):
    return exported(net.saved, tmp_path_factory.mktemp("c") / "export")


@pytest.fixture(scope="module")
def opened(folder):
    """Gives the device's name, or why the model could not be opened, under some variables."""
    (folder / "naming.c").write_text(NAMING)
    flags = ["-Iinclude", "-Llib", "-ltvm_ext", "-Wl,-rpath,$ORIGIN/lib", "-Wl,-rpath-link,lib"]
    subprocess.run(["gcc", "naming.c", "-o", "naming", *flags], cwd=folder, check=True)
    return lambda **env: run(folder, "./naming", **env).stdout.strip()


def test_the_example_runs_on_the_device(folder, net, opened):
    check(folder, net)
    assert opened() == opencl.devices()[0].name


@pytest.mark.parametrize("on_host", ["resize", "conv2d"])
def test_layers_on_the_host(net, tmp_path, on_host):
    model = tvm_ext.compile(net.onnx, tvm_ext.target("opencl", on_host=on_host))
    check(exported(model, tmp_path / "export"), net)


def test_a_gpu_is_preferred_unless_another_device_is_chosen(opened, tmp_path):
    """Oclgrind's simulated device calls itself a GPU."""
    (simulator,) = Path("/usr/lib").rglob("liboclgrind-rt-icd.so")
    found = []
    for first, second in ("ab", "ba"):
        (tmp_path / f"{first}.icd").write_text(Path("/etc/OpenCL/vendors/pocl.icd").read_text())
        (tmp_path / f"{second}.icd").write_text(str(simulator))
        both = {"OCL_ICD_VENDORS": tmp_path, "OCL_ICD_PLATFORM_SORT": "none"}
        found.append(opened(**both))
    assert found == ["Oclgrind Simulator"] * 2
    by_number, by_name = (opened(TVM_EXT_OPENCL_DEVICE=wish, **both) for wish in (1, "portable"))
    assert by_number == by_name != found[0]
    assert "Known: 0: Oclgrind" in opened(TVM_EXT_OPENCL_DEVICE="mali", **both)


def test_no_library_no_platform_and_no_device(opened, tmp_path):
    assert "Correct TVM_EXT_OPENCL_LIBRARY" in opened(TVM_EXT_OPENCL_LIBRARY=tmp_path / "absent.so")
    assert "has no clGetPlatformIDs" in opened(TVM_EXT_OPENCL_LIBRARY="libm.so.6")
    assert "no platform.\nInstall your GPU's" in opened(OCL_ICD_VENDORS=tmp_path)
    message = opened(OCL_ICD_VENDORS="pocl.icd", POCL_DEVICES="none")
    assert "No OpenCL platform has a device.\nCheck that you may use the GPU" in message


def test_built_programs_are_kept_and_a_damaged_one_is_built_again(folder, net, tmp_path):
    check(folder, net, TVM_EXT_OPENCL_CACHE=tmp_path)
    (kept,) = tmp_path.iterdir()
    written, whole = kept.stat().st_ino, kept.read_bytes()
    assert whole.startswith(b"tvm_ext program 1\n")
    check(folder, net, TVM_EXT_OPENCL_CACHE=tmp_path)
    assert kept.stat().st_ino == written
    kept.write_bytes(whole[:-100])
    check(folder, net, TVM_EXT_OPENCL_CACHE=tmp_path)
    assert kept.stat().st_ino != written
    assert list(tmp_path.iterdir()) == [kept]
    check(folder, net, TVM_EXT_OPENCL_CACHE=kept / "cannot be made")
