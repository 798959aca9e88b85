"""Users' own implementations, pins and schedules."""

import importlib
import textwrap

import numpy as np
import pytest
import tvm
from support import graphs
from support.graphs import const, conv, implementations, module
from tvm import relax, te
from tvm_ffi import structural_equal

import tvm_ext

op, nn = relax.op, relax.op.nn
pytestmark = pytest.mark.usefixtures("own_strategies")

# Each of these is wrong on purpose, in its own way, so the result shows whose code ran.
OUTSIDE_MODULE = """
    import tvm_ext
    from tvm import te, topi

    def conv(cfg, w, data, weight):
        out = topi.nn.conv2d_nchw(data, weight, w.strides, w.padding, w.dilation)
        return te.compute(out.shape, lambda *at: out[at] * 2)

    def relu(cfg, w, data):
        return te.compute(data.shape, lambda *at: te.max(data[at], 0.25))

    def resize(cfg, w, data):
        return te.compute(w.out_shape, lambda n, c, y, x: data[n, c, y // 2, x // 2] * 3)

    def softmax(cfg, w, data):
        out = topi.nn.softmax(data, w.axis)
        return te.compute(out.shape, lambda *at: out[at] + 1)

    for op, compute in {"conv2d": conv, "relu": relu, "resize": resize, "softmax": softmax}.items():
        @tvm_ext.register_strategy(op, "cpu")
        def strategy(workload, target, op=op, compute=compute):
            found = tvm_ext.OpStrategy()
            found.add_implementation(compute, lambda cfg, w, sch: None, f"{op}.outside", plevel=20)
            return found
"""


def double(x):
    options = {"coordinate_transformation_mode": "asymmetric", "rounding_method": "floor"}
    return op.image.resize2d(x, (12, 14), method="nearest_neighbor", **options)


def network():
    def body(x):
        return nn.softmax(double(nn.relu(conv(x, 3, 20) + const(20, 1, 1))), 1)

    return module(body, x=(1, 3, 6, 7))


def offer(op_name, compute, name, key="cpu", plevel=20, **options):
    @tvm_ext.register_strategy(op_name, key)
    def strategy(workload, target):
        found = tvm_ext.OpStrategy()
        found.add_implementation(compute, lambda cfg, w, sch: None, name, plevel, **options)
        return found


def relu(cfg, workload, data):
    return te.compute(data.shape, lambda *at: te.max(data[at], 0))


def test_an_outside_module_overrides_all_four_ops(tmp_path, monkeypatch):
    (tmp_path / "outside_ops.py").write_text(textwrap.dedent(OUTSIDE_MODULE))
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("outside_ops")

    def as_overridden(x):
        y = op.maximum(conv(x, 3, 20) * graphs.number(2) + const(20, 1, 1), graphs.number(0.25))
        return nn.softmax(double(y) * graphs.number(3), 1) + graphs.number(1)

    arrays = graphs.inputs_for(network())
    expected = graphs.run_stock(module(as_overridden, x=(1, 3, 6, 7)), arrays)
    model = tvm_ext.compile(network())
    graphs.assert_close(model.run(*arrays), expected)
    for name in ("conv2d", "relu", "resize", "softmax"):
        assert f"{name}.outside" in model.explain()
    legalized = relax.get_pipeline("zero")(network())
    executable = tvm.compile(legalized, tvm_ext.target("host"))
    graphs.assert_close(graphs.run_executable(executable, arrays), expected)


def test_selection_goes_by_key_plevel_and_name():
    mod = module(nn.relu, x=(9,))
    offer("relu", relu, "relu.arm_only", key="neoverse-n1", plevel=99)
    offer("relu", relu, "relu.low", plevel=1)
    assert implementations(tvm_ext.compile(mod)) == ["relu.vector"]
    assert implementations(tvm_ext.compile(mod, "neoverse-n1")) == ["relu.arm_only"]
    offer("relu", relu, "relu.b")
    offer("relu", relu, "relu.a")
    assert implementations(tvm_ext.compile(mod)) == ["relu.a"]


