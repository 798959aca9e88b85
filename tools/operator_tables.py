"""Writes docs/operators.md from the frontends' own tables."""

import textwrap
from pathlib import Path

from tvm_ext.frontends.onnx import ops as onnx_ops
from tvm_ext.frontends.tflite import ops as tflite_ops
from tvm_ext.frontends.torch import ops as torch_ops

PAGE = Path(__file__).parents[1] / "docs" / "operators.md"


def _table(rows: dict[str, set[str]]) -> str:
    lines = [
        f"| {how} | {', '.join(sorted(names, key=str.lower))} |" for how, names in rows.items()
    ]
    return "\n".join(["| | Operators |", "|---|---|", *lines])


def _onnx() -> str:
    theirs = {name for name in onnx_ops.ACCEPTED if name.startswith("com.microsoft.")}
    rows = {
        "Converted": set(onnx_ops.ACCEPTED - theirs - onnx_ops.EXPANDED),
        "Expanded by ONNX's own definition": set(onnx_ops.EXPANDED),
        "In `com.microsoft`": {name.rpartition(".")[2] for name in theirs} | onnx_ops.TWINS,
    }
    return f"Up to opset {onnx_ops.LATEST_OPSET}.\n\n{_table(rows)}"


def _tflite() -> str:
    plain = set(tflite_ops.ACCEPTED - tflite_ops.QUANTIZED)
    return _table({"Plain or quantized": set(tflite_ops.QUANTIZED), "Not quantized": plain})


def _pytorch() -> str:
    text = (
        "PyTorch first decomposes a model into these ATen operators, so most of `torch` and "
        "`torch.nn` works. Any operator whose inputs are all constants is computed on import, "
        "unless it draws random numbers."
    )
    others = {name.partition(".")[0] for name in torch_ops.LEFT_TO_TVM}
    rows = {"On tensors": set(torch_ops.RULES), "Control flow and symbolic sizes": others}
    quoted = {how: {f"`{name}`" for name in names} for how, names in rows.items()}
    return f"{textwrap.fill(text, 100)}\n\n{_table(quoted)}"


def page() -> str:
    head = (
        "# Operators\n\nWhat each format's importer accepts. [Models](models.md) says how that is "
        "proven, and which forms are\nrefused. `python tools/operator_tables.py` writes this page."
    )
    parts = {"ONNX": _onnx(), "TFLite": _tflite(), "PyTorch": _pytorch()}
    return "\n\n".join([head, *(f"## {name}\n\n{text}" for name, text in parts.items())]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
