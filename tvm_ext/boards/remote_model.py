"""A model that has been uploaded to a board."""

import secrets
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import tvm

from tvm_ext.boards.description import Description
from tvm_ext.runtime.saved import Manifest, read_manifest
from tvm_ext.runtime.signature import Given
from tvm_ext.support.errors import Error
from tvm_ext.support.files import PathLike
from tvm_ext.support.versions import SUPPORTED

if TYPE_CHECKING:
    from tvm_ext.boards.session import Session
    from tvm_ext.runtime.model import Model

_ENTRY = "main"


class RemoteModel:
    """Usable until its session closes. `Session.load` makes one."""

    def __init__(
        self,
        session: "Session",
        board: Description,
        model: "Model | PathLike",
        device: int | str | None,
    ) -> None:
        self._session = session
        # A loader hands back the library that it already has under a name, so each gets its own.
        name = f"model-{secrets.token_hex(4)}.so"
        with tempfile.TemporaryDirectory() as folder:
            if hasattr(model, "save"):
                model.save(path := Path(folder) / name)
            else:
                path = Path(model)
            manifest = read_manifest(path)
            _check_fits(manifest, board, session.key)
            manifest.check_device(device)
            with session.guard():
                self._device = session.remote.cpu()
                if manifest.on_gpu:
                    self._device = session.device(manifest.kind, device)
                session.remote.upload(str(path), name)
                module = session.remote.load_module(name)
                session.remote.remove(name)  # The board's /tmp may be its memory.
                self._vm = tvm.runtime.vm.VirtualMachine(module, self._device)
        #: The names, shapes and types of the inputs and outputs.
        self.signature = manifest.signature

    def run(self, /, *arrays: Given, **named: Given) -> list[np.ndarray]:
        """Run on the board. Inputs go by position or by name."""
        inputs = self.signature.bind(arrays, named)
        with self._session.guard():
            self._set_inputs(inputs)
            self._vm.invoke_stateful(_ENTRY)
            result = self._vm.get_outputs(_ENTRY)
            return [each.numpy() for each in (result if isinstance(result, tuple) else [result])]

    def time(self, inputs: Sequence[Given] | Mapping[str, Given], runs: int = 10) -> list[float]:
        """The seconds of each of `runs` runs after a first one, by the board's own clock."""
        if not isinstance(runs, int) or runs < 1:
            raise Error(f"runs is {runs!r}.", "Give a whole number of 1 or more.")
        if isinstance(inputs, Mapping):
            arrays = self.signature.bind((), dict(inputs))
        else:
            arrays = self.signature.bind(
                (inputs,) if isinstance(inputs, np.ndarray) else tuple(inputs), {}
            )
        with self._session.guard():
            self._set_inputs(arrays)
            timer = self._vm.time_evaluator("invoke_stateful", self._device, number=1, repeat=runs)
            return [float(seconds) for seconds in timer(_ENTRY).results]

    def _set_inputs(self, arrays: Sequence[np.ndarray]) -> None:
        # The VM may only borrow these, so they are kept until the next ones replace them.
        self._inputs = [tvm.runtime.tensor(array, self._device) for array in arrays]
        self._vm.set_input(_ENTRY, *self._inputs)


def _check_fits(manifest: Manifest, board: Description, key: str) -> None:
    remedy = f"Compile it for the board: its CPU is {board.cpu.name}."
    if manifest.tvm != SUPPORTED["apache-tvm"]:
        raise Error(f"The model was compiled with another TVM, {manifest.tvm}.", remedy)
    if manifest.arch != board.cpu.arch:
        raise Error(
            f"The model is for {manifest.arch}, but board {key} is {board.cpu.arch}.", remedy
        )
    if board.features is not None and (missing := set(manifest.features) - set(board.features)):
        raise Error(
            f"The model uses {', '.join(sorted(missing))}, which board {key} lacks.", remedy
        )
