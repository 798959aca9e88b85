"""What the compiler tells about each layer of a model."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from tvm import te, tirx

from tvm_ext.workloads import Workload


@dataclass(frozen=True)
class Copy:
    """A tensor that goes `to` the "host" or the "device", just "before" or "after" a layer."""

    to: str
    bytes: int | None
    when: str


@dataclass(frozen=True)
class Details:
    """What `explain` shows of a layer beside its public attributes."""

    #: The name of its PrimFunc.
    function: str
    #: Its workload in words; for a layer without one, its shapes.
    summary: str
    #: The layouts that it reads and writes, if it has a strategy.
    layouts: tuple[str, ...] = ()
    knobs: Mapping[str, object] = field(default_factory=dict)
    #: The names of the layers that were fused into it, and of the implementations that lost.
    fused: tuple[str, ...] = ()
    alternatives: tuple[str, ...] = ()
    #: Only in a model for a GPU.
    device: str = ""
    copies: tuple[Copy, ...] = ()


@dataclass(frozen=True)
class Layer:
    """One kernel call of a compiled model.

    A layer that TVM legalized and fused has no `workload`. `prim_func` is not yet scheduled.
    """

    name: str
    workload: Workload | None
    implementation: str
    reason: str
    prim_func: tirx.PrimFunc = field(repr=False)
    _tensors: Callable[[], list[te.Tensor]] = field(repr=False)
    _details: Details = field(repr=False)

    @property
    def device(self) -> str:
        """Where the layer runs: "host", or the kind of device, such as "opencl"."""
        return self._details.device or "host"

    @property
    def tensors(self) -> list[te.Tensor]:
        """The TE tensors behind `prim_func`'s arguments, in the same order."""
        return self._tensors()


def row(layer: Layer) -> dict[str, Any]:
    """The layer as plain data, as `explain` shows it and saved models keep it."""
    details = layer._details
    optional = {
        "layouts": list(details.layouts),
        "device": details.device,
        "copies": [asdict(each) for each in details.copies],
    }
    return {
        "name": layer.name,
        "implementation": layer.implementation,
        "reason": layer.reason,
        "workload": details.summary,
        "knobs": dict(details.knobs),
        "fused": list(details.fused),
        "alternatives": list(details.alternatives),
        "function": details.function,
    } | {name: value for name, value in optional.items() if value}
