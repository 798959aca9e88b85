"""An operator's attributes as a dict, through TVM's reflection."""

from collections.abc import Mapping

import tvm


def fields_of(attrs: tvm.ir.Attrs | None) -> tuple[str | None, dict[str, object]]:
    """The type key of `attrs`, and its fields."""
    if attrs is None:
        return None, {}
    info = type(attrs).__tvm_ffi_type_info__
    return info.type_key, {field.name: getattr(attrs, field.name) for field in info.fields}


def make(type_key: str | None, fields: Mapping[str, object]) -> tvm.ir.Attrs | None:
    """The inverse of `fields_of`."""
    return None if type_key is None else tvm.ir.make_node(type_key, **fields)
