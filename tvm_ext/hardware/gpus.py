"""GPU descriptions: the few facts about a device that the GPU templates' defaults follow from."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tvm_ext.hardware.cpus import KIB

_SHARED_KIB = {70: 96, 72: 96, 75: 64, 80: 163, 87: 163, 90: 227}


@dataclass(frozen=True)
class Gpu:
    """A device. `family` is "cuda", "rocm", or for OpenCL "desktop", "mali", "adreno" or "cpu"."""

    name: str
    family: str
    #: Compute units.
    cores: int
    #: The channels of a block, which a work-item loads as one vector.
    lanes: int
    #: The work-items that run in step.
    warp: int
    #: The work-items that a core needs in flight to hide the latency of memory.
    resident: int
    #: The vectors of sums that a work-item can keep in registers.
    accumulators: int
    #: The largest work-group to use.
    max_threads: int
    #: The bytes of local memory for a work-group; 0 where it is no faster than global memory.
    local_memory: int
    #: The bytes of the largest buffer; 0 if that is not known.
    max_buffer: int = 0
    fp16: bool = True
    fp64: bool = False
    #: CUDA's compute capability, as 87 for 8.7. It follows from the name, so it keys no record.
    capability: int = field(default=0, metadata={"keyed": False})

    @property
    def shared_memory(self) -> int:
        """The bytes that a CUDA block gets if it asks for more than the usual 48 KiB."""
        return _SHARED_KIB.get(self.capability, 99 if self.capability > 80 else 48) * KIB

    @property
    def saturation(self) -> int:
        """The work-items that keep the whole device busy."""
        return self.cores * self.resident

    def __str__(self) -> str:
        driver = {"cuda": "CUDA", "rocm": "ROCm"}.get(self.family, f"OpenCL, {self.family}")
        local = f"{self.local_memory // KIB} KiB of" if self.local_memory else "no"
        return (
            f"{self.name} ({driver}): {self.cores} compute units, vectors of "
            f"{self.lanes}, work-groups up to {self.max_threads}, {local} local memory"
        )


# A Mali's local memory is ordinary cached memory, and above 32 registers its threads halve.
_MALI = Gpu("mali", "mali", 4, 4, 16, 256, accumulators=4, max_threads=64, local_memory=0)
_ADRENO = Gpu("adreno", "adreno", 2, 4, 64, 1024, 8, max_threads=128, local_memory=16 * KIB)
_DESKTOP = Gpu("desktop-gpu", "desktop", 40, 4, 32, 512, 16, 256, 32 * KIB, fp16=False)
# A CPU's driver runs a work-group as a loop on one core, with 16 vector registers.
_CPU = Gpu("cpu", "cpu", 4, 4, warp=1, resident=16, accumulators=8, max_threads=64, local_memory=0)

PRESETS = {gpu.name: gpu for gpu in (_MALI, _ADRENO, _DESKTOP)}


def native(kind: str, name: str, cores: int = _DESKTOP.cores) -> Gpu:
    """The description of a device that CUDA or ROCm drives. Its family is that `kind`."""
    warp = 64 if kind == "rocm" else 32
    return replace(_DESKTOP, name=name, family=kind, cores=cores, warp=warp, fp16=True, fp64=True)


def from_facts(facts: Mapping[str, Any]) -> Gpu:
    """The description of a device, given what its driver reports."""
    label = f"{facts['name']} {facts['vendor']}".lower()
    if facts["is_cpu"]:
        like = replace(_CPU, lanes=8 if facts["float_width"] >= 8 else 4)
    elif "mali" in label or "immortalis" in label:
        like = _MALI
    else:
        like = _ADRENO if "adreno" in label or "qualcomm" in label else _DESKTOP
    return replace(
        like,
        name=facts["name"],
        cores=max(facts["cores"], 1),
        max_threads=min(like.max_threads, facts["max_threads"]),
        local_memory=min(like.local_memory, facts["local_memory"]),
        max_buffer=facts["max_buffer"],
        fp16=facts["fp16"],
        fp64=facts["fp64"],
    )
