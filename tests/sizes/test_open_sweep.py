"""The kernel sweep with open sizes. Each kernel is built once, and then meets several sizes."""

import ctypes
import mmap
import random
from types import SimpleNamespace

import numpy as np
import pytest
import tvm
import tvm_ffi
from support import quantized, relative_error, sweep
from support.kernels import bound
from support.opener import Opener

import tvm_ext
from tvm_ext import targets, workloads
from tvm_ext.kernels import layouts
from tvm_ext.kernels.config import Config
from tvm_ext.kernels.kernel import Kernel
from tvm_ext.support import size_rules, sizes
from tvm_ext.workloads import (
    reference,
)

KINDS = [*sweep.CPU_KINDS, sweep.large_pool, *sweep.SEQUENCES]
KINDS.sort(key=lambda kind: kind.__name__)
SLOW = {
    sweep.deep,
    sweep.first_layer,
    sweep.five_by_five,
    sweep.transposed_grouped,
    *sweep.CHAINS[:2],
}


def fenced(array, at_end):
    """A copy amid NaNs, with a page that must not be touched just before it or just after it."""
    page, size = mmap.PAGESIZE, array.nbytes + -array.nbytes % 64
    room = size + -size % page + page
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    inside = memory[page:-page]
    inside[:] = 255
    for start in (0, page + room):
        address = ctypes.c_void_p(memory.ctypes.data + start)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
    start = room - size if at_end else 0
    copy = inside[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy, [inside[:start], inside[start + array.nbytes :]]


def check_records_apply(kernel, arrives):
    """The tuner may choose any candidate that there is at the typical sizes."""
    usual = sizes.typical(kernel.workload)
    fixed = Kernel(kernel.implementation, usual, Config(kernel.cfg.hardware), arrives)
    fixed.define(fixed.numpy_arguments(reference.inputs(usual)))
    for name in fixed.cfg.knobs.keys() & kernel.cfg.knobs.keys():
        assert set(fixed.cfg[name].candidates) <= set(kernel.cfg[name].candidates), name


def check(implementation, workload, arrives, rules, target, rng, knobs=None):
    cpu = targets.hardware(target)
    kernel = Kernel(implementation, workload, Config(cpu, knobs), arrives)

    def shaped(operand, layout="NCHW"):
        shape = layouts.physical_shape(operand.shape, layout, cpu.lanes)
        if sizes.is_open(shape):
            return SimpleNamespace(shape=shape, dtype=operand.dtype)
        return np.zeros(shape, operand.dtype)

    definition = kernel.define(kernel.arguments(workloads.arguments(workload), shaped, shaped))
    check_records_apply(kernel, arrives)
    function = tvm.tirx.build(definition.lowered().with_attr("global_symbol", "main"), target)

    def arrange(array, layout):
        if layout != layouts.BLOCKED:
            return layouts.arrange(array, layout, cpu.lanes)
        real = layouts.arrange(np.ones_like(array), layout, cpu.lanes)
        return np.where(real == 1, layouts.arrange(array, layout, cpu.lanes), np.nan)

    usual = {name: each.typical or 1 for name, each in rules.names.items()}
    drawn = [
        {x: rng.randint(1, min(2 * n + 2, n + 40)) for x, n in usual.items()} for _ in range(5)
    ]
    for number, values in enumerate([usual, dict.fromkeys(usual, 1), *drawn]):
        fixed = sizes.at(workload, values)
        if min(x for link in workloads.operands.links(fixed) for x in link.outputs[0].shape) < 1:
            continue
        plain = reference.inputs(fixed)
        results = workloads.results(fixed)
        outs = [
            np.full(shape, np.nan if "float" in result.dtype else 77, result.dtype)
            for shape, result in zip(sizes.at(kernel.out_shapes, values), results, strict=True)
        ]
        tensors = [
            fenced(np.asarray(x), number % 2) for x in (*kernel.arguments(plain, arrange), *outs)
        ]
        numbers = [values[name] for name in kernel.variables]
        function["main"](*(tvm_ffi.from_dlpack(each) for each, _ in tensors), *numbers)
        outs = [
            layouts.restore(out, kernel.out_layout, result.shape)
            for (out, _), result in zip(tensors[-len(outs) :], results, strict=True)
        ]
        told = f"{implementation.name} on {workload!r} at {values} with {kernel.cfg.values()}"
        if fixed.dtype == "float32" and not hasattr(fixed, "layer"):
            for out, expected in zip(outs, reference.results(fixed, plain), strict=True):
                assert relative_error(out, expected) <= bound(implementation, fixed), told
        else:
            least, most = (each.reshape(outs[0].shape) for each in quantized.expected(fixed, plain))
            assert ((least <= outs[0]) & (outs[0] <= most)).all(), told
        assert all((each == 255).all() for _, margins in tensors for each in margins), told


CASES = [
    pytest.param(kind, seed, marks=[pytest.mark.full] * (seed > 0 or kind in SLOW))
    for kind in KINDS
    for seed in range(4)
]


@pytest.mark.parametrize(("kind", "seed"), CASES)
def test_every_template_at_several_sizes(kind, seed):
    target, rng = tvm_ext.target("host"), random.Random(f"{kind.__name__} {seed}")
    opener = Opener(rng)
    with size_rules.within(opener.rules):
        workload = opener.opened(sweep.draw(kind, targets.hardware(target).lanes, seed))
        variants = list(sweep.variants(workload, target))
        assert variants
        for implementation, arrives in variants:
            check(implementation, workload, arrives, opener.rules, target, rng)


INTEGER_CASES = [
    pytest.param(kind, seed, marks=[pytest.mark.full] * (seed > 0))
    for kind in quantized.KINDS
    for seed in range(4)
    if kind is not quantized.block
]


@pytest.mark.parametrize(("kind", "seed"), INTEGER_CASES)
def test_every_integer_template_at_several_sizes(kind, seed):
    """Odd seeds draw the plans too, and have three cores."""
    target = tvm_ext.target("host", threads=2 + seed % 2)
    opener = Opener(rng := random.Random(f"{kind.__name__} {seed}"))
    with size_rules.within(opener.rules):
        workload = opener.opened(quantized.draw(kind, seed))
        ways = list(quantized.ways(sizes.typical(workload), target, rng if seed % 2 else None))
        offered = {each.name: each for each in quantized.implementations(workload, target)}
        assert offered
        for usual, knobs in ways:
            check(offered[usual.name], workload, "NCHW", opener.rules, target, rng, knobs)
