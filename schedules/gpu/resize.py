"""Resize in every mode, in one kernel unless the filter has many taps.

A work-item makes a vector in each of a few rows. Taps come from tables, except along an axis whose
scale is whole: there they repeat, so they are constants, and an item's outputs share their loads.
Along an open axis, small kernels first make the tables.
"""

import functools
import math
from dataclasses import dataclass, replace

import numpy as np
from tvm import s_tir, te, tirx
from tvm.tirx import Expr

from tvm_ext.kernels import layouts
from tvm_ext.kernels.config import Config
from tvm_ext.ops import resize as portable
from tvm_ext.ops import resize_taps
from tvm_ext.schedules import resize_samples
from tvm_ext.schedules.gpu import work_items
from tvm_ext.schedules.winograd import pick
from tvm_ext.support.sizes import typical
from tvm_ext.workloads import Resize

VERSION = 1

#: Beyond this many loads for an output, a kernel for each axis is less work.
_MAX_FUSED_TAPS = 16


@dataclass(frozen=True)
class _Cycle:
    """Output `i * scale + phase` is `weights[phase]` of inputs `i + offsets[phase]`, clamped."""

    axis: int
    offsets: list[list[int]]
    weights: list[list[float]]


def _cycle(resize: Resize, axis: int) -> _Cycle | None:
    if not (sample := resize_samples.sample(resize, axis)):
        return None
    resize, size, taps = sample, sample.shape[axis], sample.taps(axis)
    scale = resize.out_shape[axis] / size
    if scale not in (2, 4) or taps.outside.any() or resize.roi:
        return None
    index = taps.index.reshape(size, int(scale), -1)
    weight, middle = taps.weight.reshape(index.shape), size // 2
    offsets = index[middle] - middle
    predicted = (np.arange(size).reshape(-1, 1, 1) + offsets).clip(0, size - 1)
    if (index != predicted).any() or (weight != weight[middle]).any():
        return None
    return _Cycle(axis, offsets.tolist(), weight[middle].tolist())


@functools.lru_cache(maxsize=64)
def _parts(resize: Resize) -> tuple[Resize, list[_Cycle]]:
    """The resize that needs tables, and the cycles of the last two axes."""
    rest, cycles = resize, []
    for axis in resize.axes:
        if axis >= len(resize.shape) - 2 and (cycle := _cycle(resize, axis)):
            sizes, scales = list(rest.out_shape), list(rest.scales)
            sizes[axis], scales[axis] = resize.shape[axis], 1.0
            rest = replace(rest, out_shape=tuple(sizes), scales=tuple(scales))
            cycles.append(cycle)
    return rest, cycles


def tables(cfg: Config, resize: Resize) -> list[np.ndarray]:
    """The taps of each axis that has no cycle."""
    return portable.tables(_parts(resize)[0])


def _repeated(resize: Resize, cycle: _Cycle, source: te.Tensor) -> te.Tensor:
    axis, scale = cycle.axis, len(cycle.offsets)

    def element(*at: Expr) -> Expr:
        def tap(offset: int) -> Expr:
            position = te.min(te.max(at[axis] // scale + offset, 0), resize.shape[axis] - 1)
            return source(*at[:axis], position, *at[axis + 1 :])

        def phase(offsets: list[int], weights: list[float]) -> Expr:
            if resize.mode == "nearest":
                return tap(offsets[0])
            pairs = zip(offsets, weights, strict=True)
            return work_items.tree([tap(offset) * tirx.const(w, "float32") for offset, w in pairs])

        return pick(at[axis] % scale, list(map(phase, cycle.offsets, cycle.weights)))

    shape = [*source.shape[:axis], resize.out_shape[axis], *source.shape[axis + 1 :]]
    return te.compute(shape, element, f"repeat_axis{axis}")


def compute(cfg: Config, resize: Resize, data: te.Tensor, *taps: te.Tensor) -> te.Tensor:
    """A stage for each resized axis, then "values" and "out"."""
    rest, cycles = _parts(resize)
    result = portable.compute(rest, data, *taps, real="float32")
    for cycle in cycles:
        result = _repeated(resize, cycle, result)
    values = te.compute(result.shape, lambda *at: result[at], "values")
    return te.compute(values.shape, lambda *at: values[at], "out")


def compute_channels_last(
    cfg: Config, resize: Resize, data: te.Tensor, *taps: te.Tensor
) -> te.Tensor:
    """NHWC is one block that holds all the channels."""
    images, channels, *size = resize.shape
    return compute(cfg, resize, layouts.reshaped(data, (images, 1, *size, channels)), *taps)


def _rows(cfg: Config, resize: Resize) -> int:
    """Define the knob, and return the rows of a work-item."""
    gpu = work_items.gpu_of(cfg)
    spare = typical(math.prod(resize.out_shape)) // (gpu.lanes * gpu.saturation)
    most = 1 if resize.mode == "cubic" else 4
    return cfg.define_knob("rows", [1, 2, 4], work_items.powers_of_two(min(spare, most))[-1])


def schedule(cfg: Config, resize: Resize, sch: s_tir.Schedule) -> None:
    """Neighbouring items store neighbouring vectors."""
    *stages, _, out = sch.get_child_blocks(sch.get_sblock("root"))
    taps = [each for each in stages if sch.get(each).name_hint.startswith(resize_taps.STAGE)]
    stages = [each for each in stages if not any(map(each.same_as, taps))]
    for stage in taps:
        if sch.get(stage).name_hint.startswith(f"{resize_taps.STAGE}_at"):
            sch.compute_inline(stage)
        else:
            work_items.spread(cfg, sch, sch.get_loops(stage))
    counts = (typical(resize).taps(axis).index.shape[1] for axis in resize.axes)
    fused = math.prod(counts) <= _MAX_FUSED_TAPS
    for stage in stages if fused else stages[-1:]:
        sch.compute_inline(stage)
    for stage in [] if fused else stages[:-1]:
        work_items.spread(cfg, sch, sch.get_loops(stage))

    *outer, last = sch.get_loops(out)
    blocked = len(outer) == len(resize.shape)
    width = work_items.vector_width(work_items.gpu_of(cfg), work_items.extent(sch, last))
    vectors, lane = sch.split(last, [None, width])
    outer.append(vectors)
    tile = [lane]
    if (height := len(resize.shape) - 2) >= 0:
        # Rows that divide the height need no bounds checks between their shared loads.
        rows = work_items.common_factor(_rows(cfg, resize), resize.out_shape[height])
        outer[height], row = sch.split(outer[height], [None, rows])
        sch.reorder(*outer, row, lane)
        tile = [row, lane]
    own = work_items.place(sch, "values", work_items.spread(cfg, sch, outer))
    work_items.flatten(sch, tile)
    if blocked:
        work_items.flatten(sch, own)
    else:
        for loop in own:
            sch.unroll(loop)
