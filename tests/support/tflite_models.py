"""Small TFLite models, written with LiteRT's flatbuffer classes."""

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

SAME, VALID = schema.Padding.SAME, schema.Padding.VALID
RELU6 = schema.ActivationFunctionType.RELU6


class Builder:
    """Collects tensors and operators. A tensor is its index."""

    def __init__(self, outer=None):
        """With `outer`, another subgraph of that builder's model."""
        self._graph = schema.SubGraphT()
        self._graph.tensors, self._graph.operators, self._graph.inputs = [], [], []
        self._model = outer._model if outer else schema.ModelT()
        if not outer:
            self._model.version, self._model.subgraphs = 3, []
            self._model.operatorCodes, self._model.buffers = [], [schema.BufferT()]
        self._model.subgraphs.append(self._graph)

    def tensor(self, shape, dtype="float32", *, scale=None, zero=0, axis=0, name=None, state=False):
        tensor = schema.TensorT()
        tensor.isVariable = state
        tensor.name = name or f"t{len(self._graph.tensors)}"
        tensor.shape, tensor.type = list(shape), getattr(schema.TensorType, str(dtype).upper())
        if scale is not None:
            tensor.quantization = schema.QuantizationParametersT()
            tensor.quantization.scale = np.ravel(scale).tolist()
            tensor.quantization.zeroPoint = [zero] * np.size(scale)
            tensor.quantization.quantizedDimension = axis
        self._graph.tensors.append(tensor)
        return len(self._graph.tensors) - 1

    def input(self, like, **details):
        self._graph.inputs.append(self.tensor(like.shape, like.dtype, **details))
        return self._graph.inputs[-1]

    def constant(self, value, dtype=None, **details):
        value = np.asarray(value, dtype)
        index = self.tensor(value.shape, value.dtype, **details)
        buffer = schema.BufferT()
        buffer.data = np.frombuffer(value.tobytes(), np.uint8)
        self._graph.tensors[index].buffer = len(self._model.buffers)
        self._model.buffers.append(buffer)
        return index

    def op(self, name, /, inputs, outputs, options=None, *, custom=None, inner=None, **fields):
        """A builtin operator with `fields` of table `options`, or a `custom` one."""
        code, operator = schema.OperatorCodeT(), schema.OperatorT()
        code.builtinCode = getattr(schema.BuiltinOperator, name if custom is None else "CUSTOM")
        code.version = 2 if name == "BROADCAST_TO" else 1
        code.deprecatedBuiltinCode = min(code.builtinCode, 127)
        if custom is not None:
            code.customCode = name
            operator.customOptions = np.frombuffer(
                custom if isinstance(custom, bytes) else np.array(custom, "<i4"), np.uint8
            )
        if options and not hasattr(schema.BuiltinOptions, options):
            operator.builtinOptions2Type = getattr(schema.BuiltinOptions2, options)
            operator.builtinOptions2 = getattr(schema, f"{options}T")(**fields)
        elif options:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, options)
            operator.builtinOptions = getattr(schema, f"{options}T")(**fields)
        operator.opcodeIndex = len(self._model.operatorCodes)
        operator.inputs, operator.outputs = inputs, np.ravel(outputs).astype(int).tolist()
        operator.intermediates = inner
        self._model.operatorCodes.append(code)
        self._graph.operators.append(operator)
        return outputs

    def returns(self, *outputs):
        """Ends the subgraph, and gives its number."""
        self._graph.outputs = list(outputs)
        return next(at for at, each in enumerate(self._model.subgraphs) if each is self._graph)

    def save(self, folder, *outputs):
        self.returns(*outputs)
        builder = flatbuffers.Builder()
        builder.Finish(self._model.Pack(builder), b"TFL3")
        path = folder / "model.tflite"
        path.write_bytes(builder.Output())
        return path
