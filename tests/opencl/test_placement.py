"""Which layers run on the host, and the copies that this takes."""

import numpy as np
import pytest
import tvm
from onnx import helper
from support import graphs, onnx_models
from support.opencl import traffic
from support.references import assert_match, onnx_runtime
from tvm import relax

import tvm_ext


def hosted(model):
    return [layer.name for layer in model.layers if layer.device == "host"]


def sorting(x):
    """A sort has no GPU schedule."""
    return relax.op.nn.relu(relax.op.sort(relax.op.nn.softmax(x)))


def test_nothing_is_copied_between_input_and_output(net):
    outputs, copies = traffic(net.model, net.x)
    net.check(outputs)
    assert copies == (1, 1)
    assert net.model.explain().endswith("On the host: none. Copies between input and output: none.")


def test_a_resize_on_the_host_takes_one_copy_each_way(net):
    model = tvm_ext.compile(net.onnx, tvm_ext.target("opencl", on_host="resize", strict=True))
    outputs, copies = traffic(model, net.x)
    net.check(outputs)
    assert (hosted(model), copies) == (["resize_0"], (2, 2))
    rows = [line.split() for line in model.explain().splitlines()]
    at = next(number for number, row in enumerate(rows) if row[:2] == ["resize_0", "host"])
    assert "resize.separable" in rows[at]
    assert rows[at - 1] == ["(copy)", "->", "host", f"{8 * 6 * 7 * 4:,}", "bytes"]
    assert rows[at + 1] == ["(copy)", "->", "device", f"{8 * 12 * 14 * 4:,}", "bytes"]
    assert model.explain().endswith("Copies between input and output: 2 (6,720 bytes).")


def test_layers_at_the_ends_keep_their_inputs_and_outputs_on_the_host(net):
    model = tvm_ext.compile(net.onnx, tvm_ext.target("opencl", on_host="conv2d"))
    outputs, copies = traffic(model, net.x)
    net.check(outputs)
    assert copies == (1, 1)
    assert [layer.name for layer in model.layers if layer.device == "opencl"] == ["resize_0"]


def test_a_tensor_with_two_readers_on_the_host_is_copied_once():
    def body(x):
        shared = graphs.emit(relax.op.nn.relu(x))
        return relax.Tuple([relax.op.nn.softmax(shared, axis) for axis in (0, 1)])

    mod = graphs.module(body, x=(3, 5))
    model = graphs.compile_checked(mod, tvm_ext.target("opencl", on_host="softmax"))
    assert traffic(model, *graphs.inputs_for(mod))[1] == (1, 1)


def test_an_op_without_a_gpu_schedule_runs_on_the_host():
    mod, x = graphs.module(sorting, x=(3, 5)), graphs.random(3, 5)
    model = tvm_ext.compile(mod, "opencl")
    expected = np.sort(np.exp(x) / np.exp(x).sum(1, keepdims=True))
    outputs, copies = traffic(model, x)
    assert_match(outputs, [expected])
    assert (hosted(model), copies) == (["sort"], (2, 2))
    assert "on the host: it has no GPU schedule" in model.explain()

    main = relax.VirtualMachine(tvm.compile(mod, "opencl"), tvm.opencl())["main"]
    assert_match([main(tvm.runtime.tensor(x, tvm.opencl())).numpy()], [expected])


def test_strict_refuses_it_unless_it_is_placed():
    mod = graphs.module(sorting, x=(3, 5))
    with pytest.raises(tvm_ext.Error, match=r'sort cannot run on the device.*\n.*on_host=\["sort"'):
        tvm_ext.compile(mod, tvm_ext.target("opencl", strict=True))
    allowed = tvm_ext.target("opencl", strict=True, on_host=["sort"])
    assert hosted(tvm_ext.compile(mod, allowed)) == ["sort"]


def test_float64_goes_to_the_host_of_a_device_without_it():
    mod = graphs.module(lambda x: relax.op.exp(x.astype("float64")), x=(4,))
    assert "on the host: it needs float64" in graphs.compile_checked(mod, "mali").explain()


def test_a_misspelt_placement_is_refused(net):
    with pytest.raises(tvm_ext.Error, match="Did you mean resize"):
        tvm_ext.compile(net.onnx, tvm_ext.target("opencl", on_host="resise"))


def test_unpooling_stays_on_the_device():
    window = {"kernel_shape": [2, 2], "strides": [2, 2]}
    nodes = [
        helper.make_node("MaxPool", ["x"], ["pooled", "at"], **window),
        helper.make_node("MaxUnpool", ["pooled", "at"], ["y"], **window),
    ]
    x = onnx_models.normal(2, 3, 6, 10)
    source = onnx_models.model(nodes, {"x": x})
    model = tvm_ext.compile(source, tvm_ext.target("opencl", strict=True))
    outputs, copies = traffic(model, x)
    assert_match(outputs, onnx_runtime(source, x), bound=0)
    assert copies == (1, 1)
    assert "scatter_elements.atomic" in graphs.implementations(model)
