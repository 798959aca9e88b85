"""Atomic writing of the files that users ask for."""

import contextlib
import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tvm_ext.support.errors import Error

PathLike = str | os.PathLike[str]


def check_writable(path: PathLike) -> None:
    """Fail now, before long work, if `path` cannot be written."""
    with _staging_folder(Path(path)):
        pass


@contextlib.contextmanager
def atomic_path(path: PathLike) -> Iterator[Path]:
    """A path to write to, which replaces `path` only if the block finishes."""
    with _staging_folder(Path(path)) as folder:
        final = Path(path).resolve()
        staged = folder / f"new{final.suffix}"
        yield staged
        with staged.open("rb") as written:
            os.fsync(written.fileno())
        if final.exists():
            shutil.copymode(final, staged)
        staged.replace(final)


@contextlib.contextmanager
def telling_of_no_room() -> Iterator[None]:
    """Around a linker or LLVM, which tell of a full disk only in text: make that an `OSError`."""
    try:
        yield
    except Exception as error:
        for number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            if os.strerror(number) in str(error):
                raise OSError(number, os.strerror(number)) from error
        raise


@contextlib.contextmanager
def _staging_folder(path: Path) -> Iterator[Path]:
    remedy = "Choose a file name in a folder that exists and that you may write to."
    try:
        if path.exists() and not path.is_file():
            kind = "a folder" if path.is_dir() else "not a regular file"
            raise Error(f"Cannot write {path}: it is {kind}.", remedy)
        if path.exists() and not os.access(path, os.W_OK):
            raise Error(f"Cannot write {path}: it is read-only.", remedy)
        # A rename is atomic only within one file system, so stage beside the destination.
        with tempfile.TemporaryDirectory(prefix=".tvm_ext-", dir=path.resolve().parent) as folder:
            yield Path(folder)
    except OSError as error:
        raise Error(f"Cannot write {path}: {error.strerror or error}.", remedy) from error