def test_declared_layout_packing_and_fused_steps():
    def compute(cfg, w, data, weight, bias):
        k = te.reduce_axis((0, w.in_channels))
        shape = (*data.shape[:3], w.out_channels)
        sums = te.compute(shape, lambda n, y, x, c: te.sum(data[n, y, x, k] * weight[k, c], k))
        return te.compute(shape, lambda n, y, x, c: sums[n, y, x, c] + bias[c])

    options = {"layout": "NHWC", "pack": lambda cfg, w, weight: weight[:, :, 0, 0].T}
    offer("conv2d", compute, "conv2d.nhwc", fuses=["bias"], **options)
    mod = module(lambda x: nn.relu(conv(x, 5, 7, 1) + const(7, 1, 1)), x=(1, 5, 4, 6))
    (layer, *_) = (each for each in graphs.compile_checked(mod).layers if each.workload)
    assert (layer.implementation, graphs.steps(layer)) == ("conv2d.nhwc", ["bias"])


def test_pins_apply_to_one_layer_and_keep_a_relu():
    mod = module(lambda x: nn.relu(conv(conv(x, 8, 8, 1), 8, 8, 1)), x=(1, 8, 5, 5))
    first = next(layer for layer in tvm_ext.compile(mod).layers if layer.workload)
    with tvm_ext.pin(first, "conv2d.direct"), tvm_ext.pin("relu_0", "relu.vector"):
        model = graphs.compile_checked(mod)
    chosen = [(layer.implementation, layer.reason) for layer in model.layers if layer.workload]
    assert chosen == [
        ("conv2d.direct", "pinned"),
        ("conv2d.pointwise", "plevel 15 > 10"),
        ("relu.vector", "pinned"),
    ]
    assert "pinned" not in tvm_ext.compile(mod).explain()


@pytest.mark.parametrize(
    ("layer", "name", "message"),
    [
        ("conv2d_9", "conv2d.direct", "no layer 'conv2d_9'"),
        ("conv2d_0", "conv2d.depthwise", "does not apply to conv2d_0"),
    ],
)
def test_bad_pins_are_named(layer, name, message):
    with pytest.raises(tvm_ext.Error, match=message), tvm_ext.pin(layer, name):
        tvm_ext.compile(module(lambda x: conv(x, 3, 4), x=(1, 3, 4, 4)))


def test_every_layer_has_tensors_and_takes_another_schedule():
    mod = module(lambda x: op.sin(nn.relu(conv(x, 3, 20) + const(20, 1, 1))), x=(1, 3, 6, 7))
    fused, generic = tvm_ext.compile(mod).layers
    assert [len(layer.tensors) for layer in (fused, generic)] == [4, 2]
    called = []

    def schedule(cfg, workload, sch):
        called.append((workload, sch.mod["main"]))
        block = sch.get_child_blocks(sch.get_sblock("root"))[-1]
        sch.parallel(sch.get_loops(block)[2])

    with tvm_ext.replace_schedule(fused, schedule), tvm_ext.replace_schedule(generic, schedule):
        model = graphs.compile_checked(mod)
    assert model.explain().count("schedule replaced") == 2
    for layer, (workload, func) in zip((fused, generic), called, strict=True):
        assert workload == layer.workload
        assert structural_equal(func, layer.prim_func)
        rebuilt = tvm.tirx.build(te.create_prim_func(layer.tensors), "llvm")
        tensors = [
            tvm.runtime.tensor(np.ones(tuple(map(int, t.shape)), "f4")) for t in layer.tensors
        ]
        rebuilt(*tensors)
        assert tensors[-1].numpy().max() == pytest.approx(28 if workload else np.sin(1))


@pytest.mark.parametrize(
    ("compute", "message"),
    [
        (lambda cfg, w, data: te.compute((3,), lambda i: data[i]), r"must be \(9,\)"),
        (lambda cfg, w, data: None, "must return one float32 TE tensor"),
        (lambda data: data, "compute of relu.broken failed .* TypeError"),
    ],
)
def test_a_broken_implementation_is_named(compute, message):
    offer("relu", compute, "relu.broken")
    with pytest.raises(tvm_ext.Error, match=message):
        tvm_ext.compile(module(nn.relu, x=(9,)))


def test_misspelt_registrations_are_refused():
    with pytest.raises(tvm_ext.Error, match="Did you mean conv2d"):
        tvm_ext.register_strategy("conv2", "cpu")
    with pytest.raises(tvm_ext.Error, match="unknown layout"):
        tvm_ext.OpStrategy().add_implementation(relu, relu, "x", layout="CHWN")
    with pytest.raises(tvm_ext.Error, match="Did you mean relu"):
        tvm_ext.OpStrategy().add_implementation(relu, relu, "x", fuses=["rleu"])
