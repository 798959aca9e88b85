"""A 3x3 blur scheduled by hand, for people who come from Halide.

    python tutorials/blur_for_halide_users.py

=================================  ====================================================
Halide                             TVM
=================================  ====================================================
Func, Var, RDom                    te.compute, its arguments, te.reduce_axis
f(x, y), with x innermost          f[y, x], with the last index innermost
a Func is inlined by default       a stage is at the root by default; sch.compute_inline
f.split(x, xo, xi, 8)              xo, xi = sch.split(x, [None, 8])
f.reorder(xi, y, xo)               sch.reorder(xo, y, xi): outermost first
f.vectorize, unroll, parallel      sch.vectorize, sch.unroll, sch.parallel
g.compute_at(f, y)                 sch.compute_at("g", y)
store_at                           storage shrinks to the loop that the stage is in
TailStrategy                       a split that does not divide guards with an `if`
print_loop_nest                    sch.mod.show()
=================================  ====================================================
"""

import numpy as np
import tvm
from tvm import s_tir, te

import tvm_ext

HEIGHT, WIDTH = 1024, 2048

# The algorithm: across, then down. The input has a border of one pixel.
image = te.placeholder((HEIGHT + 2, WIDTH + 2), name="image")
across = te.compute(
    (HEIGHT + 2, WIDTH),
    lambda y, x: (image[y, x] + image[y, x + 1] + image[y, x + 2]) * (1 / 3),
    name="across",
)
down = te.compute(
    (HEIGHT, WIDTH),
    lambda y, x: (across[y, x] + across[y + 1, x] + across[y + 2, x]) * (1 / 3),
    name="down",
)


def breadth_first(sch):
    """All of one stage, then all of the other: no work is repeated, but nothing stays in cache."""


def inlined(sch):
    """No buffer at all, but each row of the first stage is computed three times."""
    sch.compute_inline("across")


def in_strips(sch):
    """Strips across the cores. A strip repeats two rows, and its buffer stays in cache."""
    y, x = sch.get_loops("down")
    strip, y = sch.split(y, [None, 8])
    sch.parallel(strip)
    sch.compute_at("across", strip)
    for stage in ("across", "down"):
        x = sch.get_loops(stage)[-1]
        sch.vectorize(sch.split(x, [None, 16])[1])


def main():
    pixels = np.random.default_rng(0).random((HEIGHT + 2, WIDTH + 2), "float32")
    expected = np.lib.stride_tricks.sliding_window_view(pixels, (3, 3)).mean((2, 3))
    for schedule in (breadth_first, inlined, in_strips):
        sch = s_tir.Schedule(te.create_prim_func([image, down]))
        schedule(sch)
        # For a board, name it instead: tvm_ext.target("raspberry-pi-4").
        library = tvm.compile(sch.mod, tvm_ext.target("host")).jit()
        tensors = tvm.runtime.tensor(pixels), tvm.runtime.empty((HEIGHT, WIDTH), "float32")
        seconds = library.time_evaluator("main", tvm.cpu(), number=3, repeat=5)(*tensors).median
        agrees = np.allclose(tensors[1].numpy(), expected, atol=1e-6)
        print(f"{schedule.__name__:<14} {seconds * 1e3:6.2f} ms  agrees: {agrees}")
    print(sch.mod.script())


if __name__ == "__main__":
    main()
