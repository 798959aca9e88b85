"""Makes the `Target` that a name, a file or a description stands for."""

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

from tvm.target import Target, codegen, list_tags

from tvm_ext.hardware import cpu_file, gpus, libraries, probe, systems
from tvm_ext.hardware.cpus import ARCHITECTURES, FEATURES, PRESETS, Cpu, vector_unit
from tvm_ext.hardware.gpus import Gpu
from tvm_ext.support.errors import Error, gist, refusing_extremes, suggest
from tvm_ext.targets import facts, gpu_targets
from tvm_ext.targets.facts import (
    CPUINFO_NAMES,
    GPU_KINDS,
    host_arch,
    is_gpu,
    libs,
    required_features,
)
from tvm_ext.targets.options import Options

_MOST_THREADS = 4096
#: LLVM assumes doubles in a Cortex-M7's FPU, which many lack.
_EXTENSIONS = {
    "aarch64": ["+neon"],
    "armv7": ["+neon"],
    "thumbv7em": ["-fp64"],
    "wasm32": ["+simd128"],
}
#: What a triple alone stands for, where LLVM's own choice would have no vectors or no FPU.
_USUAL: dict[str, dict[str, Any]] = {
    "armv7a-": {"mattr": _EXTENSIONS["armv7"]},
    "thumbv7em-": {"mcpu": "cortex-m4"},
    "wasm32-": {"mattr": _EXTENSIONS["wasm32"]},
}

TargetSpec: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | Target | Cpu | Gpu


def target(
    spec: TargetSpec = "host",
    *,
    libs: str | Iterable[str] | None = None,
    precision: str | None = None,
    tf32: bool | None = None,
    threads: int | None = None,
    winograd: bool | None = None,
    device: int | str | None = None,
    host: TargetSpec | None = None,
    on_host: str | Iterable[object] | None = None,
    strict: bool | None = None,
) -> Target:
    """A TVM `Target` that carries its hardware description.

    `spec` is "host", a preset such as "raspberry-pi-4", the path of a CPU's TOML file, or
    anything that `Target` takes. `threads` is the number to plan for. `winograd=False` keeps to
    algorithms that never spread a NaN or an infinity beyond the outputs that depend on it.
    `libs` names the vendor libraries to use. `precision` is "float32", "tf32" or "float16";
    `tf32=True` also means "tf32".

    For a GPU: `device` is a device's number or a part of its name, `host` is
    the CPU beside it, and `on_host` lists the ops and layers to run there. `strict` refuses any
    other that the device cannot run.
    """
    base = _resolve(spec, device)
    config, options = _with_libraries(base, libs), Options.of(base)
    precision = _precision(base, precision, tf32)
    if precision == "float16" and config.get("arch") == "sm_90":
        config["arch"] = "sm_90a"  # Only this name has Hopper's fastest instructions.
    options = replace(
        options,
        precision=precision,
        winograd=options.winograd if winograd is None else bool(winograd),
    )
    if is_gpu(base):
        wishes = options.placement.updated(device, on_host, strict)
        described = isinstance(spec, Gpu) or (options.gpu and options.gpu.name in gpus.PRESETS)
        asks_driver = names_any_gpu(spec) or (device is not None and not described)
        gpu = gpu_targets.local(base.kind.name, device) if asks_driver else facts.gpu(base)
        beside = target(host or base.host or "host", threads=threads, winograd=options.winograd)
        if beside.kind.name != "llvm":
            raise Error("The host must be a CPU.", 'Give a name such as "host" or "rk3399".')
        options = replace(options, cpu=None, gpu=gpu, placement=wishes)
        return with_checked_libs(options.onto(config | {"host": beside}))
    if any(option is not None for option in (device, host, on_host, strict)):
        raise Error("device, host, on_host and strict apply to GPUs.", 'Use "opencl" or "cuda".')
    if base.kind.name != "llvm":
        return base if libs is None else Target(config | {"tag": ""})
    cpu = facts.described_cpu(base)
    threads = cpu.cores if threads is None else threads
    if not isinstance(threads, int) or not 1 <= threads <= _MOST_THREADS:
        raise Error(f"threads is {threads!r}.", f"Give a whole number from 1 to {_MOST_THREADS}.")
    cpu = replace(cpu, cores=threads)
    return with_checked_libs(replace(options, cpu=cpu, gpu=None).onto(config))


