"""Mends the vectors in TVM's CUDA code.

TVM loads a vector lane by lane unless it is provably aligned, but stores any as a whole, which
faults on the device. It stores lane by lane if the index is not written as a ramp.
"""

import tvm
import tvm_ffi
from tvm import tirx
from tvm.target import Target

from tvm_ext._tvm import patching
from tvm_ext.hooks import cuda_kernels, vector_selects

_BUILD = "target.build.cuda"
_FLOATS = ("float16", "float32")


def install() -> None:
    """Put the mending before TVM's code generator."""
    stock = tvm_ffi.get_global_func(_BUILD)

    def build(kernels: tvm.IRModule, target: Target) -> tvm_ffi.Module:
        if patching.enabled():
            functions = {var: _with_safe_stores(func) for var, func in kernels.functions.items()}
            kernels = vector_selects.mended(tvm.IRModule(functions, attrs=kernels.attrs))
            kernels = cuda_kernels.finished(kernels, target)
        return stock(kernels, target)

    tvm_ffi.register_global_func(_BUILD, build, override=True)


def _with_safe_stores(func: tirx.PrimFunc) -> tirx.PrimFunc:
    analyzer = tvm.sym.Analyzer()

    def learn(binding: tirx.Bind) -> None:
        if str(getattr(binding.var.ty, "dtype", "")) in ("int32", "int64"):
            analyzer.bind(binding.var, binding.value)

    def mend(store: tirx.BufferStore) -> tirx.BufferStore:
        *outer, index = store.indices
        if not isinstance(index, tirx.Ramp) or str(store.buffer.ty.dtype) not in _FLOATS:
            return store
        known, lanes = analyzer.modular_set(index.base), int(index.lanes)
        if known.coeff % lanes == 0 == known.base % lanes:
            return store
        steps = tirx.Ramp(tirx.const(0, index.base.ty.dtype), index.stride, lanes)
        apart = tirx.Add(tirx.Broadcast(index.base, lanes), steps)
        return tirx.BufferStore(store.buffer, store.value, [*outer, apart])

    tvm_ffi.structural_walk(func.body, [(tirx.Bind, learn)])
    return func.with_body(tvm_ffi.structural_map(func.body, (tirx.BufferStore, mend)))
