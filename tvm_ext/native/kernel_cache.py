"""Compiled kernels, kept between runs in the user's cache folder.

An entry is one file: a checksum, then the object code. Whatever goes wrong with it costs only a
recompile, so processes share the folder without locks.
"""

import contextlib
import hashlib
import os
import secrets
from pathlib import Path

from tvm_ext.native.cache import cache_root
from tvm_ext.support.errors import Error

SETTING = "TVM_EXT_KERNEL_CACHE_MB"
_DEFAULT_MB = 512
_CHECKSUM_BYTES = 32


def folder() -> Path:
    return cache_root() / "kernels-1"


def limit() -> int:
    """The most bytes to keep. 0 switches the cache off."""
    text = os.environ.get(SETTING, "").strip() or str(_DEFAULT_MB)
    if not text.isdecimal() or len(text) > 12:
        raise Error(f"{SETTING} is {text[:20]!r}.", "Give a whole number of megabytes, or 0.")
    return int(text) * 10**6


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def get(key: str) -> bytes | None:
    if not limit():
        return None
    try:
        content = (folder() / key).read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(folder() / key)  # The entries that were used longest ago go first.
    checksum, code = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
    return code if checksum == _checksum(key, code) else None


def put(key: str, code: bytes) -> None:
    if not limit():
        return
    staged = folder() / f"{key}.{secrets.token_hex(4)}"
    with contextlib.suppress(OSError):
        folder().mkdir(parents=True, exist_ok=True)
        try:
            staged.write_bytes(_checksum(key, code) + code)
            staged.replace(folder() / key)
        finally:
            staged.unlink(missing_ok=True)
        _count(len(code) + _CHECKSUM_BYTES)


def _tally() -> Path:
    """Its length is about the entries' kilobytes, which spares listing them on every compile."""
    return folder().with_suffix(".tally")


def _count(size: int) -> None:
    with _tally().open("ab") as tally:
        tally.write(bytes(-(-size // 1000)))
    if _tally().stat().st_size * 1000 > limit():
        trim(limit() * 9 // 10)


def entries() -> dict[Path, int]:
    """Each entry's size, the most recently used first."""
    found = []
    with contextlib.suppress(OSError):
        for path in folder().iterdir():
            with contextlib.suppress(FileNotFoundError):  # Another process is trimming too.
                found.append((path.stat(), path))
    return {path: stat.st_size for stat, path in sorted(found, key=lambda it: -it[0].st_mtime_ns)}


def trim(room: int) -> None:
    """Delete the entries that do not fit in `room` bytes."""
    kept = 0
    for path, size in entries().items():
        room -= size
        if room >= 0:
            kept += size
            continue
        with contextlib.suppress(OSError):
            path.unlink()
    with contextlib.suppress(OSError):
        _tally().write_bytes(bytes(-(-kept // 1000)))
