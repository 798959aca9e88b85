"""From a model file to a compiled model, and back from a saved one."""

import contextlib
import platform
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import tvm
from tvm import relax
from tvm.target import Target

from tvm_ext import passes, targets
from tvm_ext._tvm import patching
from tvm_ext.codegen import building
from tvm_ext.hardware import probe
from tvm_ext.hooks import pipelines
from tvm_ext.kernels import layer
from tvm_ext.passes import vm, zero_copy
from tvm_ext.passes.copies import HOST_INPUTS
from tvm_ext.records import store
from tvm_ext.runtime import saved
from tvm_ext.runtime.model import Loaded, Model
from tvm_ext.runtime.signature import INPUT_NAMES, Signature
from tvm_ext.support import files, progress
from tvm_ext.support.errors import Error, suggest
from tvm_ext.targets import gpu_targets

Shapes = Mapping[str, Sequence[int]]


def import_model(
    model: Any, shapes: Shapes | None = None, *, example_inputs: Any = None
) -> tvm.IRModule:
    """An ONNX, TFLite or PyTorch model, or a built-in one, as Relax with its weights bound.

    `shapes` gives or overrides the shapes of inputs. An `nn.Module` needs `example_inputs`.
    """
    from tvm_ext import frontends  # loads ONNX, which `import tvm_ext` has no time for

    progress.report("Importing the model")
    return frontends.import_model(model, shapes, example_inputs=example_inputs)


def compile(
    model: Any,
    target: targets.TargetSpec = "host",
    shapes: Shapes | None = None,
    records: Any = None,
    *,
    params: Mapping[str, Any] | None = None,
    example_inputs: Any = None,
) -> Model:
    """Compile whatever `import_model` takes, or an `IRModule` with a function "main".

    `records` is a tuning log, or several. `params` binds parameters of "main" as constants: by
    name, or as the {"main": [...]} that `relax.frontend.detach_params` returns.
    """
    chosen = supported_target(target)
    with applying(records):
        planned = plan(prepare(model, shapes, params, example_inputs), chosen)
    code = building.build(planned.lowered, chosen)
    return Model(code, planned.manifest, planned.layers, targets.placement(chosen).device)


def applying(records: Any) -> contextlib.AbstractContextManager[Any]:
    """A block in which the `records` of `compile` are in force."""
    return contextlib.nullcontext() if records is None else store.applying(store.load(records))


def load(path: files.PathLike, *, device: int | str | None = None) -> Model:
    """A model that `Model.save` wrote. It is native code: load only files that you trust.

    For OpenCL, `device` is a device's number or a part of its name.
    """
    manifest = saved.read_manifest(path)
    manifest.check_device(device)
    manifest.check_runs_on(platform.machine(), probe.host_cpuinfo())
    if manifest.kind in gpu_targets.NATIVE_KINDS:
        gpu_targets.handle(manifest.kind, device)  # Without a runtime, the file would not load.
    return Model(Loaded(path, manifest), manifest, None, device)


def supported_target(spec: targets.TargetSpec) -> Target:
    """The target for `spec`, which must be a CPU or a GPU."""
    target = targets.target(spec)
    if target.kind.name != "llvm" and not targets.is_gpu(target):
        raise Error(
            f"tvm_ext has no schedules for the target {target.kind.name!r}.",
            'Choose a CPU, "opencl" or "cuda", or give the imported module to tvm.compile.',
        )
    return target


def prepare(
    model: Any, shapes: Shapes | None = None, params: Any = None, example_inputs: Any = None
) -> tvm.IRModule:
    """The module to compile, with its weights bound."""
    if not isinstance(model, tvm.IRModule):
        model = import_model(model, shapes, example_inputs=example_inputs)
    elif shapes or example_inputs is not None:
        raise Error("An IRModule already has its shapes.", "Give them to import_model instead.")
    if "main" not in model or not isinstance(model["main"], relax.Function):
        raise Error('The module has no Relax function called "main".')
    return _bind(model, params) if params else model


@dataclass(frozen=True)
class Plan:
    """A model whose every choice is made; only code generation is left."""

    lowered: tvm.IRModule
    target: Target
    manifest: saved.Manifest
    layers: list[layer.Layer]

    def executable(self) -> Any:
        """TVM's own build of it, in which each kernel has its name and its source."""
        return building.Whole(self.lowered, self.target).runnable()


def plan(mod: tvm.IRModule, target: Target) -> Plan:
    """Select, schedule and lower."""
    signature, shared = Signature.of(mod["main"]), {}
    with building.blaming_tvm(), target:
        if patching.enabled():
            pipelines.hint_if_portable(target)
            mod, layers = passes.optimize(mod, target, open_ends=True)
            if not targets.is_gpu(target):
                mod, shared["shared_inputs"] = zero_copy.accept_unaligned_inputs(mod)
                shared["shared_outputs"] = zero_copy.fresh_outputs(mod)
            mod = vm.finish(mod, target)
        elif targets.is_gpu(target):
            mod, layers = relax.get_default_pipeline(target)(mod), []
        else:
            mod, layers = relax.get_pipeline("default")(mod), []
    host = (target.host or Target("llvm")) if targets.is_gpu(target) else target
    cpu = targets.hardware(host)
    described: dict[str, Any] = {"cpu": asdict(cpu), "tvm": targets.as_json(target), **shared}
    if targets.is_gpu(target):
        described["gpu"] = asdict(targets.hardware(target))
        described["host_inputs"] = list(map(int, mod["main"].attrs.get(HOST_INPUTS, [])))
    features = tuple(targets.required_features(host))
    manifest = saved.Manifest(
        cpu.arch, features, described, signature, list(map(layer.row, layers))
    )
    return Plan(saved.with_manifest(mod, manifest), target, manifest, layers)


def _bind(mod: tvm.IRModule, params: Mapping[str, Any]) -> tvm.IRModule:
    main = mod["main"]
    ports = dict(zip(main.params, Signature.of(main).inputs, strict=True))
    by_name = {port.name: var for var, port in ports.items()}
    if isinstance(detached := params.get("main"), Sequence) and "main" not in by_name:
        if len(detached) > len(by_name):
            raise Error(f"params has {len(detached)} values for {len(by_name)} parameters.")
        params = dict(zip(list(by_name)[len(by_name) - len(detached) :], detached, strict=True))
    values = {}
    for name, value in params.items():
        if name not in by_name:
            raise Error(f"main has no parameter {name!r}.", suggest(str(name), by_name))
        port = ports[by_name[name]]
        values[by_name[name]] = relax.const(port.accept(value), port.dtype)
    left = [name for name in by_name if name not in params]
    mod = mod.clone()
    mod["main"] = main.bind_params(values).without_attr("num_input").with_attr(INPUT_NAMES, left)
    return mod
