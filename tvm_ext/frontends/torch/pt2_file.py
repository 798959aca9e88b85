"""Loads a .pt2 archive, unless it holds pickled objects or compiled code."""

import contextlib
import logging
import os
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path

import torch

from tvm_ext.frontends import formats, limits
from tvm_ext.support.errors import Error, gist

_EXECUTABLE_MEMBER = re.compile(r"/data/(aotinductor/|constants/(custom|opaque)_obj)")
_PICKLED_PAYLOAD = re.compile(rb'"use_pickle"\s*:\s*true')


def load(path: Path) -> torch.export.ExportedProgram:
    """The `ExportedProgram` in a file."""
    _check(path)
    try:
        import torch
        import torch.ao.quantization.fx._decomposed  # Defines the quantize operators.
    except ImportError as error:
        raise Error(
            f"Reading {path} needs PyTorch.", "Install it with: pip install 'tvm_ext[torch]'"
        ) from error
    try:
        # Given a path, PyTorch insists on a lower-case extension.
        with path.open("rb") as file, _tensors_only():
            return torch.export.load(file)
    except Exception as error:  # PyTorch has no one exception for a bad archive.
        raise Error(
            f"PyTorch cannot load {path}: {gist(error)}",
            f"Save it again with torch.export.save from PyTorch {torch.__version__}.",
        ) from error


def _check(path: Path) -> None:
    try:
        with zipfile.ZipFile(path) as archive:
            limits.check_model(sum(member.file_size for member in archive.infolist()))
            unsafe = [
                name
                for name in archive.namelist()
                if _EXECUTABLE_MEMBER.search(name)
                or (name.endswith("_config.json") and _PICKLED_PAYLOAD.search(archive.read(name)))
            ]
    except zipfile.BadZipFile:
        raise formats.damaged(path, "PyTorch") from None
    if unsafe:
        raise Error(
            f"{path} holds pickled objects or compiled code ({unsafe[0]}), which we never load.",
            "If you trust it, load it with torch.export.load and pass the program instead.",
        )


@contextlib.contextmanager
def _tensors_only() -> Iterator[None]:
    """Stop PyTorch from falling back to a full unpickling, and from logging a traceback."""
    switch, logger = "TORCH_FORCE_WEIGHTS_ONLY_LOAD", logging.getLogger("torch.export")
    before, level = os.environ.get(switch), logger.level
    os.environ[switch] = "1"
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
        if before is None:
            del os.environ[switch]
        else:
            os.environ[switch] = before
