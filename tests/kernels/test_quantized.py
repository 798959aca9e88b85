"""Every integer implementation against int64 sums, with each microkernel that can run here."""

import functools
import itertools
import random
import re
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support import quantized
from support.quantized import Case

import tvm_ext
from tvm_ext import targets, workloads
from tvm_ext.hardware import probe
from tvm_ext.native.runtime import include_folders
from tvm_ext.schedules.instruction_sets import integer_unit
from tvm_ext.schedules.int8 import transforms, winograd
from tvm_ext.workloads import Conv2D, Dense, reference
from tvm_ext.workloads.quantized_products import QConv2D, QDense

X86 = {
    "sse2": {"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": "x86-64"},
    **{name: name for name in ("avx2", "avx-vnni", "avx512", "avx512-vnni")},
}
#: For each preset, the prefix of its compiler and its emulator.
EMULATED = {
    "cortex-a72": ("aarch64-linux-gnu", "qemu-aarch64", "cortex-a72"),
    "cortex-a76": ("aarch64-linux-gnu", "qemu-aarch64", "cortex-a76"),
    "neoverse-v1": ("aarch64-linux-gnu", "qemu-aarch64", "max"),
    "cortex-a7": ("arm-linux-gnueabihf", "qemu-arm", "cortex-a7"),
}


def _runs_here(spec):
    needed = targets.required_features(tvm_ext.target(spec))
    return not probe.missing_features(needed, "x86_64", probe.host_cpuinfo())


CPUS = [name for name, spec in X86.items() if _runs_here(spec)] + list(EMULATED)


def target_of(cpu):
    return tvm_ext.target(X86.get(cpu, cpu), threads=3)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernels")

    @functools.cache
    def runner(prefix):
        source, includes = Path(__file__).with_name("armv7_runner.c"), include_folders()
        flags = ["-c", *(f"-I{each}" for each in includes), source, "-o", f"{prefix}.o"]
        subprocess.run([f"{prefix}-gcc", *flags], cwd=folder, check=True)
        return f"{prefix}.o"

    def result(cpu, case):
        if cpu not in EMULATED:
            return case.run()
        prefix, qemu, model = EMULATED[cpu]
        case.build("kernel").write_to_file(str(folder / "kernel.o"))
        link = [f"{prefix}-gcc", "-static", runner(prefix), "kernel.o", "-lm", "-o", "run"]
        subprocess.run(link, cwd=folder, check=True)
        arguments = []
        for number, array in enumerate([*case.arguments, case.out]):
            array.tofile(folder / str(number))
            arguments.append(f"{number}:{array.dtype}:{','.join(map(str, array.shape))}")
        subprocess.run([qemu, "-cpu", model, "run", *arguments], cwd=folder, check=True)
        return np.fromfile(folder / str(number), case.out.dtype)

    return result


def _sweep():
    """Every run takes all kinds on AVX2, and elsewhere those that a CPU has its own code for."""
    own = (quantized.direct, quantized.depthwise, quantized.table, quantized.binary)
    for kind, cpu, seed in itertools.product(quantized.KINDS, CPUS, range(4)):
        is_quick = not seed and (cpu == "avx2" or kind in own)
        yield pytest.param(kind, cpu, seed, marks=() if is_quick else pytest.mark.full)


@pytest.mark.parametrize(("kind", "cpu", "seed"), list(_sweep()))
def test_odd_sizes(run, kind, cpu, seed):
    """Odd seeds draw the plans too."""
    workload, target = quantized.draw(kind, f"{cpu} {seed}"), target_of(cpu)
    rng = random.Random(seed) if seed % 2 else None
    for implementation, knobs in quantized.ways(workload, target, rng):
        case = Case(implementation, workload, target, knobs)
        case.check(run(cpu, case))


