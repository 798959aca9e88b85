"""What a standalone library promises its caller, and what the export refuses."""

import ctypes
import json
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from onnx.helper import make_node
from support import graphs, onnx_models, references, small_model, standalone
from support.onnx_models import ints, normal
from support.standalone import FEED, STRICT_C, addresses, aligned, expected, folder_for, macro, run
from tvm import relax, te, tirx

import tvm_ext
from tvm_ext import cli, deploy, targets
from tvm_ext.standalone import x86
from tvm_ext.support.errors import MissingToolError

WORKSPACE, ARGUMENT, VALUE = 1, 2, 3


def exported(model, folder, **options):
    deploy.export_standalone(model, folder, **options)
    return folder


def test_calls_overlap_on_tensors_at_any_address():
    def answers(_):
        feed = [aligned(x.nbytes, x.itemsize).view(x.dtype) for x in FEED.values()]
        for copy, array in zip(feed, FEED.values(), strict=True):
            copy[:] = array.ravel()
        return standalone.call(folder, feed, like)

    folder, like = folder_for("host"), expected()
    with ThreadPoolExecutor(4) as pool:
        for status, outputs in pool.map(answers, range(40)):
            assert status == 0
            references.assert_match(outputs, like, references.WHOLE_MODEL)


def test_misuse_returns_a_code():
    folder = folder_for("host")
    net = ctypes.CDLL(str(folder / "libnet.so"))
    arrays, room = [np.empty_like(each) for each in expected()], aligned(net.net_workspace_bytes(2))
    inputs, outputs = addresses(list(FEED.values())), addresses(arrays)
    workspace = ctypes.c_void_p(room.ctypes.data)
    assert net.net_run(inputs, outputs, workspace) == 0
    assert net.net_run(inputs, outputs, None) == WORKSPACE
    assert net.net_run(inputs, outputs, ctypes.c_void_p(workspace.value + 32)) == WORKSPACE
    assert net.net_run(None, outputs, workspace) == ARGUMENT
    assert net.net_run(inputs, None, workspace) == ARGUMENT
    assert net.net_run(inputs, (ctypes.c_void_p * 3)(*outputs[:2]), workspace) == ARGUMENT
    assert net.net_run((ctypes.c_void_p * 3)(inputs[0] + 1, *inputs[1:]), outputs, workspace) == 2
    for threads in (0, -1, 2, 5000):
        assert net.net_run_parallel(inputs, outputs, workspace, threads, None, None) == ARGUMENT
    tensor = ctypes.create_string_buffer(64)
    assert [net.net_input(index, tensor) for index in (-1, 0, 2, 3)] == [ARGUMENT, 0, 0, ARGUMENT]
    assert net.net_output(0, None) == ARGUMENT
    for bad in (7, -8, 2**40):
        feed = FEED | {"picks": ints(0, 1, bad, 2)}
        assert standalone.call(folder, feed.values(), expected())[0] == VALUE
    net.net_error.restype = ctypes.c_char_p
    assert b"index out of range" in net.net_error(VALUE)
    assert net.net_error(99) == net.net_error(-1) == b"Unknown status."


def test_outputs_that_are_inputs_constants_or_each_other(tmp_path):
    x, fixed = normal(3, 5), normal(7)
    nodes = [make_node("Relu", ["x"], ["a"])]
    nodes += [make_node("Identity", [of], [to]) for of, to in ("xb", "ac", "wd")]
    model = onnx_models.model(nodes, {"x": x}, "abcd", {"w": fixed})
    like = [np.maximum(x, 0), x, np.maximum(x, 0), fixed]
    status, outputs = standalone.call(exported(model, tmp_path / "net"), [x], like)
    assert status == 0
    references.assert_match(outputs, like, 0)


