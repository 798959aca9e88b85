"""The kernel sweep with open sizes. Each kernel is built once, and then meets several sizes."""

import ctypes
import mmap
import random
from types import SimpleNamespace

import numpy as np
import pytest
import tvm
import tvm_ffi
from support import relative_error, sweep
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

KINDS = [*sweep.CPU_KINDS, sweep.large_pool, *set(sweep.SEQUENCES) - {sweep.recurrent}]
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


def check(implementation, workload, arrives, rules, target, rng):
    cpu = targets.hardware(target)
    kernel = Kernel(implementation, workload, Config(cpu), arrives)

    def shaped(operand, layout="NCHW"):
        shape = layouts.physical_shape(operand.shape, layout, cpu.lanes)
        if sizes.is_open(shape):
            return SimpleNamespace(shape=shape, dtype=operand.dtype)
        return np.zeros(shape, operand.dtype)

    definition = kernel.define(kernel.arguments(workloads.arguments(workload), shaped, shaped))
    function = tvm.tirx.build(definition.lowered().with_attr("global_symbol", "main"), target)

    def arrange(array, layout):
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
        out = np.full(sizes.at(kernel.out_shape, values), np.nan, "float32")
        tensors = [
            fenced(np.asarray(x), number % 2) for x in (*kernel.arguments(plain, arrange), out)
        ]
        numbers = [values[name] for name in kernel.variables]
        function["main"](*(tvm_ffi.from_dlpack(each) for each, _ in tensors), *numbers)
        (expected,), (out, margins) = reference.results(fixed, plain), tensors[-1]
        error = relative_error(layouts.restore(out, kernel.out_layout, expected.shape), expected)
        told = f"{implementation.name} on {workload!r} at {values} with {kernel.cfg.values()}"
        assert error <= bound(implementation, fixed), told
        assert all((each == 255).all() for each in margins), told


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
