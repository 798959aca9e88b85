"""The tensors of any workload, with its epilogue and its links, in the order of its kernel's."""

import functools
import itertools
import math
from collections.abc import Container
from dataclasses import replace
from typing import TypeVar

import numpy as np

from tvm_ext.support.errors import Error
from tvm_ext.workloads.base import CHANNEL, DATA, PLAIN, WEIGHT, Operand, Workload
from tvm_ext.workloads.chain import Chain
from tvm_ext.workloads.epilogue import Epilogue, Step

_Workload = TypeVar("_Workload", bound=Workload)


def links(workload: Workload) -> tuple[Workload, ...]:
    """A chain's links, or else the workload itself."""
    return workload.links if isinstance(workload, Chain) else (workload,)


def takes_steps(workload: Workload) -> bool:
    """Whether what follows the workload can become its epilogue."""
    return hasattr(workload, "epilogue") and len(results(workload)) == 1


def steps(workload: Workload) -> Epilogue:
    """The workload's own epilogue. Those of a chain belong to its links."""
    return getattr(workload, "epilogue", ())


def with_steps(workload: Workload, epilogue: Epilogue) -> Workload:
    if epilogue == steps(workload):
        return workload
    return replace(workload, epilogue=epilogue)  # type: ignore[call-arg]


def with_dtype(workload: _Workload, dtype: str) -> _Workload:
    """A chain's links change too."""
    links = tuple(with_dtype(each, dtype) for each in getattr(workload, "links", ()))
    return replace(workload, dtype=dtype, **{"links": links} if links else {})


def cut(workload: Workload, kinds: Container[str]) -> Workload:
    """`workload` without the steps from the first one that is not of `kinds`."""
    kept = itertools.takewhile(lambda step: step.kind in kinds, steps(workload))
    return with_steps(workload, tuple(kept))


@functools.lru_cache(maxsize=4096)
def arguments(workload: Workload) -> tuple[Operand, ...]:
    """What a kernel reads: for each link, its inputs and then its steps' operands."""
    found: list[Operand] = []
    for link in links(workload):
        inputs = [_typed(each, link) for each in link.inputs]
        if not inputs or inputs[0].role != DATA:
            raise Error(f"The first input of {link.op} is not data.", "Put its data first.")
        found += inputs[bool(found) :]
        found += [_operand(step, link) for step in steps(link) if step.takes_operand]
    return tuple(found)


@functools.lru_cache(maxsize=4096)
def results(workload: Workload) -> tuple[Operand, ...]:
    """What a kernel writes."""
    last = links(workload)[-1]
    outputs = tuple(_typed(each, last) for each in last.outputs)
    if not outputs or any(each.role not in (DATA, PLAIN) for each in outputs):
        raise Error(f"The outputs of {last.op} are not valid.", 'Each is "data" or "plain".')
    return outputs


def size_in_bytes(operand: Operand) -> int:
    return math.prod(operand.shape) * np.dtype(operand.dtype).itemsize


def weight_bytes(workload: Workload) -> int:
    return sum(size_in_bytes(each) for each in arguments(workload) if each.role == WEIGHT)


def _typed(operand: Operand, workload: Workload) -> Operand:
    if not isinstance(operand, Operand):
        raise Error(
            f"{workload.op} lists a {type(operand).__name__} among its tensors.",
            "Describe each with tvm_ext.Operand.",
        )
    return replace(operand, dtype=operand.dtype or workload.dtype)


def _operand(step: Step, workload: Workload) -> Operand:
    out = results(workload)[0]
    if step.role != CHANNEL:
        return Operand(step.kind, out.shape, step.role if out.role == DATA else PLAIN, out.dtype)
    if out.channel_axis is None:
        raise Error(f"{workload.op} cannot take a {step.kind}.", "Its output has no channel_axis.")
    # These are few, and a folded bias can be large beside what it is added to.
    dtype = "float32" if out.dtype == "float16" else out.dtype
    return Operand(step.kind, (out.shape[out.channel_axis],), CHANNEL, dtype)
