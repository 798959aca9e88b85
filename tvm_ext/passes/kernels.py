"""The kernels of one module. Equal workloads share one, and every call is told as a layer."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import tvm
from tvm import relax, s_tir, tirx
from tvm.target import Target

from tvm_ext import targets
from tvm_ext.kernels import overrides
from tvm_ext.kernels.config import Config
from tvm_ext.kernels.kernel import Definition, Kernel, lower
from tvm_ext.kernels.layer import Layer
from tvm_ext.ops import origin
from tvm_ext.passes.graph import Anchor
from tvm_ext.support import progress
from tvm_ext.support.errors import notice

#: On a kernel that has no strategy but needs no generic schedule: its implementation's name.
OWN_KERNEL = "tvm_ext.implementation"


class Kernels:
    """Adds kernels to the builder's module as layers ask for them."""

    def __init__(self, builder: relax.BlockBuilder, target: Target) -> None:
        self.builder, self.target = builder, target
        self.hardware = targets.hardware(target)
        #: For each function's name, the layers that call it, in order.
        self.by_function: dict[str, list[Layer]] = defaultdict(list)
        #: How many layers there will be, for reports of progress.
        self.expected = 0
        self._made: dict[Any, tuple[Definition, tvm.ir.GlobalVar]] = {}

    def kernel(self, anchor: Anchor, arrives: str) -> Kernel:
        """The layer's chosen implementation, for an input in the layout `arrives`."""
        progress.report(
            "Scheduling layers", sum(map(len, self.by_function.values())), self.expected
        )
        if not getattr(anchor.workload, "constant_weights", True):
            notice(
                "Some weights arrive at run time, so every run packs them again. If they are "
                "constants, bind them: tvm_ext.compile(..., params=...) or "
                "relax.transform.BindParams.",
                once=True,
            )
        cfg = Config(targets.hardware(self._target_of(anchor)), anchor.choice.knobs)
        return Kernel(anchor.choice.implementation, anchor.workload, cfg, arrives)

    def _target_of(self, anchor: Anchor) -> Target:
        return targets.host_of(self.target) if anchor.on_host else self.target

    def function(self, anchor: Anchor, kernel: Kernel, arguments: Sequence[Any]) -> Any:
        """The global variable of the layer's function."""
        implementation, choice = kernel.implementation, anchor.choice
        replaced = overrides.schedules.get().get(anchor.name)
        key = (
            kernel.workload,
            implementation.name,
            kernel.layout,
            repr(choice.knobs),
            id(replaced),
            anchor.on_host,
        )
        if key not in self._made:
            definition = kernel.define(arguments)
            func = finished(definition.scheduled(replaced), kernel.cfg.hardware, definition.shapes)
            self._made[key] = definition, self.builder.add_func(func, anchor.name)
        definition, callee = self._made[key]
        details = {
            "function": callee.name_hint,
            "layouts": [kernel.layout, kernel.out_layout],
            "knobs": definition.kernel.cfg.values(),
            "fused": anchor.absorbed,
            "alternatives": list(choice.alternatives),
        }
        if targets.is_gpu(self.target):
            details["device"] = "host" if anchor.on_host else self.target.kind.name
        layer = Layer(
            anchor.name,
            kernel.workload,
            implementation.name,
            choice.reason + ("; schedule replaced" if replaced else ""),
            definition.prim_func,
            lambda: list(definition.tensors),
            details,
        )
        self.by_function[callee.name_hint].append(layer)
        return callee


def finished(
    func: tirx.PrimFunc, hardware: Any, shapes: Sequence[tuple[int, ...]] | None = None
) -> Any:
    """A scheduled function, lowered and sealed."""
    return sealed(lower(func, hardware, shapes))


def sealed(low: tirx.PrimFunc) -> Any:
    """A function of plain loops, marked so that later passes leave it alone."""
    # Relax's passes expect every PrimFunc to begin with a block.
    root = s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "root", low.body))
    marks = {"tirx.is_scheduled": True, "op_pattern": origin.OPAQUE_PATTERN}
    return low.with_body(root).without_attr(origin.ATTR).with_attrs(marks)