def _precision(base: Target, asked: str | None, tf32: bool | None) -> str:
    """Nothing, if neither the caller nor the target names one."""
    if tf32 and asked not in (None, "tf32"):
        raise Error(f"Both tf32 and the precision {asked!r} are asked for.", "Give one of them.")
    if asked is None and not tf32:
        carried = Options.of(base).precision
        return "" if carried == "tf32" and tf32 is not None else carried
    name, able = str("tf32" if tf32 else asked).strip().lower(), facts.precisions(base)
    if name not in able:
        hardware = (
            facts.hardware(base).name if base.kind.name in ("llvm", *GPU_KINDS) else base.kind
        )
        raise Error(f"{hardware} cannot compute in {name!r}.", f"It has: {', '.join(able)}.")
    return name


def emulated(spec: TargetSpec) -> Target:
    """`spec` as the target of an emulator, which alone takes the records measured on one."""
    real = target(spec)
    return replace(Options.of(real), emulated=True).onto(real.export())


def _with_libraries(base: Target, names: str | Iterable[str] | None) -> dict[str, Any]:
    config = dict(base.export())
    if names is not None:
        config.pop("libs", None)
        config |= {"libs": names} if (names := libraries.checked_names(names)) else {}
    return config


def with_checked_libs(target: Target) -> Target:
    """`target`, once its libraries suit it and, if it is this machine, are loaded."""
    for name in (names := libs(target)):
        libraries.check_suits(name, target.kind.name)
    if not names or not _is_this_machine(target):
        return target
    found = list(dict.fromkeys(map(libraries.require, names)))
    return target if found == names else Target({**target.export(), "libs": found})


def _is_this_machine(target: Target) -> bool:
    if host_arch(target) != probe.host_arch():
        return False
    return target.kind.name not in gpu_targets.NATIVE_KINDS or gpu_targets.has(target.kind.name)


def names_any_gpu(spec: TargetSpec | None) -> bool:
    """Whether `spec` leaves it to the driver to describe the device."""
    return isinstance(spec, str) and spec.strip() in GPU_KINDS


def _resolve(spec: TargetSpec, device: int | str | None) -> Target:
    if isinstance(spec, Target):
        return spec
    if isinstance(spec, Cpu):
        return for_cpu(spec)
    if isinstance(spec, Gpu):
        return _for_gpu(spec)
    if isinstance(spec, Mapping):
        return _from_config(dict(spec))
    if not isinstance(spec, str | os.PathLike):
        raise Error(f"A target cannot be {type(spec).__name__}.", 'Give a name such as "host".')
    name = os.fspath(spec).strip()
    if name.lower() == "host":
        return _host()
    if name.lower() in PRESETS:
        return for_cpu(PRESETS[name.lower()])
    if preset := systems.PRESETS.get(name.lower()):
        return for_cpu(PRESETS[preset.cpu], preset.triple)
    if name.lower() in gpus.PRESETS:
        return _for_gpu(gpus.PRESETS[name.lower()])
    if name.lower().endswith(".toml"):
        return for_cpu(cpu_file.read(Path(name)))
    if name.startswith("{"):
        return _from_config(_parsed(name))
    if name in gpu_targets.NATIVE_KINDS:
        return Target(gpu_targets.settings(name, device))
    if name in Target.list_kinds() or name in list_tags():
        return Target(name)
    if name.startswith("llvm "):
        remedy = 'TVM no longer parses flags. Write JSON: {"kind": "llvm", "mcpu": "haswell"}'
    else:
        presets = [*PRESETS, *systems.PRESETS, *gpus.PRESETS]
        remedy = suggest(name, ["host", "llvm", "opencl", "cuda", *presets])
        remedy += " Or give a TVM tag or a .toml file."
    raise Error(f"Unknown target {name!r}.", remedy)


