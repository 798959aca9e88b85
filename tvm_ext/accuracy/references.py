"""Each format's own runtime, which gives a model's outputs and the tensors within it."""

import contextlib
import os
import warnings
from collections.abc import Iterator, Sequence
from importlib import import_module, util
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from tvm_ext.frontends.importing import Loaded
from tvm_ext.frontends.shapes import has_names
from tvm_ext.support.errors import Error, gist, notice

if TYPE_CHECKING:
    import onnx
    import tflite
    import torch

Arrays = Sequence[np.ndarray]


class Reference:
    """`source` is what we import, so that its tensors have the keys that `tensors` takes."""

    name: str
    source: Loaded
    #: Whether rounding to integers makes the runtime's own kernel sets disagree.
    is_quantized = False
    examples: Arrays = ()

    def has(self, key: str | int) -> bool:
        """Whether `tensors` takes that key."""
        return True

    def outputs(self, inputs: Arrays, plain: bool = False) -> list[np.ndarray]:
        """With `plain`, from the runtime's other set of kernels."""
        return self.tensors(inputs, None, plain)

    def tensors(
        self, inputs: Arrays, keys: Sequence[str | int] | None, plain: bool
    ) -> list[np.ndarray]:
        """Those of `keys`, or else the outputs."""
        with self._blamed():
            return self._run(inputs, keys, plain)

    def _run(
        self, inputs: Arrays, keys: Sequence[str | int] | None, plain: bool
    ) -> list[np.ndarray]:
        raise NotImplementedError

    @contextlib.contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each runtime has exceptions of its own.
            raise Error(
                f"{self.name} cannot run the model: {gist(error)}",
                "If it needs particular inputs, give them (--inputs, or inputs=).",
            ) from error


