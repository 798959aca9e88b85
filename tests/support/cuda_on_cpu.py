"""Runs the kernels of native/src/cuda on the CPU, through a stand-in for CUDA."""

import ctypes
import subprocess
import tempfile
from pathlib import Path

import tvm
from tvm import tirx
from tvm_ffi import structural_map

from support import open_trials
from tvm_ext.kernels.lowering.tir import find, substitute
from tvm_ext.schedules.cuda import launch

_STAND_IN = Path(__file__).with_suffix(".h")
_AXES = ("blockIdx.x", "threadIdx.x", None, "clusterCtaIdx.x")


def _for_the_cpu(func, sources):
    """Each of our launches as a call of C, whose source is noted, and any other as loops."""

    def called(note):
        if note.attr_key != "thread_extent":
            return note
        call = next(filter(launch.is_ours, find(note, tvm.ir.Call)), None)
        if call is None:
            return tirx.For(note.node.var, 0, note.value, tirx.ForKind.SERIAL, note.body)
        if note.node.thread_tag != _AXES[0]:
            return note
        for each in reversed(find(note, tirx.Bind)):
            call = substitute(call, {each.var: each.value})
        sizes = {getattr(it.node, "thread_tag", None): it.value for it in find(note, tirx.AttrStmt)}
        grid = [int(sizes.get(axis, bool(axis))) for axis in _AXES[1:]]
        name, given = str(call.args[0].value), call.args[1 : -2 if grid[1] else -1]
        symbol = "_".join([name, *map(str, grid)])
        kinds = ["int" if tvm.ir.is_prim_expr(each) else "void*" for each in given]
        parameters = ", ".join(f"{kind} p{at}" for at, kind in enumerate(kinds))
        addresses = ", ".join(f"&p{at}" for at in range(len(given)))
        listed = ", ".join(f"*({kind}*)p[{at}]" for at, kind in enumerate(kinds))
        sources[name] = str(call.args[-1].value)
        sources[symbol] = f"""extern "C" int {symbol}(int blocks, {parameters}) {{
            void* all[] = {{{addresses}}};
            int grid[] = {{blocks, {str(grid)[1:-1]}}};
            auto body = [](void** p) {{ {name}({listed}); }};
            return stand_in::launch(body, all, grid), 0; }}"""
        return tirx.Evaluate(tirx.call_extern("int32", symbol, note.value, *given))

    func = func.with_attr("global_symbol", "main")
    return func.with_body(structural_map(func.body, (tirx.AttrStmt, called)))


def runners(lowered):
    """For each, a function of its arguments and its outputs, as arrays that it fills."""
    sources = {}
    funcs = [_for_the_cpu(each, sources) for each in lowered]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernels.cc").write_text("\n".join([launch.headers(), *sources.values()]))
        command = ["g++", "-std=c++17", "-O0", "-shared", "-fPIC", "-w", "-include", _STAND_IN]
        # A vector that is not aligned would fault on a GPU.
        command += ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
        subprocess.run([*command, "kernels.cc", "-o", "kernels.so"], cwd=folder, check=True)
        ctypes.CDLL(f"{folder}/kernels.so", ctypes.RTLD_GLOBAL)

    def runner(func):
        return open_trials.runner(tirx.build(func, "llvm")["main"], tvm.cpu())

    return list(map(runner, funcs))
