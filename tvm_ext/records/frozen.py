"""What this package's public helpers add to the fingerprint of a user's template.

It is data, so the helpers' code may change while users' records stay valid. frozen.json.gz holds
the texts that release cb4f470 hashed for each part, and the parts that it went on to.
tests/data/cb4f470/freeze.py wrote it, and it never changes.
"""

import functools
import gzip
import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tvm_ext.kernels import epilogue
from tvm_ext.support.errors import Error, Notice

_HELPERS = {id(getattr(epilogue, name)): f"tvm_ext.epilogue:{name}" for name in epilogue.__all__}
_HELPERS[id(Error)] = "tvm_ext.errors:Error"
#: A function that writes `tvm_ext.epilogue` also reached the modules that shared a name with the
#: attributes in `cfg.hardware` and `conv.kernel`.
_MODULES = ("epilogue", "hardware", "kernel")


@dataclass(frozen=True)
class Part:
    """A function, a class or a module as it was."""

    name: str

    def stream(self) -> Iterator[object]:
        """The texts to hash, and between them the parts and other packages' objects to visit."""
        for item in _streams()[self.name]:
            match item:
                case {"part": name}:
                    yield _part(name)
                case {"module": module, "name": name}:
                    yield getattr(sys.modules.get(module), name, None)
                case text:
                    yield text


def in_place_of(value: object) -> object:
    """The part that stands for `value`, or else `value` itself."""
    if value is not None and value is sys.modules.get("tvm_ext.epilogue"):
        return _part("tvm_ext.epilogue")
    return _part(_HELPERS[id(value)]) if id(value) in _HELPERS else value


def members_of_package(mentioned: Sequence[str]) -> list[tuple[str, object]]:
    """What counts of `tvm_ext.NAME`, whichever of its modules have been imported so far."""
    members: dict[str, object] = {"Error": Error, "Notice": Notice}
    members |= {name: _part(f"tvm_ext.{name}") for name in _MODULES}
    return [(name, members[name]) for name in mentioned if name in members]


@functools.cache
def _part(name: str) -> Part:
    """One object for each name, since a walk knows by identity what it has seen."""
    return Part(name)


@functools.cache
def _streams() -> dict[str, list[str | dict[str, str]]]:
    return json.loads(gzip.decompress(Path(__file__).with_suffix(".json.gz").read_bytes()))
