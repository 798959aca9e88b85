"""What real numbers the elements of a model's quantized inputs and outputs stand for."""

from collections.abc import Mapping
from typing import NamedTuple

import tvm

#: On "main": a [scale, zero point] for each such tensor's name.
ATTR = "tvm_ext.port_scales"


class Scale(NamedTuple):
    """real = (element - zero_point) * scale, for the whole tensor."""

    scale: float
    zero_point: int


def as_attrs(scales: Mapping[str, Scale]) -> dict[str, object]:
    return {ATTR: {name: list(scale) for name, scale in scales.items()}} if scales else {}


def of(mod: tvm.IRModule) -> dict[str, Scale]:
    """Those that the importer found."""
    stored = mod["main"].attrs.get(ATTR, {})
    return {str(name): Scale(float(pair[0]), int(pair[1])) for name, pair in stored.items()}
