"""Matmul, attention, norms and recurrent layers, at 4, 8 and 16 lanes and with any knobs.

The references are the workloads' own, which tests/passes and tests/frontends hold to others.
"""

import itertools
import random
from dataclasses import replace

import numpy as np
import pytest
import tvm
from support import boards, sweep
from support.graphs import module
from tvm import relax

import tvm_ext
from tvm_ext import targets
from tvm_ext.autotvm.task_kinds import OpTask

SEEDS = [0, 1, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(2, 20))]


def check(kind, target, seed, load):
    """`load` gives the function of a built module, and its device."""
    workload, rng = sweep.draw(kind, targets.hardware(target).lanes, seed), random.Random(seed)
    variants = list(sweep.variants(workload, target))
    assert variants
    for implementation, arrives in variants:
        task = OpTask(implementation, workload, target, arrives)
        space = task.instantiate({}).cfg.knobs if seed % 2 else {}
        program = task.instantiate({name: rng.choice(x.candidates) for name, x in space.items()})
        built = tvm.tirx.build(program.func.with_attr("global_symbol", "main"), target)
        function, device = load(built)
        tensors = [tvm.runtime.tensor(each, device) for each in program.arguments]
        function(*tensors)
        outputs = [tensors[at].numpy() for at in program.outputs]
        assert task.check().complaint(outputs) == "", (task, program.cfg.values())


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("lanes", [4, 8, 16])
@pytest.mark.parametrize("kind", sweep.SEQUENCES)
def test_against_the_reference(kind, lanes, seed):
    cpu = targets.hardware(tvm_ext.target("host"))
    target = tvm_ext.target(replace(cpu, lanes=lanes, registers=32 if lanes == 16 else 16, cores=3))
    check(kind, target, seed, lambda built: (built["main"], tvm.cpu()))


@pytest.fixture(scope="module")
def board():
    with boards.emulated_board(boards.unique_key()) as board:
        yield board


@pytest.mark.parametrize(
    "seed", [20, *(pytest.param(n, marks=pytest.mark.full) for n in (21, 22, 23))]
)
@pytest.mark.parametrize("kind", sweep.SEQUENCES)
def test_on_aarch64(board, kind, seed, tmp_path):
    paths = (tmp_path / f"kernel{number}.so" for number in itertools.count())
    with board.connect() as session:

        def load(built):
            built.export_library(str(path := next(paths)), cc="aarch64-linux-gnu-gcc")
            session.remote.upload(str(path))
            return session.remote.load_module(path.name)["main"], session.remote.cpu()

        check(kind, tvm_ext.target("raspberry-pi-4"), seed, load)


@pytest.mark.parametrize("size", [1e-20, 1e-3, 0.5, 6, 1e30])
@pytest.mark.parametrize("name", ["erf", "gelu", "gelu_tanh"])
def test_erf_and_the_gelus(name, size):
    torch = pytest.importorskip("torch")
    x = np.r_[np.linspace(-size, size, 4001), np.nan, np.inf, -np.inf].astype("float32")
    wide = torch.tensor(x, dtype=torch.float64)
    form = {"gelu": "none", "gelu_tanh": "tanh"}.get(name)
    expected = (torch.nn.functional.gelu(wide, approximate=form) if form else wide.erf()).numpy()
    operator = getattr(relax.op.nn if form else relax.op, name)
    (out,) = tvm_ext.compile(module(operator, x=x.shape)).run(x)
    np.testing.assert_allclose(out, expected, 0, 6e-7 * np.abs(expected[:-3]).max())


def test_a_norm_of_long_rows_with_a_large_mean():
    x = (np.random.default_rng(0).standard_normal((2, 200_003)) + 1e4).astype("float32")
    neutral = [relax.const(np.full(x.shape[1], value, "float32")) for value in (1, 0)]
    model = tvm_ext.compile(module(lambda y: relax.op.nn.layer_norm(y, *neutral, [1]), x=x.shape))
    centred = x - x.mean(1, "float64", keepdims=True)
    expected = centred / np.sqrt(centred.var(1, keepdims=True) + 1e-5)
    assert [each.implementation for each in model.layers] == ["norm.rows"]
    np.testing.assert_allclose(model.run(x)[0], expected, 0, 1e-5)
