"""Holds the contestants' outputs to the bounds of `tvm-ext check`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import tvm
from tvm.target import Target

from tvm_ext.accuracy import references
from tvm_ext.accuracy.bounds import Judge, Verdict, dtypes, relative_error
from tvm_ext.bench.contest import Contest, Entry
from tvm_ext.frontends import importing
from tvm_ext.runtime.signature import Signature
from tvm_ext.support import progress
from tvm_ext.support.errors import Error, notice

Arrays = Sequence[np.ndarray]

_CONTESTANTS = {references.OnnxRuntime: "onnxruntime", references.LiteRT: "litert"}


@dataclass(frozen=True)
class Examiner:
    """`runtime` gave `expected`. Without one, `mark` is told whom to trust."""

    judge: Judge
    names: Sequence[str]
    runtime: str = ""
    #: The outputs of each of that runtime's sets of kernels.
    expected: Sequence[Arrays] = ()

    @classmethod
    def of(cls, contest: Contest, mod: tvm.IRModule, target: Target, inputs: Arrays) -> "Examiner":
        """A quantized model's bound follows from its own runtime, so that is run here."""
        names = [port.name for port in Signature.of(mod["main"]).outputs]
        rounds = bool(dtypes(mod) & {"int8", "uint8", "int16", "uint16"})
        # LiteRT also rounds the activations of a float model whose weights are quantized.
        if not rounds and contest.format != "tflite":
            return cls(Judge.of(mod, target, is_quantized=False), names)
        try:
            reference = references.of(importing.load(contest.source, contest.shapes))
            judge = Judge.of(mod, target, reference.is_quantized)
            if not judge.is_quantized:
                return cls(judge, names)
            progress.report(f"Running {reference.name}")
            expected = [reference.outputs(inputs, plain) for plain in judge.kernel_sets]
        except Error as error:
            if rounds:
                notice(f"Without the model's own runtime, the bound is one step. {error}")
            return cls(Judge.of(mod, target, rounds), names)
        return cls(judge, names, _CONTESTANTS[type(reference)], expected)

    def mark(self, entries: Sequence[Entry], outputs: Mapping[str, Arrays], trusted: str) -> str:
        """Give each entry that has outputs its error and its verdict. Returns the reference."""
        reference = self.runtime or trusted
        expected = self.expected or [outputs[trusted]] * len(self.judge.kernel_sets)
        for entry in entries:
            if entry.name in outputs and entry.name != reference:
                entry.error = relative_error(outputs[entry.name], expected[0])
                entry.verdict = self._worst(outputs[entry.name], expected)
        return reference

    def _worst(self, outputs: Arrays, expected: Sequence[Arrays]) -> Verdict:
        if [each.size for each in outputs] != [each.size for each in expected[0]]:
            return Verdict("", math.inf, 0, "outputs of other sizes")
        verdicts = []
        for name, out, ref, *other in zip(self.names, outputs, *expected, strict=True):
            # Some runtimes drop the batch axis, and hold labels in a narrower type.
            alike = out.reshape(ref.shape).astype(np.result_type(out, ref))
            verdicts.append(self.judge(name, alike, ref.astype(alike.dtype), *other))
        return max(verdicts, key=lambda each: (not each.ok, each.error))
