"""Describe your own CPU, write a schedule for it, and apply that to a whole model.

    python tutorials/schedule_for_your_cpu.py

The result is checked on an emulated board (apt install qemu-user g++-aarch64-linux-gnu). An
emulator shows that a schedule is right, and says nothing about its speed.
"""

from pathlib import Path

import numpy as np
from tvm import te, tirx

import tvm_ext
from tvm_ext import boards, epilogue

MODEL, SHAPES = "espcn", {"x": (1, 1, 18, 24)}
TARGET = tvm_ext.target(Path(__file__).with_name("my_cpu.toml"))


def pixels_per_tile(cfg, conv):
    """A knob: its default follows from the description, and the tuner may try the others."""
    width = conv.out_shape[3]
    # One accumulator for each pixel; half of the registers stay free for inputs and weights.
    fitting = [n for n in range(1, cfg.hardware.registers // 2 + 1) if width % n == 0]
    return cfg.define_knob("pixels", fitting, default=fitting[-1])


def pack(cfg, conv, weight):
    """Runs once, in NumPy: OIHW becomes (block, input channel, y, x, lane)."""
    lanes = cfg.hardware.lanes
    padded = np.pad(weight, [(0, -conv.out_channels % lanes), (0, 0), (0, 0), (0, 0)])
    return padded.reshape(-1, lanes, *conv.weight_shape[1:]).transpose(0, 2, 3, 4, 1)


def compute(cfg, conv, data, weight, *operands):
    """In the layout NCHWc, a tensor is (image, channel block, row, column, lane)."""
    lanes, (top, left, bottom, right) = cfg.hardware.lanes, conv.padding
    images, blocks, height, width, _ = data.shape

    def border(n, block, y, x, lane):
        inside = tirx.all(y >= top, y < top + height, x >= left, x < left + width)
        return tirx.if_then_else(inside, data[n, block, y - top, x - left, lane], 0.0)

    size = (height + top + bottom, width + left + right)
    padded = te.compute((images, blocks, *size, lanes), border, "padded")
    c, tap_y, tap_x = (te.reduce_axis((0, extent)) for extent in conv.weight_shape[1:])

    def product(n, block, y, x, lane):
        value = padded[n, c // lanes, y + tap_y, x + tap_x, c % lanes]
        return te.sum(value * weight[block, c, tap_y, tap_x, lane], [c, tap_y, tap_x])

    sums = te.compute((images, weight.shape[0], *conv.out_shape[2:], lanes), product, "conv")

    def finish(*at):
        return epilogue.apply(conv.epilogue, sums[at], operands, at, at[1] * lanes + at[4])

    return te.compute(sums.shape, finish, "out")


def schedule(cfg, conv, sch):
    """Rows across the cores; within a row, one tile of pixels stays in registers."""
    image, block, row, col, lane = sch.get_loops("out")
    tile, pixel = sch.split(col, [None, pixels_per_tile(cfg, conv)])
    sch.reorder(row, block)
    task = sch.fuse(image, row)
    sch.parallel(task)
    sch.unroll(pixel)
    sch.vectorize(lane)

    sch.compute_at("conv", tile, preserve_unit_loops=True)
    *_, pixel, lane, channel, tap_y, tap_x = sch.get_loops("conv")
    # A task pads only the few rows that it reads, which suits a small cache.
    sch.compute_at("padded", task, preserve_unit_loops=True)
    sch.vectorize(sch.get_loops("padded")[-1])
    sch.reorder(tap_y, tap_x, channel, pixel, lane)
    sch.unroll(pixel)
    sch.vectorize(lane)
    sch.decompose_reduction("conv", tap_y)


# The key is the description's name, so other targets keep the built-in schedules.
@tvm_ext.register_strategy("conv2d", "my_cpu")
def my_conv2d(conv, target):
    if conv.transposed or conv.groups > 1 or (*conv.strides, *conv.dilation) != (1, 1, 1, 1):
        return None
    strategy = tvm_ext.OpStrategy()
    options = {"layout": "NCHWc", "pack": pack, "fuses": ["bias", "relu"]}
    strategy.add_implementation(compute, schedule, "conv2d.my_cpu", plevel=20, **options)
    return strategy


def by_rows(cfg, workload, sch):
    """A schedule for a layer whose compute stays as it is."""
    for block in sch.get_child_blocks(sch.get_sblock("root")):
        sch.parallel(sch.fuse(*sch.get_loops(block)[:3]))


def main():
    model = tvm_ext.compile(MODEL, TARGET, SHAPES)
    # Any layer, fused or not, can be looked at and given another schedule.
    shuffle = model.layers[-1]
    print(shuffle.tensors, shuffle.prim_func.script(), sep="\n")
    with tvm_ext.replace_schedule(shuffle, by_rows):
        model = tvm_ext.compile(MODEL, TARGET, SHAPES)
    print(model.explain())

    x = np.random.default_rng(0).random(SHAPES["x"], "float32")
    (expected,) = tvm_ext.compile(MODEL, "host", SHAPES).run(x)
    with boards.emulate("my-cpu", cpu="cortex-a55") as board, board.connect() as session:
        (out,) = session.load(model).run(x)
    print("the board agrees:", np.abs(out - expected).max() <= 5e-4 * np.abs(expected).max())


if __name__ == "__main__":
    main()
