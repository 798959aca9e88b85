"""Users' workloads: several inputs and outputs, other dtypes, chains, and mistakes."""

import json
from dataclasses import dataclass

import numpy as np
import pytest
import tvm
from support import graphs, tuning
from support.graphs import const, conv, emit, module
from support.tuning import command
from tvm import relax, te

import tvm_ext
from tvm_ext import Operand, autotvm, epilogue, workloads
from tvm_ext.kernels import layer, registry
from tvm_ext.records import keys, record

op, nn = relax.op, relax.op.nn
pytestmark = pytest.mark.usefixtures("own_strategies")
SHAPE = (1, 12, 5, 6)


def offer(kind, name, compute, dtypes="float32", when=lambda workload: True, **options):
    @tvm_ext.register_strategy(kind, "cpu", dtypes=dtypes)
    def strategy(workload, target):
        found = tvm_ext.OpStrategy()
        found.add_implementation(compute, lambda cfg, workload, sch: None, name, **options)
        return found if when(workload) else None


def names(model):
    return [each.name for each in model.layers if each.workload]


@pytest.fixture
def larger(own_strategies):
    """Two data inputs, and an epilogue without channels."""

    @dataclass(frozen=True)
    class Larger(tvm_ext.Workload):
        op, operators = "larger", ("relax.maximum",)
        shape: tuple[int, ...]
        epilogue: tuple = ()

        @classmethod
        def from_call(cls, call, a, b):
            return cls(a) if a == b else None

        inputs = property(lambda self: [Operand("a", self.shape), Operand("b", self.shape)])
        outputs = property(lambda self: [Operand("out", self.shape)])

        def reference(self, a, b):
            return np.maximum(a, b)

    def compute(cfg, workload, a, b, *operands):
        def element(*at):
            return epilogue.apply(workload.epilogue, te.max(a[at], b[at]), operands, at, 0)

        return te.compute(a.shape, element)

    def short(workload):
        return len(workload.epilogue) <= 2

    offer(Larger, "larger.blocked", compute, when=short, layout="NCHWc", fuses="all")
    return Larger


