"""Loads and checks an ONNX model, and hands it to TVM's frontend."""

import warnings
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from tvm.relax.frontend import onnx as frontend

from tvm_ext.frontends import formats
from tvm_ext.frontends.importing import Imported
from tvm_ext.frontends.onnx import pixel_shuffles, scales, stored
from tvm_ext.frontends.shapes import Declared, Shapes, resolve_open
from tvm_ext.support import size_rules
from tvm_ext.support.errors import Error, gist
from tvm_ext.support.sizes import expressions


def load(path: Path) -> onnx.ModelProto:
    """The model in a file, with its external data."""
    try:
        model = onnx.load_model_from_string(path.read_bytes())
    except DecodeError:
        raise formats.damaged(path, "ONNX") from None
    # The opsets follow the graph, so a file cut between two fields lacks them.
    if not model.graph.output or not model.opset_import:
        raise formats.damaged(path, "ONNX")
    stored.check_sizes([model.graph, *model.functions])
    for tensor in _external(model):
        _read_external(tensor, path)
    return model


def convert(model: onnx.ModelProto, shapes: Shapes) -> Imported:
    if not model.graph.output:
        raise Error("The ONNX model has no outputs.", "Export it again.")
    if _external(model):
        raise Error("The model's external data is not loaded.", "Give the model's path instead.")
    weights = {tensor.name for tensor in stored.initializers(model.graph)}
    declared = {put.name: _declared(put) for put in model.graph.input if put.name not in weights}
    settled, rules = resolve_open(declared, shapes)
    model = pixel_shuffles.restored(model) if rules else model
    with warnings.catch_warnings(), size_rules.within(rules):
        # TVM warns of each name that it rewrites and of the checker's every scruple.
        warnings.filterwarnings("ignore", module=r"tvm\.")
        module = frontend.from_onnx(model, {x: expressions(list(settled[x])) for x in settled})
    if rules:
        module["main"] = rules.attached(module["main"])
    outputs = [output.name for output in model.graph.output]
    return Imported(module, list(declared), outputs, scales.of_ends(model.graph))


def _external(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    tensors = stored.tensors([model.graph, *model.functions])
    return [tensor for tensor in tensors if tensor.data_location == onnx.TensorProto.EXTERNAL]


def _read_external(tensor: onnx.TensorProto, model_path: Path) -> None:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    folder = model_path.parent.resolve()
    source = (folder / location).resolve()
    # Download caches link a model and its data from one folder of blobs.
    beside_linked_model = source.parent == model_path.resolve().parent
    if not (source.is_relative_to(folder) or beside_linked_model):
        raise Error(
            f"Tensor {tensor.name!r} keeps its data in {location!r}, outside the model's folder.",
            "Save the model again with its data beside it.",
        )
    remedy = f"Copy the whole data file into {folder}."
    if not source.is_file():
        raise Error(f"The model's external data file {location!r} is missing.", remedy)
    try:
        offset = int(entries.get("offset", 0))
        most = stored.byte_count(tensor)
        length = min(int(entries.get("length", 0)) or most, most)
        if not 0 <= offset <= offset + length <= source.stat().st_size:
            raise Error(f"The external data file {location!r} is truncated.", remedy)
        with source.open("rb") as file:
            file.seek(offset)
            tensor.raw_data = file.read(length)
    except (OSError, ValueError) as error:
        raise Error(f"Cannot read {source}: {gist(error)}", remedy) from error
    tensor.data_location = onnx.TensorProto.DEFAULT
    del tensor.external_data[:]


def _declared(put: onnx.ValueInfoProto) -> Declared:
    tensor = put.type.tensor_type
    if not put.type.HasField("tensor_type") or tensor.elem_type == onnx.TensorProto.STRING:
        raise Error(f"Input {put.name!r} is not a tensor of numbers.", "Cut the model after it.")
    if not tensor.HasField("shape"):
        return None
    # Some exporters write a symbolic size as -1.
    return [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param
        for dim in tensor.shape.dim
    ]
