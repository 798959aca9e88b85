"""Whole models with named sizes on OpenCL's device, and on an NVIDIA GPU."""

import functools
import random

import numpy as np
import onnx
import pytest
import tvm
from support import graphs, open_models, qdq, relative_error
from support.onnx_models import normal
from support.open_models import SHAPES, Graph, check_skipping, skipping
from support.references import assert_match, onnx_runtime
from tvm import relax, tirx

import tvm_ext
from tvm_ext import api, autotvm, opencl, zoo
from tvm_ext.targets import opencl_devices

full = pytest.mark.full
needs_a_gpu = pytest.mark.skipif(not tvm.cuda().exist, reason="no NVIDIA GPU")
CUDA = pytest.param("cuda", marks=needs_a_gpu)
ALL = [pytest.param("opencl", marks=full), CUDA]
SM_90 = {"kind": "cuda", "arch": "sm_90"}


@pytest.fixture(scope="module", params=["opencl", CUDA])
def path(request, tmp_path_factory):
    saved = tmp_path_factory.mktemp("open") / "m.so"
    with tvm_ext.pin("conv2d_1", "conv2d.direct"):
        tvm_ext.compile(skipping(), request.param, SHAPES).save(saved)
    return saved


def test_a_seeded_sweep_in_which_sizes_come_back(path):
    """On CUDA, graphs are captured, outlive other sizes and larger ones, and are forgotten."""
    model, rng = tvm_ext.load(path), random.Random(0)
    drawn = [
        (rng.randint(1, 3), 3, 4 * rng.randint(1, 12), 4 * rng.randint(1, 12)) for _ in range(12)
    ]
    for seed, shape in enumerate(
        [*drawn[:3] * 4, (4, 3, 64, 64), *drawn[:3], *drawn, *drawn[:1] * 4]
    ):
        x = normal(*shape, seed=seed)
        assert_match(model.run(x), onnx_runtime(skipping(), x), 1e-4)
    assert "On the host: none" in model.explain()


def test_a_broken_rule_is_named_before_any_kernel_runs(path):
    model, launches = tvm_ext.load(path), opencl_devices.counters()["launches"]
    for shape, message in open_models.REFUSED:
        with pytest.raises(tvm_ext.Error, match=message):
            model.run(normal(*shape))
    machine = relax.VirtualMachine(tvm.runtime.load_module(str(path)), model.device)
    with pytest.raises(ValueError, match="Add node"):
        machine["main"](tvm.runtime.tensor(normal(1, 3, 26, 32), model.device))
    assert opencl_devices.counters()["launches"] == launches


def test_memory_is_that_of_the_largest_call(path):
    name, made = "runtime.TVMTensorAllocWithScope", []
    stock = tvm.get_global_func(name)

    def allocate(shape, dtype, device, scope):
        made.append(shape)
        return stock(shape, dtype, device, scope)

    tvm.register_global_func(name, allocate, override=True)
    try:
        model = tvm_ext.load(path)
        for _ in range(4):
            model.run(normal(2, 3, 64, 64))
        largest = len(made)
        check_skipping(model.run, *((1, 3, side, 68 - side) for side in range(4, 68, 4)))
        check_skipping(model.run, *[(2, 3, 8, 12)] * 4)
    finally:
        tvm.register_global_func(name, stock, override=True)
    assert 0 < largest == len(made)


def test_the_c_interface(path, tmp_path):
    open_models.check_from_c(path, tmp_path)


@needs_a_gpu
def test_results_on_the_device_outlive_later_calls_and_the_model():
    import torch

    model = tvm_ext.compile(skipping(), "cuda", SHAPES)
    inputs = [normal(1, 3, 8 + 4 * (seed % 2), 16, seed=seed) for seed in range(10)]
    with torch.cuda.stream(torch.cuda.Stream()):
        results = [model.run(torch.tensor(x, device="cuda")) for x in inputs]
    del model
    torch.cuda.synchronize()
    for x, outputs in zip(inputs, results, strict=True):
        assert_match([each.cpu().numpy() for each in outputs], onnx_runtime(skipping(), x), 1e-4)


@pytest.mark.parametrize("target", ALL)
def test_layers_on_the_host(target):
    placed = tvm_ext.target(target, on_host=["resize", "conv2d_0", "dense"])
    model = tvm_ext.compile(skipping(), placed, SHAPES)
    assert [each.device for each in model.layers].count("host") >= 3
    check_skipping(model.run, (1, 3, 24, 32), (3, 3, 8, 44), (1, 3, 4, 4))


