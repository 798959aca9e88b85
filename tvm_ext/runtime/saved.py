"""The manifest of a saved model, which can be read without running any of the file's code.

docs/formats.md describes it.
"""

import json
import mmap
import struct
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import tvm
from tvm import relax

from tvm_ext.hardware import probe
from tvm_ext.runtime.signature import Port, Signature
from tvm_ext.support import files
from tvm_ext.support.errors import Error
from tvm_ext.support.versions import SUPPORTED

FORMAT = 1
MANIFEST_FUNCTION = "tvm_ext_manifest"
_MARKER = "TVM_EXT_MANIFEST"
_ELF = b"\x7fELF"


@dataclass(frozen=True)
class Manifest:
    """What a compiled model says about itself. `features` are /proc/cpuinfo's names."""

    arch: str
    features: tuple[str, ...]
    target: dict[str, Any]
    signature: Signature
    layers: list[dict[str, Any]]
    tvm: str = SUPPORTED["apache-tvm"]

    @property
    def on_gpu(self) -> bool:
        """Whether the model needs a GPU. `arch` is then that of the CPU beside it."""
        return "gpu" in self.target

    @property
    def kind(self) -> str:
        """The kind of its target, such as "llvm" or "cuda"."""
        return str(self.target["tvm"]["kind"])

    @property
    def libs(self) -> list[str]:
        """The vendor libraries that it was compiled with."""
        return list(self.target["tvm"].get("libs", []))

    def as_json(self) -> dict[str, Any]:
        """The manifest as it is stored."""
        fields = asdict(self)
        return {"format": FORMAT, **fields.pop("signature"), **fields}

    def check_device(self, device: int | str | None) -> None:
        """Refuse a choice of device for a model that uses none."""
        if device is not None and not self.on_gpu:
            raise Error("The model is compiled for a CPU.", "Leave out the device.")

    def check_runs_on(self, machine: str, cpuinfo: str, where: str = "this machine") -> None:
        """Refuse code that would stop with an illegal instruction."""
        arch = probe.architecture(machine)
        remedy = f"Compile it again for {where}."
        if arch != self.arch:
            raise Error(f"The model is compiled for {self.arch}, but {where} is {arch}.", remedy)
        if missing := probe.missing_features(self.features, machine, cpuinfo):
            raise Error(f"The model needs {', '.join(missing)}, which {where} lacks.", remedy)


def with_manifest(mod: tvm.IRModule, manifest: Manifest) -> tvm.IRModule:
    """A lowered module, with a function that returns the manifest's text."""
    text = _MARKER + json.dumps(manifest.as_json(), default=repr)
    function = relax.Function([], tvm.ir.StringImm(text))
    mod = mod.clone()
    mod[MANIFEST_FUNCTION] = function.with_attr("global_symbol", MANIFEST_FUNCTION)
    return mod


def is_library(path: files.PathLike) -> bool:
    """Whether `path` is meant as a compiled model: by its extension, or else by its contents."""
    try:
        with Path(path).open("rb") as file:
            return Path(path).suffix.lower() == ".so" or file.read(4) == _ELF
    except OSError:
        return Path(path).suffix.lower() == ".so"


def read_manifest(path: files.PathLike) -> Manifest:
    """The manifest of a saved model."""
    try:
        with Path(path).open("rb") as file:
            if file.read(4) != _ELF:
                raise Error(
                    f"{path} is not a saved model.", "Compile it first: tvm-ext compile MODEL."
                )
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
                stored = _stored_manifest(contents, path)
        if stored["format"] != FORMAT:
            raise Error(f"{path} has format {stored['format']}, a newer one.", "Upgrade tvm_ext.")
        signature = Signature(*(tuple(map(_port, stored[side])) for side in ("inputs", "outputs")))
        facts = stored["arch"], tuple(stored["features"]), stored["target"]
        return Manifest(*facts, signature, stored["layers"], stored["tvm"])
    except OSError as error:
        raise Error(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, KeyError, TypeError, struct.error):
        raise Error(f"{path} is damaged or truncated.", "Copy it or compile it again.") from None


def _port(stored: dict[str, Any]) -> Port:
    shape = stored["shape"]
    return Port(stored["name"], None if shape is None else tuple(shape), stored["dtype"])


def _stored_manifest(contents: mmap.mmap, path: files.PathLike) -> Any:
    # Linkers put the section table last; mapping a file that ends before it would be a SIGBUS.
    layout = "<40xQ10xHH" if contents[4] == 2 else "<32xI10xHH"
    table, entry_size, entries = struct.unpack_from(layout, contents)
    if table + entry_size * entries > len(contents):
        raise ValueError("truncated")
    start = contents.find(f'{_MARKER}{{"format":'.encode())
    if start < 0:
        raise Error(f"{path} is a library that tvm_ext did not save.", "Use tvm-ext compile.")
    # TVM stores a string after its length.
    (length,) = struct.unpack_from("<Q", contents, start - 8)
    return json.loads(contents[start + len(_MARKER) : start + length])
