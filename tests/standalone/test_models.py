"""Whole models as standalone libraries: their answers, their memory and their size."""

import itertools
import re

import numpy as np
import pytest
from onnx import TensorProto
from onnx.helper import make_node
from support import onnx_models, photos, real_model, references, standalone
from support.onnx_models import ints
from support.standalone import macro

import tvm_ext
from tvm_ext import api, deploy, zoo
from tvm_ext.runtime.arrays import random_inputs
from tvm_ext.standalone import builds

FULL = pytest.mark.full
SMALL_MODELS = ("mnist_cntk.onnx", "tiny_resnet8_f32.tflite", "mp_face_short_f16.tflite")
LARGE_MODELS = (
    *("mobilenetv2", "espcn", "crnn", "encoder", "yolox_nano.onnx", "ultraface_rfb320.onnx"),
    "mp_hair_segmentation.tflite",
)
UNARY = (
    *("Acos", "Asin", "Asinh", "Atan", "Atanh", "Ceil", "Cos", "Cosh", "Erf", "Exp", "Floor"),
    *("Log", "Round", "Sin", "Sinh", "Softplus", "Sqrt", "Tan", "Tanh"),
)


def arithmetic():
    """A model of all that a CPU may lack an instruction for, and its inputs."""
    feed = {"x": np.linspace(0.05, 0.95, 11, dtype="float32"), "n": ints(-(2**55) - 1, 2**33, 7)}
    feed |= {"m": ints(-3, 2**31 + 5, 9), "big": np.array([-3e15, 1e10, 5.5], "float32")}
    nodes = [make_node(op, ["x"], [op]) for op in UNARY]
    nodes += [
        make_node("Pow", ["x", "Cos"], ["power"]),
        make_node("Mod", ["Exp", "x"], ["rest"], fmod=1),
        make_node("Div", ["n", "m"], ["quotient"]),
        make_node("Mod", ["n", "m"], ["remainder"]),
        make_node("Cast", ["n"], ["single"], to=TensorProto.FLOAT),
        make_node("Cast", ["n"], ["double"], to=TensorProto.DOUBLE),
        make_node("Cast", ["big"], ["whole"], to=TensorProto.INT64),
        make_node("Cast", ["x"], ["half"], to=TensorProto.FLOAT16),
        make_node("Cast", ["x"], ["wide"], to=TensorProto.DOUBLE),
        make_node("Exp", ["wide"], ["grown"]),
        make_node("Cast", ["grown"], ["halved"], to=TensorProto.FLOAT16),
        make_node("Cast", ["h"], ["again"], to=TensorProto.FLOAT),
    ]
    feed["h"] = np.array([6e-8, -0.0, 1.5, -65504], "float16")
    return onnx_models.model(nodes, feed, [node.output[0] for node in nodes]), list(feed.values())


def command_for(target, folder, work, arrays=()):
    if target == "cortex-m4":
        program = standalone.firmware(target, folder, work, arrays)
        return lambda _: program
    if target == "wasm":
        return lambda files: ["node", folder / "net_example.mjs", *files]
    if target == "host":
        program = standalone.guarded(folder, work)
        return lambda _: [program, "3", "back"]
    sources = [folder / "example.c", folder / "libnet.so", f"-Wl,-rpath,{folder}"]
    standalone.run("arm-linux-gnueabihf-gcc", *sources, "-o", work / "example")
    return lambda files: [*standalone.QEMU_ARM, target, "./example", *files]


@pytest.mark.parametrize("target", ["wasm", "cortex-a9", pytest.param("host", marks=FULL)])
def test_libm_and_the_compilers_helpers(target, tmp_path):
    model, feed = arithmetic()
    deploy.export_standalone(model, tmp_path / "net", target=target)
    expected = references.onnx_runtime(model, *feed)
    command = command_for(target, tmp_path / "net", tmp_path)
    references.assert_match(
        standalone.through_files(command, tmp_path, feed, expected)[0], expected
    )
    assert "logf" in (tmp_path / "net/net.h").read_text()


@FULL
@pytest.mark.parametrize(
    "target", ["android-armv7", "android-arm64", "windows-x86-64", "macos-arm64"]
)
def test_they_link_on_other_systems_too(target, tmp_path):
    deploy.export_standalone(arithmetic()[0], tmp_path / "net", target=target)
    assert "logf" in (tmp_path / "net/net.h").read_text()


def source_of(name):
    return real_model(name) if "." in name else name


@FULL
@pytest.mark.parametrize(
    ("name", "target"),
    [
        *itertools.product(SMALL_MODELS, ("host", "wasm", "cortex-a9")),
        *itertools.product(LARGE_MODELS, ("host", "wasm")),
    ],
)
def test_real_models_answer_as_they_do_in_python(name, target, tmp_path):
    model = tvm_ext.compile(source_of(name))
    feed = random_inputs(model.signature)
    expected = model.run(*feed)
    deploy.export_standalone(source_of(name), tmp_path / "net", target=target)
    command = command_for(target, tmp_path / "net", tmp_path)
    outputs, _ = standalone.through_files(command, tmp_path, feed, expected)
    references.assert_match(outputs, expected, references.WHOLE_MODEL)


