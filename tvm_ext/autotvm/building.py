"""What a worker does to build one candidate."""

import errno
import os
import secrets
import zlib
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from tvm_ffi import structural_hash

from tvm_ext.autotvm import backend
from tvm_ext.autotvm.program import Built, Outcome, Program
from tvm_ext.autotvm.space import ConfigSpace
from tvm_ext.autotvm.task_kinds import Task
from tvm_ext.kernels.config import InstantiationError
from tvm_ext.records.record import ErrorNo
from tvm_ext.support.errors import Error, gist

_NO_ROOM = tuple(map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)))


@dataclass
class Build:
    """A build's result. It has `built` or a `failure`, unless its `identity` was known."""

    space: ConfigSpace | None = None
    flop: int = 0
    layouts: list[str] | None = None
    #: Equal for candidates whose knobs differ but whose code and arguments do not.
    identity: tuple[Any, ...] = field(default=())
    built: Built | None = None
    failure: Outcome | None = None


def build(task: Task, knobs: Mapping[str, Any], folder: Path, known: Container[Any]) -> Build:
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
        result.failure = Outcome([], ErrorNo.INSTANTIATION_ERROR, _first_line(error))
    except Exception as error:
        # A full disk or a missing linker is no fault of the candidate, and must not mark it.
        if isinstance(error, OSError) or any(text in str(error) for text in _NO_ROOM):
            raise Error(
                f"Cannot write to {folder.parent}: {gist(error)}",
                "Free some space there, or set TMPDIR. The same command then resumes.",
            ) from error
        if "needs a linker" in str(error):
            raise
        reason = _first_line(error) if isinstance(error, Error) else gist(error)
        result.failure = Outcome([], ErrorNo.COMPILE_HOST, reason)
    return result


def _first_line(error: Error) -> str:
    return str(error).partition("\n")[0][:400]


def _write(program: Program, task: Task, folder: Path) -> Built:
    stem = secrets.token_hex(8)
    library = folder / f"{stem}.so"
    backend.build(program.func, task.target, library)
    paths = [folder / f"{stem}-{position}.npy" for position in range(len(program.arguments))]
    for path, array in zip(paths, program.arguments, strict=True):
        np.save(path, array)
    return Built(library, paths, program.outputs, program.weights)
