"""Finishes a module's CUDA kernels: their headers, and starting each before the last has ended.

From compute capability 9.0 a kernel may be launched early, which hides most of a launch, if it
waits before it touches any tensor but its constants.
"""

import tvm
from tvm import tirx
from tvm.backend.cuda.op import cuda_func_call
from tvm.target import Target
from tvm_ffi import structural_map

from tvm_ext import targets
from tvm_ext.kernels.lowering.tir import find
from tvm_ext.schedules.cuda import launch
from tvm_ext.targets.options import Options

_PARAMETERS = "tirx.kernel_launch_params"
_EARLY = "tirx.use_programtic_dependent_launch"


def finished(kernels: tvm.IRModule, target: Target) -> tvm.IRModule:
    """Those of native/src/cuda wait by themselves. Under a target of ours, others learn to."""
    overlaps, functions = targets.gpu(target).capability >= 90, dict(kernels.functions.items())
    for var, kernel in functions.items():
        waits = any(map(launch.is_ours, find(kernel.body, tvm.ir.Call)))
        if overlaps and _PARAMETERS in kernel.attrs and (waits or Options.of(target).gpu):
            functions[var] = _started_early(kernel, waits)
    return tvm.IRModule(_with_headers(functions), attrs=kernels.attrs)


def _started_early(kernel: tirx.PrimFunc, waits: bool) -> tirx.PrimFunc:
    if not waits:
        kernel = kernel.with_body(tirx.SeqStmt([tirx.Evaluate(launch.waiting()), kernel.body]))
    # Loads through a restricted pointer count as constant, and would move above the wait.
    kernel = kernel.without_attr("tirx.noalias")
    return kernel.with_attr(_PARAMETERS, list(dict.fromkeys([_EARLY, *kernel.attrs[_PARAMETERS]])))


def _with_headers(
    functions: dict[tvm.ir.GlobalVar, tirx.PrimFunc],
) -> dict[tvm.ir.GlobalVar, tirx.PrimFunc]:
    """TVM writes the called functions' sources in any order, so one is given them all."""
    calls = (each for func in functions.values() for each in find(func.body, tvm.ir.Call))
    sources = {
        str(it.args[0].value): str(it.args[-1].value) for it in filter(launch.is_ours, calls)
    }
    if not sources:
        return functions
    names = sorted(sources)
    whole = {names[0]: "\n".join([launch.headers(), *map(sources.__getitem__, names)])}

    def moved(call: tvm.ir.Call) -> tirx.Expr:
        if not launch.is_ours(call):
            return call
        name = str(call.args[0].value)
        return cuda_func_call(name, *call.args[1:-1], source_code=whole.get(name, ""))

    return {
        var: func.with_body(structural_map(func.body, (tvm.ir.Call, moved)))
        for var, func in functions.items()
    }
