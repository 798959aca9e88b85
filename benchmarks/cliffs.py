"""Times convolutions of real architectures beside oneDNN and ONNX Runtime, and lists the worst.

Each layer has a bias and a relu, and is untuned. Only its own kernel is timed, on tensors that are
in the contestant's layout already, as they would be within a model. oneDNN is called through
our route, which gives it plain NCHW where the channels fill no whole vectors. It needs timm.

Then come a few 3-D layers, beside ONNX Runtime alone. Each is a whole model, with our copies.
It is also timed without the last, of the result into NCDHW, which a network makes only at its end.
"""

import argparse
import contextlib
import functools
import os
import statistics
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
import real_layers
import turns
import tvm
from onnx import TensorProto, helper, numpy_helper
from tvm import relax
from tvm_ffi import Function

import tvm_ext
from tvm_ext import api
from tvm_ext.bench import ratios
from tvm_ext.kernels import layer, registry
from tvm_ext.strategies import tolerances
from tvm_ext.support.tables import aligned
from tvm_ext.support.turns import Apart, Turn
from tvm_ext.workloads import Conv2D, reference

CONTESTANTS = ("tvm_ext", "onednn", "onnxruntime")
TURN_SECONDS = 0.02


def model(
    shape: Sequence[int], window: Mapping[str, object], weight: np.ndarray, bias: np.ndarray
) -> onnx.ModelProto:
    nodes = [
        helper.make_node("Conv", ["x", "weight", "bias"], ["sums"], **window),
        helper.make_node("Relu", ["sums"], ["y"]),
    ]
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, None)
    constants = [numpy_helper.from_array(weight, "weight"), numpy_helper.from_array(bias, "bias")]
    graph = helper.make_graph(nodes, "one", [x], [y], constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def our_kernel(
    proto: onnx.ModelProto, x: np.ndarray, libs: list[str], threads: int
) -> tuple[turns.Ready, np.ndarray]:
    """The convolution's calls, caught as the model runs; and the model's output.

    Those of a 3-D one include the copies of its input.
    """
    plan = api.schedule(api.prepare(proto), tvm_ext.target("host", threads=threads, libs=libs))
    last = max(at for at, it in enumerate(plan.layers) if isinstance(it.workload, Conv2D))
    wanted = [layer.row(it)["function"] for it in plan.layers[last * (x.ndim == 4) : last + 1]]
    machine, calls = relax.VirtualMachine(plan.executable(), tvm.cpu()), []

    def catch(function: Function, name: str, before: bool, result: object, *args: object) -> int:
        if before and name in wanted:
            calls.append(functools.partial(function, *args))
        return relax.VMInstrumentReturnKind.NO_OP

    machine.set_instrument(catch)
    out = machine["main"](tvm.runtime.tensor(x)).numpy()
    return turns.Ready(lambda kept=machine: [call() for call in calls]), out


def onnxruntime_kernel(
    proto: onnx.ModelProto, x: np.ndarray, threads: int
) -> tuple[turns.Ready, np.ndarray]:
    """The optimized graph less its conversions of layout; and what they make of its output."""
    import onnxruntime

    def session(source: onnx.ModelProto, saved: str = "") -> onnxruntime.InferenceSession:
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads, settings.log_severity_level = threads, 3
        settings.optimized_model_filepath = saved
        return onnxruntime.InferenceSession(source.SerializeToString(), settings)

    with tempfile.TemporaryDirectory() as folder:
        session(proto, saved := str(Path(folder, "optimized.onnx")))
        optimized = onnx.load(saved)
    for node in optimized.graph.node:
        graph = helper.make_graph(
            [node],
            "one",
            [helper.make_tensor_value_info(node.input[0], TensorProto.FLOAT, x.shape)],
            [helper.make_tensor_value_info(node.output[0], TensorProto.FLOAT, None)],
            [each for each in optimized.graph.initializer if each.name in node.input],
        )
        step = session(helper.make_model(graph, opset_imports=optimized.opset_import, ir_version=8))
        (out,) = step.run(None, {node.input[0]: x})
        if "Conv" in node.op_type:
            binding = step.io_binding()
            binding.bind_cpu_input(node.input[0], x)
            binding.bind_output(node.output[0], "cpu", 0, np.float32, out.shape, out.ctypes.data)
            call = functools.partial(step.run_with_iobinding, binding)
            ready = turns.Ready(lambda kept=(x, out), call=call: call())
        x = out
    return ready, x


def set_up(contestant: str, conv: Conv2D, threads: int) -> turns.Ready:
    x, *constants = arrays = reference.inputs(conv)
    window = {"strides": conv.strides, "pads": conv.padding, "dilations": conv.dilation}
    proto = model(conv.shape, window | {"group": conv.groups}, *constants)
    if contestant == "onnxruntime":
        ready, out = onnxruntime_kernel(proto, x, threads)
    else:
        ready, out = our_kernel(proto, x, ["dnnl"] * (contestant == "onednn"), threads)
    (expected,) = reference.results(conv, arrays)
    turns.check(f"{contestant} on {conv}", out, expected, tolerances.WINOGRAD)
    return ready


def volume(number: int, contestant: str, threads: int) -> turns.Ready:
    import onnxruntime

    shape, outputs, kernel, strides, groups = real_layers.VOLUMES[number]
    rng = np.random.default_rng(0)
    x = rng.standard_normal((1, *shape), "float32")
    weight = rng.standard_normal((outputs, shape[0] // groups, *kernel), "float32")
    window = {"strides": strides, "pads": [taps // 2 for taps in kernel] * 2, "group": groups}
    proto = model(x.shape, window, weight, weight[:, 0, 0, 0, 0])
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    peer = onnxruntime.InferenceSession(proto.SerializeToString(), settings)
    if contestant == "onnxruntime":
        return turns.Ready(lambda: peer.run(None, {"x": x}))
    if contestant == "within":
        ready, out = our_kernel(proto, x, [], threads)
    else:
        ours = tvm_ext.compile(proto)
        ready, out = turns.Ready(lambda: ours.run(x)), ours.run(x)[0]
    turns.check(str(shape), out, peer.run(None, {"x": x})[0], tolerances.WINOGRAD)
    return ready


def volumes(args: argparse.Namespace) -> Iterator[tuple[str, ...]]:
    names = ("onnxruntime", "alone", "within")
    for number, each in enumerate(real_layers.VOLUMES):
        set_ups = {name: functools.partial(volume, number, name, args.threads) for name in names}
        with turns.field(set_ups) as field:
            peer, *ours = field.rounds(names, args.rounds).values()
            yield str(each), *(f"{ratios.of(peer, times).median:.2f}" for times in ours)


def entered(
    contestant: str, layers: Sequence[Conv2D], args: argparse.Namespace
) -> tuple[int, Turn]:
    """One process serves all layers, and goes on to the next when it has had its turns."""

    def seconds() -> Iterator[float]:
        for conv in layers:
            turn = turns.turn(set_up(contestant, conv, args.threads), TURN_SECONDS)
            yield from (turn() for _ in range(args.rounds + 1))

    return 0, seconds().__next__


def timed(layers: Sequence[Conv2D], args: argparse.Namespace) -> Iterator[list[list[float]]]:
    """For each layer, each contestant's seconds in every round."""
    with contextlib.ExitStack() as stack:
        processes = {}
        for each in CONTESTANTS:
            processes[each] = Apart(functools.partial(entered, each, layers, args))
            stack.callback(processes[each].close)
        field = turns.Field(processes)
        for number, conv in enumerate(layers, 1):
            print(f"{number}/{len(layers)} {conv}", file=sys.stderr)
            yield list(field.rounds(CONTESTANTS, args.rounds).values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sample", type=int, default=300, metavar="N", help="layers to draw")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--worst", type=int, default=25, metavar="N", help="layers to list")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if min(args.sample, args.threads, args.rounds) < 1:
        parser.error("--sample, --threads and --rounds must be at least 1")
    threads = str(args.threads)
    os.environ.update(TVM_EXT_RECORDS="none", TVM_NUM_THREADS=threads, OMP_NUM_THREADS=threads)
    sources = real_layers.drawn(args.sample, args.seed)
    target, found = tvm_ext.target("host", threads=args.threads), []
    for conv, (ours, *others) in zip(sources, timed(list(sources), args), strict=True):
        speeds, seconds = [ratios.of(each, ours).median for each in others], statistics.median(ours)
        label = (sources[conv], str(conv).partition(" +")[0])
        own = (f"{seconds * 1e6:.0f}", f"{conv.flops / seconds / 1e9:.0f}")
        name = registry.implementations(conv, target)[0].name
        found.append((min(speeds), (*label, name, *own, *(f"{each:.2f}" for each in speeds))))
    heading = ("from", "layer", "implementation", "µs", "GFLOP/s", "beside oneDNN", "ONNX Runtime")
    print("\n".join(aligned([heading, *(row for _, row in sorted(found)[: args.worst])])))
    speeds = [speed for speed, _ in found]
    print(
        f"{len(speeds)} layers, beside the faster library: geometric mean "
        f"{statistics.geometric_mean(speeds):.2f}, {sum(it >= 1 for it in speeds)} at least level, "
        f"{sum(it < 0.8 for it in speeds)} under 0.8."
    )
    heading = ("3-D layer", "beside ONNX Runtime", "without the last copy")
    print("\n".join(aligned([heading, *volumes(args)])))


if __name__ == "__main__":
    main()
