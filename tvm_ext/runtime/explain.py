"""The text of `explain`: for each layer, its implementation and why that one won."""

from collections import Counter
from typing import Any

from tvm_ext.hardware.cpus import Cpu
from tvm_ext.hardware.gpus import Gpu
from tvm_ext.runtime.saved import Manifest
from tvm_ext.support import text
from tvm_ext.support.tables import aligned

_HEADINGS = ("layer", "workload", "implementation", "why", "knobs")


def render(manifest: Manifest) -> str:
    """The target, the signature, and a table of the layers."""
    cpu = manifest.target.get("cpu")
    lines = [f"target  {Cpu(**cpu) if cpu else manifest.target['tvm']['kind']}"]
    if manifest.on_gpu:
        lines = [
            f"target  {Gpu(**manifest.target['gpu'])}",
            f"host    {Cpu(**manifest.target['cpu'])}",
        ]
    lines += [f"input   {port}" for port in manifest.signature.inputs]
    lines += [f"output  {port}" for port in manifest.signature.outputs]
    lines += [
        f"size    {it.name}: typically {it.typical}{f', at most {it.most}' if it.most else ''}"
        for it in manifest.signature.sizes
    ]
    if manifest.layers:
        rows = [_HEADINGS, *map(_cells, manifest.layers)]
        table = aligned(_with_devices(manifest.layers) if manifest.on_gpu else rows)
        counts = Counter(layer["implementation"] for layer in manifest.layers).most_common()
        summary = ", ".join(f"{count} {name}" for name, count in counts)
        lines += ["", *table, "", f"{len(manifest.layers)} layers: {summary}"]
        lines += [_traffic(manifest.layers)] if manifest.on_gpu else []
    else:
        lines += ["", "No kernel here was scheduled by tvm_ext."]
    return "\n".join(map(text.line, lines))


def _with_devices(layers: list[dict[str, Any]]) -> list[tuple[str, ...]]:
    """The table with a column for the device, and a row for each copy."""

    def copies(layer: dict[str, Any], when: str) -> list[tuple[str, ...]]:
        made = [copy for copy in layer.get("copies", ()) if copy["when"] == when]
        return [("(copy)", f"-> {copy['to']}", _size([copy]), "", "", "") for copy in made]

    rows: list[tuple[str, ...]] = [(_HEADINGS[0], "device", *_HEADINGS[1:])]
    for layer in layers:
        name, *rest = _cells(layer)
        rows += [*copies(layer, "before"), (name, layer["device"], *rest), *copies(layer, "after")]
    return rows


def _traffic(layers: list[dict[str, Any]]) -> str:
    hosted = sum(layer["device"] == "host" for layer in layers)
    copies = [copy for layer in layers for copy in layer.get("copies", ())]
    made = f"{len(copies)} ({_size(copies)})" if copies else "none"
    return f"On the host: {hosted or 'none'}. Copies between input and output: {made}."


def _size(copies: list[dict[str, Any]]) -> str:
    sizes = [copy["bytes"] for copy in copies]
    return "size set at run time" if None in sizes else f"{sum(sizes):,} bytes"


def _cells(layer: dict[str, Any]) -> tuple[str, ...]:
    knobs = " ".join(f"{name}={_knob(value)}" for name, value in layer["knobs"].items())
    name = layer["name"]
    workload = layer["workload"] if len(layer["workload"]) <= 72 else layer["workload"][:69] + "..."
    return (
        " +".join([name, *layer["fused"]]),
        workload,
        layer["implementation"],
        layer["reason"],
        knobs,
    )


def _knob(value: object) -> str:
    return "x".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
