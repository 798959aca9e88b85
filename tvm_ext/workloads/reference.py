"""Random inputs for any workload, and its results in NumPy, which shares no kernel's code."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from tvm_ext.support.errors import Error, blaming
from tvm_ext.workloads import operands
from tvm_ext.workloads.base import CHANNEL, WEIGHT, Operand, Workload
from tvm_ext.workloads.epilogue import KINDS


def inputs(workload: Workload) -> list[np.ndarray]:
    """An array for each of `operands.arguments`."""
    rng = np.random.default_rng(0)
    return [np.asarray(_random(each, rng), each.dtype) for each in operands.arguments(workload)]


def _random(operand: Operand, rng: np.random.Generator) -> np.ndarray:
    shape, dtype = operand.shape, np.dtype(operand.dtype)
    if operand.span:
        values = rng.uniform(*operand.span, shape)
        return values if dtype.kind == "f" else np.rint(values)
    if dtype.kind != "f":
        # Bytes are quantized values, and wider integers are more often indices or counts.
        low, high = {"int8": (-128, 128), "uint8": (0, 256)}.get(dtype.name, (0, 2))
        return rng.integers(low, high, shape)
    if operand.role != WEIGHT:
        return rng.standard_normal(shape, np.float32)
    # Sums near 1 keep the activations away from their flat parts, which would hide errors.
    terms = math.prod(size for at, size in enumerate(shape) if at != (operand.channel_axis or 0))
    return (rng.random(shape, np.float32) - 0.5) * (12 / terms) ** 0.5


def results(workload: Workload, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The workload of `arrays`, in plain layouts and in 64 bits."""
    wide = (each.astype("float64" if each.dtype.kind == "f" else "int64") for each in arrays)
    made = [next(wide)]
    for link in operands.links(workload):
        made = _own_results(link, [made[0], *itertools.islice(wide, len(link.inputs) - 1)])
        made[0] = _epilogue(link, made[0], wide)
    return made


def _own_results(workload: Workload, arrays: list[np.ndarray]) -> list[np.ndarray]:
    with blaming(f"The reference of {workload.op} failed on {workload}"):
        made = workload.reference(*arrays)
    found = [np.asarray(each) for each in (made if isinstance(made, Sequence) else [made])]
    shapes, declared = ([each.shape for each in side] for side in (found, workload.outputs))
    if shapes != declared:
        raise Error(
            f"The reference of {workload.op} gives the shapes {shapes}.",
            f"Its outputs are {declared}.",
        )
    return found


def _epilogue(workload: Workload, x: np.ndarray, rest: Iterator[np.ndarray]) -> np.ndarray:
    axis = workload.outputs[0].channel_axis
    for step in operands.steps(workload):
        others = [next(rest)] if step.takes_operand else []
        if step.role == CHANNEL:
            others = [others[0].reshape([-1 if at == axis else 1 for at in range(x.ndim)])]
        with np.errstate(all="ignore"):
            x = KINDS[step.kind].reference(x, *others, *step.params)
    return x