@pytest.fixture
def best(own_strategies):
    """Two outputs of two dtypes, of which only the first follows the layout."""

    @dataclass(frozen=True)
    class Best(tvm_ext.Workload):
        op, operators = "best", ("relax.topk",)
        shape: tuple[int, ...]

        @classmethod
        def from_call(cls, call, shape):
            return cls(shape) if (call.attrs.k, call.attrs.axis) == (1, 3) else None

        inputs = property(lambda self: [Operand("data", self.shape)])

        @property
        def outputs(self):
            shape = (*self.shape[:3], 1)
            return [Operand("value", shape), Operand("index", shape, "plain", "int32")]

        def reference(self, data):
            return data.max(3, keepdims=True), data.argmax(3, keepdims=True)

    def compute(cfg, workload, data, slip=0):
        lanes, width = cfg.hardware.lanes, workload.shape[3]
        x, other = te.reduce_axis((0, width)), te.reduce_axis((0, width))
        shape = (*data.shape[:3], 1, lanes)
        value = te.compute(shape, lambda n, c, y, _, v: te.max(data[n, c, y, x, v], x), "value")

        def place(n, c, y, _):
            found = (
                data[n, c // lanes, y, other, c % lanes] >= value[n, c // lanes, y, 0, c % lanes]
            )
            return te.min(tvm.tirx.Select(found, other + slip, width), other)

        return value, te.compute(workload.outputs[1].shape, place, "index")

    offer(Best, "best.blocked", compute, layout="NCHWc")
    offer(Best, "best.wrong", lambda *args: compute(*args, slip=1), plevel=1, layout="NCHWc")
    return Best


def two_inputs(x):
    larger = op.maximum(conv(x, 12, 12, 1), conv(x, 12, 12, 1, seed=1))
    return conv(op.abs(op.tanh(larger) * x), 12, 4, 1)


def two_outputs(x):
    found = emit(op.topk(conv(x, 12, 16, 1), 1, 3))
    joined = op.concat([found[0], conv(found[0], 16, 4, 1)], 1)
    return relax.Tuple([emit(conv(joined, 20, 3, 1)), emit(found[1])])


def test_two_inputs_stay_blocked_and_fuse_what_the_strategy_takes(larger):
    model = graphs.compile_checked(module(two_inputs, x=SHAPE))
    (own,) = (each for each in model.layers if each.name == "larger_0")
    assert graphs.steps(own) == ["tanh", "multiply"]
    assert sum(each.name.count("to_NCHW") for each in model.layers) == 2


def test_two_outputs(best):
    mod, x = module(two_outputs, x=SHAPE), graphs.random(*SHAPE)
    model = tvm_ext.compile(mod)
    assert "best_0" in names(model)
    assert sum(each.name.count("to_NCHW") for each in model.layers) == 2
    with tvm.target.Target("llvm"):
        stock = relax.backend.DispatchSortScan()(mod)
    graphs.assert_close(model.run(x), graphs.run_stock(stock, [x]))
    assert model.run(x)[1].dtype == "int32"


def test_the_tuner_checks_every_output_and_its_records_apply(larger, best, tmp_path):
    mod = module(lambda x: two_outputs(conv(two_inputs(x), 4, 12, 1)), x=SHAPE)
    log = tmp_path / "log.jsonl"
    for task in autotvm.task.extract_from_program(mod, ops=["larger", "best"]):
        tuner, callbacks = autotvm.tuner.GridSearchTuner(task), [autotvm.callback.log_to_file(log)]
        try:
            tuner.tune(1, tuning.quick(), callbacks=callbacks)
        except tvm_ext.Error:
            assert task.name == "best.wrong"
    errors = {each.key.name: each.error_no for each in autotvm.record.load_from_file(log)}
    assert errors == {"larger.blocked": 0, "best.blocked": 0, "best.wrong": 5}
    assert tvm_ext.compile(mod, records=log).explain().count("record in log.jsonl") == 2


@pytest.mark.parametrize(
    ("name", "failed"),
    [("larger", {"larger.blocked": False}), ("best", {"best.blocked": False, "best.wrong": True})],
)
def test_bench(larger, best, capsys, tmp_path, name, failed):
    options = ["--rounds", 1, "--json", tmp_path / "out.json"]
    status, _, errors = command(capsys, "bench", name, "shape=1x5x3x4", *options)
    assert status == 0, errors
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    assert {each["contestant"]: bool(each["failure"]) for each in results} == failed
    assert results[0]["kernel"] < results[0]["median"]


@pytest.mark.parametrize("dtype", ["int8", "float16"])
def test_a_strategy_opts_into_a_dtype(dtype, capsys):
    def body(x):
        return nn.relu(nn.relu((x * graphs.number(9)).astype(dtype)).astype("float32"))

    def relu(cfg, workload, data):
        return te.compute(data.shape, lambda *at: epilogue.relu(data[at]))

    mod = module(body, x=SHAPE)
    assert names(graphs.compile_checked(mod)) == ["relu_0"]
    offer("relu", "relu.narrow", relu, dtypes=[dtype], layout="NCHWc")
    model = graphs.compile_checked(mod)
    chosen = {each.name: each.implementation for each in model.layers if each.workload}
    assert chosen == {f"relu_{dtype}_0": "relu.narrow", "relu_0": "relu.vector"}
    status, printed, _ = command(capsys, "bench", "relu shape=1x5x3x4", f"dtype={dtype}")
    assert (status, "relu.narrow" in printed, "failed" in printed) == (0, True, False)


def test_only_a_dtype_other_than_float32_is_in_keys_and_logs():
    for form in (keys.brief, keys.whole):
        assert "dtype" not in form(workloads.Relu((4,)))
        narrow = workloads.Relu((4,), dtype="int8")
        assert workloads.from_json(json.loads(record.canonical(form(narrow)))) == narrow


def test_a_strategy_stays_with_the_class_that_it_was_registered_for(larger):
    @dataclass(frozen=True)
    class Namesake(tvm_ext.Workload):
        op = "larger"
        size: int

    assert not registry.implementations(Namesake(3), tvm_ext.target("host"))
    assert "larger_0" in names(tvm_ext.compile(module(two_inputs, x=SHAPE)))
    assert workloads.from_json(workloads.to_json(larger(SHAPE))) == larger(SHAPE)


def test_a_mixed_chain(tmp_path):
    def compute(cfg, chain, data, weight, bias):
        first, pool = chain.links
        sums = tvm.topi.nn.conv2d_nchw(data, weight, 1, first.padding, 1)
        finished = te.compute(
            sums.shape, lambda *at: epilogue.apply(first.epilogue, sums[at], [bias], at, at[1])
        )
        return tvm.topi.nn.pool2d(finished, pool.kernel, pool.strides, (1, 1), pool.padding, "max")

    def body(x):
        y = nn.relu(conv(conv(x, 12, 6, 1), 6, 7) + const(7, 1, 1))
        return nn.softmax(nn.max_pool2d(y, 2, strides=2), 1)

    def suits(chain):
        return [link.op for link in chain.links] == ["conv2d", "pool2d"]

    offer("chain", "chain.pooled", compute, when=suits)
    mod = module(body, x=SHAPE)
    model = graphs.compile_checked(mod)
    assert names(model) == ["conv2d_0", "conv2d_1_chain", "softmax_0"]
    (joined,) = (each for each in model.layers if each.name == "conv2d_1_chain")
    assert layer.row(joined)["fused"] == ["conv2d_1", "relu_0", "pool2d_0"]

    (task,) = autotvm.task.extract_from_program(mod, ops="chain")
    callbacks = [autotvm.callback.log_to_file(tmp_path / "log.jsonl")]
    autotvm.tuner.GridSearchTuner(task).tune(1, tuning.quick(), callbacks=callbacks)
    assert "record in log" in tvm_ext.compile(mod, records=tmp_path / "log.jsonl").explain()


def test_the_tolerance_is_declared_and_not_read_from_the_name():
    def rough(cfg, workload, data):
        out = tvm.topi.nn.softmax(data, 1)
        return te.compute(out.shape, lambda *at: out[at] * 1.00005)

    offer("softmax", "softmax.winograd", rough)
    offer("softmax", "softmax.rough", rough, tolerance=1e-4)
    tasks = (
        autotvm.task.create(name, [workloads.Softmax((2, 8), 1)])
        for name in ("softmax.winograd", "softmax.rough")
    )
    assert [task.check().tolerance for task in tasks] == [1e-5, 1e-4]


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"op": "My Op"}, "cannot name an op"),
        ({"operators": ("relax.sine",)}, "Did you mean relax.sin"),
        ({"operators": "relax.sin"}, "one string"),
        ({"from_call": classmethod(lambda cls, call: None)}, "from_call failed: TypeError"),
        ({"from_call": classmethod(lambda cls, call, x: cls([*x]))}, "a log cannot hold"),
        ({"from_call": classmethod(lambda cls, call, x: "sine")}, "a log cannot hold"),
        ({"inputs": tvm_ext.Workload.inputs}, "has no `inputs`"),
        ({"inputs": [(4,)]}, "tvm_ext.Operand"),
        ({"inputs": [Operand("x", (5,))]}, r"inputs of the shapes \[\(5,\)\]"),
        ({"outputs": [Operand("y", (4,), "weight")]}, "outputs of sine are not valid"),
    ],
)
def test_a_faulty_workload_is_named(members, message):
    sound = {
        "op": "sine",
        "operators": ("relax.sin",),
        "__annotations__": {"shape": tuple},
        "from_call": classmethod(lambda cls, call, shape: cls(shape)),
        "inputs": [Operand("x", (4,))],
        "outputs": [Operand("y", (4,))],
    }
    with pytest.raises(tvm_ext.Error, match=message):
        dataclass(frozen=True)(type("Sine", (tvm_ext.Workload,), sound | members))
        tvm_ext.compile(module(op.sin, x=(4,)))
