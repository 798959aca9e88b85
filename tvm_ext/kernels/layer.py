"""What the compiler tells about each layer of a model."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tvm import te, tirx

from tvm_ext.workloads import Workload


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
    _details: dict[str, Any] = field(repr=False)

    @property
    def device(self) -> str:
        """Where the layer runs: "host", or the kind of device, such as "opencl"."""
        return str(self._details.get("device", "host"))

    @property
    def tensors(self) -> list[te.Tensor]:
        """The TE tensors behind `prim_func`'s arguments, in the same order."""
        return self._tensors()


def row(layer: Layer) -> dict[str, Any]:
    """The layer as plain data, as `explain` shows it and saved models keep it."""
    blank = {"workload": str(layer.workload), "knobs": {}, "fused": [], "alternatives": []}
    named = {"name": layer.name, "implementation": layer.implementation, "reason": layer.reason}
    return named | blank | layer._details
