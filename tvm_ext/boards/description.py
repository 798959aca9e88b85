"""What a board says of itself, to the tracker and to each client."""

import json
from dataclasses import asdict, dataclass
from typing import Any

from tvm_ext.hardware.cpus import Cpu

_FORMAT = 1


@dataclass(frozen=True)
class Description:
    """`features` has the names of /proc/cpuinfo, and is None where they cannot be known."""

    cpu: Cpu
    features: tuple[str, ...] | None
    emulated: bool

    def to_json(self) -> str:
        """One line of ASCII."""
        return json.dumps({"format": _FORMAT, **asdict(self)})

    @staticmethod
    def from_data(data: Any) -> "Description | None":
        """Undo `to_json`, given its parsed result. None for a format that this release lacks."""
        try:
            if data["format"] != _FORMAT:
                return None
            features = None if data["features"] is None else tuple(data["features"])
            return Description(Cpu(**data["cpu"]), features, bool(data["emulated"]))
        except (KeyError, TypeError):
            return None
