"""Unchanged TVM code after the import, in each of the ways that people call it."""

import pickle
import warnings

import numpy as np
import pytest
import tvm
from support import graphs
from support.graphs import assert_close, const, conv, emit, module, run_executable, run_stock
from tvm import relax, s_tir, te, tirx
from tvm.relax.transform import LegalizeOps
from tvm_ffi import structural_equal

import tvm_ext
from tvm_ext.ops import origin

op, nn = relax.op, relax.op.nn
HOST = tvm_ext.target("host")


def network():
    def body(x):
        y = emit(nn.relu(conv(x, 3, 16) + const(16, 1, 1)))
        y = op.image.resize2d(nn.relu(conv(y, 16, 16, 1) + y), (12, 12))
        return nn.softmax(op.clip(y * graphs.number(2), 0, 6), 1)

    return module(body, x=(1, 3, 8, 8))


def our_kernels(text):
    return {name for name in ("conv2d_0", "conv2d_1", "resize_0", "softmax_0") if name in text}


ALREADY = {
    "as imported": lambda mod: mod,
    "legalized": lambda mod: LegalizeOps()(mod),
    "zero pipeline": lambda mod: relax.get_pipeline("zero")(mod),
    "grouped": lambda mod: relax.transform.FuseOps()(
        relax.transform.AnnotateTIROpPattern()(LegalizeOps()(mod))
    ),
    "pickled": lambda mod: pickle.loads(pickle.dumps(relax.get_pipeline("zero")(mod))),
    "without dataflow": lambda mod: relax.transform.ToNonDataflow()(mod),
}


@pytest.mark.parametrize("state", ALREADY)
def test_module_in_any_state_takes_the_fast_path(state):
    mod = network()
    executable, arrays = tvm.compile(ALREADY[state](mod), HOST), graphs.inputs_for(mod)
    assert len(our_kernels(executable.as_text())) == 4
    assert_close(run_executable(executable, arrays), run_stock(mod, arrays))


@pytest.mark.parametrize(
    "pipeline",
    [lambda: relax.get_pipeline("default_build"), lambda: relax.get_default_pipeline(HOST)],
)
def test_named_pipelines(pipeline):
    mod = module(lambda x: nn.softmax(x), x=(2, 40))
    assert our_kernels(tvm.compile(mod, HOST, relax_pipeline=pipeline()).as_text())
    with tvm_ext.disabled():
        assert not our_kernels(tvm.compile(mod, HOST, relax_pipeline=pipeline()).as_text())


def test_disabled_gives_stock_tvm_and_then_ends():
    mod = network()
    with pytest.raises(KeyError), tvm_ext.disabled():
        assert not our_kernels(tvm.compile(mod, HOST).as_text())
        assert origin.ATTR not in relax.get_pipeline("zero")(mod).script()
        raise KeyError
    assert origin.ATTR in relax.get_pipeline("zero")(mod).script()


def test_a_function_that_was_scheduled_stays_untouched():
    mod = LegalizeOps()(module(lambda x: conv(x, 3, 4), x=(1, 3, 8, 8)))
    sch = s_tir.Schedule(mod)
    sch.work_on("conv2d")
    sch.parallel(sch.get_loops("conv2d_nchw")[1])
    with HOST:
        lowered = relax.get_pipeline("default")(sch.mod)
    assert structural_equal(lowered["conv2d"].body, sch.mod["conv2d"].body, True)


def test_an_unknown_function_gets_the_generic_schedule():
    def body(x):
        cube = lambda a: te.compute(a.shape, lambda i, j: a[i, j] * a[i, j] * a[i, j])  # noqa: E731
        return relax.BlockBuilder.current().emit_te(cube, x, primfunc_name_hint="cube")

    mod = module(body, x=(300, 301))
    with HOST:
        text = relax.get_pipeline("default")(mod)["cube"].script()
    assert "T.parallel" in text
    assert "T.vectorized" in text
    graphs.compile_checked(mod)