@pytest.mark.parametrize(
    "name",
    [
        "mobilenetv2",
        *(pytest.param(x, marks=FULL) for x in ("resnet18", "encoder", "yolox_nano.onnx")),
        *(
            pytest.param(x, marks=FULL)
            for x in ("mp_hair_segmentation.tflite", "tiny_vww_f32.tflite")
        ),
    ],
)
def test_the_workspace_is_little_more_than_what_is_live(name):
    listed = builds.build(api.prepare(source_of(name)), tvm_ext.target("avx2"), "net").listed
    users = {}
    for number, call in enumerate(listed.calls):
        for place in call.arguments:
            if place.memory.home == "arena":
                users.setdefault(place.memory, []).append(number)
    live = max(
        sum(memory.size for memory, calls in users.items() if calls[0] <= number <= calls[-1])
        for number in range(len(listed.calls))
    )
    assert live <= listed.arena_bytes <= 1.2 * live


def test_mobilenetv2_is_its_weights_and_little_else(tmp_path):
    model = zoo.build("mobilenetv2")
    deploy.export_standalone(model, tmp_path / "net", target="avx2")
    weights = sum(len(each.raw_data) for each in model.graph.initializer)
    for library in ("libnet.so", "libnet.a"):
        assert (tmp_path / "net" / library).stat().st_size <= weights + 500_000
    assert int(macro(tmp_path / "net", "STACK_BYTES")) < 32768


def test_a_quantized_resnet_fits_a_small_microcontroller(tmp_path):
    """The linker holds the whole program to these sizes: its tensors and its stack too."""
    path = real_model("tiny_resnet8_int8.tflite")
    deploy.export_standalone(path, folder := tmp_path / "net", target="cortex-m4")
    x = photos.photo(
        "chelsea", (1, 32, 32, 3), channels_last=True, low=-128, high=127, dtype="int8"
    )
    expected = references.litert(path, x, kernels="BUILTIN_REF")
    program = standalone.firmware("cortex-m4", folder, tmp_path, [x, *expected], (160, 64))
    (scores,), _ = standalone.through_files(lambda _: program, tmp_path, [x], expected)
    assert scores.argmax() == expected[0].argmax() == 3  # A cat.
    assert references.steps_apart(scores, expected[0]).mean() <= 2
    assert np.fromfile(tmp_path / "stack", "uint32")[0] <= int(macro(folder, "STACK_BYTES"))
    quantization = [macro(folder, f"OUTPUT0_{each}") for each in ("SCALE", "ZERO_POINT")]
    assert quantization == [f"{1 / 256}f", "(-128)"]


def quantized():
    """Convolutions of each kind and a dense layer on bytes, in the form of quantize_static."""
    rng, nodes = np.random.default_rng(0), []
    weights = {"step": np.float32(0.05), "zero": np.uint8(120), "fine": np.float32(0.002)}

    def layer(op, source, result, shape, **attrs):
        weights[f"{result}_w"] = rng.integers(-127, 128, shape, "int8")
        nodes.extend(
            [
                make_node("DequantizeLinear", [source, "step", "zero"], [f"{result}_x"]),
                make_node("DequantizeLinear", [f"{result}_w", "fine"], [f"{result}_f"]),
                make_node(op, [f"{result}_x", f"{result}_f"], [f"{result}_y"], **attrs),
                make_node("QuantizeLinear", [f"{result}_y", "step", "zero"], [result]),
            ]
        )

    layer("Conv", "x", "wide", (18, 16, 3, 3), pads=[1, 1, 1, 1])
    layer("Conv", "x", "deep", (16, 1, 3, 3), group=16, strides=[2, 2])
    layer("Conv", "x", "point", (7, 16, 1, 1))
    layer("MatMul", "v", "dense", (37, 11))
    feed = {"x": rng.integers(0, 256, (1, 16, 12, 11), "uint8")}
    feed["v"] = rng.integers(0, 256, (3, 37), "uint8")
    model = onnx_models.model(nodes, feed, ("wide", "deep", "point", "dense"), weights)
    return model, list(feed.values())


@pytest.mark.parametrize(
    ("target", "instruction"),
    [("host", "pmadd|vpdp|smlal|smull|sdot"), ("wasm", "i32x4.dot"), ("cortex-m4", "smlad")],
)
def test_integer_kernels(target, instruction, tmp_path):
    model, feed = quantized()
    deploy.export_standalone(model, folder := tmp_path / "net", target=target)
    assert re.search(instruction, standalone.llvm("llvm-objdump", "-d", folder / "libnet.a"))
    expected = references.onnx_runtime(model, *feed)
    command = command_for(target, folder, tmp_path, [*feed, *expected])
    outputs, _ = standalone.through_files(command, tmp_path, feed, expected)
    for out, ref in zip(outputs, expected, strict=True):
        assert references.steps_apart(out, ref).max() <= 1
