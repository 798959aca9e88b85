"""Workloads: frozen, hashable descriptions of one float32 layer, which are also its tuning key."""

from dataclasses import asdict
from typing import Any

from tvm_ext.workloads.chain import Chain
from tvm_ext.workloads.conv2d import Conv2D
from tvm_ext.workloads.epilogue import Step
from tvm_ext.workloads.resize import Resize
from tvm_ext.workloads.simple import Dense, Pool2D, Relu, Softmax

__all__ = ["Chain", "Conv2D", "Dense", "Pool2D", "Relu", "Resize", "Softmax", "Step", "Workload"]

Workload = Chain | Conv2D | Dense | Pool2D | Relu | Resize | Softmax

OPS: dict[str, Any] = {
    kind.op: kind for kind in (Conv2D, Softmax, Relu, Resize, Pool2D, Dense, Chain)
}


def weighted(workload: Workload) -> tuple[Conv2D | Dense, ...]:
    """The parts of a workload that have weights and an epilogue, in order."""
    if isinstance(workload, Chain):
        return workload.links
    return (workload,) if isinstance(workload, Conv2D | Dense) else ()


def to_json(workload: Workload) -> dict[str, Any]:
    """The workload as plain data."""
    return {"op": workload.op, **asdict(workload)}


def from_json(data: dict[str, Any]) -> Workload:
    """The inverse of `to_json`, also after a trip through a JSON file."""
    return OPS[data["op"]](**{key: _frozen(value) for key, value in data.items() if key != "op"})


def _frozen(value: Any) -> Any:
    if isinstance(value, dict):
        return (Step if "kind" in value else Conv2D)(**{k: _frozen(v) for k, v in value.items()})
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value
