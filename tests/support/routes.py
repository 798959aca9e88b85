"""Builds kernels together with the library routes that they call."""

import tempfile
from pathlib import Path

import tvm
import tvm_ffi

from support import sweep
from support.graphs import const, conv, emit, module
from tvm_ext import targets
from tvm_ext.codegen import shared_library
from tvm_ext.passes import routes

op, nn = tvm.relax.op, tvm.relax.op.nn


def link(cases, path, libraries_of=None):
    """Write one shared library of the cases and the target's routes. Returns the cases' names."""
    target = cases[0].target
    names = [f"case{number}" for number in range(len(cases))]
    functions = {
        name: case.func.with_attr("global_symbol", name)
        for name, case in zip(names, cases, strict=True)
    }
    with target:
        built = tvm.tirx.build(tvm.IRModule(functions), target)
    for route in routes.modules(libraries_of or target):
        built.import_module(route)
    shared_library.save(built, targets.host_arch(target), path)
    return names


def linked(cases, libraries_of=None):
    """The cases' functions, from a library that is unloaded with the last of them."""
    with tempfile.TemporaryDirectory() as folder:
        names = link(cases, Path(folder, "cases.so"), libraries_of)
        loaded = tvm_ffi.load_module(f"{folder}/cases.so", keep_module_alive=False)
    return [loaded[name] for name in names]


def check_all(cases, device=None, libraries_of=None):
    """Each runs twice, since the first call also makes the library's plan."""
    assert cases
    for case, function in zip(cases, linked(cases, libraries_of), strict=True):
        for _ in range(2):
            case.check(case.run(function, device))


def library_variants(target, seed, lanes=4, kinds=sweep.KINDS):
    """The sweep's workloads, each with the libraries' implementations and their input layouts."""
    for kind in kinds:
        workload = sweep.draw(kind, lanes, seed)
        for implementation, arrives in sweep.variants(workload, target):
            if implementation.library:
                yield implementation, workload, arrives


def network():
    """Every op that has a route, and some that have none."""

    def body(x):
        stem = emit(nn.relu(conv(x, 3, 32, strides=2, padding=(0, 0, 1, 1)) + const(32, 1, 1)))
        inner = emit(op.clip(conv(stem, 32, 32, groups=32) + const(32, 1, 1, seed=1), 0, 6))
        block = emit(nn.relu(conv(inner, 32, 32, seed=2) + const(32, 1, 1, seed=2) + stem))
        twin = emit(nn.relu(conv(block, 32, 32, seed=3) + const(32, 1, 1, seed=3) + block))
        pooled = emit(nn.relu(nn.max_pool2d(conv(twin, 32, 10, 1), 2, strides=2)))
        large = emit(op.image.resize2d(pooled, (8, 12), method="linear"))
        scores = op.matmul(op.reshape(large, (1, 960)), const(960, 7, scale=0.05)) + const(7)
        return tvm.relax.Tuple([emit(nn.softmax(large, 1)), emit(nn.log_softmax(scores))])

    return module(body, x=(1, 3, 16, 24))
