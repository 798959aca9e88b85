"""Reads and writes a model's inputs and outputs as NumPy files."""

import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tvm_ext.runtime.signature import Signature
from tvm_ext.support import files
from tvm_ext.support.errors import Error, gist

_MAGIC = (b"\x93NUMPY", b"PK")


def read_inputs(path: Path, signature: Signature) -> list[np.ndarray]:
    """The inputs in an .npy file, or in an .npz file by name or, if it names none, by position."""
    try:
        with path.open("rb") as file:
            if not file.read(6).startswith(_MAGIC):
                raise Error(f"{path} is not a NumPy file.", "Write it with numpy.savez or save.")
            file.seek(0)
            stored = np.load(file, allow_pickle=False)
            named = {"arr_0": stored} if isinstance(stored, np.ndarray) else dict(stored)
    except OSError as error:
        raise Error(f"Cannot read {path}: {error.strerror or error}.") from None
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise Error(f"Cannot read {path}: {gist(error)}", "Save plain arrays in it.") from None
    unnamed = [f"arr_{index}" for index in range(len(named))]
    if set(named) == set(unnamed) and not set(named) & {port.name for port in signature.inputs}:
        return signature.bind([named[name] for name in unnamed], {})
    return signature.bind((), named)


def random_inputs(signature: Signature) -> list[np.ndarray]:
    """Seeded inputs: floats from 0 to 1, and small whole numbers."""
    rng, arrays = np.random.default_rng(0), []
    for port in signature.inputs:
        if port.shape is None or not all(isinstance(size, int) for size in port.shape):
            raise Error(f"The shape of {port.name!r} is not fixed.", "Give --inputs.")
        top = {"float": 1, "uint8": 256, "int8": 128}.get(port.dtype.replace("float32", "float"), 2)
        arrays.append((rng.random(tuple(map(int, port.shape))) * top).astype(port.dtype))
    return arrays


def check_outputs_path(path: Path, signature: Signature | None = None) -> None:
    """Fail before long work if the outputs could not be written to `path`."""
    files.check_writable(path)
    if signature and path.suffix.lower() == ".npy" and len(signature.outputs) != 1:
        raise Error(f"{path} can hold only one of the model's outputs.", "Name an .npz file.")


def write_outputs(path: Path, signature: Signature, outputs: Sequence[np.ndarray]) -> None:
    """One output as .npy, or all of them by name as .npz."""
    check_outputs_path(path, signature)
    with files.atomic_path(path) as staged, staged.open("wb") as file:
        if path.suffix.lower() == ".npy":
            np.save(file, outputs[0])
            return
        # `np.savez` takes names as keywords, so an output called "file" would break it.
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in zip(_distinct(signature), outputs, strict=True):
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array)


def _distinct(signature: Signature) -> list[str]:
    names = [port.name for port in signature.outputs]
    return [name if name not in names[:at] else f"{name}_{at}" for at, name in enumerate(names)]
