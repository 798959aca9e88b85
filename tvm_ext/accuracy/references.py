"""Each format's own runtime, which gives a model's outputs and the tensors within it."""

import contextlib
import os
import warnings
from collections.abc import Iterator, Sequence
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from tvm_ext.frontends import importing
from tvm_ext.frontends.shapes import Shapes
from tvm_ext.support.errors import Error, gist

if TYPE_CHECKING:
    import onnx
    import torch

Arrays = Sequence[np.ndarray]


class Reference:
    """`source` is what we import, so that its tensors have the keys that `tensors` takes."""

    name: str
    source: Any
    #: Whether the input shapes are still to be applied to `source`.
    takes_shapes = True
    #: Whether rounding to integers makes the runtime's own kernel sets disagree.
    is_quantized = False
    examples: Arrays = ()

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

    def __init__(self, model: "onnx.ModelProto") -> None:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        self.source, self._runtime = model, _installed("onnxruntime", "onnxruntime")
        self._runtime.disable_telemetry_events()
        rounding = ("QuantizeLinear", "DynamicQuantizeLinear", "QLinear", "QGemm")
        self.is_quantized = any(node.op_type.startswith(rounding) for node in model.graph.node)

    def _run(
        self, inputs: Arrays, keys: Sequence[str | int] | None, plain: bool
    ) -> list[np.ndarray]:
        model = type(self.source)()
        model.CopyFrom(self.source)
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

    def __init__(self, path: Path) -> None:
        from tvm_ext.frontends.tflite import model as tflite_model
        from tvm_ext.frontends.tflite.ops.operator import is_quantized

        self.source, graph = path, tflite_model.load(path).Subgraphs(0)
        self._runtime = _installed("ai_edge_litert.interpreter", "ai-edge-litert")
        self.is_quantized = any(
            is_quantized(graph.Tensors(at)) for at in range(graph.TensorsLength())
        )

    def _run(
        self, inputs: Arrays, keys: Sequence[str | int] | None, plain: bool
    ) -> list[np.ndarray]:
        content = self.source.read_bytes()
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
    takes_shapes = False

    def __init__(
        self,
        model: "torch.nn.Module | torch.export.ExportedProgram",
        shapes: Shapes,
        example_inputs: object,
    ) -> None:
        import torch

        from tvm_ext.frontends.torch import model as torch_model
        from tvm_ext.frontends.torch import ops as torch_ops
        from tvm_ext.frontends.torch.walk import to_numpy

        self._torch, self._to_numpy = torch, to_numpy
        program = torch_model.exported(model, shapes, example_inputs)
        with self._blamed(), warnings.catch_warnings(action="ignore", category=FutureWarning):
            self.source = torch_ops.decomposed(program)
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
        torch, program = self._torch, self.source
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


def of(model: Any, shapes: Shapes, example_inputs: object) -> Reference:
    """The reference for whatever `import_model` takes."""
    kind, loaded = importing.load(model, shapes, example_inputs)
    if kind == "torch":
        return PyTorch(loaded, shapes, example_inputs)
    return OnnxRuntime(loaded) if kind == "onnx" else LiteRT(Path(model))
