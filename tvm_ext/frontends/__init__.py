"""Importing models of every format as Relax modules."""

from tvm_ext.frontends.importing import import_model
from tvm_ext.frontends.reading import Reading
from tvm_ext.frontends.shapes import parse_input_shapes

__all__ = ["Reading", "import_model", "parse_input_shapes"]