def test_two_models_link_into_one_program_through_cmake(tmp_path):
    for name, op in (("first", "Relu"), ("second", "Abs")):
        nodes = [make_node("Sin", ["x"], ["same"]), make_node(op, ["same"], ["y"])]
        exported(onnx_models.model(nodes, {"x": (2,)}), tmp_path / name, name=name)
    (tmp_path / "main.cc").write_text("""
#include <cstdio>
#include "first.h"
#include "second.h"
#include "threads/pool.h"
alignas(64) char room[FIRST_WORKSPACE_BYTES + SECOND_PARALLEL_WORKSPACE_BYTES(2)];
int main() {
  float x[] = {-1, 1}, y[2], z[2];
  const void* inputs[] = {x};
  void* outputs[] = {y, z};
  tvm_ext_pool_start(2);
  if (first_run(inputs, outputs, room)) return 1;
  if (second_run_parallel(inputs, outputs + 1, room, 2, tvm_ext_pool_for, nullptr)) return 1;
  std::printf("%.3f %.3f %.3f %.3f", y[0], y[1], z[0], z[1]);
}""")
    (tmp_path / "CMakeLists.txt").write_text("""
cmake_minimum_required(VERSION 3.16)
project(both C CXX)
add_subdirectory(first)
add_subdirectory(second)
foreach(kind static shared)
  add_executable(${kind} main.cc)
  target_link_libraries(${kind} first::${kind} second::${kind} tvm_ext_pool)
endforeach()""")
    for source, build in ((".", "build"), ("first", "alone")):
        run("cmake", "-S", source, "-B", build, cwd=tmp_path)
        run("cmake", "--build", build, cwd=tmp_path)
    for kind in ("static", "shared"):
        assert run(tmp_path / "build" / kind) == "0.000 0.841 0.841 0.841"
    assert "input x: float32 [2], 8 bytes" in run(tmp_path / "alone/example")


@pytest.mark.parametrize("target", ["host", "wasm"])
def test_names_stay_text(target, tmp_path):
    name = 'a"*/\\\n#error ??/ %s </script> `${x}` é\u2028'
    model = onnx_models.model([make_node("Relu", [name], ["y"])], {name: (2,)})
    folder = exported(model, tmp_path / "net", target=target)
    if target == "host":
        run("gcc", *STRICT_C, "example.c", "libnet.a", "-o", "example", cwd=folder)
    command = ["./example"] if target == "host" else ["node", "net_example.mjs"]
    assert f"input {name}: float32 [2], 8 bytes" in run(*command, cwd=folder)


def test_the_header_has_the_quantization_of_onnx(tmp_path):
    nodes = [
        make_node("Flatten", ["x"], ["flat"]),
        make_node("DequantizeLinear", ["flat", "s0", "z0"], ["real"]),
        make_node("QuantizeLinear", ["real", "s1", "z1"], ["again"]),
        make_node("Transpose", ["again"], ["y"]),
    ]
    weights = {"s0": np.float32(1e-5), "z0": np.uint8(3), "s1": np.float32(2), "z1": np.int8(-9)}
    model = onnx_models.model(nodes, {"x": np.zeros((1, 2, 3), "uint8")}, ("y", "real"), weights)
    folder = exported(model, tmp_path / "net")
    found = [
        (np.float32(macro(folder, f"{end}_SCALE")[:-1]), macro(folder, f"{end}_ZERO_POINT"))
        for end in ("INPUT0", "OUTPUT0", "OUTPUT1")
    ]
    assert found == [(np.float32(1e-5), "(3)"), (2, "(-9)"), (0, "(0)")]
    described = [macro(folder, f"OUTPUT0_{each}") for each in ("NAME", "TYPE", "SHAPE")]
    assert described == ['"y"', '"int8"', "{6, 1}"]


def test_small_keeps_the_weights_as_they_are(tmp_path):
    weight = normal(64, 64, 3, 3)
    model = onnx_models.single("Conv", (1, 64, 16, 16), weight, pads=[1, 1, 1, 1])
    sizes = [
        (exported(model, tmp_path / str(small), small=small) / "libnet.so").stat().st_size
        for small in (True, False)
    ]
    assert sizes[0] < weight.nbytes + 40_000 < 1.7 * weight.nbytes < sizes[1]


def test_every_extension_that_a_target_can_need_has_its_cpuid_bit():
    names = targets.facts.CPUINFO_NAMES["x86_64"].values()
    bits = sum(mask.bit_count() for masks in x86.needs(names).masks.values() for mask in masks)
    assert bits == len(names) + 1  # And OSXSAVE.


def on_x(node, x=(2, 3), **more):
    return onnx_models.model([node], {"x": x}, **more)


def with_a_branch():
    def branch(op):
        return onnx_models.model([make_node(op, ["x"], [op])], {}, [op]).graph

    node = make_node("If", ["c"], ["y"], then_branch=branch("Relu"), else_branch=branch("Abs"))
    return onnx_models.model([node], {"x": (2,), "c": np.array(True)})


def with_an_open_size():
    builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType(ndim=1, dtype="float32"))
    with builder.function("main", [x]):
        builder.emit_func_output(builder.emit(x + x))
    return builder.get()


