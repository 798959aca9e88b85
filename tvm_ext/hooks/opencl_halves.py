"""Float16 tensors on an OpenCL device that may lack cl_khr_fp16.

TVM's code asks for that extension wherever it meets a half. If halves are only moved, widened and
narrowed, they can be plain 16-bit words, and the core language's `vload_half` converts them.
"""

import re

import numpy as np
import tvm
from tvm import tirx
from tvm_ffi import structural_map

from tvm_ext.kernels.half_storage import computes_in_halves

_LANES = ("", "2", "4", "8", "16")
_ASKING = re.compile(r"#ifdef cl_khr_fp16\n.*?#endif\n", re.DOTALL)
_DEFINITIONS = "".join(
    f"float{n} tvm_ext_widen{n}(ushort{n} x) {{ return vload_half{n}(0, (const half*)&x); }}\n"
    f"ushort{n} tvm_ext_narrow{n}(float{n} x) {{ ushort{n} y; vstore_half{n}(x, 0, (half*)&y); "
    "return y; }\n"
    for n in _LANES
) + "".join(f"#define half{n} ushort{n}\n" for n in _LANES)


def _split(expr: tirx.Expr) -> tuple[str, str]:
    element, _, lanes = str(getattr(expr.ty, "dtype", "")).partition("x")
    return element, lanes


def as_words(kernels: tvm.IRModule) -> tvm.IRModule | None:
    """The kernels for `source_with_words`, unless they compute in float16."""
    if any(computes_in_halves(func) for func in kernels.functions.values()):
        return None

    def convert(cast: tirx.Cast) -> tirx.Expr:
        (source, lanes), dest = _split(cast.value), _split(cast)[0]
        wide = "float32" + (lanes and f"x{lanes}")
        if source == "float16":
            widened = tirx.call_pure_extern(wide, f"tvm_ext_widen{lanes}", cast.value)
            return widened.astype(cast.ty.dtype)
        if dest != "float16":
            return cast
        return tirx.call_pure_extern(
            cast.ty.dtype, f"tvm_ext_narrow{lanes}", cast.value.astype(wide)
        )

    def spell(number: tirx.FloatImm) -> tirx.Expr:
        if _split(number)[0] != "float16":
            return number
        bits = int(np.float16(number.value).view("uint16"))
        return tirx.call_pure_extern("float16", "(ushort)", bits)

    changes = [(tirx.Cast, convert), (tirx.FloatImm, spell)]
    functions = {
        var: func.with_body(structural_map(func.body, changes))
        for var, func in kernels.functions.items()
    }
    return tvm.IRModule(functions, attrs=kernels.attrs)


def source_with_words(source: str) -> str:
    """Each kernel has a source of its own, and the runtime joins them."""
    return _ASKING.sub(lambda _: f"#ifndef half2\n{_DEFINITIONS}#endif\n", source, count=1)
