"""Builds the thread pool of src/pool.c."""

import functools
import hashlib
import tempfile
from pathlib import Path

from tvm_ext.native import kernel_cache, toolchain
from tvm_ext.native.build import SOURCES
from tvm_ext.support.errors import Error

#: The symbol under which a saved model carries the pool, for a machine that has no compiler.
#: Rename it if a function of pool.h changes.
EMBEDDED = "tvm_ext_pool_1"
#: As in pool.h.
SHARES_PER_THREAD = 4


@functools.cache
def library(arch: str) -> bytes | None:
    """The pool as a shared library, or None without a working C compiler."""
    if not (compiler := toolchain.cc(arch)):
        return None
    command = [compiler, "-O2", "-s", "-fPIC", "-shared", "-pthread"]
    texts = [(SOURCES / name).read_text() for name in ("pool.c", "pool.h")]
    key = f"pool_{hashlib.sha256(repr([arch, command, texts]).encode()).hexdigest()[:32]}"
    if code := kernel_cache.get(key):
        return code
    try:
        with tempfile.TemporaryDirectory(prefix="tvm_ext-") as folder:
            toolchain.run([*command, SOURCES / "pool.c", "-o", path := Path(folder, "pool.so")])
            code = path.read_bytes()
    except (Error, OSError):  # A compiler is often installed without the C library's headers.
        return None
    kernel_cache.put(key, code)
    return code
