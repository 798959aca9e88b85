"""What a GPU's target carries: the device, the CPU beside it, and what must run where."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import tvm
from tvm.target import Target

from tvm_ext.hardware import gpus
from tvm_ext.hardware.gpus import Gpu
from tvm_ext.support.errors import Error

#: The kinds of target that take the GPU templates.
KINDS = ("opencl", "cuda", "rocm")
#: Those whose runtime is TVM's own.
NATIVE_KINDS = KINDS[1:]
_EXAMPLES = {"cuda": '"arch": "sm_90"', "rocm": '"mcpu": "gfx90a"'}


@dataclass(frozen=True)
class Placement:
    """`on_host` names ops and layers; `strict` refuses any other that the device cannot run."""

    device: int | str | None = None
    on_host: tuple[str, ...] = ()
    strict: bool = False

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Placement":
        """The inverse of `asdict`."""
        return cls(**{**stored, "on_host": tuple(stored.get("on_host", ()))})

    def updated(
        self, device: int | str | None, on_host: str | Iterable[str] | None, strict: bool | None
    ) -> "Placement":
        """This placement, with whichever of the fields are given."""
        names: Any = [on_host] if isinstance(on_host, str) else on_host
        if names is not None:
            names = list(names) if isinstance(names, Iterable) else [names]
            names = tuple(getattr(each, "name", each) for each in names)
            if not all(isinstance(name, str) for name in names):
                raise Error(f"on_host is {on_host!r}.", 'Give ops or layers, such as ["resize"].')
        given: dict[str, Any] = {"device": device, "on_host": names, "strict": strict}
        return replace(self, **{name: value for name, value in given.items() if value is not None})


def has(kind: str) -> bool:
    """Whether this machine has a CUDA or ROCm device that TVM can use."""
    return bool(tvm.device(kind, 0).exist)


def handle(kind: str, which: int | str | None) -> tvm.runtime.Device:
    """The device of this machine with this number, or with this text in its name."""
    if kind not in NATIVE_KINDS:
        from tvm_ext.targets import opencl_devices as opencl

        return opencl.device(which)
    found: list[Any] = []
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


def settings(kind: str, which: int | str | None) -> dict[str, Any]:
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


def facts(gpu: Gpu, placement: Placement) -> dict[str, Any]:
    """What to carry, as plain data."""
    return {"gpu": asdict(gpu), "placement": asdict(placement)}
