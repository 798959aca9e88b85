"""Pooling of NHWC bytes. A task takes a vector of channels through the taps that exist."""

from tvm import te, tirx

from tvm_ext.kernels.config import Config
from tvm_ext.schedules import vectors
from tvm_ext.schedules.cpu import written
from tvm_ext.schedules.cpu.loops import planned_work
from tvm_ext.schedules.cpu.tiles import ceil_div
from tvm_ext.schedules.instruction_sets import integer_unit
from tvm_ext.schedules.int8 import results, staging
from tvm_ext.schedules.int8.staging import Tensors, start
from tvm_ext.support.code import Code, Index, Ref
from tvm_ext.support.sizes import is_open
from tvm_ext.workloads import Pool2D
from tvm_ext.workloads.quantized import QPool2D, bounds

VERSION = 1


def _taps(code: Code, pool: Pool2D, axis: int, at: Index) -> tuple[Index, Index, Index]:
    """The first pixel that a window reads, how many it reads, and how many it counts."""
    size, gap, taps = pool.shape[2 + axis], pool.dilation[axis], pool.kernel[axis]
    origin = code.index(at * pool.strides[axis] - pool.padding[axis])

    def before(limit: int) -> Index:
        return code.let(tirx.max(tirx.min((limit - origin + gap - 1) // gap, taps), 0))

    skipped, end = before(0), before(size)
    counted = before(size + pool.padding[2 + axis]) if pool.count_padding else end - skipped
    return origin + skipped * gap, end - skipped, counted


def compute(cfg: Config, layer: QPool2D, *inputs: te.Tensor) -> te.Tensor:
    pool, unit = layer.layer, integer_unit(cfg.hardware)
    (batch, channels, height, width), (rows, columns) = pool.shape, pool.out_size
    lanes = staging.floor_power(min(channels, unit.lanes * (8 if layer.picks else 4)))
    blocks = ceil_div(channels, lanes)
    work = planned_work(batch * rows * columns * blocks * pool.kernel[0] * pool.kernel[1] * 4)
    # The sum of a whole image, of any size.
    wide_type = "int64" if is_open(pool.kernel) else "int32"

    def write(code: Code, out: Ref, given: Tensors) -> None:
        with written.spread(code, batch * rows * blocks, work) as task:
            line, channel = task // blocks, start(task % blocks, lanes, channels)
            top, high, counted_rows = _taps(code, pool, 0, line % rows)
            with code.loop(columns) as column:
                left, wide, counted_columns = _taps(code, pool, 1, column)
                total = code.local(lanes, dtype=layer.dtype if layer.picks else wide_type)
                so_far = total.load(0, lanes)
                total.store(0, vectors.like(bounds(layer.dtype)[0] * layer.picks, so_far))
                with code.loop(high) as down, code.loop(wide) as across:
                    row = line // rows * height + top + down * pool.dilation[0]
                    pixel = row * width + left + across * pool.dilation[1]
                    x = given["data"].load(pixel * channels + channel, lanes)
                    x = vectors.cast(x, total.dtype)
                    total.store(0, tirx.Max(so_far, x) if layer.picks else so_far + x)
                if not layer.picks:
                    zeros = vectors.cast(given["zero"][0], wide_type) * high * wide
                    steps = vectors.cast(so_far - vectors.like(zeros, so_far), "float32")
                    steps = steps * vectors.like(given["factors"][0], steps)
                    count = tirx.max(counted_rows * counted_columns, 1)
                    steps = steps / vectors.like(count, steps)
                    so_far = results.to_bytes(code, unit, layer, steps, given["out_zero"])
                out.store((line * columns + column) * channels + channel, so_far)

    return staging.kernel(layer, inputs, write)
