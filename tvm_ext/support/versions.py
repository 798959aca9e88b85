"""Refuses a TVM that this package has not been tested with, before any of it is loaded."""

import functools
import hashlib
import os
from importlib import metadata
from pathlib import Path

from tvm_ext.support.errors import Error

SUPPORTED = {"apache-tvm": "0.27.0.post1", "apache-tvm-ffi": "0.1.14.post1"}


@functools.cache
def package_stamp() -> str:
    """A text that changes whenever this package's code does."""
    walked = os.walk(Path(__file__).parents[1], followlinks=True)
    paths = sorted(Path(top, name) for top, _, names in walked for name in names)
    code = b"".join(path.read_bytes() for path in paths if path.suffix == ".py")
    return hashlib.sha256(code).hexdigest()


def check() -> None:
    """Raise an `Error` that names the installed version and the command that mends it."""
    pins = " ".join(f"{name}=={version}" for name, version in SUPPORTED.items())
    for name, wanted in SUPPORTED.items():
        try:
            found = metadata.version(name)
        except metadata.PackageNotFoundError:
            found = "none"
        if found.partition("+")[0] != wanted:
            raise Error(
                f"tvm_ext needs {name} {wanted}, but found {found}.", f"Run: pip install {pins}"
            )


check()
