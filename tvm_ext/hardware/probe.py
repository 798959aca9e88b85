"""Finds out what a machine's CPU is, from the files that Linux keeps about it."""

import functools
import math
import os
import platform
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from tvm_ext.hardware.cpus import (
    ARCHITECTURES,
    FEATURES,
    KIB,
    PRESETS,
    Cpu,
    architecture,
    vector_unit,
)
from tvm_ext.support.errors import Error

SYSFS = Path("/sys/devices/system/cpu")
CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")

_ARM_PARTS = {
    0xC07: "cortex-a7",
    0xD03: "cortex-a53",
    0xD05: "cortex-a55",
    0xD08: "cortex-a72",
    0xD0B: "cortex-a76",
    0xD0C: "neoverse-n1",
}


def flags(cpuinfo: str) -> set[str]:
    """The features that the first processor of a /proc/cpuinfo lists."""
    line = re.search(r"^(?:flags|Features)\s*:(.*)$", cpuinfo, re.MULTILINE)
    return set(line[1].split()) if line else set()


def missing_features(required: Iterable[str], machine: str, cpuinfo: str) -> list[str]:
    """Those of `required` that the CPU lacks; none if `cpuinfo` does not describe `machine`."""
    # An emulator shows its guest the host's /proc/cpuinfo.
    heading = "flags" if architecture(machine) == "x86_64" else "Features"
    if not re.search(rf"^{heading}\s*:", cpuinfo, re.MULTILINE):
        return []
    return sorted(set(required) - flags(cpuinfo))


def cpu_from_facts(machine: str, cpuinfo: str, cores: int, l1: int | None, l2: int | None) -> Cpu:
    """Describe a machine from its `uname -m`, its /proc/cpuinfo and whatever else is known."""
    arch = architecture(machine)
    features = flags(cpuinfo) if arch == "x86_64" else set()
    mcpu = ARCHITECTURES.get(arch, ("", "generic"))[1]
    if {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"} <= features:
        mcpu = "x86-64-v4"
    elif {"avx2", "fma", "bmi2"} <= features:
        mcpu, features = "x86-64-v3", {"avx"}
    else:
        features = set()
    cpu = Cpu(mcpu, arch, mcpu, cores, *vector_unit(arch, features), 32 * KIB, 256 * KIB)
    # With big and little cores, the higher part number is the bigger core.
    parts = sorted(int(part, 16) for part in re.findall(r"CPU part\s*:\s*0x([0-9a-f]+)", cpuinfo))
    if parts and parts[-1] in _ARM_PARTS and PRESETS[_ARM_PARTS[parts[-1]]].arch == arch:
        cpu = PRESETS[_ARM_PARTS[parts[-1]]]
    listed = flags(cpuinfo) if mcpu != "x86-64" else set()
    found = {name for name, flag in FEATURES.get(arch, {}).items() if flag in listed}
    cpu = replace(cpu, features=tuple(found.union(cpu.features)))
    return replace(cpu, cores=cores, l1=l1 or cpu.l1, l2=l2 or cpu.l2)


@functools.cache
def host_cpuinfo() -> str:
    """This machine's /proc/cpuinfo, or nothing where there is none."""
    return _read(Path("/proc/cpuinfo"))


def host_arch() -> str:
    """This machine's architecture."""
    return architecture(platform.machine())


def host_cpu() -> Cpu:
    """This machine, as far as this process may use it."""
    return cpu_from_facts(platform.machine(), host_cpuinfo(), thread_count(), _cache(1), _cache(2))


def allowed_cpus() -> list[int]:
    """The logical CPUs of this thread's affinity mask."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def physical_cores() -> list[int]:
    """One allowed logical CPU for each physical core: siblings share their FMA units."""
    by_core: dict[str, int] = {}
    for cpu in allowed_cpus():
        by_core.setdefault(_siblings(cpu), cpu)
    return list(by_core.values())


def thread_count() -> int:
    """TVM_NUM_THREADS, or else every physical core that the affinity and the CPU quota allow."""
    asked = os.environ.get("TVM_NUM_THREADS", "").strip()
    if asked:
        if not (asked.isascii() and asked.isdigit() and len(asked) < 9 and 1 <= int(asked) <= 4096):
            raise Error(f"TVM_NUM_THREADS is {asked[:20]!r}.", "Set it to a number from 1 to 4096.")
        return int(asked)
    # TVM falls back on OpenMP's setting, which job schedulers use to give a process its share.
    if shared := re.fullmatch(r"[1-9]\d{0,2}", os.environ.get("OMP_NUM_THREADS", "").strip()):
        return int(shared[0])
    count = len(physical_cores())
    quota = re.fullmatch(r"(\d+) (\d+)", _read(CPU_QUOTA))
    return min(count, math.ceil(int(quota[1]) / int(quota[2]))) if quota else count


def _siblings(cpu: int) -> str:
    return _read(SYSFS / f"cpu{cpu}/topology/thread_siblings_list") or str(cpu)


def _cache(level: int) -> int | None:
    """One core's part of the data cache at `level`."""
    cpu = allowed_cpus()[0]
    for index in sorted((SYSFS / f"cpu{cpu}/cache").glob("index*")):
        size = re.fullmatch(r"(\d+)K", _read(index / "size"))
        if size and _read(index / "level") == str(level) and _read(index / "type") != "Instruction":
            sharers = _count(_read(index / "shared_cpu_list")) // _count(_siblings(cpu))
            return int(size[1]) * KIB // max(sharers, 1)
    return None


def _count(cpu_list: str) -> int:
    spans = re.findall(r"(\d+)(?:-(\d+))?", cpu_list)
    return sum(int(last or first) - int(first) + 1 for first, last in spans) or 1


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
