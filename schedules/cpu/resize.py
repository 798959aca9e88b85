"""Resize, one axis after another. Each output row is made from a blend of input rows in L1.

Blocked channels make every tap a whole vector. Along the last axis of a plain tensor the taps are
gathers, unless the scale is whole: then they repeat, and become shifted loads.
"""

import functools
import math
from dataclasses import dataclass, replace

import numpy as np
from tvm import s_tir, te, tirx
from tvm.s_tir.schedule import SBlockRV
from tvm.tirx import Expr

from tvm_ext.kernels.config import Config
from tvm_ext.kernels.lowering import hints
from tvm_ext.ops import resize as portable
from tvm_ext.ops import resize_taps
from tvm_ext.schedules import resize_samples
from tvm_ext.schedules.cpu import loops
from tvm_ext.schedules.winograd import pick
from tvm_ext.workloads import Resize

VERSION = 1

_MAX_PERIOD = 8


@dataclass(frozen=True)
class _Period:
    """Output `i * len(offsets) + p` reads the inputs `i + offsets[p]`, clamped, by `weights[p]`."""

    offsets: np.ndarray
    weights: np.ndarray


@functools.lru_cache(maxsize=64)
def _split(resize: Resize) -> tuple[Resize, _Period | None]:
    """The resize of the other axes, and the period of the last, if it has one."""
    last, size = len(resize.shape) - 1, resize.shape[-1]
    scale, sample = resize.out_shape[-1] // size, resize_samples.sample(resize, last)
    if not sample or scale * size != resize.out_shape[-1]:
        return resize, None
    if not 2 <= scale <= _MAX_PERIOD or (count := sample.shape[-1]) < 8:
        return resize, None
    others = replace(
        resize, out_shape=(*resize.out_shape[:-1], size), scales=(*resize.scales[:-1], 1.0)
    )
    taps, size = sample.taps(last), count
    index, weight = (table.reshape(size, scale, -1) for table in (taps.index, taps.weight))
    offsets = index[size // 2] - size // 2
    repeated = np.clip(np.arange(size)[:, None, None] + offsets, 0, size - 1)
    periodic = np.array_equal(index, repeated) and (weight == weight[size // 2]).all()
    if not periodic or taps.outside.any() or last in others.axes:
        return resize, None
    return others, _Period(offsets, weight[size // 2])


def tables(cfg: Config, resize: Resize) -> list[np.ndarray]:
    """The taps of each axis that has no period."""
    return portable.tables(_split(resize)[0])


def compute(cfg: Config, resize: Resize, data: te.Tensor, *taps: te.Tensor) -> te.Tensor:
    """A stage for each resized axis."""
    others, period = _split(resize)
    source = portable.compute(others, data, *taps)
    if period is None:
        return source if others.axes else te.compute(data.shape, lambda *at: data[at], "out")
    axis, scale = len(resize.shape) - 1, len(period.offsets)

    def element(*at: Expr) -> Expr:
        def tap(offset: int) -> Expr:
            col = te.max(te.min(at[axis] // scale + offset, resize.shape[-1] - 1), 0)
            return source(*at[:axis], col, *at[axis + 1 :])

        def phase(offsets: np.ndarray, weights: np.ndarray) -> Expr:
            if resize.mode == "nearest":
                return tap(int(offsets[0]))
            pairs = zip(offsets.tolist(), weights.tolist(), strict=True)
            terms = [tap(offset) * tirx.const(weight, "float32") for offset, weight in pairs]
            return sum(terms[1:], terms[0])

        return pick(at[axis] % scale, list(map(phase, period.offsets, period.weights)))

    shape = (*source.shape[:axis], resize.out_shape[-1], *source.shape[axis + 1 :])
    return te.compute(shape, element, "out")


def schedule(cfg: Config, resize: Resize, sch: s_tir.Schedule) -> None:
    """Output rows across the cores."""
    cpu, (_, period) = cfg.hardware, _split(resize)
    stages = sch.get_child_blocks(sch.get_sblock("root"))
    *earlier, out = (x for x in stages if not sch.get(x).name_hint.startswith(resize_taps.STAGE))
    work = 2 * loops.planned_work(math.prod(resize.out_shape)) / cpu.lanes
    if resize.mode == "nearest":
        for stage in earlier:
            sch.compute_inline(stage)
        earlier = []
    # The stage before the last is made a row at a time, in the loop over its own axis.
    depth = resize.axes[-2] + 1 if earlier else max(len(resize.shape) - 1, 1)
    if earlier:
        _declare_whole_rows(sch, out, earlier[-1], resize.axes[-1])
    own = list(sch.get_loops(out))
    if len(own) == depth:
        own = list(sch.split(own[0], [1, None]))
    task = loops.spread(sch, own[:depth], work)
    if earlier:
        loops.vectorize(sch, cpu, loops.place(sch, earlier.pop(), task)[-1])
    for stage in earlier:
        *outer, last = sch.get_loops(stage)
        loops.spread(sch, outer, work)
        loops.vectorize(sch, cpu, last)

    blocked = len(own) > max(len(resize.shape), 2)
    if blocked or period is None:
        loops.vectorize(sch, cpu, own[-1])
    if period is not None:
        # On a plain row LLVM vectorises this loop, and interleaves the phases with shuffles.
        col, phase = sch.split(own[-2 if blocked else -1], [None, len(period.offsets)])
        sch.unroll(phase)
        hints.peel(sch, col, max(-int(period.offsets.min()), 0), max(int(period.offsets.max()), 0))


def _declare_whole_rows(
    sch: s_tir.Schedule, block: SBlockRV, producer: SBlockRV, axis: int
) -> None:
    """TVM cannot bound an index that comes from a table, so say that it spans `axis`."""
    source = sch.get(producer).writes[0].source
    position = [read.source.same_as(source) for read in sch.get(block).reads].index(True)

    def region(*at: Expr) -> list[Expr | tuple[int, Expr]]:
        return [(0, source.ty.shape[axis]) if i == axis else index for i, index in enumerate(at)]

    sch.annotate_buffer_access(block, position, "read", region)
