"""The manifest of a saved model, which can be read without running any of the file's code.

docs/formats.md describes it.
"""

import json
import mmap
import struct
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, BinaryIO

from tvm_ext.hardware import probe
from tvm_ext.runtime import elf
from tvm_ext.runtime.signature import Port, Signature
from tvm_ext.support import files
from tvm_ext.support.errors import Error
from tvm_ext.support.named_sizes import Named, Rule
from tvm_ext.support.versions import SUPPORTED

#: A model with named sizes has the second, which older readers then refuse by name.
FORMAT, OPEN_FORMAT = 1, 2
MANIFEST_FUNCTION = "tvm_ext_manifest"
_MARKER = "TVM_EXT_MANIFEST"
_UNSEALED = "00000000"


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
        fields = asdict(self)
        signature = fields.pop("signature")
        if not self.signature.sizes:
            del signature["sizes"], signature["rules"]
        return {"format": OPEN_FORMAT if self.signature.sizes else FORMAT, **signature, **fields}

    def text(self) -> str:
        """As it is stored. It ends with room for the checksum, which `seal` fills in."""
        return _MARKER + json.dumps(self.as_json() | {"checksum": _UNSEALED}, default=repr)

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


def is_library(path: files.PathLike) -> bool:
    """Whether `path` is meant as a compiled model: by its extension, or else by its contents."""
    try:
        with Path(path).open("rb") as file:
            return Path(path).suffix.lower() == ".so" or file.read(4) == elf.MAGIC
    except OSError:
        return Path(path).suffix.lower() == ".so"


def seal(path: Path) -> None:
    """Write the checksum into a model that has just been linked."""
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as contents:
        digits = _digits(_text_span(contents, path))
        contents[digits.start : digits.stop] = b"%08x" % elf.checksum(contents, digits)


def opened(path: files.PathLike) -> BinaryIO:
    """A file that begins as a saved model does."""
    try:
        file = Path(path).open("rb")  # noqa: SIM115
        if Path(path).is_file() and file.peek(4).startswith(elf.MAGIC):
            return file
    except OSError as error:
        raise Error(f"Cannot read {path}: {error.strerror}.") from None
    file.close()
    raise Error(
        f"{path} is not a saved model, or its start is damaged.",
        "Compile it first: tvm-ext compile MODEL.",
    )


def read_manifest(path: files.PathLike) -> Manifest:
    """The manifest of a saved model that is whole."""
    with opened(path) as file:
        return manifest_in(file, path)


def manifest_in(file: BinaryIO, path: files.PathLike) -> Manifest:
    """The same for an open file, which is known to the user as `path`."""
    try:
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
            stored = _verified(contents, path)
        inputs, outputs = (tuple(map(_port, stored[side])) for side in ("inputs", "outputs"))
        sizes = tuple(Named(x["name"], x["typical"], x["most"]) for x in stored.get("sizes", ()))
        rules = tuple(Rule(tuple(x["names"]), x["text"]) for x in stored.get("rules", ()))
        signature = Signature(inputs, outputs, sizes, rules)
        facts = stored["arch"], tuple(stored["features"]), stored["target"]
        return Manifest(*facts, signature, stored["layers"], stored["tvm"])
    except OSError as error:
        raise Error(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, KeyError, TypeError, IndexError, OverflowError, struct.error):
        raise Error(f"{path} is damaged or truncated.", "Copy it or compile it again.") from None


def _verified(contents: mmap.mmap, path: files.PathLike) -> dict[str, Any]:
    if not elf.is_whole(contents):
        raise ValueError
    span = _text_span(contents, path)
    stored = json.loads(contents[span.start : span.stop])
    if stored["format"] not in (FORMAT, OPEN_FORMAT):
        raise Error(f"{path} has format {stored['format']}, a newer one.", "Upgrade tvm_ext.")
    # The first release wrote none.
    if "checksum" in stored and int(stored["checksum"], 16) != elf.checksum(
        contents, _digits(span)
    ):
        raise ValueError
    return stored


def _port(stored: dict[str, Any]) -> Port:
    shape = stored["shape"]
    return Port(stored["name"], None if shape is None else tuple(shape), stored["dtype"])


def _text_span(contents: mmap.mmap, path: files.PathLike) -> range:
    start = contents.find(f'{_MARKER}{{"format":'.encode(), 0)
    if start < 0:
        raise Error(
            f"{path} is damaged, or is a library that tvm_ext did not save.", "Use tvm-ext compile."
        )
    # TVM stores a string after its length.
    (length,) = struct.unpack_from("<Q", contents, start - 8)
    return range(start + len(_MARKER), start + length)


def _digits(text: range) -> range:
    end = text.stop - len('"}')
    return range(end - len(_UNSEALED), end)
