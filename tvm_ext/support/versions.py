"""Refuses a TVM that this package has not been tested with, before any of it is loaded."""

from importlib import metadata

from tvm_ext.support.errors import Error

SUPPORTED = {"apache-tvm": "0.27.0.post1", "apache-tvm-ffi": "0.1.14.post1"}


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
