"""Folders that are made once, on first use, and shared by all processes."""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

from tvm_ext.support.errors import Error

_LAYOUT = "v1"
_LOCK_SECONDS = 900


def cache_root() -> Path:
    """`TVM_EXT_CACHE`, or the platform's cache folder for this user."""
    if named := os.environ.get("TVM_EXT_CACHE"):
        return Path(named).resolve()
    import platformdirs

    return Path(platformdirs.user_cache_dir("tvm_ext")).resolve()


def cached(name: str, inputs: Iterable[str | bytes], fill: Callable[[Path], None]) -> Path:
    """The folder that `fill` makes from `inputs`, which must cover all that it depends on.

    A folder appears whole or not at all, and concurrent callers wait for the one that fills it.
    """
    import filelock

    digest = hashlib.sha256()
    for item in inputs:
        digest.update(hashlib.sha256(item.encode() if isinstance(item, str) else item).digest())
    folder = cache_root() / _LAYOUT / f"{name}-{digest.hexdigest()[:16]}"
    if folder.is_dir():
        return folder
    staging = folder.with_name(f"{folder.name}.partial")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(f"{folder}.lock", timeout=_LOCK_SECONDS):
            if folder.is_dir():
                return folder
            shutil.rmtree(staging, ignore_errors=True)  # Left by a process that was killed.
            staging.mkdir()
            try:
                fill(staging)
                staging.rename(folder)
            finally:
                shutil.rmtree(staging, ignore_errors=True)
    except filelock.Timeout as error:
        raise Error(
            f"Another process has been building {folder} for {_LOCK_SECONDS} s.",
            "Stop that process and try again.",
        ) from error
    except OSError as error:
        raise Error(
            f"Cannot build in {folder.parent}: {error.strerror or error}.",
            "Set TVM_EXT_CACHE to a folder that you may write to and that has room.",
        ) from error
    return folder
