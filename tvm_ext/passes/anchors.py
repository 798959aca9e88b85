"""Turns the calls that go through an op strategy into layers, and names them."""

import contextlib
import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from tvm import relax
from tvm.target import Target

from tvm_ext import workloads
from tvm_ext.kernels import registry
from tvm_ext.passes.graph import Anchor, Result, Tuple, Value
from tvm_ext.support.errors import Error, blaming
from tvm_ext.support.relax_utils import op_name, static_shape, tensor_types
from tvm_ext.workloads import Workload, base

#: Takes the `Anchors`, a call and its tensors. It returns None to leave the call to TVM.
Recogniser = Callable[..., Value | None]
_Recogniser = TypeVar("_Recogniser", bound=Recogniser)
_recognisers: dict[str, Recogniser] = {}


class NotApplicableError(Exception):
    """No implementation takes a workload on these tensors, so its call is left to the fallback."""


def recognises(*operators: str) -> Callable[[_Recogniser], _Recogniser]:
    """Decorate a recogniser that needs more than `from_call` has: the graph around the call."""

    def register(function: _Recogniser) -> _Recogniser:
        _recognisers.update(dict.fromkeys(operators, function))
        return function

    return register


class Anchors:
    """Makes layers, and names each by its op and its place among the layers of that op."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._counts: Counter[str] = Counter()
        self._stem = ""

    @contextlib.contextmanager
    def named(self, stem: str) -> Iterator[None]:
        """Layers that are made meanwhile are named after `stem`, in place of their op."""
        self._stem = stem
        try:
            yield
        finally:
            self._stem = ""

    def declared(self, call: relax.Call, tensors: Sequence[Value]) -> Value | None:
        """The call as a workload that names its operator. The newest class is asked first."""
        made = [(static_shape(ty), str(ty.dtype)) for ty in tensor_types(call.ty)]
        for kind in base.recognising(op_name(call)):
            with contextlib.suppress(NotApplicableError):
                if workload := _from_call(kind, call, tensors):
                    workload = _fitted(workload, tensors)
                    _match(workload, "outputs", workloads.results(workload), made)
                    return self.layer(workload, *tensors)
        return None

    def recognised(self, call: relax.Call, tensors: Sequence[Value]) -> Value | None:
        """The call as what a function under `recognises` makes of it."""
        recogniser = _recognisers.get(op_name(call))
        if recogniser and str(call.ty.dtype) == tensors[0].dtype:
            with contextlib.suppress(NotApplicableError):
                return recogniser(self, call, *tensors)
        return None

    def layer(self, workload: Workload, *inputs: Value) -> Value:
        """The workload's result, or the tuple of several. Raises `NotApplicableError`."""
        workload = _fitted(workload, inputs)
        given = [(each.shape, each.dtype) for each in inputs]
        _match(workload, "inputs", workloads.arguments(workload), given)
        if not registry.applies(workload, self._target):
            raise NotApplicableError
        # Other dtypes count apart, so that a strategy for one of them renames no float32 layer.
        op = self._stem or workload.op
        stem = op if workload.dtype == "float32" else f"{op}_{workload.dtype}"
        anchor = Anchor(f"{stem}_{self._counts[stem]}", workload)
        self._counts[stem] += 1
        results = workloads.results(workload)
        if len(results) == 1:
            return Value(anchor, list(inputs), results[0].shape, results[0].dtype)
        layer = Value(anchor, list(inputs))
        fields = [Value(Result(at), [layer], it.shape, it.dtype) for at, it in enumerate(results)]
        return Value(Tuple(), fields)


def _from_call(kind: type[Workload], call: relax.Call, tensors: Sequence[Value]) -> Workload | None:
    with blaming(f"{kind.__name__}.from_call failed"):
        workload = kind.from_call(call, *(each.shape for each in tensors))
    if workload is None:
        return None
    # It is a key: of dicts here, and of records in logs.
    with contextlib.suppress(TypeError, KeyError, AttributeError):
        stored = workloads.from_json(json.loads(json.dumps(workloads.to_json(workload))))
        if workloads.to_json(stored) == workloads.to_json(workload) and hash(workload) is not None:
            return workload
    raise Error(
        f"{kind.__name__}.from_call returned {workload!r}, which a log cannot hold.",
        "Return a frozen dataclass whose fields are numbers, strings and tuples of them, or None.",
    )


def _fitted(workload: Workload, inputs: Sequence[Value]) -> Workload:
    """With the fields that follow from its tensors."""
    workload = replace(workload, dtype=inputs[0].dtype)
    if not hasattr(workload, "constant_weights"):
        return workload
    pairs = zip(workloads.arguments(workload), inputs, strict=False)
    known = all(value.array is not None for each, value in pairs if each.role == base.WEIGHT)
    return replace(workload, constant_weights=known)  # type: ignore[call-arg]


def _match(
    workload: Workload,
    side: str,
    declared: Sequence[workloads.Operand],
    found: Sequence[tuple[base.Shape | None, str]],
) -> None:
    """Other shapes are a fault of the workload's. Other dtypes are just not for it."""
    shapes, actual = [each.shape for each in declared], [shape for shape, _ in found]
    if shapes != actual:
        raise Error(
            f"{workload.op} declares {side} of the shapes {shapes}, but the call's are {actual}.",
            "Mend them, or have from_call return None for such a call.",
        )
    if [each.dtype for each in declared] != [dtype for _, dtype in found]:
        raise NotApplicableError
