"""A microkernel's record describes the code, and that code depends on no buffer's name."""

import numpy as np
import pytest
import tvm
from support import kernels
from tvm import te

import tvm_ext
from tvm_ext import targets
from tvm_ext.kernels import lowering, registry
from tvm_ext.kernels.config import Config
from tvm_ext.kernels.kernel import Kernel
from tvm_ext.schedules.instruction_sets import microkernel
from tvm_ext.workloads import Conv2D, Step

CONV = Conv2D((1, 128, 7, 7), 32, (1, 1), epilogue=(Step("bias"),))


def definition(target):
    (direct,) = (it for it in registry.implementations(CONV, target) if it.name == "conv2d.direct")
    kernel = Kernel(direct, CONV, Config(targets.hardware(target)))
    inputs = kernels.random_inputs(CONV, np.random.default_rng(0))
    return kernel.define(kernel.numpy_arguments(inputs))


@pytest.mark.parametrize("cpu", ["avx2", "cortex-a72", "cortex-a7", "wasm", "cortex-m4"])
def test_the_code_has_the_instruction_of_its_record(cpu):
    target = tvm_ext.target(cpu)
    func = definition(target).lowered().with_attr("global_symbol", "conv")
    assembly = tvm.tirx.build(func, target).inspect_source("asm")
    assert f"\t{microkernel(targets.hardware(target)).instruction}" in assembly


@pytest.mark.parametrize("cpu", ["avx2", "cortex-a72"])
def test_names_that_mislead_change_nothing(cpu):
    usual = definition(tvm_ext.target(cpu))
    it, cfg = usual.kernel.implementation, usual.kernel.cfg

    def lowered(*names):
        pairs = zip(usual.tensors, names, strict=False)
        inputs = [te.placeholder(tensor.shape, name=name) for tensor, name in pairs]
        sch = tvm.s_tir.Schedule(te.create_prim_func([*inputs, it.compute(cfg, CONV, *inputs)]))
        it.schedule(cfg, CONV, sch)
        return lowering.lower(sch.mod["main"])

    expected = lowered("data", "weight", "operand0")
    assert ("prefetch" if cpu == "avx2" else "pragma_import_llvm") in expected.script()
    tvm.ir.assert_structural_equal(lowered("weight", "data", "pixels"), expected)
