"""Describes another machine's CPU, given a way to read its /proc and /sys."""

import math
import re
from collections.abc import Callable

from tvm_ext.boards.description import Description
from tvm_ext.hardware import probe
from tvm_ext.hardware.cpus import KIB, architecture

#: Gives a file's text, or "" if there is none.
Reader = Callable[[str], str]

_CPUS = "/sys/devices/system/cpu"
#: Every file that `describe` may read, as shell patterns.
FILES = (
    "/proc/cpuinfo",
    "/proc/self/status",
    "/sys/fs/cgroup/cpu.max",
    f"{_CPUS}/cpu[0-9]*/topology/thread_siblings_list",
    *(f"{_CPUS}/cpu[0-9]*/cache/index*/{name}" for name in ("level", "type", "size")),
    f"{_CPUS}/cpu[0-9]*/cache/index*/shared_cpu_list",
)


def describe(machine: str, read: Reader, threads: str = "") -> Description:
    """`machine` is the board's `uname -m`, and `threads` its TVM_NUM_THREADS."""
    cpuinfo = read("/proc/cpuinfo")
    mask = re.search(r"^Cpus_allowed_list:(.*)$", read("/proc/self/status"), re.MULTILINE)
    cpus = _expand(mask[1] if mask else "") or list(range(max(cpuinfo.count("processor"), 1)))
    cores = len({_siblings(read, cpu)[0] for cpu in cpus})
    if quota := re.match(r"(\d+) (\d+)", read("/sys/fs/cgroup/cpu.max")):
        cores = min(cores, math.ceil(int(quota[1]) / int(quota[2])))
    if re.fullmatch(r"[1-9][0-9]{0,2}", threads):
        cores = int(threads)

    # An emulator shows its guest the host's files.
    looks_x86 = re.search(r"^flags\s*:", cpuinfo, re.MULTILINE) is not None
    if cpuinfo and looks_x86 != (architecture(machine) == "x86_64"):
        return Description(probe.cpu_from_facts(machine, "", cores, None, None), None, True)
    # The big cores of a mixed chip come last, and they give the chip its name.
    caches = _data_caches(read, cpus[-1] if not looks_x86 else cpus[0])
    cpu = probe.cpu_from_facts(machine, cpuinfo, cores, caches.get("1"), caches.get("2"))
    return Description(cpu, tuple(sorted(probe.flags(cpuinfo))) or None, False)


def _data_caches(read: Reader, cpu: int) -> dict[str, int]:
    """By level, one core's part of each data cache."""
    caches = {}
    for index in range(4):
        folder = f"{_CPUS}/cpu{cpu}/cache/index{index}"
        size = re.match(r"(\d+)K", read(f"{folder}/size"))
        if size and read(f"{folder}/type").strip() != "Instruction":
            sharers = len(_expand(read(f"{folder}/shared_cpu_list"))) // len(_siblings(read, cpu))
            caches[read(f"{folder}/level").strip()] = int(size[1]) * KIB // max(sharers, 1)
    return caches


def _siblings(read: Reader, cpu: int) -> list[int]:
    return _expand(read(f"{_CPUS}/cpu{cpu}/topology/thread_siblings_list")) or [cpu]


def _expand(cpu_list: str) -> list[int]:
    spans = re.findall(r"(\d+)(?:-(\d+))?", cpu_list)
    return [cpu for first, last in spans for cpu in range(int(first), int(last or first) + 1)]
