"""Every template and route that fuses all steps is right with those that the sweep never draws."""

from support import opencl, routes, sweep
from support.kernels import Case

import tvm_ext
from tvm_ext import targets
from tvm_ext.workloads.epilogue import ALL_STEPS


def variants(target, kinds=sweep.KINDS):
    """One workload for each implementation."""
    found = {}
    for workload in sweep.with_more_steps(targets.hardware(target).lanes, kinds):
        for each, _ in sweep.variants(workload, target):
            found.setdefault(each.name, (each, workload))
    return found.values()


def of_library(target):
    drawn = sweep.with_more_steps(4, [sweep.general] * 5 + [sweep.dense] * 5)
    return [(it, each) for each in drawn for it, _ in sweep.variants(each, target) if it.library]


def test_no_step_is_left_out():
    drawn = {step.kind for each in (*sweep.EPILOGUES, *sweep.MORE_EPILOGUES) for step in each}
    assert drawn == ALL_STEPS


def test_on_the_cpu():
    target = tvm_ext.target("host")
    for each in variants(target, [*sweep.KINDS, *sweep.CHAINS]):
        case = Case(*each, target)
        case.check(case.run())


def test_on_an_opencl_device():
    target = tvm_ext.target("opencl")
    opencl.check_all([opencl.DeviceCase(*each, target) for each in variants(target)])


def test_after_onednn():
    target = tvm_ext.target("host", libs=["dnnl"])
    routes.check_all([Case(*each, target) for each in of_library(target)])


def test_after_clblast():
    target = tvm_ext.target("opencl", libs=["clblast"])
    cases = [opencl.DeviceCase(*each, target) for each in of_library(target)]
    routes.check_all(cases, tvm_ext.opencl.device())
