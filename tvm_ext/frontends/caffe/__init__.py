"""Caffe models, which are translated into ONNX."""
