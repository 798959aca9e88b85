"""Descriptions of other machines, from made-up /proc and /sys."""

from collections import defaultdict

from tvm_ext.boards import facts
from tvm_ext.boards.description import Description

CPUS = "/sys/devices/system/cpu"
ARM_CORE = "processor\t: {}\nFeatures\t: fp asimd crc32\nCPU part\t: {}\n\n"


def describe(machine, files, threads=""):
    return facts.describe(machine, defaultdict(str, files).__getitem__, threads)


def caches(cpu, *entries):
    names = ("level", "type", "size", "shared_cpu_list")
    return {
        f"{CPUS}/cpu{cpu}/cache/index{index}/{name}": f"{value}\n"
        for index, entry in enumerate(entries)
        for name, value in zip(names, entry, strict=True)
    }


def test_a_shared_l2_is_divided_between_its_cores():
    files = caches(
        3, (1, "Data", "32K", 3), (1, "Instruction", "48K", 3), (2, "Unified", "2048K", "0-3")
    )
    files["/proc/cpuinfo"] = "".join(ARM_CORE.format(n, "0xd08") for n in range(4))
    board = describe("aarch64", files)
    assert (board.cpu.mcpu, board.cpu.cores) == ("cortex-a72", 4)
    assert (board.cpu.l1, board.cpu.l2) == (32 << 10, 512 << 10)
    assert board.features == ("asimd", "crc32", "fp")
    assert not board.emulated


def test_cores_are_physical_and_allowed():
    files = {
        f"{CPUS}/cpu{n}/topology/thread_siblings_list": f"{n % 4},{n % 4 + 4}" for n in range(8)
    }
    files["/proc/cpuinfo"] = "flags\t: avx avx2 fma bmi2\n"
    files["/proc/self/status"] = "Cpus_allowed_list:\t0-2,4-6\n"
    assert describe("x86_64", files).cpu.cores == 3
    assert describe("x86_64", files, threads="5").cpu.cores == 5
    assert describe("x86_64", {**files, "/sys/fs/cgroup/cpu.max": "150000 100000"}).cpu.cores == 2


def test_the_files_of_another_architecture_mean_an_emulator():
    board = describe("aarch64", {"/proc/cpuinfo": "processor: 0\nflags\t: avx\n"})
    assert board.emulated and board.features is None


def test_a_later_format_is_not_misread():
    assert Description.from_data({"format": 2, "cpu": "?"}) is None
    assert Description.from_data(None) is None
