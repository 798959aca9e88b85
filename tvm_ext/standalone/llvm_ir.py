"""Frees a kernel's LLVM IR of what TVM's code generator adds to it, for which it has no option."""

import re

from tvm_ext.standalone.lowering import SHARE, TEAM

_LAUNCHER = "@__TVMBackendParallelLaunch"
#: A pattern and what replaces it.
_EDITS = (
    # TVM's runtime fills these variables as it loads a library.
    (r"^@(__TVM\w+|__tvm_ffi\w+|llvm\.global_ctors) = .*\n", ""),
    # The team begins with its launcher, which takes the team in place of a count of shares.
    (rf"(= load ptr, ptr ){_LAUNCHER}\b", rf"\1%{TEAM}"),
    (r"(\(ptr [\w ]*@__tvm_parallel_lambda[.\d]*, ptr [^,]+), i32 0\)", rf"\1, ptr %{TEAM})"),
    (rf"= (?:tail )?call i32 @{SHARE}\(\)[^,\n]*", "= add i32 %task_id, 0"),
    (rf"^declare .*@{SHARE}\(.*\n", ""),
    (r"^define dllexport ", "define hidden "),
    # The conversions of float16, of which every kernel has its own copy.
    (r"^define weak dso_local ", "define internal "),
    (r' section "\.text\.tvm\.fp16\.conv"', ""),
    # Without this flag's name, LLVM drops the debugging information.
    (r'"Debug Info Version"', '"unused"'),
    # Nothing unwinds through a kernel, so it needs no personality routine from C++'s runtime.
    (r"^(define .*\)(?: local_unnamed_addr)?)", r'\1 nounwind "warn-stack-size"="0"'),
)
_HALF_CONVERSIONS = re.compile(r"^define internal .*@__\w+[hs]f2\(.*?^}\n", re.M | re.S)


def freestanding(text: str) -> str:
    """`text` without variables. LLVM will tell the size of each function's frame."""
    for pattern, replacement in _EDITS:
        text = re.sub(pattern, replacement, text, flags=re.M)
    bare = _HALF_CONVERSIONS.sub("", text)
    return text if re.search(r"^  .*\bhalf\b", bare, re.M) else bare


def calls_runtime(text: str) -> bool:
    """Whether a kernel, once it is `freestanding`, still names something of TVM's."""
    return bool(re.search(r"@(__)?TVM|@__tvm_ffi", text))


def stack_bytes(warnings: str) -> int:
    """The deepest that a kernel's calls go, from what LLVM printed while it compiled them."""
    frames = re.findall(
        r"stack frame size \((\d+)\) exceeds limit \(0\) in function '(.*)'", warnings
    )
    shares = [int(size) for size, name in frames if "parallel_lambda" in name]
    return sum(int(size) for size, _ in frames) - sum(shares) + max(shares, default=0)
