"""Puts our passes in the place of TVM's default pipelines for CPUs and GPUs."""

from collections.abc import Callable

import tvm
import tvm_ffi
from tvm import relax
from tvm.ir.transform import Pass, PassContext
from tvm.target import Target

from tvm_ext import targets
from tvm_ext._tvm import patching
from tvm_ext.codegen.scheduled import optimize
from tvm_ext.hooks import cuda_vectors, opencl
from tvm_ext.kernels.layer import Layer
from tvm_ext.native import opencl as opencl_runtime
from tvm_ext.passes import shape_rules, vm
from tvm_ext.support.errors import Error
from tvm_ext.support.relax_utils import bindings, is_static, tensor_types
from tvm_ext.targets import gpu_targets


def install() -> None:
    """Cover `tvm.compile`, `relax.build`, `get_pipeline` and `get_default_pipeline`."""
    table = relax.pipeline.PIPELINE_MAP
    for name in ("default", "default_build"):
        table[name] = patching.switched(table[name], _pipeline)
    for name in ("cpu_generic", "gpu_generic", "adreno", "cuda", "rocm"):
        patching.wrap(getattr(relax.backend, name), "get_default_pipeline", _pipeline)
    opencl.install()
    cuda_vectors.install()
    # Without this, an `Error` within a pass would come out of TVM as a `RuntimeError`.
    tvm_ffi.register_error("tvm_ext.Error", Error)


def _is_plain(mod: tvm.IRModule) -> bool:
    """On CUDA and ROCm, TVM's own schedules are the better ones for bfloat16 and unknown shapes."""
    types = [each.var.ty for func in mod.functions.values() for each in bindings(func)]
    dtypes = {str(tensor.dtype) for ty in types for tensor in tensor_types(ty)}
    return all(map(is_static, types)) and "bfloat16" not in dtypes


def _pipeline(stock: Callable[..., Pass], target: Target | None = None) -> Pass:
    def transform(mod: tvm.IRModule, _context: PassContext) -> tvm.IRModule:
        chosen = target or Target.current(allow_none=True) or Target("llvm")
        placed = "vdevice" in mod.global_infos
        ours = chosen.kind.name == "llvm" or targets.is_gpu(chosen)
        is_native = chosen.kind.name in gpu_targets.NATIVE_KINDS

        def optimized(opened: tvm.IRModule) -> tuple[tvm.IRModule, list[Layer], Target] | None:
            if is_native and not _is_plain(opened):
                return None
            checked = targets.with_checked_libs(chosen)
            made, layers = optimize(opened, checked)
            return shape_rules.completed(made, checked), layers, checked

        is_ours = patching.enabled() and ours and not placed
        if not is_ours or not (found := shape_rules.opening(mod, chosen, optimized)):
            return (stock() if target is None else stock(target))(mod)
        mod, layers, chosen = found
        if is_native and any(x.device == "host" for x in layers):
            opencl_runtime.load()  # It also has the copies to and from the host.
        with chosen:
            return vm.finish(mod, chosen)

    return tvm.transform.module_pass(transform, opt_level=0, name="tvm_ext")
