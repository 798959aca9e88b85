"""The NEON schedules: right under an emulator, and tight according to llvm-mca."""

import runpy
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tvm
from support import boards, sweep
from support.kernels import Case

import tvm_ext
from tvm_ext.native.runtime import include_folders
from tvm_ext.workloads import Conv2D

HERE = Path(__file__).parent
SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(1, 5))]
LOOPS = runpy.run_path(str(HERE.parents[1] / "benchmarks" / "arm" / "loops.py"))


@pytest.fixture(scope="module")
def board():
    with boards.emulated_board(boards.unique_key()) as board:
        yield board


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", sweep.CPU_KINDS)
def test_aarch64_through_the_tracker(board, kind, seed, tmp_path):
    cpu = ("raspberry-pi-4", "raspberry-pi-3")[(seed + sweep.CPU_KINDS.index(kind)) % 2]
    workload, target = sweep.draw(kind, 4, 100 + seed), tvm_ext.target(cpu)
    with board.connect() as session:
        for number, (implementation, arrives) in enumerate(sweep.variants(workload, target)):
            case = Case(implementation, workload, target, seed, arrives=arrives)
            path = tmp_path / f"kernel{number}.so"
            case.build().export_library(str(path), cc="aarch64-linux-gnu-gcc")
            session.remote.upload(str(path))
            function = session.remote.load_module(path.name)["main"]
            case.check(case.run(function, session.remote.cpu()))


@pytest.fixture(scope="module")
def armv7_runner(tmp_path_factory):
    path = tmp_path_factory.mktemp("armv7") / "runner.o"
    includes = [f"-I{folder}" for folder in include_folders()]
    command = ["arm-linux-gnueabihf-gcc", "-c", *includes, HERE / "armv7_runner.c", "-o", path]
    subprocess.run(command, check=True)
    return path


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", sweep.CPU_KINDS)
def test_armv7(armv7_runner, kind, seed, tmp_path):
    workload, target = sweep.draw(kind, 4, 200 + seed), tvm_ext.target("cortex-a7")
    for implementation, arrives in sweep.variants(workload, target):
        case = Case(implementation, workload, target, seed, arrives=arrives)
        built = tvm.tirx.build(case.func.with_attr("global_symbol", "kernel"), target)
        built.write_to_file(str(tmp_path / "kernel.o"))
        link = ["arm-linux-gnueabihf-gcc", "-static", armv7_runner, "kernel.o", "-lm", "-o", "run"]
        subprocess.run(link, cwd=tmp_path, check=True)
        arguments = []
        out = np.full(case.kernel.out_shape, np.nan, "float32")
        for number, array in enumerate([*case.arguments, out]):
            array.tofile(tmp_path / str(number))
            arguments.append(f"{number}:{array.dtype}:{','.join(map(str, array.shape))}")
        subprocess.run(
            ["qemu-arm", "-cpu", "cortex-a7", "run", *arguments], cwd=tmp_path, check=True
        )
        case.check(np.fromfile(tmp_path / str(number), "float32").reshape(out.shape))


#: For each CPU, the least share of its peak in a main loop, and in a whole depthwise tile.
LEAST = {"cortex-a72": (0.9, 0.9), "neoverse-n1": (0.9, 0.85)}
LEAST |= {"cortex-a53": (0.7, 0.45), "cortex-a55": (0.85, 0.45)}


@pytest.mark.parametrize("cpu", LEAST)
@pytest.mark.parametrize("layer", [name for name in LOOPS["LAYERS"] if "ReLU6" not in name])
def test_main_loops_do_not_spill_and_keep_the_fma_pipes_full(layer, cpu):
    rating, is_depthwise = LOOPS["rate"](LOOPS["LAYERS"][layer], cpu), layer == "depthwise"
    assert rating.spills == 0
    assert (rating.by_rules or rating.by_mca) >= LEAST[cpu][is_depthwise]
    assert rating.by_lane == (0 if is_depthwise else rating.fmla)


@pytest.mark.parametrize("cpu", ["cortex-a72", "cortex-a7"])
def test_a_group_of_half_a_vector_compiles(cpu):
    conv = Conv2D((2, 8, 17, 9), 96, (4, 2), padding=(1, 0, 5, 5), dilation=(5, 2), groups=4)
    target = tvm_ext.target(cpu)
    direct = next(each for each, _ in sweep.variants(conv, target) if each.name == "conv2d.direct")
    assert "mla" in Case(direct, conv, target).build().inspect_source("s")
