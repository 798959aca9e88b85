"""Times softmax, relu and resize alone on this CPU, beside ONNX Runtime and a copy of memory.

Each contestant has a process of its own. Inputs and outputs stay in the runtime's own memory, and
the copy moves as many bytes as the operator reads and writes.
"""

import argparse
import functools
import math
import os
import statistics
from typing import Any

import numpy as np
import onnx
import turns
import tvm
from onnx import TensorProto, helper, numpy_helper

import tvm_ext
from tvm_ext.bench import peaks, ratios
from tvm_ext.support.tables import aligned

IMAGE = (1, 64, 112, 112)
CASES = {
    "softmax 1x1000": ("Softmax", (1, 1000), {"axis": 1}),
    "softmax 4096x1000": ("Softmax", (4096, 1000), {"axis": 1}),
    "softmax 1x21x512x512, axis 1": ("Softmax", (1, 21, 512, 512), {"axis": 1}),
    "relu 1x64x112x112": ("Relu", IMAGE, {}),
    "nearest 2x of 1x64x112x112": ("Resize", IMAGE, {"mode": "nearest"}),
    "linear 2x of 1x64x112x112": ("Resize", IMAGE, {"mode": "linear"}),
}
CONTESTANTS = ("tvm_ext", "onnxruntime", "copy")


def model(case: str) -> onnx.ModelProto:
    op, shape, attributes = CASES[case]
    scales = [numpy_helper.from_array(np.array([1, 1, 2, 2], "float32"), "scales")]
    inputs = ["x", "", "scales"] if op == "Resize" else ["x"]
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, [None] * len(shape))
    node = helper.make_node(op, inputs, ["y"], **attributes)
    graph = helper.make_graph([node], "one", [x], [y], scales if op == "Resize" else [])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def session(case: str, threads: int) -> Any:
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(model(case).SerializeToString(), settings)


def set_up(case: str, contestant: str, threads: int) -> turns.Ready:
    x = np.random.default_rng(0).standard_normal(CASES[case][1], "float32")
    (expected,) = session(case, 1).run(None, {"x": x})
    target = tvm_ext.target("host", threads=threads)
    if contestant == "tvm_ext":
        built = tvm.compile(tvm_ext.import_model(model(case)), target)
        return turns.on_device(built, tvm.cpu(), x, case, expected, 1e-5)
    if contestant == "copy":
        return turns.Ready(peaks.copier(target, math.ceil((x.size + expected.size) / 2)))
    runtime, out = session(case, threads), np.empty_like(expected)
    binding = runtime.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_output("y", "cpu", 0, np.float32, out.shape, out.ctypes.data)
    runtime.run_with_iobinding(binding)
    turns.check(case, out, expected, 1e-5)
    return turns.Ready(lambda kept=(x, out): runtime.run_with_iobinding(binding))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    os.environ["TVM_NUM_THREADS"] = str(args.threads)
    rows = [("", "µs", "GB/s", "speed beside ONNX Runtime's", "beside a copy's")]
    for case in CASES:
        set_ups = {
            each: functools.partial(set_up, case, each, args.threads) for each in CONTESTANTS
        }
        with turns.field(set_ups) as field:
            ours, *others = field.rounds(CONTESTANTS, args.rounds).values()
        seconds = statistics.median(ours)
        own = (f"{seconds * 1e6:.1f}", f"{field.moved['tvm_ext'] / seconds / 1e9:.0f}")
        rows.append((case, *own, *(f"{ratios.of(each, ours).median:.2f}" for each in others)))
    print("\n".join(aligned(rows)))


if __name__ == "__main__":
    main()
