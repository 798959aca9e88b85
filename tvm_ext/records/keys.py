"""Hardware and workloads as keys. A key leaves out each field that has its default.

So a new field with a default changes no key, and old records still apply. Logs hold every field.
"""

import dataclasses
import json
from collections.abc import Callable

from tvm_ext import workloads
from tvm_ext.hardware.cpus import Cpu
from tvm_ext.hardware.gpus import Gpu
from tvm_ext.workloads.serial import Data

Form = Callable[[Cpu | Gpu | workloads.Workload], Data]


def brief(value: object) -> Data:
    """A description or a workload as JSON's data, less its defaults."""
    if isinstance(value, workloads.Workload):
        return workloads.to_json(value, defaults=False)
    if isinstance(value, tuple | list):
        return list(map(brief, value))
    if not dataclasses.is_dataclass(value):
        return value
    fields = ((field, getattr(value, field.name)) for field in _keyed(value))
    return {field.name: brief(given) for field, given in fields if given != field.default}


def whole(value: Cpu | Gpu | workloads.Workload) -> Data:
    if isinstance(value, workloads.Workload):
        return workloads.to_json(value)
    plain = json.loads(json.dumps(dataclasses.asdict(value)))
    return {field.name: plain[field.name] for field in _keyed(value)}


def _keyed(value: Data) -> list[dataclasses.Field[Data]]:
    return [field for field in dataclasses.fields(value) if field.metadata.get("keyed", True)]


def machine_as(form: Form, machine: dict[str, Data]) -> dict[str, Data]:
    """A record's machine, with its hardware in `form`. One that we cannot read stays as it is."""
    try:
        hardware = (Cpu if machine["kind"] == "llvm" else Gpu)(**machine["hardware"])
    except (KeyError, TypeError):
        return machine
    return machine | {"hardware": form(hardware)}


def args_as(form: Form, args: list[Data]) -> list[Data]:
    """A record's arguments, with the workload in `form` if that is what they are."""
    try:
        (workload,) = map(workloads.from_json, args)
    except (KeyError, TypeError, ValueError):
        return args
    return [form(workload)]
