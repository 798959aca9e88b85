"""`tvm_ext.check`: a compiled model beside its format's own runtime."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import tvm

from tvm_ext import api, targets
from tvm_ext.accuracy import references
from tvm_ext.accuracy.bounds import Judge
from tvm_ext.checking import locating
from tvm_ext.checking.verdicts import Report
from tvm_ext.frontends import Reading, importing, provenance
from tvm_ext.runtime import arrays
from tvm_ext.runtime.model import Model
from tvm_ext.runtime.signature import Signature
from tvm_ext.support import progress

if TYPE_CHECKING:
    from tvm_ext.boards.session import Session

Inputs = np.ndarray | Sequence[Any] | Mapping[str, Any] | Path | str


def check(
    model: Any,
    target: "targets.TargetSpec | None" = None,
    shapes: api.Shapes | None = None,
    records: Any = None,
    *,
    inputs: Inputs | None = None,
    example_inputs: Any = None,
    board: "Session | None" = None,
    output_names: Sequence[str] | None = None,
    signature: str | None = None,
    prototxt: Path | str | None = None,
) -> Report:
    """Compile `model` as `compile` would, and compare it with its format's own runtime.

    `inputs` are as for `Model.run`, or the path of an .npz or .npy file; by default they are
    seeded. With `board`, the model is compiled for that board and runs on it.
    """
    if board is None:
        chosen = api.supported_target(target or "host")
    else:
        from tvm_ext.boards.choice import target_for

        chosen = target_for(board, target)
    reading = Reading.of(model, output_names, signature, prototxt)
    progress.report("Importing the model")
    with provenance.recording() as tensors:
        reference = references.of(importing.load(model, shapes, example_inputs, reading))
        mod = importing.import_model(reference.source)
    ports = Signature.of(mod["main"])
    given = _inputs(inputs, ports, reference.examples)
    judge = Judge.of(mod, chosen, reference.is_quantized)
    progress.report(f"Running {reference.name}")
    expected = [reference.outputs(given, plain) for plain in judge.kernel_sets]

    def run(module: tvm.IRModule) -> tuple[Model, list[np.ndarray]]:
        compiled = api.compile(module, chosen)
        progress.report("Running")
        loaded = (
            board.load(compiled, device=targets.placement(chosen).device) if board else compiled
        )
        return compiled, loaded.run(*given)

    with api.applying(records):
        results = zip(ports.outputs, run(mod)[1], *expected, strict=True)
        verdicts = [judge(port.name, *each) for port, *each in results]
        agrees = all(verdict.ok for verdict in verdicts)
        first = (
            None if agrees else locating.first(mod, chosen, tensors, run, reference, given, judge)
        )
    return Report(reference.name, tuple(verdicts), first, seeded=inputs is None)


def _inputs(
    given: Inputs | None, signature: Signature, examples: Sequence[np.ndarray]
) -> list[np.ndarray]:
    if isinstance(given, Path | str):
        return arrays.read_inputs(Path(given), signature)
    if given is not None:
        return signature.bind(given if isinstance(given, list | tuple) else [given], {})
    seeded = arrays.random_inputs(signature)
    # Example inputs are often all zeros, which would prove little. Their integers are valid ones.
    kept = [x.dtype.kind != "f" or len(np.unique(x)) > 1 for x in examples]
    return [examples[at] if kept[at:] and kept[at] else x for at, x in enumerate(seeded)]