def _installed(module: str, package: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError:
        raise Error(
            f"Checking this model needs {package}.", f"Run: pip install {package}"
        ) from None


class OnnxRuntime(Reference):
    name = "ONNX Runtime"

    def __init__(self, source: Loaded, model: "onnx.ModelProto") -> None:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        self.source, self._model = source, model
        self._runtime = _installed("onnxruntime", "onnxruntime")
        self._runtime.disable_telemetry_events()
        rounding = ("QuantizeLinear", "DynamicQuantizeLinear", "QLinear", "QGemm")
        self.is_quantized = any(node.op_type.startswith(rounding) for node in model.graph.node)

    def _run(
        self, inputs: Arrays, keys: Sequence[str | int] | None, plain: bool
    ) -> list[np.ndarray]:
        model = type(self._model)()
        model.CopyFrom(self._model)
        graph, outputs = model.graph, [put.name for put in model.graph.output]
        # The given shapes may replace declared ones.
        del graph.value_info[:], graph.output[:]
        weights = {tensor.name for tensor in graph.initializer}
        for put in (each for each in graph.input if each.name not in weights):
            put.type.tensor_type.ClearField("shape")
        for name in dict.fromkeys(keys or outputs):
            graph.output.add(name=name)
        settings = self._runtime.SessionOptions()
        settings.log_severity_level = 4
        # Without this, its 8-bit kernels saturate on an x86 CPU that lacks VNNI.
        settings.add_session_config_entry("session.x64quantprecision", "1")
        if not plain:  # Its own fusions are the other set; the operators as written come first.
            settings.graph_optimization_level = self._runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        session = self._runtime.InferenceSession(
            model.SerializeToString(), settings, ["CPUExecutionProvider"]
        )
        names = [put.name for put in session.get_inputs()]
        return list(session.run(list(keys or outputs), dict(zip(names, inputs, strict=True))))


class LiteRT(Reference):
    name = "LiteRT"

    def __init__(self, source: Loaded, model: "tflite.Model") -> None:
        from tvm_ext.frontends.tflite.ops.operator import is_quantized

        self.source, self._content, graph = source, bytes(model._tab.Bytes), model.Subgraphs(0)
        self._runtime = _installed("ai_edge_litert.interpreter", "ai-edge-litert")
        self.is_quantized = any(
            is_quantized(graph.Tensors(at)) for at in range(graph.TensorsLength())
        )

    def _run(
        self, inputs: Arrays, keys: Sequence[str | int] | None, plain: bool
    ) -> list[np.ndarray]:
        content = self._content
        if keys:
            model = import_module("ai_edge_litert.schema_py_generated").ModelT.InitFromPackedBuf(
                content
            )
            model.subgraphs[0].outputs = sorted({*keys, *model.subgraphs[0].outputs})
            builder = import_module("flatbuffers").Builder()
            builder.Finish(model.Pack(builder), b"TFL3")
            content = bytes(builder.Output())
        kernels = self._runtime.OpResolverType["BUILTIN_REF" if plain else "AUTO"]
        interpreter = self._runtime.Interpreter(
            model_content=content, experimental_op_resolver_type=kernels
        )
        ports = list(zip(interpreter.get_input_details(), inputs, strict=True))
        for port, array in ports:
            interpreter.resize_tensor_input(port["index"], array.shape)
        interpreter.allocate_tensors()
        for port, array in ports:
            interpreter.set_tensor(port["index"], array)
        interpreter.invoke()
        outputs = [port["index"] for port in interpreter.get_output_details()]
        return list(map(interpreter.get_tensor, keys or outputs))


class PyTorch(Reference):
    """The outputs are the module's own; the tensors within are those of its decomposed program."""

    name = "PyTorch"

    def __init__(self, source: Loaded) -> None:
        import torch

        from tvm_ext.frontends.torch import model as torch_model
        from tvm_ext.frontends.torch import ops as torch_ops
        from tvm_ext.frontends.torch.walk import to_numpy

        self._torch, self._to_numpy = torch, to_numpy
        _, model, shapes, example_inputs = source
        program = torch_model.exported(model, shapes, example_inputs)
        with self._blamed(), warnings.catch_warnings(action="ignore", category=FutureWarning):
            self.source = Loaded(
                "torch", torch_ops.decomposed(program), shapes if has_names(shapes) else {}
            )
        called = (str(node.target) for node in program.graph.nodes)
        self.is_quantized = any(name.startswith("quantized_decomposed.quant") for name in called)
        self._module = model if isinstance(model, torch.nn.Module) else program.module()
        if example_inputs is not None:
            self.examples = list(map(to_numpy, self._leaves(program.example_inputs)))

    def _leaves(self, tree: object) -> list["torch.Tensor"]:
        return [each for each in self._torch.utils._pytree.tree_leaves(tree) if each is not None]

    def _run(
        self, inputs: Arrays, keys: Sequence[str | int] | None, plain: bool
    ) -> list[np.ndarray]:
        torch, program = self._torch, self.source.model
        tensors = [torch.from_numpy(array.copy()) for array in inputs]
        with torch.no_grad():
            if keys:
                stored, given = {**program.state_dict, **program.constants}, iter(tensors)
                specs = program.graph_signature.input_specs
                interpreter = torch.fx.Interpreter(
                    program.graph_module, garbage_collect_values=False
                )
                interpreter.run(
                    *(stored[spec.target] if spec.target else next(given) for spec in specs)
                )
                found = {node.name: value for node, value in interpreter.env.items()}
                results = [found[key] for key in keys]
            else:
                args, kwargs = program.call_spec.in_spec.unflatten(tensors)
                results = self._leaves(self._module(*args, **kwargs))
        return [
            self._to_numpy(x) if isinstance(x, torch.Tensor) else np.asarray(x) for x in results
        ]


class TensorFlow(Reference):
    """The outputs are TensorFlow's; the tensors within are LiteRT's, of the converted model."""

    name = "TensorFlow"

    def __init__(self, source: Loaded) -> None:
        self.source = source

    def has(self, key: str | int) -> bool:
        return util.find_spec("ai_edge_litert") is not None

    def _run(
        self, inputs: Arrays, keys: Sequence[str | int] | None, plain: bool
    ) -> list[np.ndarray]:
        if keys:
            return LiteRT(self.source, self.source.model.flatbuffer).tensors(inputs, keys, plain)
        return list(self.source.model.run(inputs))


class OpenCV(Reference):
    """It gets only the layers that we kept, since it cannot read a net for training."""

    name = "OpenCV"

    def __init__(self, source: Loaded) -> None:
        package = "'opencv-python-headless<5'"
        self.source, self._dnn = source, _installed("cv2", package).dnn
        if not hasattr(self._dnn, "readNetFromCaffe"):
            raise Error("This OpenCV does not read Caffe.", f"Run: pip install {package}")

    def has(self, key: str | int) -> bool:
        return key in self.source.model.tops

    def _run(
        self, inputs: Arrays, keys: Sequence[str | int] | None, plain: bool
    ) -> list[np.ndarray]:
        model = self.source.model
        given = dict(zip(model.net.inputs, inputs, strict=True))
        text = model.net.text({name: x.shape for name, x in given.items()})
        net = self._dnn.readNetFromCaffe(
            np.frombuffer(text.encode(), "uint8"), np.fromfile(model.weights, "uint8")
        )
        net.enableFusion(False)
        net.enableWinograd(False)
        for name, array in given.items():
            net.setInput(array, name)
        tops = [model.tops[key] for key in keys or (each.name for each in model.proto.graph.output)]
        layers = net.forwardAndRetrieve([top.layer for top in tops])
        return [each[top.number].reshape(top.shape) for each, top in zip(layers, tops, strict=True)]


def of(source: Loaded) -> Reference:
    """The reference for a model that `importing.load` gave."""
    match source.framework:
        case "caffe" if lacking := {"Bias", "LSTM"} & {x.kind for x in source.model.net.layers}:
            notice(f"OpenCV lacks Caffe's {min(lacking)}, so ONNX Runtime runs our translation.")
            return OnnxRuntime(source, source.model.proto)
        case "caffe":
            return OpenCV(source)
        case "onnx":
            return OnnxRuntime(source, source.model)
        case "tflite":
            return LiteRT(source, source.model)
    return PyTorch(source) if source.framework == "torch" else TensorFlow(source)
