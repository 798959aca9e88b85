"""Writes a CNN in ncnn's int8 format, since its wheel lacks the tools that do.

As with `ncnn2table` and `ncnn2int8`, scales are symmetric, weights have one for each channel, and
a convolution that only another reads is requantized at once.
"""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

_INT8_TAG = 0x000D4B38
Node = tuple[onnx.NodeProto, dict, list[np.ndarray]]


def _scales(model: onnx.ModelProto, x: np.ndarray) -> dict[str, np.ndarray]:
    probed, names = onnx.ModelProto(), [node.output[0] for node in model.graph.node]
    probed.CopyFrom(model)
    probed.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names[:-1]))
    found = onnxruntime.InferenceSession(probed.SerializeToString()).run(names, {"x": x})
    pairs = zip(["x", *names], [x, *found], strict=True)
    return {name: np.float32(127 / np.abs(value).max()) for name, value in pairs}


def write(model: onnx.ModelProto, nodes: Iterable[Node], x: np.ndarray, folder: Path) -> None:
    """For the operators of MobileNetV2. `x` calibrates it."""
    scales, readers = _scales(model, x), defaultdict(list)
    for node in model.graph.node:
        for name in node.input:
            readers[name].append(node)
    lines, stored = ["Input in0 0 1 in0"], bytearray()
    blobs, last = {"x": ["in0"]}, model.graph.output[0].name
    for number, (node, attributes, constants) in enumerate(nodes):
        if node.op_type == "Clip":
            continue
        result, settings = node.output[0], ""
        if node.op_type in ("Conv", "Gemm"):
            weight, bias = constants
            settings = f"0={len(weight)} 1=1 2={weight.size} 8=2"
            kind, ends = "InnerProduct", [scales[node.input[0]]]
            if node.op_type == "Conv":
                groups, clip = attributes.get("group", 1), ""
                if [each.op_type for each in readers[result]] == ["Clip"]:
                    result, clip = readers[result][0].output[0], " 9=3 -23310=2,0.0,6.0"
                ends += [scales[result]] * ([it.op_type for it in readers[result]] == ["Conv"])
                kind, term = ("ConvolutionDepthWise", 1) if groups > 1 else ("Convolution", 2)
                settings = (
                    f"0={len(weight)} 1={weight.shape[2]} 3={attributes['strides'][0]} "
                    f"4={attributes['pads'][0]} 5=1 6={weight.size} 7={groups} "
                    f"8={term + 100 * (len(ends) - 1)}{clip}"
                )
            gains = 127 / np.abs(weight).reshape(len(weight), -1).max(1)
            whole = np.rint(weight.T * gains).T.astype("int8").tobytes()
            stored += np.uint32(_INT8_TAG).tobytes() + whole + bytes(-len(whole) % 4)
            stored += np.concatenate([bias, gains, ends]).astype("float32").tobytes()
        else:
            kinds = {"Add": ("BinaryOp", "0=0"), "GlobalAveragePool": ("Pooling", "0=1 4=1")}
            kind, settings = kinds.get(node.op_type, (node.op_type, ""))
        given = [blobs[name].pop() for name in node.input if name in blobs]
        blob = "out0" if result == last else f"b{number}"
        lines.append(f"{kind} l{number} {len(given)} 1 {' '.join(given)} {blob} {settings}")
        blobs[result] = [blob]
        if (count := len(readers[result])) > 1:
            blobs[result] = [f"{blob}_{at}" for at in range(count)]
            lines.append(f"Split s{number} 1 {count} {blob} {' '.join(blobs[result])}")
    total = sum(int(line.split()[3]) for line in lines)
    text = "\n".join(["7767517", f"{len(lines)} {total}", *lines, ""])
    (folder / "model.ncnn.param").write_text(text)
    (folder / "model.ncnn.bin").write_bytes(stored)
