"""How each runtime is set up: float32 throughout, and the given number of threads.

Each function returns one that takes NumPy inputs and gives NumPy outputs, so that every
contestant pays for its own conversions.
"""

import functools
import os
import subprocess
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from importlib import import_module, metadata, util
from pathlib import Path

import numpy as np
import tvm
from tvm import relax
from tvm.target import Target

from tvm_ext import api, targets
from tvm_ext._tvm.patching import disabled
from tvm_ext.bench.contest import NO_LIBS, NO_RECORDS, OURS, Contest
from tvm_ext.records import store
from tvm_ext.runtime.model import Model
from tvm_ext.runtime.signature import Signature
from tvm_ext.support import size_rules
from tvm_ext.support.errors import Error
from tvm_ext.targets import gpu_targets

Run = Callable[[list[np.ndarray]], list[np.ndarray]]

#: The contestants that `build` makes.
BUILDS = ("tvm", NO_LIBS, NO_RECORDS, OURS)


@dataclass(frozen=True)
class Job:
    """A contest as one contestant gets it. `file` is the model, with its input shapes fixed."""

    contest: Contest
    file: Path
    signature: Signature
    threads: int
    scratch: Path

    def module(self) -> tuple[tvm.IRModule, Target]:
        """The Relax module and its target."""
        contest = self.contest
        target = api.supported_target(contest.local_target(self.threads))
        return api.prepare(contest.source, contest.shapes), target

    def named(self, inputs: list[np.ndarray]) -> dict[str, np.ndarray]:
        """The inputs by name."""
        return {port.name: x for port, x in zip(self.signature.inputs, inputs, strict=True)}


def build(name: str, mod: tvm.IRModule, target: Target) -> Model:
    """One of `BUILDS`."""
    if name in ("tvm", NO_LIBS):
        target = targets.target(target, libs=[])
    if name == "tvm":  # It takes named sizes as symbolic ones.
        mod = mod.clone()
        mod["main"] = mod["main"].without_attr(size_rules.ATTR)
    settings: dict[str, AbstractContextManager[None]] = {
        "tvm": disabled(),
        NO_RECORDS: store.applying(None),
    }
    with settings.get(name, nullcontext()):
        return api.compile(mod, target)


def _built(name: str, job: Job) -> Run:
    model = build(name, *job.module())
    return lambda inputs: model.run(*inputs)


def _tvm_compile(job: Job) -> Run:
    """TVM's own interface, after `import tvm_ext`."""
    mod, target = job.module()
    device = tvm.cpu()
    if targets.is_gpu(target):
        device = gpu_targets.handle(target.kind.name, targets.placement(target).device)
    main = relax.VirtualMachine(tvm.compile(mod, target), device)["main"]

    def run(inputs: list[np.ndarray]) -> list[np.ndarray]:
        result = main(*(tvm.runtime.tensor(array, device) for array in inputs))
        results = [result] if isinstance(result, tvm.runtime.Tensor) else result
        return [each.numpy() for each in results]

    return run


def _onnxruntime(job: Job) -> Run:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    ort = import_module("onnxruntime")
    ort.disable_telemetry_events()
    settings = ort.SessionOptions()
    settings.intra_op_num_threads = job.threads
    settings.log_severity_level = 3
    session = ort.InferenceSession(job.file, settings, providers=["CPUExecutionProvider"])
    return lambda inputs: session.run(None, job.named(inputs))


def _litert(job: Job) -> Run:
    litert = import_module("ai_edge_litert.interpreter")
    interpreter = litert.Interpreter(str(job.file), num_threads=job.threads)
    sources = [each["index"] for each in interpreter.get_input_details()]
    results = [each["index"] for each in interpreter.get_output_details()]
    if job.contest.shapes:
        for index, port in zip(sources, job.signature.typical_inputs(), strict=True):
            interpreter.resize_tensor_input(index, port.shape)
    interpreter.allocate_tensors()

    def run(inputs: list[np.ndarray]) -> list[np.ndarray]:
        for index, array in zip(sources, inputs, strict=True):
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return list(map(interpreter.get_tensor, results))

    return run


