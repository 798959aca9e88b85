"""What a TVM `Target` says of its hardware, its libraries and the user's wishes."""

import functools
import json
import re
from dataclasses import replace
from typing import Any

from tvm.target import Target, codegen

from tvm_ext.hardware import libraries, probe
from tvm_ext.hardware.cpus import FEATURES, KIB, PRESETS, Cpu, architecture, vector_unit
from tvm_ext.hardware.gpus import Gpu
from tvm_ext.targets import gpu_targets
from tvm_ext.targets.options import Options, Placement

GPU_KINDS = gpu_targets.KINDS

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


def precision(target: Target) -> str:
    """The precision that the user asked for."""
    return Options.of(target).precision or "float32"


def precisions(target: Target) -> list[str]:
    """Those that the hardware can do."""
    if not is_gpu(target):
        has_halves = target.kind.name == "llvm" and "fullfp16" in kernel_features(target)
        return ["float32", *["float16"] * has_halves]
    return ["float32", *["tf32"] * (gpu(target).capability >= 80), "float16"]


def is_emulated(target: Target) -> bool:
    """Whether `target` stands for an emulator."""
    return Options.of(target).emulated


def hardware(target: Target) -> Any:
    """`gpu` for a GPU's target, and otherwise `cpu`. Which it is, only the caller knows."""
    return gpu(target) if is_gpu(target) else cpu(target)


def gpu(target: Target) -> Gpu:
    """The device that a GPU's target carries, or else the one that its attributes imply."""
    device = Options.of(target).gpu or gpu_targets.implied(target)
    arch = re.fullmatch(r"sm_(\d+)\w?", str(target.attrs.get("arch", "")))
    return replace(device, capability=int(arch[1])) if arch else device


def cpu(target: Target) -> Cpu:
    """`described_cpu`, as the templates see it.

    In float16 a block of channels is one register of halves, and so a pair of registers of floats.
    """
    chip = described_cpu(target)
    is_half = precision(target) == "float16"
    return replace(chip, lanes=2 * chip.lanes, registers=chip.registers // 2) if is_half else chip


def described_cpu(target: Target) -> Cpu:
    """The CPU that a CPU's target carries, or else the one that its attributes imply."""
    if carried := Options.of(target).cpu:
        return replace(carried, features=kernel_features(target))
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
    features = kernel_features(target)
    return Cpu(mcpu, arch, mcpu, max(cores, 1), lanes, registers, like.l1, like.l2, features)


@functools.lru_cache(maxsize=256)
def kernel_features(target: Target) -> tuple[str, ...]:
    """Those of `FEATURES` that LLVM may use. It aborts on an instruction of any other."""
    known = FEATURES.get(_arch(target), {})
    enabled = codegen.llvm_get_cpu_features(target) if known else ()
    return tuple(name for name in known if name in enabled)


def is_gpu(target: Target) -> bool:
    """Whether `target` takes the GPU templates."""
    return target.kind.name in GPU_KINDS


def placement(target: Target) -> Placement:
    """Which device to use, and what to run on the host instead."""
    return Options.of(target).placement


def host_of(gpu_target: Target) -> Target:
    """The CPU beside a GPU. It takes the GPU's channel block, so a copy never changes layout."""
    beside = gpu_target.host or Target("llvm")
    blocked = replace(cpu(beside), lanes=gpu(gpu_target).lanes)
    options = replace(Options.of(beside), cpu=blocked, winograd=allows_winograd(gpu_target))
    return options.onto(beside.export())


def allows_winograd(target: Target) -> bool:
    """False if the user switched Winograd off."""
    return Options.of(target).winograd


def is_portable(target: Target) -> bool:
    """Whether this is the bare "llvm" target, which assumes nothing about the CPU."""
    return (
        target.kind.name == "llvm"
        and not {"mcpu", "mattr"} & set(target.attrs)
        and cpu(target).arch == probe.host_arch()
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
        chip = cpu(target)
        found |= {"cpu", chip.arch, chip.name}
        found |= {"arm", "arm_cpu"} if chip.is_arm else {"x86"} if chip.arch == "x86_64" else set()
    elif is_gpu(target):
        device = gpu(target)
        # The family "cpu" would draw in the strategies for LLVM.
        found |= {"gpu", device.name, device.family} - {"cpu"}
    return found


def _arch(target: Target) -> str:
    return architecture(str(target.attrs.get("mtriple", "")) or probe.host_arch())
