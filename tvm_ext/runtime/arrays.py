"""Reads and writes a model's inputs and outputs as NumPy files."""

import zipfile
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import BinaryIO
from urllib.parse import quote

import numpy as np

from tvm_ext.runtime.signature import Signature
from tvm_ext.support import files, text
from tvm_ext.support.errors import Error, gist, notice

_MAGIC = (b"\x93NUMPY", b"PK")
#: Of a name, so that even its escaped form fits a zip file's 65,535 bytes.
_MOST_CHARACTERS = 5000


def read_inputs(path: Path, signature: Signature) -> list[np.ndarray]:
    """The inputs in an .npy file, or in an .npz file by name or, if it names none, by position."""
    try:
        with path.open("rb") as file:
            if not file.read(6).startswith(_MAGIC):
                raise Error(f"{path} is not a NumPy file.", "Write it with numpy.savez or save.")
            file.seek(0)
            named = _load(file, path)
    except OSError as error:
        raise Error(f"Cannot read {path}: {error.strerror or error}.") from None
    ports = {_member(port.name): port.name for port in signature.inputs}
    named = {ports.get(name, name): array for name, array in named.items()}
    unnamed = [f"arr_{index}" for index in range(len(named))]
    if set(named) == set(unnamed) and not set(named) & {port.name for port in signature.inputs}:
        return signature.bind([named[name] for name in unnamed], {})
    return signature.bind((), named)


def _load(file: BinaryIO, path: Path) -> dict[str, np.ndarray]:
    try:
        stored = np.load(file, allow_pickle=False)
        return {"arr_0": stored} if isinstance(stored, np.ndarray) else dict(stored)
    except Exception as error:  # Damage surfaces in zipfile, a decompressor or Python's parser.
        raise Error(
            f"Cannot read {path}: {gist(error)}",
            "It is damaged, or holds more than plain arrays. Save it again.",
        ) from None


def random_inputs(signature: Signature) -> list[np.ndarray]:
    """Seeded inputs: floats from 0 to 1, and small whole numbers. Named sizes are typical."""
    rng, arrays = np.random.default_rng(0), []
    for port in signature.typical_inputs():
        if not port.is_fixed:
            raise Error(f"The shape of {port.name!r} is not fixed.", "Give --inputs.")
        top = {"float": 1, "uint8": 256, "int8": 128}.get(port.dtype.replace("float32", "float"), 2)
        arrays.append((rng.random(port.fixed_shape) * top).astype(port.dtype))
    return arrays


def check_outputs_path(path: Path, signature: Signature) -> None:
    """Fail before long work if the outputs could not be written to `path`."""
    files.check_writable(path)
    if path.suffix.lower() == ".npy" and len(signature.outputs) != 1:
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
            for name, array in zip(_members(signature), outputs, strict=True):
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array)


def _members(signature: Signature) -> list[str]:
    """A distinct name in an .npz file for each output."""
    members: list[str] = []
    for at, port in enumerate(signature.outputs):
        name = _member(port.name)
        while name in members:
            name += f"_{at}"
        if name != port.name:
            notice(f"The output {port.name[:200]!r} is stored as {name[:200]!r}.")
        members.append(name)
    return members


def _member(name: str) -> str:
    """An .npz file is a zip file, so a name that would unpack outside its folder is escaped.

    A leading slash stays: PyTorch's exporter writes such names, and unpacking drops it.
    """
    name = name[:_MOST_CHARACTERS]
    path = PureWindowsPath(f"{name}.npy")  # which takes either slash for a separator
    is_safe = ".." not in path.parts and text.line(name) == name
    return name if is_safe else quote(name, safe="", errors="replace")
