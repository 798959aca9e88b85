"""A user's templates: their knobs, their tuning, and their faults."""

import math
import os

import numpy as np
import pytest
import tvm
from support import kernels, relative_error, sweep, tuning
from tvm import s_tir, te, tirx

import tvm_ext
from tvm_ext import autotvm
from tvm_ext.autotvm.record import ErrorNo, load_from_file
from tvm_ext.hardware.cpus import PRESETS
from tvm_ext.kernels.config import Config
from tvm_ext.workloads import reference


def define_matmul():
    @autotvm.template("test/matmul")
    def matmul(size):
        a, b = (te.placeholder((size, size), name=name) for name in "ab")
        k = te.reduce_axis((0, size), "k")
        c = te.compute((size, size), lambda i, j: te.sum(a[i, k] * b[k, j], k), name="c")
        sch, cfg = s_tir.Schedule(te.create_prim_func([a, b, c])), autotvm.get_config()
        row, col, depth = sch.get_loops("c")
        cfg.define_split("col", sch.get(col), num_outputs=2)
        outer, inner = cfg["col"].apply(sch, col)
        cfg.define_reorder("order", [row, outer, depth])
        cfg["order"].apply(sch, [row, outer, depth])
        cfg.define_annotate("inner", [inner], "try_unroll").apply(sch, [inner])
        cfg.add_flop(2 * size**3)
        return sch, [a, b, c]

    return matmul


def test_the_candidates_of_each_kind_of_knob():
    cfg = Config(PRESETS["cortex-a72"], {"tail": [2, 8]})
    assert cfg.define_split("two", 12).size == (3, 4)
    three = cfg.define_split("three", 12, num_outputs=3, filter=lambda way: way.size[-1] > 1)
    assert {math.prod(way) for way in three.candidates} == {12}
    assert len(set(three.candidates)) == 12
    assert cfg.define_split("tail", 12, "power2").val == (2, 8)
    assert cfg.define_split("listed", 12, candidate=[[-1, 5]]).val == (3, 5)
    assert len(cfg.define_reorder("order", "abc").candidates) == 6
    assert len(cfg.define_annotate("marks", "ab", "try_unroll_vec").candidates) == 8
    for bad in (
        lambda: cfg.define_split("bad", 0),
        lambda: cfg.define_split("bad", 8, "halves"),
        lambda: cfg.define_split("bad", 8, filter=lambda way: False),
        lambda: cfg.define_reorder("bad", "ab", candidate=["aa"]),
        lambda: cfg.define_annotate("bad", "a", "try_hard"),
        autotvm.get_config,
    ):
        with pytest.raises(tvm_ext.Error):
            bad()


@pytest.mark.parametrize("kind", [autotvm.XGBTuner, autotvm.RandomTuner, autotvm.GridSearchTuner])
def test_a_template_is_tuned_resumed_and_applied(kind, log, capsys):
    matmul, callback = define_matmul(), autotvm.callback
    task = autotvm.task.create("test/matmul", (16,))
    assert (len(task.config_space), task.flop) == (5 * 6 * 2, 2 * 16**3)
    total = 11 if kind is autotvm.XGBTuner else 4
    for trials in (2, total):
        tuner = kind(task)
        callbacks = [callback.log_to_file(log), callback.progress_bar(trials)]
        tuner.tune(trials, tuning.quick(), callbacks=callbacks)
    assert f"{total}/{total}" in capsys.readouterr().err
    searched = [each for each in load_from_file(log) if not each.rematch]
    assert len({each.position for each in searched}) == len(searched) == total
    assert searched[0].is_default
    assert not any(each.error_no for each in searched)

    with autotvm.apply_history_best(log):
        sch, _ = matmul(16)
    tvm.ir.assert_structural_equal(sch.mod["main"], task.instantiate(tuner.best_config).func)
    a, b, c = (tvm.runtime.tensor(np.full((16, 16), fill, "float32")) for fill in (1, 2, 0))
    tvm.compile(sch.mod, tvm_ext.target("host"))(a, b, c)
    assert (c.numpy() == 32).all()