def _parsed(text: str) -> dict[str, Any]:
    with refusing_extremes("The target"):
        try:
            return dict(json.loads(text))
        except json.JSONDecodeError as error:
            raise Error(f"The target is not valid JSON: {error}.") from None


def _from_config(config: dict[str, Any]) -> Target:
    for each in (config, config.get("host")):
        if isinstance(each, dict) and each.get("kind") == "llvm" and each.get("mtriple"):
            _check_triple(str(each["mtriple"]))
    triple = str(config.get("mtriple", ""))
    if config.get("kind") == "llvm" and "eabi" in triple:
        # TVM would pass floats in the FPU's registers, whatever the triple says.
        config = {"mfloat-abi": "hard" if triple.endswith("hf") else "soft"} | config
    if config.get("kind") == "llvm" and not {"mcpu", "mattr"} & config.keys():
        config = next((x for start, x in _USUAL.items() if triple.startswith(start)), {}) | config
    if config.get("kind") == "llvm" and "mcpu" in config:
        # LLVM would only log an unknown CPU, and then build for a generic one.
        triple = triple or str(codegen.llvm_get_system_triple())
        if not codegen.llvm_is_valid_cpu(str(config["mcpu"]), triple):
            known = codegen.llvm_get_cpu_archlist(Target({"kind": "llvm", "mtriple": triple}))
            remedy = suggest(str(config["mcpu"]), map(str, known))
            raise Error(f"LLVM knows no CPU {config['mcpu']!r} for {triple}.", remedy)
    try:
        return Target(config)
    except (ValueError, TypeError, RuntimeError, OverflowError) as error:
        raise Error(f"TVM refuses the target: {gist(error)}") from None


def _check_triple(triple: str) -> None:
    """TVM crashes when it is asked about an architecture that its LLVM lacks."""
    known = list(map(str, codegen.llvm_get_targets()))
    if not triple.startswith((*known, "amd64", "i486", "i586", "i686")):
        raise Error(f"LLVM has no back end for {triple!r}.", suggest(triple.split("-")[0], known))


def for_cpu(cpu: Cpu, triple: str | None = None) -> Target:
    """The target for `cpu`, under its usual system or that of `triple`."""
    if cpu.arch not in ARCHITECTURES:
        raise Error(f"Unknown architecture {cpu.arch!r}.", suggest(cpu.arch, ARCHITECTURES))
    config: dict[str, Any] = {"kind": "llvm", "mcpu": cpu.mcpu}
    config["mtriple"] = triple or ARCHITECTURES[cpu.arch][0]
    if extensions := _EXTENSIONS.get(cpu.arch):
        config["mattr"] = list(extensions)
    implied = facts.kernel_features(_from_config(config))
    for feature in (each for each in cpu.features if each not in implied):
        if feature not in (known := FEATURES.get(cpu.arch, {})):
            raise Error(f"{cpu.arch} has no feature {feature!r}.", suggest(feature, known))
        config.setdefault("mattr", []).append(f"+{feature}")
    return Options(cpu).onto(_from_config(config).export())


def _for_gpu(gpu: Gpu) -> Target:
    return Options(gpu=gpu).onto({"kind": "opencl"})


def _host() -> Target:
    config: dict[str, Any] = {"kind": "llvm", "mcpu": str(codegen.llvm_get_system_cpu())}
    cpu = probe.host_cpu()
    # A hypervisor may hide extensions that the CPU's model name promises.
    promised = required_features(Target(config))
    hidden = probe.missing_features(promised, cpu.arch, probe.host_cpuinfo())
    if hidden:
        names = CPUINFO_NAMES[cpu.arch]
        config["mattr"] = [f"-{name}" for name, flag in names.items() if flag in hidden]
    lanes, registers = vector_unit(cpu.arch, set(promised) - set(hidden))
    mcpu = config["mcpu"]
    cpu = replace(cpu, name=mcpu, mcpu=mcpu, lanes=lanes, registers=registers)
    return Options(cpu).onto(config)