def _extreme_layers():
    same, exact = (1, 1, 1, 1), {"dtype": "uint8", "out_dtype": "int32"}
    dense = Dense((6, 1003), 19)
    yield QDense(dense, 64, **exact)
    yield QDense(dense, 127, dtype="int8", out_dtype="int32")
    yield QDense(dense, 128, **exact)
    yield QDense(Dense((6, 1004), 19), 128, rectified=True, **exact)
    yield QConv2D(Conv2D((1, 18, 6, 5), 18, (3, 3), padding=same, groups=18), 128, **exact)
    # The deepest slabs of F(4, 3), also for weights with a zero point.
    yield QConv2D(Conv2D((1, 452, 5, 6), 3, (3, 3), padding=same), 128, **exact)
    yield QConv2D(Conv2D((1, 114, 5, 6), 3, (3, 3), padding=same), 255, **exact)


@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize("layer", list(_extreme_layers()), ids=lambda it: f"{it} {it.weight_bound}")
def test_extreme_values(run, layer, cpu):
    target = target_of(cpu)
    for implementation, knobs in quantized.ways(layer, target):
        is_special = layer.op == "qdense" or not implementation.name.endswith("direct")
        if is_special and (cpu == "avx2" or layer.weight_bound < 255):
            case = Case(implementation, layer, target, knobs, extreme=True)
            case.check(run(cpu, case))


def test_what_could_saturate_or_wrap_is_not_offered():
    def offered(layer, cpu):
        ways = quantized.ways(layer, target_of(cpu))
        return {(each.name, knobs["plan"].instruction) for each, knobs in ways}

    dense = QDense(Dense((4, 64), 16), 64, dtype="uint8")
    for cpu, instruction, bound in (("avx2", "vpmaddubsw", 127), ("cortex-a72", "smull", 128)):
        assert ("qdense.direct", instruction) in offered(dense, cpu)
        assert ("qdense.direct", instruction) not in offered(
            replace(dense, weight_bound=bound), cpu
        )
    deep = QConv2D(Conv2D((1, 228, 5, 6), 3, (3, 3)), dtype="uint8")
    plans = winograd.ranked(transforms.F4, targets.cpu(target_of("avx2")), deep)
    assert all(2 * plan.slab < 228 for _, plan in plans)


@pytest.mark.parametrize("cpu", [*X86, *EMULATED, "cortex-m4"])
def test_each_microkernel_compiles_to_its_instruction(cpu):
    """Also for the CPUs that cannot run here."""
    target, layer = target_of(cpu), QDense(Dense((24, 256), 64), 64, dtype="uint8")
    found = set()
    for implementation, knobs in quantized.ways(layer, target):
        assembly = Case(implementation, layer, target, knobs).build().inspect_source("asm")
        assert re.search(rf"\b{knobs['plan'].instruction}\b", assembly)
        found.add(knobs["plan"].instruction)
    assert found == {dot.instruction for dot in integer_unit(targets.cpu(target)).dots}


def test_the_sweep_reaches_every_implementation():
    source = Path(tvm_ext.strategies.quantized.__file__).read_text()
    drawn = (quantized.draw(kind, "avx2 0") for kind in quantized.KINDS)
    reached = {
        it.name for each in drawn for it in quantized.implementations(each, target_of("avx2"))
    }
    named = set(re.findall(r'"(\w+\.\w+)"', source))
    assert len(named) > 8
    assert reached >= named | {"qconv2d.winograd_f2x3", "qconv2d.winograd_f4x3"}


@pytest.mark.parametrize("kind", quantized.KINDS)
def test_the_tuners_reference_agrees(kind):
    for workload in (quantized.draw(kind, seed) for seed in range(4)):
        assert workloads.from_json(workloads.to_json(workload)) == workload
        arrays = reference.inputs(workload)
        (found,), ends = reference.results(workload, arrays), quantized.expected(workload, arrays)
        least, most = (each.reshape(found.shape) for each in ends)
        assert ((least <= found) & (found <= most)).all()
