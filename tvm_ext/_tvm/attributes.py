"""An operator's attributes as a dict, through TVM's reflection."""

from typing import Any

import tvm


def fields_of(attrs: Any) -> tuple[str | None, dict[str, Any]]:
    """The type key of `attrs`, and its fields."""
    if attrs is None:
        return None, {}
    info = type(attrs).__tvm_ffi_type_info__
    return info.type_key, {field.name: getattr(attrs, field.name) for field in info.fields}


def make(type_key: str | None, fields: dict[str, Any]) -> Any:
    """The inverse of `fields_of`."""
    return None if type_key is None else tvm.ir.make_node(type_key, **fields)
