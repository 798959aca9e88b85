"""Importing ONNX, TFLite and PyTorch models as Relax modules."""

from tvm_ext.frontends.importing import import_model
from tvm_ext.frontends.shapes import parse_input_shapes

__all__ = ["import_model", "parse_input_shapes"]
