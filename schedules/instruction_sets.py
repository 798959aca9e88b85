"""Chooses a microkernel from a CPU's description."""

import functools

from tvm_ext.hardware.cpus import Cpu
from tvm_ext.schedules.arm import microkernels as arm
from tvm_ext.schedules.microkernel import FLOAT32, ElementTypes, Microkernel
from tvm_ext.schedules.x86 import microkernels as x86


@functools.lru_cache(maxsize=256)
def microkernel(cpu: Cpu, types: ElementTypes = FLOAT32) -> Microkernel:
    """The best that `cpu` has for `types`."""
    offered = arm.offered(cpu) if cpu.is_arm else x86.offered(cpu)
    return next(each for each in offered if each.types == types)
