"""A model as compiled kernels and a plan of its memory, for one instruction set."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass

import tvm
from tvm.target import Target

from tvm_ext import targets
from tvm_ext.codegen import call_list, objects
from tvm_ext.codegen.call_list import Call, CallList, NeedsVmError
from tvm_ext.codegen.plan import Plan
from tvm_ext.codegen.scheduled import Scheduled, blaming_tvm, schedule
from tvm_ext.kernels.lowering.tir import find
from tvm_ext.standalone import kernels, lowering
from tvm_ext.standalone.kernels import Kernel
from tvm_ext.support import size_rules, sizes
from tvm_ext.support.errors import Error
from tvm_ext.support.relax_utils import op_name
from tvm_ext.support.sizes import Size


@dataclass(frozen=True)
class Build:
    scheduled: Scheduled
    #: Each call ends with its kernel's scratch.
    listed: CallList
    kernels: dict[str, Kernel]
    #: What each share of a parallel loop needs, but for the first.
    share_bytes: Size

    @functools.cached_property
    def plan(self) -> Plan | None:
        """Only a model with named sizes has one."""
        if not (rules := self.scheduled.rules):
            return None
        return Plan(rules, self.listed, self.scheduled.output_shapes)

    def statements(self) -> list[str]:
        """The calls in C. Only numbers and hashes are written, so no name can become code."""

        def call(name: str, given: list[str]) -> str:
            count = sum(map(tvm.tirx.is_buffer_var, self.listed.kernels[name].params))
            scratch = given.pop(count)
            arguments = ", ".join([*given, scratch, f"spare - ({scratch})", "team"])
            return f"if ({self.kernels[name].symbol}({arguments})) return -1;"

        return list(self.listed.statements(call, *[self.plan.number] if self.plan else []))

    def parameters(self, kernel: str) -> str:
        """In C, those before its scratch."""
        return "".join(f"{each}, " for each in objects.parameter_types(self.listed.kernels[kernel]))


def build(mod: tvm.IRModule, target: Target, prefix: str) -> Build:
    """Refuses a layer that needs TVM's runtime."""
    scheduled = schedule(mod, target)
    if scheduled.is_stock:
        raise Error("A standalone library needs tvm_ext's passes.", "Switch them on again.")
    with naming_layers(scheduled):
        _check_own_kernels(scheduled)
        with blaming_tvm(), target, size_rules.within(scheduled.rules):
            inputs = range(len(scheduled.manifest.signature.inputs))
            listed = call_list.required(scheduled.module, unaligned=inputs)
            funcs = {
                name: lowering.taking_any_address(func, _callers_arguments(listed, name))
                for name, func in listed.kernels.items()
            }
        made = kernels.compiled(funcs, target, prefix)

    def needed(call: Call, field: str) -> Size:
        names = lowering.numbers_of(funcs[str(call.kernel)]).names
        values = dict(zip(names, call.numbers, strict=True))
        return sizes.substituted(getattr(made[str(call.kernel)], field), values)

    listed.add_scratch(functools.partial(needed, field="scratch_bytes"))
    shares = dict.fromkeys(needed(call, "share_bytes") for call in listed.calls if call.kernel)
    return Build(scheduled, listed, made, functools.reduce(sizes.larger, shares, 0))


@contextlib.contextmanager
def naming_layers(scheduled: Scheduled) -> Iterator[None]:
    """Turns a `NeedsVmError` into an error under the name that `explain` shows."""
    try:
        yield
    except NeedsVmError as error:
        layers = (each for each in scheduled.layers if each._details.function == error.culprit)
        name = next((layer.name for layer in layers), error.culprit)
        raise Error(
            f"A standalone library cannot hold the layer {name}: it {error.reason}.",
            "Compile for a CPU without libraries and with fixed or named sizes, cut the model "
            "before that layer, or export without --standalone.",
        ) from None


def _check_own_kernels(scheduled: Scheduled) -> None:
    functions = {var.name_hint: func for var, func in scheduled.module.functions.items()}
    # A layer of the model's own says more than a change of layout before it.
    for layer in sorted(scheduled.layers, key=lambda each: each.workload is None):
        function = layer._details.function
        if layer.device != "host":
            raise NeedsVmError(function, "runs on a GPU")
        func = functions.get(function)
        calls = find(func.body, tvm.ir.Call) if isinstance(func, tvm.tirx.PrimFunc) else []
        if any(op_name(call) == "tirx.tvm_call_cpacked" for call in calls):
            raise NeedsVmError(function, f"calls a library, as {layer.implementation}")
    if targets.is_gpu(scheduled.target):
        raise Error("A standalone library runs on a CPU.", "Name one as the target.")


def _callers_arguments(listed: CallList, kernel: str) -> list[int]:
    """The positions at which any call gives `kernel` memory of the library's caller."""
    calls = (call for call in listed.calls if call.kernel == kernel)
    places = (each for call in calls for each in enumerate(call.arguments))
    return sorted({at for at, place in places if place.memory.home == "ends"})
