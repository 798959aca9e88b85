"""Indices and divisors that arrive at run time: an error on a CPU, and no stray access anywhere."""

import numpy as np
import pytest
import tvm
from onnx import helper
from onnx.helper import make_node
from support import bad_indices
from support.onnx_models import ints, model, normal, single
from support.references import assert_match, onnx_runtime
from support.tflite_cases import case
from tvm import relax

import tvm_ext
from tvm_ext import Error

X = normal(3, 4)


@pytest.mark.parametrize("name", bad_indices.MODELS)
def test_the_error_names_the_node(name):
    proto, good = bad_indices.build(name)
    compiled = tvm_ext.compile(proto)
    for value in bad_indices.VALUES:
        with pytest.raises(Error, match=f"In {name} node 'my node', an index is out of range"):
            compiled.run(bad_indices.spoilt(good, value))
    assert_match(compiled.run(good), onnx_runtime(proto, good))


def test_a_saved_model_and_tvm_compile_check_too(tmp_path):
    proto, good = bad_indices.build("Gather")
    tvm_ext.compile(proto).save(tmp_path / "m.so")
    with pytest.raises(Error, match="'my node'"):
        tvm_ext.load(tmp_path / "m.so").run(good + 99)
    executable = tvm.compile(tvm_ext.import_model(proto), tvm_ext.target("host"))
    with pytest.raises(IndexError, match="'my node'"):
        relax.VirtualMachine(executable, tvm.cpu())["main"](tvm.runtime.tensor(good + 99))


def test_a_constant_index_is_refused_on_import():
    with pytest.raises(Error, match="Gather node 'only': its index -4 is out of range"):
        tvm_ext.import_model(single("Gather", X, ints(0, -4)))


def test_a_branch_that_is_not_taken_checks_nothing():
    def branch(node):
        return helper.make_graph(
            [node], "branch", [], [helper.make_tensor_value_info(node.output[0], 1, [4])]
        )

    lookup, default = (
        make_node("Gather", ["table", "x"], ["row"]),
        make_node("Neg", ["spare"], ["other"]),
    )
    nodes = [
        make_node("Less", ["x", "rows"], ["fits"]),
        make_node("If", ["fits"], ["y"], then_branch=branch(lookup), else_branch=branch(default)),
    ]
    weights = {"table": X, "rows": np.int64(3), "spare": X[0]}
    compiled = tvm_ext.compile(model(nodes, {"x": np.array(0)}, weights=weights))
    assert_match([*compiled.run(np.array(2)), *compiled.run(np.array(77))], [X[2], -X[0]])


@pytest.mark.parametrize("op", ["Div", "Mod"])
def test_integer_division_does_not_stop_the_process(op):
    x, lowest = np.array([7, -(2**31)], np.int32), -(2**31)
    compiled = tvm_ext.compile(model([make_node(op, ["x", "by"], ["y"], "n")], {"x": x, "by": x}))
    with pytest.raises(Error, match=f"In {op} node 'n', an integer is divided by zero"):
        compiled.run(x, x * 0)
    (out,) = compiled.run(x, np.array([-1, -1], np.int32))
    assert out.tolist() == ([-7, lowest] if op == "Div" else [0, 0])


@pytest.mark.parametrize("op", ["GATHER", "GATHER_ND"])
def test_tflite(tmp_path, op):
    good = np.array([[2], [0]], np.int32)
    compiled = tvm_ext.compile(
        case(op, X, good, options="GatherOptions" * (op == "GATHER")).model(tmp_path)
    )
    for bad in (good + 1, good - 1):
        with pytest.raises(Error, match=f"In {op} node 't2', an index"):
            compiled.run(X, bad)


def test_pytorch():
    torch = pytest.importorskip("torch")

    class Lookups(torch.nn.Module):
        def forward(self, x, token, place, target):
            written = x.index_put((target,), x[0, 0])
            return torch.nn.functional.embedding(token, x), x[:, place], written

    compiled = tvm_ext.compile(Lookups(), example_inputs=(X, ints(0), ints(0), ints(0)))
    for name, values in {
        "embedding": (-1, 0, 0),
        "index": (0, 4, 0),
        "index_put": (0, -4, -4),
    }.items():
        with pytest.raises(Error, match=f"node '{name}', an index is out of range"):
            compiled.run(X, *map(ints, values))
