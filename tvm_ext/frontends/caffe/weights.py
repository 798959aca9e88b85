"""The weights in a .caffemodel, by the names of their layers."""

import functools
import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

from tvm_ext.frontends import formats

#: The few fields that hold weights, by their numbers in the format. Protobuf skips all others.
_SCHEMA = {
    "Shape": {1: "dim int64"},
    "Blob": {
        **{1: "num int32", 2: "channels int32", 3: "height int32", 4: "width int32"},
        **{5: "data float", 7: "shape Shape", 8: "double_data double"},
    },
    "Layer": {1: "name bytes", 7: "blobs Blob"},
    "OldestLayer": {1: "name bytes", 50: "blobs Blob"},
    "OldLayer": {1: "layer OldestLayer", 4: "name bytes", 6: "blobs Blob"},
    "Net": {2: "layers OldLayer", 100: "layer Layer"},
}


@functools.cache
def net_class() -> Callable[[], message.Message]:
    """Every field is declared as repeated, which reads single ones too."""
    file, kinds = (
        descriptor_pb2.FileDescriptorProto(name="caffe"),
        descriptor_pb2.FieldDescriptorProto,
    )
    for owner, fields in _SCHEMA.items():
        declared = file.message_type.add(name=owner)
        for number, words in fields.items():
            name, kind = words.split()
            field = declared.field.add(name=name, number=number, label=kinds.LABEL_REPEATED)
            field.type = (
                kinds.TYPE_MESSAGE if kind in _SCHEMA else getattr(kinds, f"TYPE_{kind.upper()}")
            )
            if kind in _SCHEMA:
                field.type_name = f".{kind}"
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Net"))


def read(path: Path) -> dict[str, list[np.ndarray]]:
    net, found = net_class()(), dict[str, list[np.ndarray]]()
    try:
        net.ParseFromString(path.read_bytes())
    except message.DecodeError:
        raise formats.damaged(path, "Caffe") from None
    for layer in (*net.layer, *(each.layer[0] if each.layer else each for each in net.layers)):
        arrays = []
        for blob in layer.blobs:
            old = [sum(size) for size in (blob.num, blob.channels, blob.height, blob.width)]
            shape = list(blob.shape[0].dim) if blob.shape else old
            values = np.array(blob.double_data or blob.data, "float32")
            if values.size != math.prod(shape) or min(shape, default=0) < 0:
                raise formats.damaged(path, "Caffe")
            arrays.append(values.reshape(shape))
        name = b"".join(layer.name).decode(errors="replace")
        found[name] = arrays or found.get(name, [])
    if not found:
        raise formats.damaged(path, "Caffe")
    return found
