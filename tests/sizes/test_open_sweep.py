"""The kernel sweep with open sizes. Each kernel is built once, and then meets several sizes."""

import ctypes
import mmap
import random
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import tvm
import tvm_ffi
from support import relative_error, sweep
from support.kernels import bound

import tvm_ext
from tvm_ext import targets, workloads
from tvm_ext.kernels import layouts
from tvm_ext.kernels.config import Config
from tvm_ext.kernels.kernel import Kernel
from tvm_ext.support import size_rules, sizes
from tvm_ext.support.named_sizes import Named
from tvm_ext.workloads import (
    Attention,
    Chain,
    Conv2D,
    Dense,
    Matmul,
    Norm,
    Pool2D,
    Resize,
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


class Opener:
    """Puts named sizes in place of a workload's own, which become their typical values."""

    def __init__(self, rng):
        self.rng, self.rules = rng, size_rules.Rules([Named(name) for name in "nhw"])

    def size(self, name, value):
        if name == "n" and self.rng.random() < 0.3:
            return value
        # A layer deep in a model sees a quotient of the input's size.
        step = self.rng.choice([1, 1, 2])
        self.rules.names[name] = Named(name, value * step)
        return (self.rules.size(name) + step - 1) // step

    def image(self, shape):
        return self.size("n", shape[0]), shape[1], *map(self.size, "hw", shape[2:])

    def opened(self, old):
        match old:
            case Chain():
                links = [self.opened(old.links[0])]
                for link in old.links[1:]:
                    links.append(replace(link, shape=links[-1].out_shape))
                return Chain(tuple(links))
            case Conv2D() | Norm(channels=True):
                return replace(old, shape=self.image(old.shape))
            case Pool2D():
                return self._pool(old, self.image(old.shape))
            case Resize():
                shape, scales = self.image(old.shape), [round(2 * x) / 2 for x in old.scales]
                out = tuple(n * int(2 * x) // 2 for n, x in zip(shape, scales, strict=True))
                scales[2:] = self.rng.choice([scales[2:], [0, 0]])
                return replace(old, shape=shape, out_shape=out, scales=tuple(scales))
            case Dense() | Norm():
                return replace(old, shape=(*map(self.size, "hw", old.shape[:-1]), old.shape[-1]))
            case Matmul() if old.right_view:
                shape = tuple(map(self.size, "nhw", old.shape))
                right = workloads.views.View.plain(shape[0], shape[2], old.depth)
                return replace(old, shape=shape, right_view=right._replace(row=1, column=old.depth))
            case Matmul():
                shape = tuple(map(self.size, "nhw", old.shape))
                return replace(old, shape=shape, depth=self.rng.choice([old.depth, shape[1]]))
            case Attention():
                heads, queries, keys = map(self.size, "nhw", (old.heads, old.queries, old.keys))
                return replace(old, heads=heads, queries=queries, keys=keys)
        return replace(old, shape=(*old.shape[:-3], *map(self.size, "nhw", old.shape[-3:])))

    def _pool(self, old, shape):
        if old.kernel == old.shape[2:] and old.out_size == (1, 1) and not any(old.padding):
            return replace(old, shape=shape, kernel=shape[2:], dilation=(1, 1))
        old = replace(old, dilation=(1, 1))  # A dilated window may hold only padding.
        rooms = (shape[2 + at] + sum(old.padding[at::2]) - old.kernel[at] for at in (0, 1))
        out_size = tuple(room // step + 1 for room, step in zip(rooms, old.strides, strict=True))
        return replace(old, shape=shape, out_size=out_size)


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
