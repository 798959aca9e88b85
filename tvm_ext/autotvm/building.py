"""What a worker does to build one candidate."""

import secrets
import zlib
from collections.abc import Container, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tvm_ffi import structural_hash

from tvm_ext.autotvm import backend
from tvm_ext.autotvm.program import Built, Outcome, Program
from tvm_ext.autotvm.space import ConfigSpace
from tvm_ext.autotvm.task_kinds import Task
from tvm_ext.kernels.config import InstantiationError
from tvm_ext.records.record import ErrorNo
from tvm_ext.support.errors import Error, MissingToolError, gist

_LONGEST_REASON = 400

#: Equal for candidates whose knobs differ but whose code and arguments do not.
Identity = tuple[int, ...]


@dataclass
class Build:
    """A build's result. It has `built` or a `failure`, unless its `identity` was known."""

    space: ConfigSpace | None = None
    flop: int = 0
    layouts: list[str] | None = None
    identity: Identity = ()
    built: Built | None = None
    failure: Outcome | None = None


def build(
    task: Task, knobs: Mapping[str, object], folder: Path, known: Container[Identity]
) -> Build:
    """Build the task's kernel for `knobs` in `folder`, unless its identity is among `known`."""
    result = Build()
    try:
        program = task.instantiate(knobs)
        result.space, result.layouts = ConfigSpace(program.cfg.knobs), program.layouts
        result.flop = program.cfg.flop
        # The default is what a compile would use, so it needs a time however bad that is.
        if knobs:
            backend.rule_out(program.func, task.target)
        checksums = (zlib.crc32(each.data) for each in program.arguments)
        result.identity = (id(task), structural_hash(program.func), *checksums)
        if result.identity not in known:
            result.built = _write(program, task, folder)
    except InstantiationError as error:
        result.failure = Outcome([], ErrorNo.INSTANTIATION_ERROR, error.cause[:_LONGEST_REASON])
    # A missing linker or a full disk is no fault of the candidate, and must not mark it.
    except MissingToolError:
        raise
    except OSError as error:
        raise Error(
            f"Cannot write to {folder.parent}: {gist(error)}",
            "Free some space there, or set TMPDIR. The same command then resumes.",
        ) from error
    except Exception as error:
        result.failure = Outcome([], ErrorNo.COMPILE_HOST, gist(error)[:_LONGEST_REASON])
    return result


def _write(program: Program, task: Task, folder: Path) -> Built:
    stem = secrets.token_hex(8)
    library = folder / f"{stem}.so"
    backend.build(program.func, task.target, library)
    paths = [folder / f"{stem}-{position}.npy" for position in range(len(program.arguments))]
    for path, array in zip(paths, program.arguments, strict=True):
        np.save(path, array)
    return Built(library, paths, program.outputs, program.weights)
