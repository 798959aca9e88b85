"""Times models on a CUDA device: stock TVM, PyTorch, our schedules, cuDNN, and the best mix.

Each contestant has a process of its own, and its outputs are checked first. They then take turns,
in strict float32, with inputs and outputs on the device. The mix follows the shipped records.
"""

import argparse
import contextlib
import functools
import statistics
from typing import Any

import numpy as np
import turns
import tvm
from onnx import helper, numpy_helper

import tvm_ext
from tvm_ext.accuracy.bounds import TOLERANCE
from tvm_ext.records import store
from tvm_ext.support.tables import aligned

CONTESTANTS = ("mix", "untuned", "cudnn", "stock", "pytorch")


def torch_form(proto: Any) -> Any:
    """A built-in model as the calls that its `nn.Module` would make."""
    import torch
    from torch.nn import functional as f

    arrays = {each.name: numpy_helper.to_array(each) for each in proto.graph.initializer}
    weights = {k: torch.tensor(v).cuda() if v.ndim else float(v) for k, v in arrays.items()}
    calls = {
        "Conv": lambda a, x, *w: f.conv2d(
            x, *(*w, None)[:2], a["strides"], a["pads"][:2], groups=a["group"]
        ),
        "BatchNormalization": lambda a, x, gain, bias, *known: f.batch_norm(x, *known, gain, bias),
        "Relu": lambda a, x: x.relu_(),
        "Clip": lambda a, x, *bounds: x.clamp_(*bounds),
        "Add": lambda a, x, y: x.add_(y),
        "MaxPool": lambda a, x: f.max_pool2d(x, a["kernel_shape"], a["strides"], a["pads"][:2]),
        "GlobalAveragePool": lambda a, x: f.adaptive_avg_pool2d(x, 1),
        "Flatten": lambda a, x: x.flatten(1),
        "Gemm": lambda a, *tensors: f.linear(*tensors),
    }

    def forward(x: Any) -> Any:
        values = weights | {"x": x}
        for node in proto.graph.node:
            attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
            values[node.output[0]] = calls[node.op_type](attributes, *map(values.get, node.input))
        return values["y"]

    return forward


def pytorch(proto: Any, x: np.ndarray, expected: np.ndarray) -> turns.Ready:
    """With cuDNN's search, under CUDA graph replay."""
    import torch

    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    forward, data, graph = torch_form(proto), torch.tensor(x).cuda(), torch.cuda.CUDAGraph()
    forward(data)
    with torch.cuda.graph(graph):
        out = forward(data)
    graph.replay()
    turns.check("PyTorch", out.cpu().numpy(), expected, TOLERANCE)
    # The graph holds only the addresses of the input and the weights.
    return turns.Ready(lambda kept=(forward, data): graph.replay(), torch.cuda.synchronize)


def set_up(name: str, batch: int, contestant: str) -> turns.Ready:
    proto, x, expected = turns.built_in(name, batch)
    if contestant == "pytorch":
        return pytorch(proto, x, expected)
    mod = tvm_ext.import_model(proto)
    target = tvm_ext.target("cuda", libs=["cudnn"] if contestant in ("mix", "cudnn") else [])
    with contextlib.ExitStack() as stack:
        if contestant != "mix":
            stack.enter_context(store.applying(None))
        if contestant == "stock":
            stack.enter_context(tvm_ext.disabled())
            target = tvm.target.Target.from_device(tvm.cuda())
        built = tvm.compile(mod, target)
    return turns.on_device(built, tvm.cuda(), x, f"{contestant} on {name}", expected, TOLERANCE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=["resnet18", "resnet50", "mobilenetv2"])
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    print(f"{tvm.cuda().device_name}, batch {args.batch}, median ms")
    set_ups = {
        (name, each): functools.partial(set_up, name, args.batch, each)
        for name in args.models
        for each in CONTESTANTS
    }
    rows, speedups = [("", *CONTESTANTS, "stock / mix", "pytorch / mix")], []
    with turns.field(set_ups) as field:
        for name in args.models:
            times = field.rounds([(name, each) for each in CONTESTANTS], args.rounds)
            medians = list(map(statistics.median, times.values()))
            speedups.append([seconds / medians[0] for seconds in medians[-2:]])
            cells = [f"{seconds * 1e3:.3f}" for seconds in medians]
            rows.append((name, *cells, *(f"{each:.2f}" for each in speedups[-1])))
    means = (f"{statistics.geometric_mean(each):.2f}" for each in zip(*speedups, strict=True))
    print("\n".join(aligned([*rows, ("geometric mean", *[""] * len(CONTESTANTS), *means)])))


if __name__ == "__main__":
    main()
