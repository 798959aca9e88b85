"""Float16 on ARMv8.2, under an emulator."""

import numpy as np
import pytest
from support import boards, graphs, open_models, references, relative_error, routes, sweep, trials
from support.graphs import module
from tvm import relax

import tvm_ext
from tvm_ext.workloads import Conv2D, Step

SEEDS = [1, *(pytest.param(seed, marks=pytest.mark.full) for seed in (0, *range(2, 6)))]
TARGET = tvm_ext.target("cortex-a76", precision="float16")


@pytest.fixture(scope="module")
def session():
    with boards.emulated_board(boards.unique_key(), cpu="cortex-a76") as board:  # noqa: SIM117
        with board.connect() as session:
            yield session


def check_all(found, session, path):
    built, names = trials.built(found)
    built.export_library(str(path), cc="aarch64-linux-gnu-gcc")
    session.remote.upload(str(path))
    loaded = session.remote.load_module(path.name)
    for trial, name in zip(found, names, strict=True):
        trial.check(trial.run(loaded[name], session.remote.cpu()))


@pytest.mark.parametrize("seed", SEEDS)
def test_the_sweep(session, seed, tmp_path):
    found = trials.drawn([*sweep.CPU_KINDS, sweep.gated], TARGET, seed, "float16", lanes=8)
    check_all(found, session, tmp_path / f"sweep{seed}.so")


def test_products_are_of_halves_and_long_sums_keep_their_digits(session, tmp_path):
    """In float16 alone, a sum of these 8,192 equal terms would stop growing at a quarter."""
    conv = Conv2D((1, 8192, 1, 6), 24, (1, 1), epilogue=(Step("bias"),), dtype="float16")
    trial = trials.Trial(next(sweep.variants(conv, TARGET))[0], conv, TARGET)
    built, (name,) = trials.built([trial])
    code = built.inspect_source("s")
    assert "fmla\tv" in code
    assert all(".8h" in line for line in code.splitlines() if "fmla" in line)
    for argument, value in zip(trial.program.arguments, (1, 1, 0), strict=False):
        argument[...] = value
    built.export_library(str(tmp_path / "long.so"), cc="aarch64-linux-gnu-gcc")
    session.remote.upload(str(tmp_path / "long.so"))
    *_, out = trial.run(session.remote.load_module("long.so")[name], session.remote.cpu())
    assert (out == 8192).all()


def test_a_whole_model(session):
    network, x = routes.network(), graphs.random(1, 3, 16, 24)
    model = tvm_ext.compile(network, TARGET)
    assert {each.workload.dtype for each in model.layers if each.workload} == {"float16"}
    for out, ref in zip(session.load(model).run(x), tvm_ext.compile(network).run(x), strict=True):
        assert 1e-6 < relative_error(out, ref) < 1e-2


def test_integer_layers_stay_exact(session):
    def body(x):
        scale, zero = relax.const(0.05, "float32"), relax.const(3, "int8")
        weight = relax.const((graphs.random(9, 12, 3, 3) * 30).astype("int8"))
        factors = (
            relax.op.dequantize(each, scale, zero)
            for each in (relax.op.quantize(x, scale, zero, out_dtype="int8"), weight)
        )
        return relax.op.quantize(
            relax.op.nn.conv2d(*factors), relax.const(0.5, "float32"), zero, out_dtype="int8"
        )

    mod, x = module(body, x=(1, 12, 7, 9)), graphs.random(1, 12, 7, 9)
    model = tvm_ext.compile(mod, TARGET)
    assert any(each.workload and each.workload.dtype == "int8" for each in model.layers)
    assert np.array_equal(session.load(model).run(x)[0], tvm_ext.compile(mod).run(x)[0])


def test_an_older_core_is_refused():
    with pytest.raises(tvm_ext.Error, match="cortex-a72 cannot compute in 'float16'"):
        tvm_ext.target("cortex-a72", precision="float16")


@pytest.mark.full
def test_named_sizes(session):
    model = tvm_ext.compile(open_models.skipping(), TARGET, open_models.SHAPES)
    assert {each.workload.dtype for each in model.layers if each.workload} == {"float16"}
    loaded = session.load(model)
    for shape in ((1, 3, 24, 32), (2, 3, 4, 4), (1, 3, 12, 52)):
        x = graphs.random(*shape)
        expected = references.onnx_runtime(open_models.skipping(), x)
        for out, ref in zip(loaded.run(x), expected, strict=True):
            assert 1e-6 < relative_error(out, ref) < 1e-2


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_the_assembly_reads_a_padded_copy_of_which_one_lane_is_used(session, tmp_path, dtype):
    shapes = [(2, 4, 5, 8), (1, 4, 3, 3), (1, 4, 9, 200)]
    convs = [Conv2D(it, 96, (4, 4), (3, 1), (1, 3, 3, 3), (2, 1), 4, dtype=dtype) for it in shapes]
    offered = ((each, conv) for conv in convs for each, _ in sweep.variants(conv, TARGET))
    found = [trials.Trial(*each, TARGET) for each in offered if each[0].name == "conv2d.direct"]
    check_all(found, session, tmp_path / f"lane_{dtype}.so")