def test_weights_as_parameters(fresh_notices):
    def body(x, w, up, mean, variance, matrix):
        y = nn.batch_norm(
            nn.conv2d(x, w, padding=1), mean, mean, mean, op.abs(variance), 1, training=False
        )
        y = nn.conv2d_transpose(nn.relu(emit(y)[0]), up, strides=2)
        return op.matmul(op.mean(y, [2, 3]), matrix)

    shapes = {"w": (20, 6, 3, 3), "up": (20, 7, 3, 3), "mean": (20,), "variance": (20,)}
    mod = module(body, x=(1, 6, 8, 8), **shapes, matrix=(7, 9))
    arrays = graphs.inputs_for(mod)
    with pytest.warns(tvm_ext.Notice, match="bind them") as notices:
        executable = tvm.compile(mod, HOST)
    assert len(notices) == 1
    assert "conv2d_1" in executable.as_text()
    expected = run_stock(mod, arrays)
    assert_close(run_executable(executable, arrays), expected)
    for params in (dict(zip([*shapes, "matrix"], arrays[1:], strict=True)), {"main": arrays[1:]}):
        model = tvm_ext.compile(mod, params=params)
        assert [port.name for port in model.signature.inputs] == ["x"]
        assert_close(model.run(arrays[0]), expected)
    with pytest.raises(tvm_ext.Error, match="Did you mean matrix"):
        tvm_ext.compile(mod, params={"matrx": arrays[-1]})


def test_bare_llvm_is_portable_and_hints_once(fresh_notices):
    mod = module(nn.relu, x=(64,))
    with pytest.warns(tvm_ext.Notice, match="host"):
        assembly = tvm.compile(mod, "llvm").mod.imports[0].inspect_source("asm")
    assert "ymm" not in assembly
    assert "zmm" not in assembly
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert "relu_0" in tvm.compile(mod).as_text()


def test_symbolic_sizes_take_our_kernels():
    mod = module(
        lambda x: nn.softmax(nn.relu(conv(x, 3, 4)), 1), x=(tirx.Var("n", "int64"), 3, 5, 5)
    )
    model = tvm_ext.compile(mod)
    assert "conv2d.first_layer" in model.explain()
    executable = tvm.compile(mod, tvm_ext.target("host"))
    assert "conv2d_0" in executable.as_text()
    main = relax.VirtualMachine(executable, tvm.cpu())["main"]
    for batch in (1, 3):
        x = graphs.random(batch, 3, 5, 5)
        assert_close(model.run(x), expected := run_stock(mod, [x]))
        assert_close([main(tvm.runtime.tensor(x)).numpy()], expected)


def test_other_dtypes_compile_and_explain_says_so():
    def body(x):
        weight = relax.const(graphs.random(4, 3, 3, 3), "float64")
        return nn.softmax(nn.conv2d(op.astype(x, "float64"), weight), 1)

    assert (
        "no strategy for float64" in graphs.compile_checked(module(body, x=(1, 3, 6, 6))).explain()
    )


def test_a_packed_call_keeps_its_side_effect():
    seen = []
    tvm.register_global_func("test.observe", lambda x: seen.append(x.numpy()) or x, override=True)

    def body(x):
        y = emit(conv(x, 3, 4))
        emit(relax.call_pure_packed("test.observe", y, ty_args=y.ty))
        return nn.relu(y)

    mod = module(body, x=(1, 3, 5, 5))
    (out,) = run_executable(tvm.compile(mod, HOST), graphs.inputs_for(mod))
    np.testing.assert_array_equal(np.maximum(seen[0], 0), out)


def test_branches_are_optimised_too():
    builder = relax.BlockBuilder()
    flag = relax.Var("flag", relax.TensorType((), "bool"))
    x = relax.Var("x", relax.TensorType((1, 3, 5, 5), "float32"))
    with builder.function("main", [flag, x]):
        builder.emit_func_output(relax.If(flag, conv(x, 3, 4), nn.relu(conv(x, 3, 4, 1))))
    mod = builder.get()
    executable = tvm.compile(mod, HOST)
    assert "conv2d_1" in executable.as_text()
    for value in (True, False):
        arrays = [np.array(value), graphs.random(1, 3, 5, 5)]
        assert_close(run_executable(executable, arrays), run_stock(mod, arrays))


def test_a_module_may_return_its_input_or_a_constant():
    mod = module(lambda x: relax.Tuple([x, const(3) + const(3), op.reshape(x, (4,))]), x=(2, 2))
    graphs.compile_checked(mod)


def test_compiling_leaves_the_module_as_it_was():
    mod = network()
    before = mod.script()
    tvm.compile(mod, HOST)
    assert mod.script() == before
