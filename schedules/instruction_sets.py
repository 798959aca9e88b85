"""Chooses a microkernel from a CPU's description."""

import functools
from dataclasses import replace

from tvm_ext.hardware.cpus import Cpu
from tvm_ext.schedules import portable_dots
from tvm_ext.schedules.arm import dots as arm_dots
from tvm_ext.schedules.arm import microkernels as arm
from tvm_ext.schedules.cortex_m import microkernels as cortex_m
from tvm_ext.schedules.dots import IntegerUnit
from tvm_ext.schedules.microkernel import FLOAT32, ElementTypes, Microkernel
from tvm_ext.schedules.wasm import microkernels as wasm
from tvm_ext.schedules.x86 import dots as x86_dots
from tvm_ext.schedules.x86 import microkernels as x86

_BY_ARCH = {"aarch64": arm, "armv7": arm, "thumbv7em": cortex_m, "wasm32": wasm}


@functools.lru_cache(maxsize=256)
def microkernel(cpu: Cpu, types: ElementTypes = FLOAT32) -> Microkernel:
    """The best that `cpu` has for `types`."""
    offered = _BY_ARCH.get(cpu.arch, x86).offered(cpu)
    found = next(each for each in offered if each.types == types)
    return replace(found, memory_cost=cpu.memory_cost or found.memory_cost)


@functools.lru_cache(maxsize=256)
def integer_unit(cpu: Cpu) -> IntegerUnit:
    """What `cpu` has for quantized layers."""
    family = arm_dots if cpu.is_arm else x86_dots if cpu.arch == "x86_64" else portable_dots
    return family.unit(cpu)
