"""This machine's GPUs, and the one that a target without a description implies."""

from dataclasses import replace

import tvm
from tvm.target import Target

from tvm_ext.hardware import gpus
from tvm_ext.hardware.gpus import Gpu
from tvm_ext.support import forking
from tvm_ext.support.errors import Error

#: The kinds of target that take the GPU templates.
KINDS = ("opencl", "cuda", "rocm")
#: Those whose runtime is TVM's own.
NATIVE_KINDS = KINDS[1:]
_EXAMPLES = {"cuda": '"arch": "sm_90"', "rocm": '"mcpu": "gfx90a"'}


def has(kind: str) -> bool:
    """Whether this machine has a CUDA or ROCm device that TVM can use."""
    return bool(tvm.device(kind, 0).exist)


def handle(kind: str, which: int | str | None) -> tvm.runtime.Device:
    """The device of this machine with this number, or with this text in its name."""
    forking.note_gpu_use()
    if kind not in NATIVE_KINDS:
        from tvm_ext.targets import opencl_devices as opencl

        return opencl.device(which)
    found: list[tvm.runtime.Device] = []
    while tvm.device(kind, len(found)).exist:
        found.append(tvm.device(kind, len(found)))
    if not found:
        raise Error(
            f"TVM finds no {kind} device here.",
            f"It needs the GPU's driver, and a TVM with the {kind} runtime. To compile for another "
            f'machine, use the target {{"kind": "{kind}", {_EXAMPLES[kind]}}}.',
        )
    wish = str(which or 0).lower()
    for number, device in enumerate(found):
        if wish == str(number) or (len(wish) > 2 and wish in device.device_name.lower()):
            return device
    known = "; ".join(f"{number}: {device.device_name}" for number, device in enumerate(found))
    raise Error(f"There is no {kind} device {which!r}.", f"Known: {known}.")


def local(kind: str, which: int | str | None) -> Gpu:
    """The description of one of this machine's devices."""
    device = handle(kind, which)
    if kind in NATIVE_KINDS:
        return gpus.native(kind, device.device_name, device.multi_processor_count)
    from tvm_ext.targets import opencl_devices as opencl

    return opencl.devices()[device.index]


def settings(kind: str, which: int | str | None) -> dict[str, str]:
    """TVM's target for one of this machine's CUDA or ROCm devices."""
    device = handle(kind, which)
    if kind == "cuda":
        return {"kind": kind, "arch": f"sm_{device.compute_version.replace('.', '')}"}
    return {"kind": kind}


def implied(target: Target) -> Gpu:
    """The description for a target that carries none, within the limits that it states."""
    if (kind := target.kind.name) in NATIVE_KINDS:
        arch = str(target.attrs.get("arch") or target.attrs.get("mcpu"))
        # TVM names an architecture with its extensions, as in sm_90a.
        is_here = has(kind) and arch.rstrip("a") == settings(kind, 0).get("arch", arch.rstrip("a"))
        return local(kind, 0) if is_here else gpus.native(kind, arch)
    named = [gpus.PRESETS[key] for key in map(str, target.keys) if key in gpus.PRESETS]
    named += [gpu for name, gpu in gpus.PRESETS.items() if name == target.attrs.get("device")]
    try:
        gpu = named[0] if named else local(kind, None)
    except Error:
        gpu = gpus.PRESETS["mali"]  # It asks the least of the device that the code will meet.
    return replace(
        gpu,
        max_threads=min(gpu.max_threads, int(target.attrs["max_num_threads"])),
        local_memory=min(gpu.local_memory, int(target.attrs["max_shared_memory_per_block"])),
    )
