"""A library that is asked for is used, or the error says what to do."""

import ctypes.util
import os
import subprocess
import sys
from dataclasses import replace

import pytest
import tvm
from support import graphs, routes, tuning

import tvm_ext
from tvm_ext import targets
from tvm_ext.hardware import libraries


@pytest.fixture
def without(monkeypatch):
    def hide(name):
        absent = replace(libraries.LIBRARIES[name], files=("libabsent.so.1",))
        monkeypatch.setitem(libraries.LIBRARIES, name, absent)

    return hide


@pytest.mark.parametrize(
    ("spec", "options", "message"),
    [
        ("host", {"libs": ["cudnn"]}, 'cuDNN is not for.*\n.*target "cuda", or use dnnl'),
        ("opencl", {"libs": ["dnnl"]}, "use clblas or clblast"),
        ("host", {"libs": ["dnl"]}, "Did you mean dnnl"),
        ("host", {"libs": 3}, "list of names"),
        ("host", {"tf32": True}, "cannot compute in 'tf32'"),
    ],
)
def test_a_library_that_does_not_suit(spec, options, message):
    with pytest.raises(tvm_ext.Error, match=message):
        tvm_ext.target(spec, **options)


def test_names_may_be_written_loosely_and_survive_other_options():
    target = tvm_ext.target(tvm_ext.target("host", libs=" DNNL, dnnl,"), threads=3)
    assert targets.libs(target) == ["dnnl"]
    assert targets.libs(tvm_ext.target(target, libs=[])) == []


def test_a_missing_library_is_never_passed_over(without, tmp_path):
    mod = graphs.module(routes.nn.relu, x=(8,))
    tvm_ext.compile(mod, tvm_ext.target("host", libs=["dnnl"])).save(tmp_path / "net.so")
    without("dnnl")
    for attempt in (
        lambda: tvm_ext.target("host", libs=["dnnl"]),
        lambda: tvm.compile(mod, tvm.target.Target({"kind": "llvm", "libs": ["dnnl"]})),
        lambda: tvm_ext.load(tmp_path / "net.so").run(graphs.random(8)),
    ):
        with pytest.raises(tvm_ext.Error, match="pip install onednn-cpu-gomp"):
            attempt()
    without("clblast")
    with pytest.raises(tvm_ext.Error, match="apt install libclblast1"):
        tvm_ext.target("opencl", libs=["clblas"])


def test_a_library_that_is_too_old_or_is_another(stand_in, monkeypatch):
    monkeypatch.setenv("TVM_EXT_MIOPEN_LIBRARY", stand_in("miopen", "-DMAJOR=1"))
    with pytest.raises(tvm_ext.Error, match=r"MIOpen is 1\.1\.0, but 2 or later.*\n.*apt install"):
        libraries.require("miopen")
    monkeypatch.setenv("TVM_EXT_DNNL_LIBRARY", ctypes.util.find_library("m"))
    with pytest.raises(tvm_ext.Error, match="TVM_EXT_DNNL_LIBRARY names no usable oneDNN"):
        tvm_ext.target("host", libs=["dnnl"])


def test_onednn_is_found_under_the_name_that_debian_gives_it(tmp_path):
    (tmp_path / "libdnnl.so.3.6").symlink_to(libraries.find(libraries.LIBRARIES["dnnl"]).file)
    program = """
import sys
from tvm_ext.hardware import libraries
sys.prefix = "/absent"
print(libraries.require("dnnl"))
"""
    env = os.environ | {"LD_LIBRARY_PATH": str(tmp_path), "HOME": str(tmp_path)}
    assert subprocess.check_output([sys.executable, "-c", program], env=env) == b"dnnl\n"


def test_doctor_says_which_routes_have_never_met_their_library(capsys):
    lines = tuning.command(capsys, "doctor")[1].splitlines()
    assert [line.split()[1] for line in lines if "never run" in line] == ["MIOpen"]
    assert any(line.split()[:2] == ["ok", "oneDNN"] for line in lines)
