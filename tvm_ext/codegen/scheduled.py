"""From a module of operators to one of scheduled kernels, with all that is known about it."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import tvm
from tvm import relax
from tvm.target import Target

from tvm_ext import passes, targets
from tvm_ext._tvm import patching
from tvm_ext.kernels import layer, spectra
from tvm_ext.passes import shape_rules, vm, widening, zero_copy
from tvm_ext.passes.copies import HOST_INPUTS
from tvm_ext.runtime import saved
from tvm_ext.runtime.signature import Signature
from tvm_ext.support import size_rules
from tvm_ext.support.errors import Error, gist, notice
from tvm_ext.support.relax_utils import static_shape, tensor_types


@dataclass(frozen=True)
class Scheduled:
    """A model whose every choice is made; only code generation is left."""

    module: tvm.IRModule
    target: Target
    manifest: saved.Manifest
    layers: list[layer.Layer]
    #: Whether `module` is stock TVM's, which is already finished for its virtual machine.
    is_stock: bool = False
    #: On its named sizes, if it has any.
    rules: size_rules.Rules | None = None
    #: What its transformed constants were made from.
    sources: spectra.Sources = field(default_factory=dict)
    #: Whether it will be linked with what `kept_memory` calls.
    keeps_memory: bool = False

    @property
    def output_shapes(self) -> list[tuple[int, ...]]:
        """One that depends on the data has -1 for each size."""
        with size_rules.within(self.rules):
            types = tensor_types(self.module["main"].ret_ty)
            return [static_shape(ty) or (-1,) * getattr(ty, "ndim", 0) for ty in types]

    @functools.cached_property
    def lowered(self) -> tvm.IRModule:
        """The module for the virtual machine."""
        with blaming_tvm(), self.target:
            mod = self.module
            mod = mod if self.is_stock else vm.finish(mod, self.target, self.keeps_memory)
        return with_manifest(mod, self.manifest)

    def executable(self) -> relax.VMExecutable:
        """TVM's own build of it, in which each kernel has its name and its source."""
        with blaming_tvm(), self.target:
            return relax.build(self.lowered, self.target, relax_pipeline=None)


@contextlib.contextmanager
def blaming_tvm() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, IndexError) as error:
        raise Error(f"TVM could not compile the model: {gist(error)}") from error


def optimize(
    mod: tvm.IRModule, target: Target, open_ends: bool = False
) -> tuple[tvm.IRModule, list[layer.Layer]]:
    """Our passes, as both `tvm_ext.compile` and TVM's own pipelines run them."""
    if targets.is_portable(target):
        notice(
            'The target "llvm" runs on any CPU of this kind, so it uses baseline vectors only. '
            'For this machine, tvm_ext.target("host") is several times faster.',
            once=True,
        )
    with target:
        return passes.optimize(mod, target, open_ends=open_ends)


def schedule(mod: tvm.IRModule, target: Target) -> Scheduled:
    """Select and schedule the layers of "main"."""
    return shape_rules.opening(mod, target, functools.partial(_schedule, target=target))


def _schedule(mod: tvm.IRModule, target: Target) -> Scheduled:
    target = widening.target_for(mod, target)
    signature, on_gpu = Signature.of(mod["main"]), targets.is_gpu(target)
    host = (target.host or Target("llvm")) if on_gpu else target
    cpu, layers = targets.hardware(host), list[layer.Layer]()
    facts: dict[str, Any] = {"cpu": asdict(cpu), "tvm": targets.as_json(target)}
    with blaming_tvm(), target, spectra.collecting() as sources:
        if patching.enabled():
            mod, layers = optimize(mod, target, open_ends=True)
            if not on_gpu:
                mod, facts["shared_inputs"] = zero_copy.accept_unaligned_inputs(mod)
                facts["shared_outputs"] = zero_copy.fresh_outputs(mod)
        else:
            mod = (relax.get_default_pipeline(target) if on_gpu else relax.get_pipeline("default"))(
                mod
            )
    if on_gpu:
        facts["gpu"] = asdict(targets.hardware(target))
        facts["host_inputs"] = list(map(int, mod["main"].attrs.get(HOST_INPUTS, [])))
    if rules := size_rules.active():
        mod = shape_rules.completed(mod, target)
        signature = replace(signature, rules=rules.stated)
    features = tuple(targets.required_features(host))
    manifest = saved.Manifest(cpu.arch, features, facts, signature, list(map(layer.row, layers)))
    return Scheduled(mod, target, manifest, layers, not patching.enabled(), rules, sources)


def with_manifest(mod: tvm.IRModule, manifest: saved.Manifest) -> tvm.IRModule:
    """A lowered module, with a function that returns the manifest's text."""
    function = relax.Function([], tvm.ir.StringImm(manifest.text()))
    mod = mod.clone()
    mod[saved.MANIFEST_FUNCTION] = function.with_attr("global_symbol", saved.MANIFEST_FUNCTION)
    return mod
