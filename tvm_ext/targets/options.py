"""All that a target says beyond TVM's own attributes, and how a `Target` carries it.

`Target` refuses attributes that it does not know, so the record travels as JSON in its "model".
"""

import functools
import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import TypeVar

from tvm.target import Target

from tvm_ext.hardware.cpus import Cpu
from tvm_ext.hardware.gpus import Gpu
from tvm_ext.support.errors import Error

_PREFIX = "tvm_ext/1:"
#: Stored targets may switch these options on by listing them among TVM's "keys".
_KEYS = ("tf32", "emulated")
PRECISIONS = ("float32", "tf32", "float16")

_Hardware = TypeVar("_Hardware", Cpu, Gpu)


@dataclass(frozen=True)
class Placement:
    """`on_host` names ops and layers; `strict` refuses any other that the device cannot run."""

    device: int | str | None = None
    on_host: tuple[str, ...] = ()
    strict: bool = False

    def updated(
        self, device: int | str | None, on_host: str | Iterable[object] | None, strict: bool | None
    ) -> "Placement":
        """This placement, with whichever of the fields are given."""
        return Placement(
            self.device if device is None else device,
            self.on_host if on_host is None else _names(on_host),
            self.strict if strict is None else strict,
        )


def _names(on_host: object) -> tuple[str, ...]:
    listed = (
        on_host if isinstance(on_host, Iterable) and not isinstance(on_host, str) else [on_host]
    )
    names = [getattr(each, "name", each) for each in listed]
    if not all(isinstance(name, str) for name in names):
        raise Error(f"on_host is {on_host!r}.", 'Give ops or layers, such as ["resize"].')
    return tuple(map(str, names))


@dataclass(frozen=True)
class Options:
    """A field that has its default is not stored, so a new one leaves stored targets valid."""

    #: With neither, the hardware is what TVM's attributes imply.
    cpu: Cpu | None = None
    gpu: Gpu | None = None
    placement: Placement = Placement()
    winograd: bool = True
    #: Without one, a model is computed as its own types say.
    precision: str = ""
    #: Whether the target stands for an emulator, and so takes the records measured on one.
    emulated: bool = False

    @classmethod
    def of(cls, target: Target) -> "Options":
        """What `target` carries."""
        listed = tuple(key for key in map(str, target.keys) if key in _KEYS)
        return _parse(str(target.attrs.get("model", "")), listed)

    def onto(self, config: Mapping[str, object]) -> Target:
        """The target with the attributes `config`, and these options in place of its own."""
        usual = asdict(Options())
        stored = {name: value for name, value in asdict(self).items() if value != usual[name]}
        stored.get("gpu", {}).pop("capability", None)  # TVM's "arch" has it.
        settings = {**config, "tag": ""}
        settings["model"] = _PREFIX + json.dumps(stored, separators=(",", ":"))
        if isinstance(keys := config.get("keys"), Iterable):
            settings["keys"] = [key for key in map(str, keys) if key not in _KEYS]
        if self.cpu:
            settings["num-cores"] = self.cpu.cores
        if self.gpu:
            limits = ("max_num_threads", "max_threads_per_block")
            settings |= dict.fromkeys(limits, self.gpu.max_threads)
        return Target(settings)


@functools.lru_cache(maxsize=256)
def _parse(model: str, switched_on: tuple[str, ...]) -> Options:
    try:
        stored = json.loads(model.removeprefix(_PREFIX)) if model.startswith(_PREFIX) else {}
        stored |= dict.fromkeys(switched_on, True)
        stored |= {"precision": "tf32"} if stored.pop("tf32", False) else {}
        if stored.get("precision", "") not in ("", *PRECISIONS):
            raise ValueError("precision")
        options = Options(**stored)
        placement = Placement(**stored.get("placement", {}))
        return replace(
            options,
            cpu=_described(Cpu, stored["cpu"]) if "cpu" in stored else None,
            gpu=_described(Gpu, stored["gpu"]) if "gpu" in stored else None,
            placement=replace(placement, on_host=_names(placement.on_host)),
        )
    except (ValueError, TypeError, RecursionError):
        raise Error(
            'The "model" of the target is damaged, or was written by a later tvm_ext.',
            "Copy the whole target again, or upgrade.",
        ) from None


def _described(kind: type[_Hardware], stored: dict[str, object]) -> _Hardware:
    hardware = kind(**stored)  # type: ignore[arg-type]
    for each in fields(kind):
        value = getattr(hardware, each.name)
        if each.type is str and not isinstance(value, str):
            raise TypeError(each.name)
        least = 0 if each.default == 0 or each.name == "local_memory" else 1
        if each.type is int and not (isinstance(value, int) and least <= value < 2**63):
            raise ValueError(each.name)
    return hardware
