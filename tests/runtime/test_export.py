"""The exported folder, built and run as a C programmer would, natively and under qemu."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import onnx_models, real_model, serving, small_model
from tvm import relax

import tvm_ext
from tvm_ext import deploy
from tvm_ext.boards.emulator import qemu_command
from tvm_ext.hardware import probe


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def exported(model, parent):
    """The folder, with its example built, and then moved as if to another machine."""
    deploy.export(model, parent / "made here")
    built = run("make", "CFLAGS=-std=c99 -pedantic -Wall -Wextra -Werror", cwd=parent / "made here")
    assert built.returncode == 0, built.stderr
    return (parent / "made here").rename(parent / "moved")


@pytest.fixture(scope="module")
def native(tmp_path_factory):
    return exported(small_model.saved("host"), tmp_path_factory.mktemp("native"))


@pytest.fixture(scope="module")
def arm(tmp_path_factory):
    return exported(small_model.saved("raspberry-pi-4"), tmp_path_factory.mktemp("arm"))


def on_itself(op, shape):
    builder = relax.BlockBuilder()
    x = relax.Var("x", relax.TensorType(shape, "float32"))
    with builder.function("main", [x]):
        builder.emit_func_output(builder.emit(op(x, x)))
    return builder.get()


def allocations(folder, **env):
    source, library = Path(__file__).with_name("repeat.c"), folder / "lib"
    link = [f"-L{library}", "-ltvm_ext", f"-Wl,-rpath,{library}"]
    subprocess.run(["gcc", source, "-Iinclude", "-o", "repeat", *link], cwd=folder, check=True)
    done = run(folder / "repeat", folder / "model.so", env=env)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("where", ["native", "arm"])
def test_the_example_gives_the_right_answer(where, request, tmp_path):
    folder, feed = request.getfixturevalue(where), small_model.inputs()
    for name, array in feed.items():
        array.tofile(tmp_path / name)
    emulator = qemu_command("cortex-a72") if where == "arm" else []
    files = [tmp_path / name for name in (*feed, *small_model.OUTPUTS)]
    done = run(*emulator, "./example", "model.so", *files, cwd=folder, env={})
    assert done.returncode == 0, done.stderr
    assert "input image: float32 [1, 8, 32, 32], 32768 bytes" in done.stdout
    outputs = [
        np.fromfile(tmp_path / name, "float32").reshape(shape)
        for name, shape in small_model.OUTPUTS.items()
    ]
    small_model.check(outputs, feed)
    assert sum(path.stat().st_size for path in folder.rglob("*")) < 10e6


def test_it_needs_nothing_from_python(native):
    libraries = run("ldd", native / "example", native / "model.so", env={}).stdout
    assert f"{native}/lib/libtvm_runtime.so" in libraries
    assert "python" not in libraries.lower() and "site-packages" not in libraries
    assert not any(path.is_symlink() for path in native.rglob("*"))


def test_no_tensor_comes_from_the_system_after_the_first_run(native):
    seen = allocations(native)
    assert seen["first"] > 0
    assert seen["later"] == 0
    assert seen["largest_later"] < 4096


@pytest.mark.full
def test_a_real_model_allocates_no_tensor_either(tmp_path):
    seen = allocations(exported(tvm_ext.compile(real_model("yolox_nano.onnx")), tmp_path))
    assert seen["first"] > 0 and seen["later"] == 0


def test_uses_every_core_unless_told(native, monkeypatch):
    monkeypatch.delenv("TVM_NUM_THREADS", raising=False)
    assert allocations(native)["threads"] >= probe.thread_count()
    many = os.cpu_count() + 1
    assert allocations(native, TVM_NUM_THREADS=str(many))["threads"] == many


def test_a_cpu_that_lacks_features_refuses_cleanly(arm):
    model = small_model.saved("cortex-a76")
    old = run(*qemu_command("cortex-a53"), arm / "example", model)
    assert (old.returncode, "lacks" in old.stderr, "asimddp" in old.stderr) == (1, True, True)
    assert run(*qemu_command("cortex-a76"), arm / "example", model).returncode == 0


@pytest.mark.skipif(probe.host_arch() != "x86_64", reason="needs x86-64 system libraries")
def test_an_x86_without_avx2_refuses_cleanly(native):
    done = run("qemu-x86_64", "-cpu", "Nehalem", native / "example", small_model.saved("avx2"))
    assert done.returncode == 1
    assert "lacks" in done.stderr and "avx2" in done.stderr


def test_files_that_are_not_its_model(native, arm, tmp_path):
    whole = (native / "model.so").read_bytes()
    later = whole.replace(b'"format": 1', b'"format": 3').replace(b'"format":1', b'"format":3')
    files = {
        "not a compiled model": small_model.onnx_path().read_bytes(),
        "empty": b"",
        "truncated": whole[: len(whole) // 2],
        "not saved by tvm_ext": (native / "lib/libtvm_ext.so").read_bytes(),
        "another release": later,
    }
    for message, content in files.items():
        (tmp_path / "model.so").write_bytes(content)
        done = run(native / "example", tmp_path / "model.so")
        assert (done.returncode, message in done.stderr.split(": ", 1)[1]) == (1, True), done.stderr
    assert "No such file" in run(native / "example", tmp_path / "absent.so").stderr
    foreign = run(*qemu_command("cortex-a72"), arm / "example", small_model.saved("avx2"))
    assert "it is for x86_64, and this CPU is aarch64" in foreign.stderr


def test_misuse_is_reported_when_loaded_with_dlopen(native):
    program = """
