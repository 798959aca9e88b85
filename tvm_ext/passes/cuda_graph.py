"""Has a model's CUDA kernels replayed as one graph, which saves launching each.

A graph holds addresses, so all memory must be planned. Only the kernels that read an input or
write an output, whose addresses change from run to run, are launched apart. For named sizes, see
`kept_memory`.
"""

import tvm
from tvm import relax, s_tir, tirx
from tvm.target import Target

from tvm_ext.support.relax_utils import bindings, is_static

_SETTING = "relax.backend.use_cuda_graph"


def applies(mod: tvm.IRModule, target: Target) -> bool:
    """Whether no shape depends on the data, and we lowered every kernel for the device."""
    if target.kind.name != "cuda":
        return False
    functions = list(mod.functions.values())
    static = all(is_static(each.var.ty) for func in functions for each in bindings(func))
    return static and all(_is_ours(func) for func in functions if isinstance(func, tirx.PrimFunc))


def _is_ours(func: tirx.PrimFunc) -> bool:
    has_root = isinstance(func.body, s_tir.SBlockRealize)
    return has_root and not func.body.block.alloc_buffers and "target" not in func.attrs


def is_on() -> bool:
    """The user's `PassContext` may switch replay off."""
    return bool(tvm.transform.PassContext.current().config.get(_SETTING, True))


@tvm.transform.module_pass(opt_level=0)
def capture(mod: tvm.IRModule, _context: tvm.transform.PassContext) -> tvm.IRModule:
    """TVM's own rewrite, for fixed shapes."""
    with tvm.transform.PassContext(config={_SETTING: is_on()}):
        return relax.transform.RewriteCUDAGraph()(mod)
