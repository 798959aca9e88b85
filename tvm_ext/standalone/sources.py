"""Fills in the templates: the header, the library's own C, the example and their companions."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import jinja2

from tvm_ext.frontends.port_scales import Scale
from tvm_ext.hardware.systems import System
from tvm_ext.runtime.signature import Port
from tvm_ext.support.relax_utils import byte_count


@dataclass(frozen=True)
class Tensor:
    """An input or an output, as the header tells of it. A `scale` of 0 means no quantization."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    scale: float
    zero_point: int

    @classmethod
    def of(cls, port: Port, scales: Mapping[str, Scale]) -> "Tensor":
        return cls(port.name, port.dtype, port.fixed_shape, *scales.get(port.name, Scale(0.0, 0)))

    @property
    def bytes(self) -> int:
        return byte_count(self.shape, self.dtype)

    @property
    def alignment(self) -> int:
        return byte_count((), self.dtype)


def c_string(text: str) -> str:
    """A literal of `text` in UTF-8, which cannot end early, nor form a trigraph or a comment."""
    safe = (byte < 127 and (chr(byte).isalnum() or chr(byte) in " _-.:;,/") for byte in range(256))
    forms = [chr(byte) if keep else f"\\{byte:03o}" for byte, keep in enumerate(safe)]
    return '"' + "".join(forms[byte] for byte in text.encode(errors="replace")) + '"'


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["c_string"] = c_string
    environment.globals["System"] = System
    return environment


def render(template: str, facts: Mapping[str, object]) -> str:
    return _environment().get_template(f"{template}.jinja").render(facts)