def test_each_fault_costs_one_trial_and_none_wins():
    @autotvm.template("test/faults")
    def faults(size):
        cfg = autotvm.get_config()
        ways = ["right", "wrong", "crash", "raise", "refuse", "too wide", "stray"]
        how = cfg.define_knob("how", ways)
        tuning.misbehave(how)
        if how == "refuse":
            cfg.raise_error("ruled out")
        if how == "stray":
            x = te.placeholder((size,), name="x")
            y = te.compute((size,), lambda i: x[i.astype("int64") << 40], name="y")
            return s_tir.Schedule(te.create_prim_func([x, y])), [x, y]
        sch, tensors = tuning.doubling(size, 2.001 if how == "wrong" else 2)
        if how == "too wide":
            sch.vectorize(*sch.get_loops("y"))
        return sch, tensors

    tuner = autotvm.GridSearchTuner(autotvm.task.create("test/faults", [4096]))
    tuner.tune(100, tuning.quick())
    assert {each.knobs["how"]: each.error_no for each in tuner.records} == {
        "right": ErrorNo.NO_ERROR,
        "wrong": ErrorNo.WRONG_ANSWER,
        "crash": ErrorNo.COMPILE_HOST,
        "raise": ErrorNo.COMPILE_HOST,
        "refuse": ErrorNo.INSTANTIATION_ERROR,
        "too wide": ErrorNo.INSTANTIATION_ERROR,
        "stray": ErrorNo.RUNTIME_DEVICE,
    }
    assert (tuner.trials, tuner.best_config) == (5, {"how": "right"})


def test_a_build_or_a_run_that_takes_too_long_is_ended():
    tuners_process = os.getpid()

    @autotvm.template("test/slow", reference=lambda x: x)
    def slow(how):
        if os.getpid() != tuners_process:
            tuning.misbehave(how)
        x = te.placeholder((8,), name="x")
        y = te.compute((8,), lambda i: x[i + tirx.call_extern("int32", "sleep", 9)], name="y")
        return s_tir.Schedule(te.create_prim_func([x, y])), [x, y]

    hanging = autotvm.measure_option(autotvm.LocalBuilder(timeout=0.3))
    for how, option in (("hang", hanging), ("run", tuning.quick(timeout=0.3))):
        with pytest.raises(tvm_ext.Error, match=r"Every trial failed.*more than 0.3 s"):
            autotvm.RandomTuner(autotvm.task.create("test/slow", [how])).tune(3, option)


def test_equal_kernels_are_timed_once_and_the_search_stops_early():
    @autotvm.template("test/idle")
    def idle():
        autotvm.get_config().define_knob("unused", range(10**4))
        return tuning.doubling(8)

    tuner = autotvm.RandomTuner(autotvm.task.create("test/idle", ()))
    tuner.tune(1000, tuning.quick(), early_stopping=3)
    assert 3 < tuner.trials < 1000
    assert len({tuple(each.costs) for each in tuner.records if not each.rematch}) == 1


def test_the_model_finds_a_minimum_that_chance_does_not_and_carries_it_over():
    @autotvm.template("test/bowl")
    def bowl(size):
        for name in "abc":
            autotvm.get_config().define_knob(name, range(12))
        return tuning.doubling(size)

    def search(tuner, trials):
        key, space = tuner.task.key("{}"), tuner.task.config_space
        while tuner.trials < trials:
            for _, knobs in tuner.next_batch(4):
                index = space.find(knobs) if knobs else space.default
                cost = 1 + sum((value - 7) ** 2 for value in space.get(index).values()) / 50
                fields = (key, "", index, space.entity(index), [cost], 0, 0, 0, not knobs)
                tuner.update([autotvm.record.Record(*fields)])
        return tuner.fastest

    first, second = (autotvm.task.create("test/bowl", [size]) for size in (8, 16))
    taught = autotvm.XGBTuner(first)
    assert search(taught, 60) <= 1.02 < search(autotvm.RandomTuner(first), 60)
    assert search(autotvm.XGBTuner(second, share=taught), 5) <= 1.1


def test_the_tuners_reference_agrees_with_the_tests_own():
    for workload in (sweep.draw(kind, 4, seed) for kind in sweep.CPU_KINDS for seed in range(3)):
        arrays = reference.inputs(workload)
        expected = kernels.reference(workload, arrays)
        assert relative_error(reference.results(workload, arrays)[0], expected) < 1e-12, workload
