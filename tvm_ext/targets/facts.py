"""What a TVM `Target` says of its hardware, its libraries and the user's wishes."""

import json
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from tvm.target import Target, codegen

from tvm_ext.hardware import libraries, probe
from tvm_ext.hardware.cpus import KIB, PRESETS, Cpu, architecture, vector_unit
from tvm_ext.hardware.gpus import Gpu
from tvm_ext.targets import gpu_targets
from tvm_ext.targets.gpu_targets import Placement

GPU_KINDS = gpu_targets.KINDS

#: `Target` refuses keys that it does not know, so our facts travel as JSON in its "model".
MODEL_PREFIX = "tvm_ext/1:"
TF32 = "tf32"

#: LLVM's names for the extensions that its code generator may use, and /proc/cpuinfo's.
CPUINFO_NAMES = {
    "x86_64": {
        name: name
        for name in (
            *("ssse3", "sse4a", "popcnt", "movbe", "bmi2", "f16c", "gfni", "xop", "tbm"),
            *("avx", "avx2", "fma", "fma4", "avx512f", "avx512bw", "avx512cd", "avx512dq"),
            *("avx512vl", "avx512ifma", "avx512vbmi"),
        )
    }
    | {f"avx512{name}": f"avx512_{name}" for name in ("vbmi2", "vnni", "bitalg", "vpopcntdq")}
    | {"avx512bf16": "avx512_bf16", "avx512fp16": "avx512_fp16", "avxvnni": "avx_vnni"}
    | {"sse3": "pni", "sse4.1": "sse4_1", "sse4.2": "sse4_2", "bmi": "bmi1", "lzcnt": "abm"},
    "aarch64": {"fullfp16": "asimdhp", "dotprod": "asimddp", "rdm": "asimdrdm"}
    | {name: name for name in ("sve", "sve2", "i8mm", "bf16")},
    "armv7": {"neon": "neon", "vfp4": "vfpv4"},
}


def libs(target: Target) -> list[str]:
    """The libraries that the target names."""
    return [str(name) for name in target.attrs.get("libs", ())]


def host_arch(target: Target) -> str:
    """The architecture of the CPU that runs the model, or calls its GPU."""
    return _arch((target.host or Target("llvm")) if is_gpu(target) else target)


def allows_tf32(target: Target) -> bool:
    """Whether the user asked for TF32."""
    return TF32 in map(str, target.keys)


def hardware(target: Target) -> Any:
    """The `Cpu` or `Gpu` that a target carries, or else the one that its attributes imply."""
    if facts := carried(target):
        return Gpu(**facts["gpu"]) if "gpu" in facts else Cpu(**facts["cpu"])
    if is_gpu(target):
        return gpu_targets.implied(target)
    arch = _arch(target)
    mcpu = str(target.attrs.get("mcpu", "generic"))
    lanes, registers = vector_unit(arch, set(required_features(target)))
    if mcpu in PRESETS:
        like = PRESETS[mcpu]
    elif arch == probe.host_arch():
        like = probe.host_cpu()
    else:
        like = Cpu(mcpu, arch, mcpu, 4, lanes, registers, l1=32 * KIB, l2=256 * KIB)
    cores = int(target.attrs.get("num-cores", like.cores))
    return Cpu(mcpu, arch, mcpu, max(cores, 1), lanes, registers, like.l1, like.l2)


def is_gpu(target: Target) -> bool:
    """Whether `target` takes the GPU templates."""
    return target.kind.name in GPU_KINDS


def placement(target: Target) -> Placement:
    """Which device to use, and what to run on the host instead."""
    return Placement.from_json(carried(target).get("placement", {}))


def host_of(gpu_target: Target) -> Target:
    """The CPU beside a GPU. It takes the GPU's channel block, so a copy never changes layout."""
    beside = gpu_target.host or Target("llvm")
    cpu = replace(hardware(beside), lanes=hardware(gpu_target).lanes)
    return carrying(beside.export(), cpu, allows_winograd(gpu_target))


def allows_winograd(target: Target) -> bool:
    """False if the user switched Winograd off."""
    return bool(carried(target).get("winograd", True))


def is_portable(target: Target) -> bool:
    """Whether this is the bare "llvm" target, which assumes nothing about the CPU."""
    return (
        target.kind.name == "llvm"
        and not {"mcpu", "mattr"} & set(target.attrs)
        and hardware(target).arch == probe.host_arch()
    )


def required_features(target: Target) -> list[str]:
    """The /proc/cpuinfo flags that code built for `target` needs."""
    names = CPUINFO_NAMES.get(_arch(target), {})
    enabled = codegen.llvm_get_cpu_features(target)
    return sorted(flag for name, flag in names.items() if name in enabled)


def as_json(target: Target) -> dict[str, Any]:
    """The dict that `Target` would make `target` from."""
    return json.loads(str(target))


def keys(target: Target) -> set[str]:
    """The names under which a strategy may be registered to apply to `target`."""
    found = {target.kind.name, *map(str, target.keys)}
    found |= {libraries.KEY_PREFIX + name for name in libs(target)}
    if target.kind.name == "llvm":
        cpu = hardware(target)
        found |= {"cpu", cpu.arch, cpu.name}
        found |= {"arm", "arm_cpu"} if cpu.is_arm else {"x86"} if cpu.arch == "x86_64" else set()
    elif is_gpu(target):
        gpu = hardware(target)
        # The family "cpu" would draw in the strategies for LLVM.
        found |= {"gpu", gpu.name, gpu.family} - {"cpu"}
    return found


def _arch(target: Target) -> str:
    return architecture(str(target.attrs.get("mtriple", "")) or probe.host_arch())


def carried(target: Target) -> dict[str, Any]:
    model = str(target.attrs.get("model", ""))
    return json.loads(model.removeprefix(MODEL_PREFIX)) if model.startswith(MODEL_PREFIX) else {}


def carrying(config: Mapping[str, Any], cpu: Cpu, winograd: bool = True) -> Target:
    facts = json.dumps({"cpu": asdict(cpu), "winograd": winograd}, separators=(",", ":"))
    return Target({**config, "tag": "", "num-cores": cpu.cores, "model": MODEL_PREFIX + facts})