import ctypes as c
api = c.CDLL("./lib/libtvm_ext.so")
api.tvm_ext_open.restype = api.tvm_ext_input.restype = c.c_void_p
api.tvm_ext_last_error.restype = c.c_char_p
def show(result): print(result, api.tvm_ext_last_error().decode())
show(api.tvm_ext_open(None))
show(api.tvm_ext_num_inputs(None))
for _ in range(2):
    model = c.c_void_p(api.tvm_ext_open(b"model.so"))
    buffers = [c.create_string_buffer(1 << 16) for _ in range(2)]
    pointers = (c.c_void_p * 2)(*map(c.addressof, buffers))
    assert api.tvm_ext_run(model, pointers, pointers) == 0
    api.tvm_ext_close(model)
model = c.c_void_p(api.tvm_ext_open(b"model.so"))
show(api.tvm_ext_input(model, 2))
show(api.tvm_ext_run(model, None, pointers))
show(api.tvm_ext_run(model, pointers, (c.c_void_p * 2)()))
api.tvm_ext_close(None)
"""
    done = run(sys.executable, "-c", program, cwd=native)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == [
        "None Cannot open a model: the path is NULL.",
        "-1 Cannot count inputs: the model is NULL.",
        "None Cannot describe an input: index 2 is out of range; the model has 2.",
        "-1 Cannot run the model: the list of inputs is NULL.",
        "-1 Cannot run the model: an output buffer is NULL.",
    ]


def test_a_replaced_model_is_not_mistaken_for_the_open_one(native, tmp_path):
    for name, op in (("model.so", relax.op.add), ("next.so", relax.op.multiply)):
        tvm_ext.compile(on_itself(op, (1,))).save(tmp_path / name)
    program = """
import ctypes as c, os, sys
api = c.CDLL(sys.argv[1])
api.tvm_ext_open.restype = c.c_void_p
old = api.tvm_ext_open(b"model.so")
os.replace("next.so", "model.so")
for model in (old, api.tvm_ext_open(b"model.so")):
    value = c.c_float(3)
    api.tvm_ext_run(c.c_void_p(model), c.pointer(c.pointer(value)), c.pointer(c.pointer(value)))
    print(value.value)
"""
    done = run(sys.executable, "-c", program, native / "lib/libtvm_ext.so", cwd=tmp_path)
    assert done.stdout.split() == ["6.0", "9.0"], done.stderr


def test_refusals_leave_nothing_behind(tmp_path):
    dynamic = onnx_models.single("NonZero", (4,))
    (tmp_path / "mine").mkdir()
    shutil.copy(__file__, tmp_path / "mine/work.py")
    for model, folder, message in [
        (tvm_ext.compile(dynamic), "new", "can vary"),
        (small_model.saved("cortex-a7"), "new", "no runtime for armv7"),
        (tmp_path / "absent.so", "new", "absent.so"),
        (small_model.saved("host"), "mine", "not an empty folder"),
        (small_model.saved("host"), "mine/work.py", "not an empty folder"),
        (small_model.saved("host"), "absent/new", "Cannot write"),
    ]:
        with pytest.raises(tvm_ext.Error, match=message):
            deploy.export(model, tmp_path / folder)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["mine", "work.py"]


@pytest.mark.full
def test_the_command(tmp_path):
    command = [sys.executable, "-c", "from tvm_ext.cli import main; main()", "export"]
    arguments = ["--target", "raspberry-pi-4", "--output", tmp_path]
    done = run(*command, small_model.onnx_path(), *arguments)
    assert done.returncode == 0, done.stderr
    assert "aarch64" in (tmp_path / "Makefile").read_text()
    again = run(*command, tmp_path / "model.so", "--target", "host", "--output", tmp_path / "more")
    assert again.returncode != 0
    assert "already compiled" in again.stderr


@pytest.mark.parametrize("fixed", [True, False], ids=["flat", "machine"])
def test_many_threads_a_fork_and_a_file_that_is_emptied(native, fixed, tmp_path, monkeypatch):
    if not fixed:
        monkeypatch.setattr("tvm_ext.codegen.call_list.of", lambda *_: None)
    tvm_ext.compile(serving.scaling(2)).save(tmp_path / "net.so")
    link = [f"-L{native}/lib", "-ltvm_ext", f"-Wl,-rpath,{native}/lib", "-pthread", "-lm"]
    source = Path(__file__).with_name("serve.c")
    subprocess.run(
        ["gcc", source, f"-I{native}/include", "-o", tmp_path / "serve", *link], check=True
    )
    done = run(tmp_path / "serve", tmp_path / "net.so", env=os.environ | {"TVM_NUM_THREADS": "3"})
    assert done.stdout == "threads 3, in the child 3, mapped 1 then 0\n", done.stderr
