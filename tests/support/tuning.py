"""A small model to tune, planted implementations, and records made by hand."""

import ctypes
import time

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from tvm import s_tir, te

import tvm_ext
from tvm_ext import autotvm
from tvm_ext.cli import main
from tvm_ext.kernels import registry
from tvm_ext.records import record, store, versions

SHAPE = (1, 16, 8, 8)


def write_model(path):
    """A 3x3 convolution, which has rival algorithms, then a 1x1 one and a softmax."""
    rng = np.random.default_rng(0)
    weights = {"wide": (16, 16, 3, 3), "narrow": (16, 16, 1, 1)}
    nodes = [
        helper.make_node("Conv", ["x", "wide"], ["a"], pads=[1, 1, 1, 1]),
        helper.make_node("Relu", ["a"], ["b"]),
        helper.make_node("Conv", ["b", "narrow"], ["c"]),
        helper.make_node("Softmax", ["c"], ["y"], axis=1),
    ]
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, SHAPE) for name in "xy")
    constants = [
        numpy_helper.from_array(rng.normal(0, 0.2, shape).astype("float32"), name)
        for name, shape in weights.items()
    ]
    graph = helper.make_graph(nodes, "tuned", [x], [y], constants)
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path)
    return path


def command(capsys, *arguments):
    """Run `tvm-ext` in this process: its status, its output and its errors."""
    try:
        main(list(map(str, arguments)))
    except SystemExit as ended:
        return (ended.code or 0, *capsys.readouterr())
    raise AssertionError("the command always exits")


def quick(**options):
    return autotvm.measure_option(runner=autotvm.LocalRunner(min_repeat_ms=1, **options))


def doubling(size, factor=2):
    """A schedule and the tensors of `factor * x`."""
    x = te.placeholder((size,), name="x")
    y = te.compute((size,), lambda i: x[i] * factor, name="y")
    return s_tir.Schedule(te.create_prim_func([x, y])), [x, y]


def misbehave(how):
    """What a template does in a build worker."""
    if how == "crash":
        ctypes.string_at(0)
    elif how == "hang":
        time.sleep(600)
    elif how == "raise":
        raise ValueError("planted")


def plant(op, name, compute, plevel, **options):
    """Register an implementation without a schedule. Use the fixture `own_strategies`."""

    @tvm_ext.register_strategy(op, "cpu")
    def strategy(workload, target):
        found = tvm_ext.OpStrategy()
        found.add_implementation(compute, lambda cfg, workload, sch: None, name, plevel, **options)
        return found


def made_up(name, workload, seconds, target=None, knobs=None, **fields):
    """A record of an implementation as it is now."""
    target = target or tvm_ext.target("host")
    offered = {each.name: each for each in registry.implementations(workload, target)}
    key = store.key_of(record.machine(target), offered[name], workload, "NCHW")
    entity = [[knob, "ot", value] for knob, value in (knobs or {}).items()]
    code_hash = versions.code_hash(offered[name])
    made = record.Record(key, code_hash, 0, entity, [seconds], 0, 0.1, 1.0, is_default=not knobs)
    return made._replace(**fields)
