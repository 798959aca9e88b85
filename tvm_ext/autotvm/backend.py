"""All that the tuner knows of a kind of target: how to lower, build and run a kernel on it."""

import os
import platform
from pathlib import Path
from typing import TYPE_CHECKING

import tvm
from tvm import tirx
from tvm.target import Target
from tvm_ffi import structural_walk

from tvm_ext import targets
from tvm_ext.codegen import objects, shared_library
from tvm_ext.hardware import libraries, probe
from tvm_ext.hardware.cpus import Cpu
from tvm_ext.hardware.gpus import Gpu
from tvm_ext.kernels.config import InstantiationError
from tvm_ext.passes import routes
from tvm_ext.runtime import threads
from tvm_ext.support import files
from tvm_ext.support.errors import Error
from tvm_ext.targets import gpu_targets

if TYPE_CHECKING:
    from tvm_ext.boards import Session

ENTRY = "tuned_kernel"


def is_cpu(target: Target) -> bool:
    """Whether kernels run on the CPU that calls them."""
    return bool(target.kind.name == "llvm")


def _host(target: Target) -> Target:
    """The target of the CPU that calls the kernels."""
    if not is_cpu(target) and not targets.is_gpu(target):
        raise Error(f"The target {target.kind.name!r} cannot be tuned.", "Choose a CPU or a GPU.")
    return target if is_cpu(target) else target.host or targets.target("host")


def rule_out(func: tirx.PrimFunc, target: Target) -> None:
    """Refuse a kernel that the hardware description shows to be hopeless."""
    if not is_cpu(target):
        return
    cpu = targets.cpu(target)

    def visit(loop: tirx.For) -> None:
        if loop.kind == tirx.ForKind.VECTORIZED and isinstance(loop.extent, tirx.IntImm):
            widths.append(int(loop.extent))

    widths = [0]
    structural_walk(func.body, [(tirx.For, visit)])
    if max(widths) > cpu.lanes * cpu.registers:
        raise InstantiationError(
            f"A vector of {max(widths)} values is more than all {cpu.registers} registers hold."
        )


def build(func: tirx.PrimFunc, target: Target, library: Path) -> None:
    """Generate the code, and link it as `library`."""
    with target:
        pipeline = objects.PIPELINE if is_cpu(target) else "default"
        module = tirx.build(func.with_attr("global_symbol", ENTRY), target, pipeline)
    for route in routes.modules(target):
        module.import_module(route)
    with files.telling_of_no_room():
        shared_library.save(module, targets.host_arch(_host(target)), library)


def device(target: Target, session: "Session | None" = None) -> tvm.runtime.Device:
    """The device that runs the kernels, here or on the board of `session`."""
    if is_cpu(target):
        return session.remote.cpu() if session else tvm.cpu()
    kind, which = target.kind.name, targets.placement(target).device
    return session.device(kind, which) if session else gpu_targets.handle(kind, which)


def description(target: Target, session: "Session | None" = None) -> Gpu:
    """The description of that device, for a GPU's target."""
    which = targets.placement(target).device
    if session:
        return session.described(target.kind.name, which)
    return gpu_targets.local(target.kind.name, which)


def start_runtime(target: Target) -> None:
    """In a worker: have the libraries, and as many threads as the kernels were planned for."""
    for name in targets.libs(target):
        libraries.require(name)
    if is_cpu(target):
        os.environ["TVM_NUM_THREADS"] = str(targets.cpu(target).cores)
        threads.prepare()


def check_runs_here(target: Target) -> None:
    """Refuse a target whose timings on this machine would belong to no real hardware."""
    cpu, host = targets.cpu(_host(target)), probe.host_cpu()
    features = targets.required_features(_host(target))
    missing = probe.missing_features(features, platform.machine(), probe.host_cpuinfo())
    if cpu.arch != host.arch or missing:
        raise Error(
            f"This machine cannot run code for {cpu.name}.",
            "Tune on a board, with --rpc-tracker and --rpc-key, or for the target host.",
        )
    if not is_cpu(target):
        check_device(target)
    elif cpu.cores > max(len(probe.allowed_cpus()), host.cores):
        raise Error(
            f"The target plans for {cpu.cores} threads, but this machine has {host.cores}.",
            "Tune for the target host.",
        )


def check_device(target: Target, session: "Session | None" = None) -> None:
    """Refuse a GPU's target that does not describe the device that it would be timed on."""
    planned, found = targets.gpu(target), description(target, session)
    if planned != found:
        raise Error(
            f"The target describes {planned.name}, but the device is {found.name}.",
            f"Records belong to the device that was timed. Use the target {target.kind.name}.",
        )


def check_runs_on(target: Target, board: Cpu, key: str) -> None:
    """The same for a board. An x86 board tells only its level of instructions, not its model."""

    def essentials(cpu: Cpu) -> tuple[object, ...]:
        return cpu.arch, cpu.cores, cpu.lanes, cpu.registers, cpu.is_arm and cpu.mcpu

    if essentials(cpu := targets.cpu(_host(target))) != essentials(board):
        raise Error(
            f"The target is {cpu}; but board {key} is {board}.",
            "Tune for the board's own description: leave out --target, or use board.target.",
        )