@pytest.mark.parametrize("target", ALL)
def test_a_result_of_data_dependent_size(target):
    g = Graph()
    proto = g.model({"x": 1}, g.NonZero(g.Relu(g.ReduceSum(g.Reshape("x", [-1, 2]), [0]))))
    model = tvm_ext.compile(proto, target, {"x": ("t",)})
    for x in (normal(14), normal(200)):
        assert_match(model.run(x), onnx_runtime(proto, x))


@pytest.mark.parametrize("target", ALL)
def test_a_quantized_model_gives_what_its_fixed_build_does(target):
    b = qdq.Builder()
    y = b.rounded(b.node("Relu", b.conv(b.input(2, 16, 9, 7), 24, 16, 1, 1)), zero=0)
    y = b.rounded(b.conv(y, 24, 1, 3, 3, group=24, pads=[1] * 4))
    proto = b.model(b.rounded(b.node("MaxPool", y, kernel_shape=[2, 2], strides=[2, 2])))
    model = tvm_ext.compile(proto, target, {"x0": ("n=2", 16, "h=9", "w=7")})
    assert any("requantize" in str(each.workload) for each in model.layers)
    for shape in ((2, 16, 9, 7), (3, 16, 4, 13)):
        fixed = tvm_ext.compile(proto, target, {"x0": shape})
        (out,), (expected,) = model.run(x := normal(*shape)), fixed.run(x)
        assert np.mean(out != expected) < 0.01  # A sum in another order can move a tie.


@needs_a_gpu
@pytest.mark.parametrize(
    ("precision", "bound"), [("float32", 5e-4), ("tf32", 5e-3), ("float16", 5e-3)]
)
@pytest.mark.parametrize(
    ("name", "named", "tried"),
    [
        ("espcn", ("n", 1, "h", "w"), [(1, 1, 256, 256), (2, 1, 17, 301), (1, 1, 1, 1)]),
        ("mobilenetv2", ("n", 3, "h", "w"), [(3, 3, 33, 71), (1, 3, 160, 224)]),
    ],
)
def test_built_in_models_in_each_precision(name, named, tried, precision, bound):
    model = tvm_ext.compile(name, tvm_ext.target("cuda", precision=precision), {"x": named})
    for shape in tried:
        (expected,) = onnx_runtime(zoo.build(name, {"x": shape}), x := normal(*shape))
        for _ in range(4):
            assert relative_error(model.run(x)[0], expected) < bound


def test_cudas_limit_on_a_grid_is_a_rule():
    g = Graph()
    proto = g.model({"x": 4}, g.ConvTranspose("x", normal(8, 8, 2, 2), strides=[2, 2]))
    mod = tvm_ext.import_model(proto, {"x": ("n", 8, 2, 2)})
    rules = api.schedule(mod, tvm_ext.target(SM_90)).manifest.signature.rules
    assert any("4*n <= 65,535" in each.text for each in rules)


@pytest.mark.parametrize("target", ["opencl", CUDA])
def test_tvms_own_compile_takes_the_same_path_with_any_names(target):
    """These are words of the kernels' languages."""
    rows, columns = tirx.Var("kernel", "int64"), tirx.Var("half", "int64")
    mod = graphs.module(lambda x: relax.op.exp(relax.op.nn.softmax(x)), x=(rows, columns))
    executable = tvm.compile(mod, tvm_ext.target(target))
    assert "check_sizes" in executable.as_text()
    device = opencl.device() if target == "opencl" else tvm.cuda()
    main = relax.VirtualMachine(executable, device)["main"]
    for x in (normal(3, 5), normal(2, 700)):
        expected = np.exp(np.exp(x) / np.exp(x).sum(1, keepdims=True))
        graphs.assert_close([main(tvm.runtime.tensor(x, device)).numpy()], [expected])


@full
def test_check_and_the_tuner_take_the_typical_sizes(tmp_path):
    onnx.save(skipping(), source := tmp_path / "net.onnx")
    assert tvm_ext.check(source, target="opencl", shapes=SHAPES).ok
    extract = functools.partial(autotvm.task.extract_from_program, source, "opencl")
    opened, fixed = extract(shapes=SHAPES), extract(shapes={"x": (1, 3, 24, 32)})
    assert [task.workload for task in opened] == [task.workload for task in fixed] != []
