"""`tvm-ext compile`, `run` and `explain`."""

import json
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from tvm_ffi import Module

from tvm_ext import api, targets
from tvm_ext.cli import options, overwriting, terminal
from tvm_ext.codegen import building
from tvm_ext.codegen.scheduled import Scheduled, schedule
from tvm_ext.runtime import arrays, saved
from tvm_ext.runtime import explain as explaining
from tvm_ext.runtime.model import load
from tvm_ext.runtime.signature import Signature
from tvm_ext.support import files, progress, text
from tvm_ext.support.errors import Error, suggest

_CODE_FORMS = {"tir": "tir", "ll": "ll", "asm": "s", "cl": "cl"}


def _plan(source: str, chosen: Any, input_shapes: str | None) -> Scheduled:
    return schedule(api.prepare(source, options.shapes(input_shapes)), chosen)


def _code(module: Module, form: str) -> str:
    """The source of the kernels among the imports of `module`, however deep."""
    kind = "opencl" if form == "cl" else "llvm"
    return "".join(
        (each.inspect_source(form) if each.kind == kind else "") + _code(each, form)
        for each in module.imports
    )


def _is_compiled(source: str, *compile_options: object) -> bool:
    compiled = saved.is_library(source)
    if compiled and any(compile_options):
        raise Error(f"{source} is already compiled.", "Leave out the options for compiling.")
    return compiled


def compile_command(
    source: options.Source,
    target: options.Target = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Default: the model's name with .so.")
    ] = None,
    input_shapes: options.InputShapes = None,
    dump_code: Annotated[
        str, typer.Option(help="Any of tir,ll,asm,cl, to write beside the output.")
    ] = "",
    tuning_records: options.Records = None,
    winograd: options.Winograd = True,
    plugin: options.Plugins = None,
    libs: options.Libs = None,
    precision: options.Precision = None,
    tf32: options.Tf32 = False,
    pin: options.Pins = None,
    device: options.Device = None,
    host: options.Host = None,
    on_host: options.OnHost = None,
    strict: options.Strict = False,
) -> None:
    """Compile a model into one shared library, weights included."""
    if saved.is_library(source):
        raise Error(f"{source} is already compiled.", "Give the model that it was made from.")
    output = output or Path(f"{Path(source).stem.replace(':', '-')}.so")
    forms = [form.strip() for form in dump_code.split(",") if form.strip()]
    for form in set(forms) - set(_CODE_FORMS):
        raise Error(f"--dump-code has the unknown form {form!r}.", suggest(form, _CODE_FORMS))
    dumps = {form: Path(f"{output}.{_CODE_FORMS[form]}") for form in forms}
    overwriting.declare(source, output, *dumps.values())
    options.plugins(plugin)
    settings = options.placement(device, host, on_host, strict) | options.computing(
        libs, precision, tf32
    )
    chosen = options.resolved(target, winograd=winograd, **settings)
    if "cl" in forms and not targets.is_gpu(chosen):
        raise Error("A model for a CPU has no OpenCL code to dump.", "Add --target opencl.")
    with options.applying(tuning_records), terminal.showing_progress():
        plan = _plan(source, chosen, input_shapes)
        # Only TVM's own build keeps the kernels' source.
        whole = building.Whole(plan) if set(forms) - {"tir"} else None
        code = whole or building.build(plan)
        progress.report("Linking")
        code.save(output)
    print(f"Wrote {output}")
    for form, path in dumps.items():
        with files.atomic_path(path) as staged:
            staged.write_text(
                _code(whole.executable.mod, form)
                if whole and form != "tir"
                else plan.lowered.script()
            )
        print(f"Wrote {path}")


def run(
    source: options.Source,
    inputs: options.Inputs = None,
    outputs: Annotated[
        Path | None, typer.Option("--outputs", "-o", help="An .npz file, or .npy for one output.")
    ] = None,
    target: options.Target = None,
    input_shapes: options.InputShapes = None,
    rpc_tracker: options.Tracker = None,
    rpc_key: options.Key = None,
    tuning_records: options.Records = None,
    winograd: options.Winograd = True,
    plugin: options.Plugins = None,
    libs: options.Libs = None,
    precision: options.Precision = None,
    tf32: options.Tf32 = False,
    pin: options.Pins = None,
    device: options.Device = None,
    host: options.Host = None,
    on_host: options.OnHost = None,
    strict: options.Strict = False,
) -> None:
    """Run a model, or a compiled .so, here or on a board."""
    for_compiling = (
        target,
        input_shapes,
        plugin,
        tuning_records,
        host,
        on_host,
        strict,
        libs,
        precision,
        tf32,
        pin,
    )
    compiled = _is_compiled(source, *for_compiling, not winograd)
    settings = options.placement(device, host, on_host, strict) | options.computing(
        libs, precision, tf32
    )
    overwriting.declare(source, outputs)
    options.plugins(plugin)
    with options.applying(tuning_records), terminal.showing_progress():
        model: Any = source
        if compiled:
            manifest = saved.read_manifest(source)
            signature, on_gpu = manifest.signature, manifest.on_gpu
        else:
            with options.board(rpc_tracker, rpc_key) as session:
                chosen = options.resolved(target, session, winograd=winograd, **settings)
            mod = api.prepare(source, options.shapes(input_shapes))
            signature, on_gpu = Signature.of(mod["main"]), targets.is_gpu(chosen)
        given = arrays.read_inputs(inputs, signature) if inputs else arrays.random_inputs(signature)
        if outputs:
            arrays.check_outputs_path(outputs, signature)
        if not compiled:
            model = api.compile(mod, chosen)
        progress.report("Running")
        with options.board(rpc_tracker, rpc_key) as session:
            if session:
                model = session.load(model, device=device)
            elif compiled:
                model = load(source, device=device)
            results = model.run(*given)
            if on_gpu:
                print(f"Ran on {session.gpu(device).name if session else model.device.device_name}")
    if not inputs:
        print("No --inputs were given, so these come from random ones.")
    for port, result in zip(signature.outputs, results, strict=True):
        spread = f", from {np.min(result):.6g} to {np.max(result):.6g}" if result.size else ""
        print(f"{text.line(port.name)}: {result.dtype} {list(result.shape)}{spread}")
    if outputs:
        arrays.write_outputs(outputs, signature, results)
        print(f"Wrote {outputs}")


def explain(
    source: options.Source,
    target: options.Target = None,
    input_shapes: options.InputShapes = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead.")] = False,
    tuning_records: options.Records = None,
    winograd: options.Winograd = True,
    plugin: options.Plugins = None,
    libs: options.Libs = None,
    precision: options.Precision = None,
    tf32: options.Tf32 = False,
    pin: options.Pins = None,
    device: options.Device = None,
    host: options.Host = None,
    on_host: options.OnHost = None,
    strict: options.Strict = False,
) -> None:
    """Show each layer's implementation, and why it won, for a model or a compiled .so."""
    settings = options.placement(device, host, on_host, strict) | options.computing(
        libs, precision, tf32
    )
    if _is_compiled(
        source, target, input_shapes, plugin, tuning_records, settings, pin, not winograd
    ):
        manifest = saved.read_manifest(source)
    else:
        options.plugins(plugin)
        with options.applying(tuning_records), terminal.showing_progress():
            chosen = options.resolved(target, winograd=winograd, **settings)
            manifest = _plan(source, chosen, input_shapes).manifest
    stored = json.dumps(manifest.as_json(), indent=2, default=repr)
    print(stored if as_json else explaining.render(manifest))
