"""The kernels of one module. Equal workloads share one, and every call is told as a layer."""

import hashlib
import zlib
from collections import defaultdict
from collections.abc import Hashable, Sequence

import tvm
from tvm import relax, s_tir, tirx
from tvm.target import Target

from tvm_ext import targets
from tvm_ext.hardware.cpus import Cpu
from tvm_ext.hardware.gpus import Gpu
from tvm_ext.kernels import overrides
from tvm_ext.kernels.config import Config
from tvm_ext.kernels.kernel import Definition, Kernel, Shaped, lower
from tvm_ext.kernels.layer import Details, Layer
from tvm_ext.kernels.registry import Schedule
from tvm_ext.native import kernel_cache
from tvm_ext.ops import origin
from tvm_ext.passes.graph import Anchor
from tvm_ext.support import progress, sizes
from tvm_ext.support.errors import notice
from tvm_ext.support.versions import package_stamp
from tvm_ext.workloads import operands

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
        self._made: dict[Hashable, tuple[Definition, tvm.ir.GlobalVar]] = {}

    def kernel(self, anchor: Anchor, arrives: str) -> Kernel:
        """The layer's chosen implementation, for an input in the layout `arrives`."""
        progress.report(
            "Scheduling layers", sum(map(len, self.by_function.values())), self.expected
        )
        links = operands.links(anchor.workload)
        if not all(getattr(link, "constant_weights", True) for link in links):
            notice(
                "Some weights arrive at run time, so every run packs them again. If they are "
                "constants, bind them: tvm_ext.compile(..., params=...) or "
                "relax.transform.BindParams.",
                once=True,
            )
        cfg = Config(targets.hardware(self._target_of(anchor)), anchor.chosen.knobs)
        return Kernel(anchor.chosen.implementation, anchor.workload, cfg, arrives)

    def _target_of(self, anchor: Anchor) -> Target:
        return targets.host_of(self.target) if anchor.on_host else self.target

    def function(
        self, anchor: Anchor, kernel: Kernel, arguments: Sequence[Shaped]
    ) -> tvm.ir.GlobalVar:
        """The global variable of the layer's function."""
        implementation, choice = kernel.implementation, anchor.chosen
        replaced = overrides.schedules.get().get(anchor.name)
        key = (
            kernel.workload,
            implementation.name,
            kernel.layout,
            kernel.out_layout,
            str(arguments[0].dtype),
            repr(choice.knobs),
            id(replaced),
            anchor.on_host,
        )
        if key not in self._made:
            definition = kernel.define(arguments)
            func = _scheduled(definition, replaced)
            if kernel.variables:  # A call's results come last.
                params, inputs, end = list(func.params), len(arguments), len(definition.shapes)
                params = [*params[:inputs], *params[end:], *params[inputs:end]]
                func = tirx.PrimFunc(params, func.body, attrs=func.attrs)
            self._made[key] = definition, self.builder.add_func(func, anchor.name)
        definition, callee = self._made[key]
        device = "host" if anchor.on_host else self.target.kind.name
        details = Details(
            callee.name_hint,
            str(kernel.workload),
            (kernel.layout, kernel.out_layout),
            definition.kernel.cfg.values(),
            anchor.absorbed,
            choice.alternatives,
            device if targets.is_gpu(self.target) else "",
        )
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


def _scheduled(definition: Definition, replaced: Schedule | None) -> tirx.PrimFunc:
    """`finished`, and from the cache if nothing but this package's own code makes it."""
    kernel, key = definition.kernel, None
    knobs = kernel.cfg.values()
    if kernel.implementation.ships and not replaced:
        facts = kernel.implementation.name, kernel.reads, kernel.writes, definition.shapes
        dtypes = [str(each.dtype) for each in definition.tensors]
        text = repr([package_stamp(), dtypes, kernel.workload, kernel.cfg.hardware, knobs, facts])
        text += space.key if kernel.variables and (space := sizes.current.get()) else ""
        key = f"scheduled_{hashlib.sha256(text.encode()).hexdigest()[:32]}"
        if stored := kernel_cache.get(key):
            return tvm.ir.load_json(zlib.decompress(stored).decode())
    func = finished(definition.scheduled(replaced), kernel.cfg.hardware, definition.shapes)
    # A knob that only the schedule defines would be missed on the next occasion.
    if key and kernel.cfg.values() == knobs:
        kernel_cache.put(key, zlib.compress(tvm.ir.save_json(func).encode(), 1))
    return func


def finished(
    func: tirx.PrimFunc, hardware: Cpu | Gpu, shapes: Sequence[tuple[int, ...]] | None = None
) -> tirx.PrimFunc:
    """A scheduled function, lowered and sealed."""
    return sealed(lower(func, hardware, shapes))


def sealed(low: tirx.PrimFunc) -> tirx.PrimFunc:
    """A function of plain loops, marked so that later passes leave it alone."""
    # Relax's passes expect every PrimFunc to begin with a block.
    root = s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "root", low.body))
    marks = {"tirx.is_scheduled": True, "op_pattern": origin.OPAQUE_PATTERN}
    return low.with_body(root).without_attr(origin.ATTR).with_attrs(marks)
