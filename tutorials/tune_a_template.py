"""Write a template and tune it: a matrix product, as in AutoTVM's own first example.

python tutorials/tune_a_template.py [SIZE] [TRIALS] [LOG]
"""

import sys

import numpy as np
import tvm
from tvm import s_tir, te

import tvm_ext
from tvm_ext import autotvm


# A template is a function that returns a schedule and its tensors, and leaves some choices open.
# Every candidate must agree with `reference`, so a fast and wrong one cannot win.
@autotvm.template("tutorial/matmul", reference=np.matmul)
def matmul(size):
    a, b = te.placeholder((size, size), name="a"), te.placeholder((size, size), name="b")
    k = te.reduce_axis((0, size), "k")
    c = te.compute((size, size), lambda i, j: te.sum(a[i, k] * b[k, j], k), name="c")
    sch = s_tir.Schedule(te.create_prim_func([a, b, c]))
    row, col, depth = sch.get_loops("c")

    cfg = autotvm.get_config()
    cfg.define_split("rows", size, num_outputs=2, max_factor=8)
    cfg.define_split("cols", size, num_outputs=2, max_factor=64)
    cfg.define_knob("threads", [False, True])
    cfg.add_flop(2 * size**3)

    row_outer, row_inner = cfg["rows"].apply(sch, row)
    col_outer, col_inner = cfg["cols"].apply(sch, col)
    # The hardware description rules out a tile before any time is spent on it.
    cpu = cfg.hardware
    if cfg["rows"].size[-1] * cfg["cols"].size[-1] > cpu.registers * cpu.lanes:
        cfg.raise_error("The tile does not fit the registers.")
    sch.reorder(row_outer, col_outer, depth, row_inner, col_inner)
    sch.unroll(row_inner)
    sch.vectorize(col_inner)
    if cfg["threads"].val:
        sch.parallel(row_outer)
    sch.decompose_reduction("c", depth)
    return sch, [a, b, c]


def main(size=256, trials=24, log="matmul.jsonl"):
    size, trials, target = int(size), int(trials), tvm_ext.target("host")
    task = autotvm.task.create("tutorial/matmul", (size,), target)
    print(f"{len(task.config_space)} configs")

    # The log is also where a second run resumes from.
    tuner = autotvm.XGBTuner(task)
    tuner.tune(
        trials,
        autotvm.measure_option(autotvm.LocalBuilder(), autotvm.LocalRunner()),
        callbacks=[autotvm.callback.log_to_file(log), autotvm.callback.progress_bar(trials)],
    )
    print(f"best: {tuner.best_config}, {tuner.best_flops / 1e9:.1f} GFLOP/s")

    # Called within apply_history_best, the template takes the best record's knobs.
    with autotvm.apply_history_best(log), target:
        sch, _ = matmul(size)
    a, b = np.random.default_rng(0).random((2, size, size), "float32")
    tensors = [tvm.runtime.tensor(each) for each in (a, b, np.zeros_like(a))]
    tvm.compile(sch.mod, target)(*tensors)
    print("agrees:", np.allclose(tensors[2].numpy(), a @ b, rtol=1e-4))


if __name__ == "__main__":
    main(*sys.argv[1:])