def _openvino(job: Job) -> Run:
    if util.find_spec("openvino_telemetry"):
        raise Error("OpenVINO would send telemetry.", "Run: pip uninstall openvino-telemetry")
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": job.threads,
        "PERFORMANCE_HINT": "LATENCY",
    }
    compiled = import_module("openvino").Core().compile_model(str(job.file), "CPU", settings)
    request = compiled.create_infer_request()
    return lambda inputs: list(request.infer(inputs, share_inputs=True).to_tuple())


def _mnn(job: Job) -> Run:
    converted = job.scratch / "model.mnn"
    # The converter's public wrapper reports each use to its makers; this is the call beneath it.
    arguments = ["-f", "ONNX", "--modelFile", str(job.file), "--MNNModel", str(converted)]
    import_module("_tools").mnnconvert(["mnnconvert", *arguments, "--bizCode", "bench"])
    mnn = import_module("MNN")
    settings = {"backend": "CPU", "precision": "high", "numThread": job.threads}
    names = ([port.name for port in side] for side in (job.signature.inputs, job.signature.outputs))
    runtime = mnn.nn.create_runtime_manager((settings,))
    net = mnn.nn.load_module_from_file(str(converted), *names, runtime_manager=runtime)

    def run(inputs: list[np.ndarray]) -> list[np.ndarray]:
        results = net.forward([mnn.expr.const(x, list(x.shape), mnn.expr.NCHW) for x in inputs])
        return [np.array(mnn.expr.convert(each, mnn.expr.NCHW).read()) for each in results]

    return run


def _ncnn(job: Job) -> Run:
    if any(not port.shape or port.shape[0] != 1 for port in job.signature.inputs):
        raise Error("ncnn has no batch axis.")
    if not (package := util.find_spec("pnnx")) or not package.origin:
        raise Error("ncnn's converter is not installed.", "Run: pip install --no-deps pnnx")
    (job.scratch / "model.onnx").symlink_to(job.file)
    converter = Path(package.origin).with_name("pnnx")
    subprocess.run([converter, "model.onnx", "fp16=0"], cwd=job.scratch, check=True)
    ncnn = import_module("ncnn")
    net = ncnn.Net()
    net.opt.num_threads = job.threads
    for narrow in ("fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_storage"):
        setattr(net.opt, f"use_{narrow}", False)
    net.load_param(str(job.scratch / "model.ncnn.param"))
    net.load_model(str(job.scratch / "model.ncnn.bin"))

    def run(inputs: list[np.ndarray]) -> list[np.ndarray]:
        with net.create_extractor() as extractor:
            for index, array in enumerate(inputs):
                extractor.input(f"in{index}", ncnn.Mat(array[0]).clone())
            count = len(job.signature.outputs)
            return [np.array(extractor.extract(f"out{index}")[1]) for index in range(count)]

    return run


@dataclass(frozen=True)
class Contestant:
    """A runtime, the package that holds it, and the one model format that it reads, if only one."""

    load: Callable[[Job], Run]
    package: str
    format: str = ""

    def version(self) -> str:
        """The installed version, or nothing."""
        try:
            return metadata.version(self.package)
        except metadata.PackageNotFoundError:
            return ""


#: In the order in which they are trusted as the reference for outputs.
CONTESTANTS = {
    "onnxruntime": Contestant(_onnxruntime, "onnxruntime", "onnx"),
    "litert": Contestant(_litert, "ai-edge-litert", "tflite"),
    "tvm": Contestant(functools.partial(_built, "tvm"), "apache-tvm"),
    "openvino": Contestant(_openvino, "openvino", "onnx"),
    "mnn": Contestant(_mnn, "MNN", "onnx"),
    "ncnn": Contestant(_ncnn, "ncnn", "onnx"),
    "tvm.compile": Contestant(_tvm_compile, "tvm_ext"),
    **{name: Contestant(functools.partial(_built, name), "tvm_ext") for name in BUILDS[1:]},
}
