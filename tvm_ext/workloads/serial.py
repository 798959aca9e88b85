"""Workloads as JSON's data."""

import contextlib
import dataclasses
from typing import Any

from tvm_ext.support.sizes import typical
from tvm_ext.workloads.base import Workload, classes
from tvm_ext.workloads.conv2d import Conv2D
from tvm_ext.workloads.epilogue import Step

#: JSON's data.
Data = Any


def to_json(workload: Workload, defaults: bool = True) -> dict[str, Data]:
    """The op and the fields; those that have their default only if asked, and never float32.

    An open size is given by its typical value, which is what records are made for.
    """
    return {"op": workload.op, **_fields(typical(workload), defaults)}


def _fields(value: Workload | Step, defaults: bool) -> dict[str, Data]:
    given = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
    return {
        field.name: _plain(each, defaults)
        for field, each in given
        if each != field.default or (defaults and field.name != "dtype")
    }


def _plain(value: object, defaults: bool) -> Data:
    """A chain's link is a convolution unless it names its op."""
    if isinstance(value, Step) or type(value) is Conv2D:
        return _fields(value, defaults)
    if isinstance(value, Workload):
        return to_json(value, defaults)
    return [_plain(each, defaults) for each in value] if isinstance(value, tuple | list) else value


def from_json(data: dict[str, Data]) -> Workload:
    """The inverse of `to_json`. Raises `KeyError` or `TypeError` for what is no known workload."""
    op = data["op"]
    fields = {key: _frozen(value) for key, value in data.items() if key != "op"}
    for kind in classes(op):
        with contextlib.suppress(TypeError):
            return kind(**fields)
    raise KeyError(op)


def _frozen(value: Data) -> Data:
    if not isinstance(value, dict):
        return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value
    if "op" in value:
        return from_json(value)
    return (Step if "kind" in value else Conv2D)(**{k: _frozen(v) for k, v in value.items()})
