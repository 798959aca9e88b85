"""Override an operator from your own module, and pin an implementation for one layer.

    python tutorials/override_an_operator.py
    tvm-ext explain resnet18 --plugin tutorials/override_an_operator.py

Importing this file registers its strategy; nothing else is needed.
"""

import numpy as np
from tvm import te

import tvm_ext


# The compute says what the result is. By default it gets NCHW data and OIHW weights. The passes
# convert layouts around it and apply the bias and the activation after it.
def compute(cfg, conv, data, weight):
    channel = te.reduce_axis((0, conv.in_channels), "channel")
    step_y, step_x = conv.strides
    return te.compute(
        conv.out_shape,
        lambda n, k, y, x: te.sum(
            data[n, channel, y * step_y, x * step_x] * weight[k, channel, 0, 0], channel
        ),
        name="conv",
    )


# The schedule says in which order to work it out. `cfg.hardware` describes the CPU.
def schedule(cfg, conv, sch):
    image, out_channel, _row, col, channel = sch.get_loops("conv")
    col_outer, lane = sch.split(col, [None, min(cfg.hardware.lanes, conv.out_shape[3])])
    sch.reorder(channel, col_outer, lane)
    sch.parallel(sch.fuse(image, out_channel))
    sch.vectorize(lane)
    sch.decompose_reduction("conv", channel)


# The strategy says when it applies. Built-in plevels stay below 20, so this one wins.
@tvm_ext.register_strategy("conv2d", "cpu")
def my_conv2d(conv, target):
    if conv.kernel != (1, 1) or conv.groups > 1 or conv.transposed or any(conv.padding):
        return None
    strategy = tvm_ext.OpStrategy()
    strategy.add_implementation(compute, schedule, name="conv2d.mine", plevel=20)
    return strategy


def main():
    shapes = {"x": (1, 3, 32, 32)}
    x = np.random.default_rng(0).random(shapes["x"], "float32")

    model = tvm_ext.compile("resnet18", shapes=shapes)
    mine = [layer for layer in model.layers if layer.implementation == "conv2d.mine"]
    print("overridden:", [layer.name for layer in mine])

    # A pin beats every plevel. This one gives the first of those layers back.
    with tvm_ext.pin(mine[0], "conv2d.direct"):
        pinned = tvm_ext.compile("resnet18", shapes=shapes)
    print(pinned.explain())
    print("both agree:", np.allclose(model.run(x)[0], pinned.run(x)[0], atol=1e-3))


if __name__ == "__main__":
    main()