CONV = onnx_models.single("Conv", (1, 8, 8, 8), normal(8, 8, 3, 3))


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        *((CONV, {"name": name}, "not a C identifier") for name in ("", "2x", "a-b", "a\n", "é")),
        (CONV, {"name": "int"}, "not a C identifier"),
        (CONV, {"name": "stdint"}, "system header"),
        (CONV, {"target": "mali"}, "layer conv2d_0: it runs on a GPU"),
        (CONV, {"target": {"kind": "llvm", "mtriple": "x86_64-unknown-freebsd"}}, "There is for"),
        (CONV, {"target": "cortex-a72", "with_avx512": True}, "cannot be added"),
        (
            on_x(make_node("NonZero", ["x"], ["y"], "hits")),
            {},
            "NonZero.*hits.*depends on the data",
        ),
        (
            onnx_models.model([make_node("Tile", ["x", "to"], ["y"])], {"x": (6,), "to": ints(2)}),
            {},
            r"layer \w*tile.*depends on the data",
        ),
        (with_a_branch(), {}, "layer If: it is control flow"),
        (with_an_open_size(), {}, "x: it has a shape that is not fixed"),
    ],
)
def test_refusals_leave_nothing_behind(model, options, message, tmp_path):
    with pytest.raises(tvm_ext.Error, match=message):
        deploy.export_standalone(model, tmp_path / "net", **options)
    assert not list(tmp_path.iterdir())


def test_a_library_route_and_a_foreign_function_are_refused_by_name(tmp_path):
    with tvm_ext.pin("conv2d_0", "conv2d.dnnl"), pytest.raises(tvm_ext.Error) as refusal:
        deploy.export_standalone(CONV, tmp_path / "net", target=tvm_ext.target(libs="dnnl"))
    assert "layer conv2d_0: it calls a library, as conv2d.dnnl" in str(refusal.value)

    def foreign(x):
        return te.compute(x.shape, lambda at: tirx.call_extern("float32", "mine", x[at]))

    mod = graphs.module(lambda x: relax.BlockBuilder.current().emit_te(foreign, x), x=(3,))
    with pytest.raises(tvm_ext.Error, match=r"layer foreign.*: it calls the function mine"):
        deploy.export_standalone(mod, tmp_path / "net")


def test_a_compiled_model_is_refused(tmp_path):
    for model in (small_model.saved("host"), tvm_ext.load(small_model.saved("host"))):
        with pytest.raises(tvm_ext.Error, match="already compiled"):
            deploy.export_standalone(model, tmp_path / "net")


def test_gnus_tools_serve_linux_and_others_get_the_install_command(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    for name in ("gcc", "as", "ld", "ar", "nm"):
        (tmp_path / "bin" / name).symlink_to(shutil.which(name))
    with monkeypatch.context() as patch:
        patch.setenv("PATH", os.fspath(tmp_path / "bin"))
        folder = exported(standalone.model(), tmp_path / "net")
        with pytest.raises(
            MissingToolError, match=r"linker wasm-ld.*\n.*apt-get install clang lld"
        ):
            deploy.export_standalone(CONV, tmp_path / "more", target="wasm")
    status, outputs = standalone.call(folder, FEED.values(), expected())
    assert status == 0
    references.assert_match(outputs, expected(), references.WHOLE_MODEL)
    assert not re.search(r" [bBdD] ", run("nm", folder / "libnet.a"))


def test_the_command(tmp_path, capsys):
    onnx.save(CONV, path := tmp_path / "conv.onnx")

    def export(*arguments):
        with pytest.raises(SystemExit) as end:
            cli.main(["export", str(path), "-o", str(tmp_path / "out"), *arguments])
        return end.value.code, capsys.readouterr().err

    android = json.dumps({"kind": "llvm", "mtriple": "aarch64-linux-android"})
    for target in (android, "cortex-a7", "windows-x86-64", "wasm", "cortex-m4"):
        code, message = export("--target", target)
        assert code == 1 and "--standalone" in message
    assert "need --standalone" in export("--name", "eyes")[1]
    assert export("--standalone", "--name", "eyes", "--small", "--target", android)[0] == 0
    assert {each.name for each in (tmp_path / "out").iterdir()} == {
        *(
            "eyes.h",
            "libeyes.a",
            "libeyes.so",
            "example.c",
            "CMakeLists.txt",
            "README.md",
            "threads",
        )
    }


def test_a_model_for_another_system_is_explained_but_not_saved(tmp_path):
    model = tvm_ext.compile(CONV, "android-arm64")
    assert "conv2d_0" in model.explain()
    for write in (model.save, lambda path: deploy.export(model, path)):
        with pytest.raises(tvm_ext.Error, match=r"(?s)for Android.*--standalone"):
            write(tmp_path / "net")
    assert not list(tmp_path.iterdir())
